"""Runs the commands of a documentation page, with defaults so small that a run takes seconds."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

from bladenet.cli.main import main
from tests.support.forks import run_in_fork

SMALL = {"rounds": 3, "steps": 3, "validation_rows": 32, "chain": "anvil", "processes": 1}
SMALL_BY_TASK = {
    "icing": {"simulated_days": 15},
    "detect": {"validation_rows": 4, "detect": {"width": 96, "height": 64}},
}
SHELL_SYNTAX = re.compile(r"[|<>;&$*]")


def run_page_examples(page, directory):
    """Run the code blocks of `page` in `directory`; its Python blocks run last, as one script."""
    snippets = [block for block in page.blocks if block.kind == "python"]
    for block in page.blocks:
        if title := re.fullmatch(r'\w+ title="(.+)"', block.kind):
            (directory / title[1]).write_text(block.text)
        elif block.kind == "sh":
            for line in block.get_commands():
                run_line(line, directory)
        elif snippets and block is snippets[-1]:
            (directory / "snippets.py").write_text("\n".join(snippet.text for snippet in snippets))
            run_line("python snippets.py", directory)


def run_line(line, directory):
    result = run_in_fork(partial(_execute_line, line), [], directory)
    assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"


def _execute_line(line):
    words = shlex.split(line, comments=True)
    if words[0] not in ("bladenet", "python") or any(map(SHELL_SYNTAX.search, words)):
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        sys.exit(subprocess.call(["bash", "-euo", "pipefail", "-c", line]))
    _reduce_defaults()
    if words[0] == "python":
        sys.argv = words[1:]
        sys.path.insert(0, str(Path(words[1]).resolve().parent))
        runpy.run_path(words[1], run_name="__main__")
    else:
        sys.argv = words
        main()


def _reduce_defaults():
    """Reduce the default sizes. Values that a page sets itself are unchanged."""
    from bladenet.experiments.sweeps.grid import DEFAULT_AXES, SMALL_SIMULATION
    from bladenet.tasks import CUSTOM_TASK, TASKS

    for task, spec in {**TASKS, "own": CUSTOM_TASK}.items():
        spec.defaults.update(SMALL | SMALL_BY_TASK.get(task, {}))
    SMALL_SIMULATION.clear()
    DEFAULT_AXES.update({axis: values[-1:] for axis, values in DEFAULT_AXES.items()})
