import pytest

from bladenet.experiments.sweeps.grid import build_grid
from bladenet.experiments.sweeps.results import build_run_rows

EMPTY_SUMMARY = {
    "members": [],
    "pay": {"hostile_mean_wei": "0", "honest_mean_wei": "0"},
    "updates": dict.fromkeys(
        ("honest", "honest_rejected", "hostile", "hostile_accepted", "hostile_aggregated"), 0
    ),
}


@pytest.mark.parametrize(("score", "ceiling", "worse"), [("mcc", 0.75, 0.5), ("loss", 0.5, 0.75)])
def test_below_ceiling_is_positive_for_a_worse_score_or_loss(score, ceiling, worse):
    grid = build_grid({"attack": "noise", "attackers": 0.4}, {"seed": [0]}, ceilings=True)
    summaries = (EMPTY_SUMMARY | {"test": {score: value}} for value in (ceiling, worse))
    rows = build_run_rows(grid, dict(zip(grid.cells, summaries, strict=True)))
    assert [row["below_ceiling"] for row in rows] == [0, 0.25]
