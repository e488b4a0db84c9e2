"""Converts data to SVG paths whose length is bounded for any number of points.

A plot is drawn in a square of `CANVAS_SIZE` units, which the page stretches. Its labels are HTML,
so they keep their size on a phone.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bladenet.report.markup import format_date

CANVAS_SIZE = 1000
MAX_LINE_POINTS = 400  # Per line. More rows are averaged.
MAX_DOTS = 1200
MIN_SPAN_WIDTH = 3  # In canvas units, so that one row in ten years still shows.
TICK_COUNT = 4


@dataclass(frozen=True)
class Axis:
    """A linear axis from `low` to `high`, with its title and labelled ticks."""

    low: float
    high: float
    title: str
    ticks: list[tuple[float, str]]

    def to_canvas(self, values: ArrayLike) -> NDArray[np.float64]:
        """Map `values` to canvas units, from 0 to `CANVAS_SIZE`."""
        fractions = (np.asarray(values, np.float64) - self.low) / (self.high - self.low or 1)
        return np.asarray(fractions * CANVAS_SIZE)

    @property
    def labels(self) -> list[tuple[float, str]]:
        """The position, in per cent, and the text of each tick."""
        return [
            (round(float(self.to_canvas(tick)) * 100 / CANVAS_SIZE, 2), text)
            for tick, text in self.ticks
        ]


@dataclass(frozen=True)
class Plot:
    """Two axes, and `layers` that map a CSS class to an SVG path, from back to front."""

    x: Axis
    y: Axis
    layers: dict[str, str]


def build_number_axis(low: float, high: float, title: str, *, integer_ticks: bool = False) -> Axis:
    """Build an axis from `low` to `high`, widened to its ticks.

    With `integer_ticks`, the ticks are integers and the range is not widened.
    """
    min_step = max((high - low) / (TICK_COUNT + 1), 1 if integer_ticks else 0) or 1
    power = 10 ** math.floor(math.log10(min_step))
    step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= min_step)
    inner_range = (math.ceil(low / step), math.floor(high / step))
    first, last = inner_range if integer_ticks else (math.floor(low / step), math.ceil(high / step))
    ticks = [count * step for count in range(first, last + 1)]
    low, high = (low, high) if integer_ticks else (ticks[0], ticks[-1])
    return Axis(low, high, title, [(tick, f"{tick:,.10g}") for tick in ticks])


def build_time_axis(start_seconds: float, end_seconds: float) -> Axis:
    """Build a UTC date axis between the Unix times `start_seconds` and `end_seconds`."""
    days = (end_seconds - start_seconds) / 86_400
    style = "%b %Y" if days > 365 else "%-d %b" if days > TICK_COUNT else "%H:%M"
    ticks = (
        start_seconds + (end_seconds - start_seconds) * (index + 0.5) / TICK_COUNT
        for index in range(TICK_COUNT)
    )
    title = f"{format_date(start_seconds)} to {format_date(end_seconds)}, UTC"
    return Axis(
        start_seconds, end_seconds, title, [(tick, format_date(tick, style)) for tick in ticks]
    )


def draw_line(x: Axis, y: Axis, xs: ArrayLike, ys: ArrayLike, max_gap: float = math.inf) -> str:
    """Return a path through the binned means of `ys`, broken where `xs` jump by over `max_gap`.

    `xs` must be ascending.
    """
    canvas_x, canvas_y = _average_into_bins(x, y, xs, ys)
    gap = max(float(x.to_canvas(x.low + max_gap)), 2 * CANVAS_SIZE / MAX_LINE_POINTS)
    breaks = np.flatnonzero(np.diff(canvas_x) > gap) + 1
    pieces = zip(np.split(canvas_x, breaks), np.split(canvas_y, breaks), strict=True)
    return "".join(f"M{' '.join(_format_points(*piece))}h0" for piece in pieces if len(piece[0]))


def draw_band(x: Axis, y: Axis, xs: ArrayLike, lows: ArrayLike, highs: ArrayLike) -> str:
    """Return a closed path between `lows` and `highs` over `xs`."""
    lower_points, upper_points = (
        _format_points(*_average_into_bins(x, y, xs, ys)) for ys in (lows, highs)
    )
    return f"M{' '.join([*lower_points, *reversed(upper_points)])}z" if lower_points else ""


def draw_dots(x: Axis, y: Axis, xs: ArrayLike, ys: ArrayLike) -> str:
    """Return an evenly spaced sample of the points (`xs`, `ys`) that lie within the axes."""
    canvas_x, canvas_y = x.to_canvas(xs), y.to_canvas(ys)
    inside = np.flatnonzero(
        (canvas_x >= 0) & (canvas_x <= CANVAS_SIZE) & (canvas_y >= 0) & (canvas_y <= CANVAS_SIZE)
    )
    sampled = inside[:: len(inside) // MAX_DOTS + 1]
    return "".join(
        f"M{point}h0"
        for point in dict.fromkeys(_format_points(canvas_x[sampled], canvas_y[sampled]))
    )


def draw_spans(
    x: Axis, xs: ArrayLike, length: float, top: int = 0, bottom: int = CANVAS_SIZE
) -> str:
    """Return a box of `length` from each of `xs`, merging boxes that touch."""
    starts = np.clip(x.to_canvas(xs), 0, CANVAS_SIZE - MIN_SPAN_WIDTH).astype(np.intp)
    width = max(math.ceil(x.to_canvas(x.low + length)), MIN_SPAN_WIDTH)
    covered = (
        np.convolve(np.bincount(starts, minlength=CANVAS_SIZE), np.ones(width, np.intp))[
            :CANVAS_SIZE
        ]
        > 0
    )
    edges = np.flatnonzero(np.diff(covered, prepend=False, append=False)).reshape(-1, 2)
    return _format_boxes((left, right, top, bottom) for left, right in edges)


def draw_bars(x: Axis, y: Axis, edges: ArrayLike, lows: ArrayLike, highs: ArrayLike) -> str:
    """Return a bar from `lows` to `highs` between each pair of adjacent `edges`."""
    canvas_x = x.to_canvas(edges)
    margins = np.diff(canvas_x) / 8
    sides = (
        canvas_x[:-1] + margins,
        canvas_x[1:] - margins,
        CANVAS_SIZE - y.to_canvas(highs),
        CANVAS_SIZE - y.to_canvas(lows),
    )
    return _format_boxes(box for box in zip(*sides, strict=True) if box[2] < box[3])


def _average_into_bins(
    x: Axis, y: Axis, xs: ArrayLike, ys: ArrayLike
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    canvas_x, canvas_y = x.to_canvas(xs), y.to_canvas(ys)
    known = np.isfinite(canvas_y) & (canvas_x >= 0) & (canvas_x <= CANVAS_SIZE)
    canvas_x, canvas_y = canvas_x[known], np.clip(canvas_y[known], 0, CANVAS_SIZE)
    bin_indices = (canvas_x * MAX_LINE_POINTS / CANVAS_SIZE).astype(np.intp)
    counts = np.bincount(bin_indices)
    means = [
        np.bincount(bin_indices, coordinates)[counts > 0] / counts[counts > 0]
        for coordinates in (canvas_x, canvas_y)
    ]
    return means[0], means[1]


def _format_points(canvas_x: NDArray[np.float64], canvas_y: NDArray[np.float64]) -> list[str]:
    return [
        f"{a:.0f} {CANVAS_SIZE - u:.0f}"
        for a, u in zip(canvas_x.tolist(), canvas_y.tolist(), strict=True)
    ]


def _format_boxes(boxes: Iterable[tuple[Any, ...]]) -> str:
    return "".join(
        f"M{left:.0f} {top:.0f}H{right:.0f}V{bottom:.0f}H{left:.0f}z"
        for left, right, top, bottom in boxes
    )
