"""Writes a sweep's tables and plots."""

import math
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bladenet.experiments.attacks import CEILING_ATTACK
from bladenet.experiments.output import (
    create_panels,
    label_panel,
    plot_ranges,
    write_csv,
    write_png,
)
from bladenet.experiments.result_cache import FORMAT_VERSION, RESULTS_FILE, lock_sweep_directory
from bladenet.experiments.sweeps.grid import Grid
from bladenet.experiments.sweeps.results import SCORE_TITLES, ResultRow, select_score_key
from bladenet.storage.files import write_json

MAX_PANELS = 40  # Per image; a larger grid continues in further images.
PLOTTED_AXES = ("attack", "attackers", "defence", "seed")


def write_sweep_report(
    output_directory: Path, grid: Grid, source: str, runs: list[ResultRow], cells: list[ResultRow]
) -> None:
    """Write `runs` and `cells` to `output_directory` as CSV and JSON, and plot them."""
    score = select_score_key(cells[0])
    titles = {score: f"Test {SCORE_TITLES[score]}", "pay_ratio": "Hostile pay / honest pay"}
    with lock_sweep_directory(output_directory):
        for name, rows in {"runs": runs, "results": cells}.items():
            write_csv(output_directory / f"{name}.csv", rows[0], (row.values() for row in rows))
        results = {"format": FORMAT_VERSION, "source": source, "results": cells, "runs": runs}
        write_json(output_directory / RESULTS_FILE, results)
        for metric, title in titles.items():
            for page, plot in enumerate(_plot_metric(grid, cells, metric, title, source), 1):
                write_png(output_directory / f"{metric}{f'-{page}' * (page > 1)}.png", plot)


def _plot_metric(
    grid: Grid, cells: list[ResultRow], metric: str, title: str, source: str
) -> list[Figure]:
    """Plot `metric` with a panel per attack and extra axis value, and a line per defence."""
    others = [axis for axis in grid.axes if axis not in PLOTTED_AXES]
    groups: defaultdict[str, list[ResultRow]] = defaultdict(list)
    for row in cells:
        if row[metric] is not None:
            groups["".join(f", {axis} {row[axis]}" for axis in others)].append(row)
    rows_by_panel: dict[str, list[ResultRow]] = {}
    for suffix, rows in groups.items():
        attacks = dict.fromkeys(
            row["attack"] for row in rows if row["attack"] not in (None, CEILING_ATTACK)
        )
        for attack in attacks or [None]:
            panel_attacks = (attack, None, CEILING_ATTACK if metric in SCORE_TITLES else None)
            rows_by_panel[f"{attack or 'no attack'}{suffix}"] = [
                r for r in rows if r["attack"] in panel_attacks
            ]
    defences = list(dict.fromkeys(row["defence"] for row in cells))
    plots = []
    for first in range(0, len(rows_by_panel), MAX_PANELS):
        page = list(rows_by_panel)[first : first + MAX_PANELS]
        columns = min(math.ceil(math.sqrt(len(page))), 4)
        plot, axes = create_panels(math.ceil(len(page) / columns), columns)
        heading = f"{title}: mean and range over seeds\n{source}"
        plot.suptitle(heading, fontsize="medium", wrap=True, parse_math=False)
        for panel, name in zip(axes, page, strict=False):
            _plot_panel(panel, rows_by_panel[name], defences, metric)
            label_panel(panel, name, "hostile peers, %", title)
        for unused in axes[len(page) :]:
            unused.remove()
        plots.append(plot)
    return plots


def _plot_panel(panel: Axes, rows: list[ResultRow], defences: list[str], metric: str) -> None:
    rows = sorted(rows, key=lambda row: row["attackers"])
    lowest, highest = f"{metric}_lowest", f"{metric}_highest"
    for defence_index, defence in enumerate(defences):
        line = [
            row for row in rows if row["defence"] == defence and row["attack"] != CEILING_ATTACK
        ]
        if line:
            offset = defence_index - (len(defences) - 1) / 2  # Separates equal results.
            points = [
                (100 * row["attackers"] + offset, row[lowest], row[metric], row[highest])
                for row in line
            ]
            plot_ranges(panel, points, defence, defence_index)
    if ceiling := [row for row in rows if row["attack"] == CEILING_ATTACK]:
        shares = [100 * row["attackers"] for row in ceiling]
        panel.plot(shares, [row[metric] for row in ceiling], "k_:", markersize=14, label="ceiling")
    panel.set_xticks(sorted({round(100 * row["attackers"]) for row in rows}))
    low, high = panel.get_ylim()
    panel.set_ylim(min(low, -0.05), max(high, 1.05))
