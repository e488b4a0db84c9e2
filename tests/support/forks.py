"""Runs a command in its own process, forked from a server that has preloaded slow imports."""

import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path
from subprocess import CompletedProcess

TIMEOUT_SECONDS = 600
# polars is not among them, since its threads do not survive a fork.
PRELOADED = ["torch", "sklearn.ensemble", "matplotlib.figure", "web3", "bladenet.cli.main"]

FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(PRELOADED)


def run_in_fork(program, arguments, cwd=None):
    """Calls `program` with `arguments` as its `sys.argv`, and captures what it prints."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_paths = [Path(temporary_directory, name) for name in ("stdout", "stderr")]
        child_arguments = (
            program,
            list(map(str, arguments)),
            cwd or Path.cwd(),
            dict(os.environ),
            output_paths,
        )
        process = FORKSERVER_CONTEXT.Process(target=_run_child, args=child_arguments)
        process.start()
        process.join(TIMEOUT_SECONDS)
        process.kill()
        return CompletedProcess(arguments, process.exitcode, *map(Path.read_text, output_paths))


def _run_child(program, arguments, cwd, environment, output_paths):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for stream, output_path in zip((sys.stdout, sys.stderr), output_paths, strict=True):
        with output_path.open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module=r"bladenet\.")
    sys.argv = arguments
    program()
