"""Lays out the experiments' plots, and writes their tables and plots."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from bladenet.spreadsheets import escape_formula
from bladenet.storage.files import write_atomically

_PANEL_INCHES = (4.2, 3.4)


def write_csv(path: Path, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `columns` and `rows` to `path` atomically, escaping spreadsheet formulas."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row]
        for row in (columns, *rows)
    )
    write_atomically(path, text.getvalue().encode())


def write_png(path: Path, figure: Figure) -> None:
    """Write `figure` to `path` atomically, as a PNG."""
    image = io.BytesIO()
    figure.savefig(image, format="png")
    write_atomically(path, image.getvalue())


def create_panels(rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    """Return a figure of `rows` by `columns` axes, outside pyplot, and its axes row by row."""
    width, height = _PANEL_INCHES
    layout = ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.12)
    figure = Figure(figsize=(columns * width, rows * height), dpi=100, layout=layout)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
    return figure, axes


def label_panel(panel: Axes, title: str, x_label: str, y_label: str) -> None:
    """Set the title and axis labels of `panel`. Call it after plotting, as it adds the legend."""
    panel.set_title(title, fontsize="medium", fontweight="bold")
    panel.set(xlabel=x_label, ylabel=y_label)
    if panel.get_legend_handles_labels()[0]:
        panel.legend(fontsize="small", frameon=False)


def plot_ranges(
    panel: Axes, points: Sequence[tuple[float, float, float, float]], name: str, colour_index: int
) -> None:
    """Plot a line with error bars. Each of `points` is (x, minimum, mean, maximum)."""
    x, lowest, mean, highest = np.transpose(points)
    bars = np.maximum([mean - lowest, highest - mean], 0)  # A mean can round out of its range.
    panel.errorbar(x, mean, bars, fmt=f".-C{colour_index}", lw=1.2, label=name)
