"""Code shared by BLADE's experiments: the published settings, and MCC over seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from bladenet.experiments.output import plot_ranges
from bladenet.experiments.papers.cases import run_cases
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.experiments.papers.results import ResultTable, SeedStatistics, TableCell
from bladenet.experiments.sweeps.cell import (
    CachedTask,
    CellRunner,
    open_caching_pool,
    open_cell_run,
    run_cell,
)
from bladenet.experiments.sweeps.grid import SMALL_SIMULATION
from bladenet.experiments.sweeps.runner import CellSummary
from bladenet.primitives.tensors import Tensors
from bladenet.roles.peer_state import PeerState
from bladenet.runner.observer import Observer
from bladenet.settings import Settings, flatten_settings
from bladenet.storage.replay import replay_blocks
from bladenet.strategies.loading import create_genesis_ledger

PUBLISHED_SETTINGS = {"defence": "published", "head": "cluster", "loss": "published", "rounds": 20}

DIFFERENCES = (
    "BLADE's data are not available. These are ten-minute records with simulated or injected "
    "icing, where it had five-second records with real icing, so only trends compare.",
    "The inputs include each turbine's residuals from its own curves, which BLADE did not use.",
    "The score is test MCC, with the alarm threshold fitted to the training rows.",
    "A claim is tested on the mean over seeds. Where the ranges overlap, it may be down to chance.",
)


class BladeStudy:
    """Runs the grid `axes` with BLADE's published settings.

    `fixed` overrides those, and the user's `options.settings` override both.
    """

    def __init__(
        self,
        options: ExperimentOptions,
        axes: Mapping[str, Sequence[object]],
        run: CellRunner = run_cell,
        **fixed: object,
    ) -> None:
        simulation_settings = {} if "data" in options.settings else SMALL_SIMULATION
        raw_settings = {**simulation_settings, **PUBLISHED_SETTINGS, **fixed, **options.settings}
        summaries = run_cases(options, raw_settings, axes, run)
        self._runs = [(flatten_settings(cell), summary) for cell, summary in summaries.items()]
        first, summary = self._runs[0]
        self.rounds: int = first["rounds"]
        self.setup = [
            f"Data: {summary['source']}.",
            f"{summary['peers']} peers, {self.rounds} rounds of {first['steps']} steps, "
            f"{options.seed_count} seed(s). Unless varied: the cluster head, a mean loss over "
            "samples, and a vote on plain accuracy at T = 1.",
        ]
        if changed := sorted(options.settings.keys() & {*PUBLISHED_SETTINGS, *fixed}):
            overrides_text = ", ".join(f"{key} = {first[key]}" for key in changed)
            self.setup.append(f"Your settings take the place of the paper's: {overrides_text}.")

    def select_runs(self, **filters: Any) -> list[CellSummary]:
        """Return the summaries of the runs whose settings match `filters`."""
        return [summary for cell, summary in self._runs if filters.items() <= cell.items()]

    def get_mcc(self, **filters: Any) -> SeedStatistics:
        """Return the test MCC of the runs that match `filters`; an undefined MCC counts as 0."""
        return SeedStatistics([run["test"]["mcc"] or 0.0 for run in self.select_runs(**filters)])


# By the line's name, then by the swept value.
MccSeries = Mapping[str, Mapping[Any, SeedStatistics]]


def build_mcc_table(axis_name: str, lines: MccSeries) -> ResultTable:
    """Return a table of the mean and range of MCC for each variant and value of `axis_name`."""
    rows: list[Sequence[TableCell]] = [
        [name, str(value), statistics.mean, statistics.minimum, statistics.maximum]
        for name, line in lines.items()
        for value, statistics in line.items()
    ]
    return ResultTable(
        "Test MCC", ["variant", axis_name, "mean", "lowest", "highest"], rows, decimals=3
    )


def plot_mcc_series(panel: Axes, lines: MccSeries) -> None:
    """Plot `lines` at evenly spaced x positions, offset so that equal values stay visible."""
    for line_index, (name, line) in enumerate(lines.items()):
        offset = 0.05 * (line_index - (len(lines) - 1) / 2)
        points = [
            (step + offset, statistics.minimum, statistics.mean, statistics.maximum)
            for step, statistics in enumerate(line.values())
        ]
        plot_ranges(panel, points, name, line_index)
        panel.set_xticks(range(len(line)), map(str, line))


def run_with_curve(cached_task: CachedTask, cell: Settings) -> dict[str, Any]:
    """Run `cell` and return its summary, with the test MCC of each round under `curve`.

    An undefined MCC counts as 0.
    """
    task, curve = cached_task[0], []
    with (
        open_cell_run(cached_task, cell, Observer()) as (summary, run_directory),
        open_caching_pool(*cached_task) as pool,
    ):
        deployment = run_directory.store.read_genesis()
        assert deployment
        ledger = create_genesis_ledger(*deployment, cell.attackers, [cell.defence])
        genesis_state = PeerState(ledger, Tensors(task.initial_weights(cell.seed)))
        for _, peer_state in replay_blocks(run_directory.store, genesis_state):
            curve.append(task.finish(peer_state.model, pool.map_method).test["mcc"] or 0.0)
    return summary | {"curve": curve}
