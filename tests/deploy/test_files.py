"""The container and systemd files, by their own checkers, where those are installed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import BLADENET

DEPLOY = Path(__file__).parents[2] / "deploy"


def run_program(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def resolve_compose_config(directory, data, **variables):
    """The services as Compose resolves them."""
    override = directory / "compose.override.yaml"
    override.write_text(run_program(sys.executable, DEPLOY / "add_peers.py", *data))
    files = ("-f", DEPLOY / "compose.yaml", "-f", override)
    config = ("config", "--format", "json")
    return json.loads(run_program("docker-compose", *files, *config, env=os.environ | variables))


def test_compose_uses_internal_networks_and_mounts_only_each_peers_own_data(tmp_path):
    data = [tmp_path / name for name in ("a.csv", "b: c.csv", "$HOME.csv", "d.csv", "e.csv")]
    for file in data:
        file.touch()
    project = resolve_compose_config(tmp_path, data)
    services = project["services"]
    assert len(services) == 1 + len(data)
    for service in services.values():
        assert all(project["networks"][name]["internal"] for name in service["networks"])
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        assert "ports" not in service
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
    for number, file in enumerate(data, 1):
        peer = services[f"peer{number}"]
        mounts = {volume["source"].replace("$$", "$"): volume for volume in peer["volumes"]}
        assert mounts.keys() == {"exchange", f"peer{number}", str(file)}
        assert mounts[str(file)]["read_only"]
        assert mounts[str(file)]["target"] == peer["environment"]["DATA"]


def test_the_dockerfile_passes_its_linter():
    assert not run_program("dockerfile-utils", "lint", DEPLOY / "Dockerfile")


def test_image_copies_only_the_build_context_and_runs_as_non_root():
    text = (DEPLOY / "Dockerfile").read_text()
    copies = re.findall(r"^COPY (?!--from)(?:--\S+ )?(.*) \S+$", text, re.M)
    sources = {source for line in copies for source in line.split()}
    sent = re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.M)
    assert sources == {*sent}
    assert all((DEPLOY.parent / source).exists() for source in sources)
    last_users = (re.findall(r"^USER (.*)", stage, re.M)[-1:] for stage in text.split("\nFROM "))
    assert {user for users in last_users for user in users} == {"10001"}


def test_the_peers_script_passes_shellcheck():
    assert not run_program("shellcheck", DEPLOY / "practice-peer")


def test_systemd_unit_passes_verification_and_security_analysis(tmp_path):
    unit = tmp_path / "bladenet.service"
    unit.write_text(
        (DEPLOY / unit.name).read_text().replace("/opt/bladenet/bin/bladenet", BLADENET)
    )
    assert not run_program("systemd-analyze", "verify", unit)
    run_program("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)
