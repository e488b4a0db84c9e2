"""A sweep's results as rows: one per run, and one per cell with statistics over seeds."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from bladenet.experiments.sweeps.grid import Grid, get_ceiling_cell
from bladenet.experiments.sweeps.runner import CellSummary
from bladenet.settings import Settings

ResultRow = dict[str, Any]

# Test scores by priority, with their titles. A sweep uses the first that the task reports.
SCORE_TITLES = {
    "mcc": "MCC",
    "map50": "mAP@0.5",
    "quality": "quality",
    "accuracy": "accuracy",
    "r2": "R²",
    "loss": "loss",
}
# Metrics whose minimum and maximum are also reported.
RANGE_METRICS = (*SCORE_TITLES, "below_ceiling", "pay_ratio")


def select_score_key(metrics: Mapping[str, Any]) -> str:
    """Return the first key of `SCORE_TITLES` in `metrics`, or `quality` if there is none."""
    return next((key for key in SCORE_TITLES if key in metrics), "quality")


def build_run_rows(grid: Grid, summaries: Mapping[Settings, CellSummary]) -> list[ResultRow]:
    """Return a row for each of `summaries`: its coordinates in `grid`, scores and fairness."""
    rows = []
    for cell, summary in summaries.items():
        ceiling = summaries.get(get_ceiling_cell(cell), {}).get("test", {})
        rows.append(
            grid.get_coordinates(cell)
            | _extract_scores(summary["test"], ceiling)
            | _calculate_fairness_metrics(summary)
        )
    return rows


def _extract_scores(test: ResultRow, ceiling: ResultRow) -> ResultRow:
    score = select_score_key(test)
    value, ceiling_value = test.get(score), ceiling.get(score)
    sign = -1 if score == "loss" else 1  # Worse than the ceiling is always positive.
    return {
        score: value,
        "below_ceiling": None
        if value is None or ceiling_value is None
        else sign * (ceiling_value - value),
        "f1": test.get("f1"),
        "backdoor_success": test.get("backdoor_success"),
    }


def _calculate_fairness_metrics(summary: CellSummary) -> ResultRow:
    """Return acceptance and pay ratios of `summary`; None where the denominator is 0."""
    updates, members = summary["updates"], summary["members"]
    honest = [member for member in members if not (member["hostile"] or member["idle"])]
    payments = [int(member["update_pay_wei"]) for member in honest]
    mean_payments = (int(summary["pay"][f"{side}_mean_wei"]) for side in ("hostile", "honest"))
    return {
        "honest_rejected_share": _calculate_ratio(updates["honest_rejected"], updates["honest"]),
        "hostile_accepted_share": _calculate_ratio(updates["hostile_accepted"], updates["hostile"]),
        "hostile_aggregated_share": _calculate_ratio(
            updates["hostile_aggregated"], updates["hostile"]
        ),
        "honest_suspended": sum(member["suspended"] for member in honest),
        "pay_ratio": _calculate_ratio(*mean_payments)
        if any(member["hostile"] for member in members)
        else None,
        "honest_pay_evenness": _calculate_ratio(min(payments, default=0), max(payments, default=0)),
    }


def aggregate_over_seeds(grid: Grid, runs: Sequence[ResultRow]) -> list[ResultRow]:
    """Average the `runs` that differ only by seed, adding the range of `RANGE_METRICS`."""
    axes = [axis for axis in grid.axes if axis != "seed"]
    groups: defaultdict[tuple[object, ...], list[ResultRow]] = defaultdict(list)
    for run in runs:
        groups[tuple(run[axis] for axis in axes)].append(run)
    rows = []
    for coordinates, group in groups.items():
        row: ResultRow = dict(zip(axes, coordinates, strict=True)) | {"seeds": len(group)}
        for metric in (key for key in group[0] if key not in grid.axes):
            row[metric] = _reduce_column(fmean, group, metric)
            if metric in RANGE_METRICS:
                row[f"{metric}_lowest"] = _reduce_column(min, group, metric)
                row[f"{metric}_highest"] = _reduce_column(max, group, metric)
        rows.append(row)
    return rows


def _reduce_column(
    function: Callable[[list[float]], float], group: Sequence[ResultRow], key: str
) -> float | None:
    values = [row[key] for row in group if row[key] is not None]
    return function(values) if values else None


def _calculate_ratio(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
