"""Whole runs: of the toy task in this process, and of the installed command."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from bladenet.cli.main import main
from bladenet.execution.selection import open_pool
from bladenet.experiments.components import resolve_components
from bladenet.runner.in_process import open_in_process_backend
from bladenet.runner.launcher import finish_run, open_run, train_federation
from bladenet.storage.run_directory import RunDirectory
from tests.support.forks import run_in_fork
from tests.support.toy import ToyTask

BLADENET = str(Path(sys.executable).with_name("bladenet"))
QUICK_OPTIONS = (
    "--peers",
    5,
    "--set",
    "steps=3",
    "--set",
    "simulated_days=15",
    "--set",
    "validation_rows=64",
)

ZEROED_TIMINGS = {"seconds": 0, "seconds_per_round": 0}


def run_toy_task(path, task=None, resume=False, observer=None, hostile_handlers=None, **settings):
    raw_settings = settings if resume else {"chain": "none", "rounds": 6, "processes": 1} | settings
    return launch_run(raw_settings, path, task or ToyTask(), resume, observer, hostile_handlers)


def launch_run(raw_settings, path, task=None, resume=False, observer=None, hostile_handlers=None):
    """Run `task`, or else the one in `raw_settings`, on the in-process backend."""
    with open_run(raw_settings, RunDirectory(path), observer, resume=resume) as run:
        if run.directory.summary.exists():
            return run.directory.read_summary()
        with open_in_process_backend(run) as backend:
            components = resolve_components(run.settings, raw_settings.values(), task)
            if hostile_handlers:
                components = replace(components, hostile_handlers=hostile_handlers)
            with open_pool(components.task, run.settings) as pool:
                result = train_federation(run, backend, components, pool)
        return finish_run(run, result)


def build_command(*arguments):
    return [BLADENET, *map(str, arguments)]


def run_bladenet(*arguments, status=0, cwd=None, env=None):
    """Run the command and assert its exit `status`. `env` needs a new interpreter, not a fork."""
    line = build_command(*arguments)
    if env:
        result = subprocess.run(line, capture_output=True, text=True, timeout=600, cwd=cwd, env=env)
    else:
        result = run_in_fork(main, line, cwd)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def read_summary(path):
    return json.loads((path / "summary.json").read_text())


def read_all_files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def write_peers(directory, names, header="time,level,broken"):
    directory.mkdir()
    for number, name in enumerate(names):
        rows = (f"{t},{number + t % 7 + 9 * (t % 40 > 29)},{int(t % 40 > 29)}" for t in range(200))
        (directory / f"{name}.csv").write_text("\n".join([header, *rows]))
    return directory
