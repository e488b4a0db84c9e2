import csv
import json
import signal
import subprocess

import pytest

from tests.support.runs import QUICK_OPTIONS, build_command, read_summary, run_bladenet, write_peers

TINY = (*QUICK_OPTIONS, "--rounds", 3)
PLUGINS = """
import numpy as np

def reverse(updates, rng):
    return -5 * updates.mean(axis=0)

def lowest(updates, samples):
    return updates[np.linalg.norm(updates, axis=1).argmin()]
"""


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_sweep_with_plug_ins_resumes_and_matches_a_single_run(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    grid = ("--attack", "mine:reverse", "backdoor", "--attackers", "0,0.4", "--seeds", 2)
    arguments = ("robustness", *TINY, *grid, "--defence", "default", "mine:lowest", "--out", "out")
    with subprocess.Popen(
        build_command(*arguments), stdout=subprocess.PIPE, text=True, cwd=tmp_path
    ) as run:
        assert "left" in next(line for line in run.stdout if line.startswith("2/14"))
        run.send_signal(signal.SIGINT)
    assert run.returncode == 130
    assert "kept from before" in run_bladenet(*arguments, cwd=tmp_path).stdout

    out = tmp_path / "out"
    runs, cells = read_csv_rows(out / "runs.csv"), read_csv_rows(out / "results.csv")
    assert (len(runs), len(cells), {cell["seeds"] for cell in cells}) == (14, 7, {"2"})
    assert len(json.loads((out / "results.json").read_text())["runs"]) == 14
    assert {bool(run["backdoor_success"]) for run in runs if run["attack"] == "backdoor"} == {True}
    assert all(
        (out / name).read_bytes().startswith(b"\x89PNG") for name in ("mcc.png", "pay_ratio.png")
    )

    def find_run(attack, defence):
        cell_key = (attack, defence, "1")
        return next(r for r in runs if (r["attack"], r["defence"], r["seed"]) == cell_key)

    swept, ceiling = find_run("mine:reverse", "mine:lowest"), find_run("absent", "default")
    assert float(swept["below_ceiling"]) == pytest.approx(
        float(ceiling["mcc"]) - float(swept["mcc"])
    )
    alone = (
        "--attack",
        "mine:reverse",
        "--attackers",
        0.4,
        "--defence",
        "mine:lowest",
        "--seed",
        1,
    )
    small = ("--set", "validation_rows=64", "--chain", "none")
    output = run_bladenet("run", *TINY, *alone, *small, "--out", "run", cwd=tmp_path).stdout
    assert read_summary(tmp_path / "run")["test"]["mcc"] == float(swept["mcc"])
    assert output.count("(hostile)") == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--attack", "nois"], "no attack is called"),
        (["--attackers", "40"], "attackers = 40"),
        (["--sweep", "windw=8,16"], "did you mean 'window'"),
        (["--sweep", "window"], "takes key=a,b"),
        (["--data", "nowhere"], "no such file"),
        (["--seeds", "1000", "--attack", "all", "--defence", "all"], "the limit is 100000"),
    ],
)
def test_invalid_sweep_options_are_rejected_before_any_run(tmp_path, arguments, cause):
    done = run_bladenet("robustness", *TINY, *arguments, "--out", "out", cwd=tmp_path, status=2)
    [line] = done.stderr.splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


def test_an_output_directory_with_other_files_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert "holds no sweep" in run_bladenet("robustness", *TINY, "--out", tmp_path, status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_sweep_reads_the_users_files_in_each_process(tmp_path):
    data = (
        "--data",
        write_peers(tmp_path / "data", "abc"),
        "--task",
        "series",
        "--label",
        "broken",
    )
    grid = ("--attackers", 0, "--defence", "none", "--seeds", 2, "--rounds", 1, "--set", "steps=2")
    assert "2/2 runs" in run_bladenet("robustness", *data, *grid, "--out", tmp_path / "out").stdout
