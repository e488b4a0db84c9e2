"""End-to-end tests of `bladenet run`."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.runs import QUICK_OPTIONS, build_command, read_summary, run_bladenet, write_peers

SHARED = Path(__file__).parents[3] / "shared" / "data"


def test_concurrent_runs_agree_regardless_of_process_count(tmp_path):
    runs = [
        subprocess.Popen(
            build_command(
                "run",
                *QUICK_OPTIONS,
                "--rounds",
                3,
                "--processes",
                n,
                "--out",
                tmp_path / f"run {n}",
            ),
            stdout=subprocess.PIPE,
            text=True,
        )
        for n in (1, 3)
    ]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    timings = {"seconds": 0, "seconds_per_round": 0}
    one, three = (read_summary(tmp_path / f"run {n}") | timings for n in (1, 3))
    assert one == three
    assert (one["peers"], one["rounds"], one["test"]["rows"]) == (5, 3, 5 * 15 * 144 // 5)
    assert {"mcc", "f1", "balanced_accuracy", "average_precision"} <= one["test"].keys()
    assert "simulated icing" in outputs[0]
    assert "round 3/3  roles 2/2/1" in outputs[0]
    assert "\x1b" not in outputs[0]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    path = tmp_path_factory.mktemp("uninterrupted")
    run_bladenet("run", *QUICK_OPTIONS, "--rounds", 14, "--chain", "none", "--out", path)
    return read_summary(path)


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_leaves_no_process_and_resumes(tmp_path, uninterrupted, stop, status):
    run = psutil.Popen(
        build_command("run", *QUICK_OPTIONS, "--rounds", 14, "--out", tmp_path),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    next(line for line in run.stdout if line.startswith("round  2/14"))
    children = run.children(recursive=True)
    assert any("ganache" in " ".join(child.cmdline()) for child in children)
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)
    assert "Traceback" not in run.communicate()[1]
    assert run.returncode == status
    _, alive = psutil.wait_procs(children, timeout=30 if stop == signal.SIGKILL else 0)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []

    assert "resuming after round" in run_bladenet("run", "--resume", "--out", tmp_path).stdout
    for key in ("head", "model_digest", "members", "test"):
        assert read_summary(tmp_path)[key] == uninterrupted[key]
    assert json.loads(run_bladenet("audit", tmp_path, "--json").stdout)["ok"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "nowhere"], "no such file or directory"),
        (["--data", "three"], "does not look like a turbine's SCADA signals"),
        (["--data", "three", "--task", "series"], "no label column 'icing'"),
        (["--peers", "2"], "peers = 2"),
        (["--consensus", "vote"], "'pos' or 'pow'"),
        (["--set", "treshold=3"], "did you mean 'threshold'"),
        (["--config", "absent.toml"], "cannot read the configuration"),
        (["--resume"], "holds no run"),
    ],
)
def test_invalid_run_options_give_a_one_line_error_and_create_no_directory(
    tmp_path, arguments, cause
):
    write_peers(tmp_path / "three", "abc")
    [line] = run_bladenet(
        "run", *arguments, "--out", "run", cwd=tmp_path, status=2
    ).stderr.splitlines()
    assert cause in line
    assert not (tmp_path / "run").exists()


def test_missing_nodejs_gives_an_install_hint(tmp_path):
    done = run_bladenet("run", "--out", tmp_path / "run", env={"PATH": str(tmp_path)}, status=1)
    assert "nodejs.org" in done.stderr
    assert not (tmp_path / "run").exists()


def test_a_terminal_shows_the_live_table_with_sanitized_names(tmp_path):
    data = write_peers(tmp_path / "data", ["[red]a", "b\x1b[2J", "c"])
    (data / "empty.csv").write_text("time,level,broken\n")
    controller_fd, terminal_fd = pty.openpty()
    arguments = ("--data", data, "--task", "series", "--label", "broken", "--set", "steps=3")
    run = subprocess.Popen(
        build_command(
            "run", *arguments, "--rounds", 2, "--chain", "none", "--out", tmp_path / "run"
        ),
        stdout=terminal_fd,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"},
    )
    os.close(terminal_fd)
    output = b""
    with os.fdopen(controller_fd, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            output += chunk
    assert run.wait() == 0
    for text in (b"Training round 2 of 2", b"validator", b"[red]a", b"b?[2J", b"empty"):
        assert text in output
    assert b"\x1b[2J" not in output


@pytest.mark.skipif(not SHARED.is_dir(), reason="the icing data set is not beside the checkout")
def test_the_semi_synthetic_icing_set_is_learnt_and_audited(tmp_path):
    run_bladenet("run", "--data", SHARED / "icing", "--rounds", 5, "--out", tmp_path)
    summary = read_summary(tmp_path)
    assert summary["test"]["mcc"] > 0.7
    assert summary["updates"]["honest_rejected"] <= 1
    assert "Audit passed" in run_bladenet("audit", tmp_path).stdout
