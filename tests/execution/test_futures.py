"""Ctrl-C ends a run whose training job never returns, although polars is imported."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.runs import build_command, read_summary

TASK = """
import os, threading
import polars
from tests.support.toy import ToyTask

class Task(ToyTask):
    def train(self, peer, weights, lesson):
        if lesson.progress and os.path.exists("block"):
            threading.Event().wait(0.5)  # So that the signal finds the launcher already waiting.
            os.write(1, b"blocked\\n")
            while True:
                threading.Event().wait(0.1)
        return super().train(peer, weights, lesson)
"""
SCRIPT = """
import bladenet, blocking
try:
    bladenet.run(blocking.Task, out="run", chain="none", rounds=3, processes={})
except KeyboardInterrupt:
    raise SystemExit(130)
"""
RUN = ("run", "--task", "blocking:Task", "--out", "run")
HANG_TIMEOUT_SECONDS = 120


@pytest.mark.parametrize(("interface", "process_count"), [("cli", 2), ("python", 1), ("python", 2)])
def test_ctrl_c_interrupts_a_training_job_and_the_run_resumes(
    tmp_path, monkeypatch, interface, process_count
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("blocking.py").write_text(TASK)
    Path("block").touch()
    if interface == "cli":
        arguments = build_command(
            *RUN, "--chain", "none", "--rounds", 3, "--processes", process_count
        )
        resume_arguments = build_command(*RUN, "--resume", "--processes", 1)
    else:
        arguments = [sys.executable, "-c", SCRIPT.format(process_count)]
        resume_arguments = [sys.executable, "-c", SCRIPT.format("1, resume=True")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(arguments, text=True, start_new_session=True, **pipes) as run:
        try:
            next(line for line in run.stdout if "blocked" in line)
            children = run.children(recursive=True)
            os.killpg(run.pid, signal.SIGINT)  # As a terminal does.
            errors = run.communicate(timeout=HANG_TIMEOUT_SECONDS)[1]
        except BaseException:
            os.killpg(run.pid, signal.SIGKILL)
            raise
    assert (run.returncode, "Traceback" in errors) == (130, False)
    _, alive = psutil.wait_procs(children, timeout=2)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    Path("block").unlink()
    subprocess.run(resume_arguments, check=True, capture_output=True)
    assert read_summary(tmp_path / "run")["rounds"] == 3
