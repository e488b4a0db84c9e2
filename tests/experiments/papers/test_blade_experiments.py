"""The claims are checked on stubbed scores here; one experiment also trains for real."""

import json

import pytest

from bladenet.errors import BadInput
from bladenet.experiments.papers import cases
from bladenet.experiments.papers.registry import EXPERIMENTS, ExperimentOptions
from tests.support.runs import run_bladenet


def calculate_paper_consistent_score(cell):
    gc_wins = cell.attention == "gc" and cell.imbalance == 100
    return (
        0.3 * (cell.head == "cluster")
        + 0.1 * (cell.defence == "published")
        + 0.05 * (cell.attention == "blade")
        + 0.1 * gc_wins
        + (cell.window - (cell.imbalance or 0) - cell.vote_threshold) / 1000
    )


@pytest.mark.parametrize("name", [n for n, e in EXPERIMENTS.items() if "BLADE" in e.summary])
@pytest.mark.parametrize("sign", [1, -1])
def test_claim_checks_follow_the_scores(tmp_path, monkeypatch, name, sign):
    def run_stub_grid(grid, *_):
        curve = [0.9] * 20 if sign > 0 else [0.5 + step / 50 for step in range(20)]
        common = {"source": "planted", "peers": 10, "curve": curve}
        return {
            cell: common | {"test": {"mcc": sign * calculate_paper_consistent_score(cell)}}
            for cell in grid.cells
        }

    monkeypatch.setattr(cases, "run_grid", run_stub_grid)
    result = EXPERIMENTS[name].run(ExperimentOptions(output_directory=tmp_path))
    assert {check.held for check in result.checks} == {sign > 0}


def test_convergence_experiment_trains_and_writes_results(tmp_path):
    small = ("rounds=2", "steps=2", "peers=4", "simulated_days=15")
    completed = run_bladenet(
        "reproduce", "convergence", "--seeds", 1, *(f"--set={s}" for s in small), "--out", tmp_path
    )
    assert "simulated icing" in completed.stdout
    result = json.loads((tmp_path / "result.json").read_text())
    assert len({row[2] for row in result["tables"]["mcc"]["rows"]}) > 1
    assert (tmp_path / "convergence.png").exists()
    _, last = result["tables"]["curves"]["rows"]
    assert last[1:] == [row[2] for row in result["tables"]["mcc"]["rows"]]


def test_overriding_a_swept_setting_is_rejected(tmp_path):
    with pytest.raises(BadInput, match="chooses 'window' itself"):
        EXPERIMENTS["window"].run(
            ExperimentOptions(output_directory=tmp_path, settings={"window": 8})
        )
