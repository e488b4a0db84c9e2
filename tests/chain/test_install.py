"""The first use of a chain. `scripts/check_wheel.py` makes two real ones at once."""

import os
import subprocess
import sys

import pytest

from bladenet.chain import install
from bladenet.chain.install import NPM_PACKAGES_DIRECTORY, ensure_node_modules, find_node_program
from bladenet.errors import BladenetError
from tests.support.nodes import wait_until

FIRST_RUN = "from bladenet.chain.install import ensure_node_modules as get; print(get('ganache'))"
# It writes half of the package, and the other half once the test lets it.
SLOW_NPM = """
mkdir node_modules && touch node_modules/first && echo $$ >> "$TRIAL/started"
until [ -e "$TRIAL/go" ]; do sleep 0.05; done
touch node_modules/second
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    return tmp_path / "my cache" / "bladenet"


@pytest.fixture
def fake_program(tmp_path, monkeypatch):
    """A function that puts a fake node or npm on PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TRIAL", str(tmp_path))

    def write_fake_program(name, script="", version="20.0.0"):
        version_handler = f'[ "$1" = --version ] && echo {version} && exit'
        (tmp_path / name).write_text(f"#!/bin/sh\n{version_handler}\n{script}\n")
        (tmp_path / name).chmod(0o755)

    yield write_fake_program
    (tmp_path / "go").touch()


def start_install_process():
    return subprocess.Popen([sys.executable, "-c", FIRST_RUN], stdout=subprocess.PIPE, text=True)


def list_directories(cache):
    return [path for path in cache.iterdir() if path.is_dir()]


def assert_install_complete(cache):
    [install_directory] = list_directories(cache)
    assert {file.name for file in install_directory.glob("node_modules/*")} == {"first", "second"}


def test_a_run_that_comes_during_the_install_waits_for_it(
    fake_program, cache, tmp_path, monkeypatch
):
    fake_program("npm", SLOW_NPM)
    lock = install.FileLock

    def lock_and_let_npm_finish(path):
        (tmp_path / "go").touch()
        return lock(path)

    monkeypatch.setattr(install, "FileLock", lock_and_let_npm_finish)
    with start_install_process() as other:
        wait_until((tmp_path / "started").exists)
        assert str(ensure_node_modules("ganache")) == other.stdout.read().strip()
    assert len((tmp_path / "started").read_text().split()) == 1
    assert_install_complete(cache)


def test_killed_install_is_never_used_and_is_removed(fake_program, cache, tmp_path):
    fake_program("npm", SLOW_NPM)
    with start_install_process() as killed:
        wait_until((tmp_path / "started").exists)
        killed.kill()  # Its npm lives on.
    (tmp_path / "npm").unlink()
    fake_program("npm", "mkdir node_modules && touch node_modules/first node_modules/second")
    ensure_node_modules("ganache")
    assert_install_complete(cache)


def test_a_failed_install_gives_npms_reason_and_leaves_nothing(fake_program, cache):
    fake_program("npm", "echo 'npm error code ENOTFOUND' >&2; exit 1")
    with pytest.raises(BladenetError, match="ENOTFOUND"):
        ensure_node_modules("anvil")
    assert not list_directories(cache)


@pytest.mark.parametrize(
    ("name", "old", "new"), [("node", "v24.11.0", "v26.0.0"), ("npm", "10.9.4", "11.0.0")]
)
def test_a_program_that_is_too_old_is_named_with_its_version(
    fake_program, tmp_path, name, old, new
):
    fake_program(name, version=old)
    with pytest.raises(BladenetError, match=rf"needs {name} \d+ or newer, and .* is {old}"):
        find_node_program(name)
    fake_program(name, version=new)
    assert find_node_program(name) == str(tmp_path / name)


def test_a_missing_npm_says_how_to_get_it(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BladenetError, match=r"needs npm .* not on PATH; .*nodejs\.org"):
        ensure_node_modules("ganache")


def test_a_cache_that_cannot_be_made_says_how_to_choose_another(cache):
    cache.parent.touch()
    with pytest.raises(BladenetError, match=r"my cache.*set XDG_CACHE_HOME"):
        ensure_node_modules("ganache")


def test_a_user_without_a_home_is_told_to_set_one(cache, monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(os, "getuid", lambda: 54321)  # No account has it.
    with pytest.raises(BladenetError, match="set HOME"):
        ensure_node_modules("ganache")


def test_no_lockfile_names_a_registry():
    for directory in (
        NPM_PACKAGES_DIRECTORY.parents[2] / "contracts",
        NPM_PACKAGES_DIRECTORY / "anvil",
        NPM_PACKAGES_DIRECTORY / "ganache",
    ):
        assert '"resolved"' not in (directory / "package-lock.json").read_text()
