"""Runs the cases of an experiment as a sweep."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bladenet.errors import BadInput
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.experiments.sweeps.cell import CellRunner
from bladenet.experiments.sweeps.grid import build_grid
from bladenet.experiments.sweeps.runner import CellSummary, run_grid
from bladenet.settings import Settings


def reject_overrides(options: ExperimentOptions, keys: Iterable[str]) -> None:
    """Raise `BadInput` if `options.settings` sets any of `keys`; `table.key` names a nested one."""
    for key in keys:
        table, _, inner = key.rpartition(".")
        if inner in (options.settings.get(table, {}) if table else options.settings):
            raise BadInput(f"this experiment chooses '{key}' itself; leave that setting out")


def run_cases(
    options: ExperimentOptions,
    raw_settings: Mapping[str, Any],
    axes: Mapping[str, Sequence[object]],
    run: CellRunner,
) -> dict[Settings, CellSummary]:
    """Run every combination of the values in `axes` with every seed, on top of `raw_settings`."""
    reject_overrides(options, axes)
    grid = build_grid(raw_settings, {**axes, "seed": options.all_seeds}, ceilings=False)
    return run_grid(grid, options.output_directory, options.on_progress, run)
