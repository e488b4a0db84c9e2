"""Builds the plots of the report page."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bladenet.consensus.voting import UpdateStatus
from bladenet.data.records import SensorRecord
from bladenet.report import plots
from bladenet.report.plots import CANVAS_SIZE, Axis, Plot, build_number_axis
from bladenet.report.rounds import RoundRecord

if TYPE_CHECKING:  # It imports torch, which the page of an unfinished run does not need.
    from bladenet.report.turbines import MachineReport

MAX_BARS = 60
GAP_STEPS = 12  # A line breaks where this many rows are missing.
OUTLIER_FRACTION = 0.001  # This fraction of outliers does not extend an axis.


def plot_learning_curve(rounds: Sequence[RoundRecord]) -> Plot | None:
    """Plot the validators' scores over `rounds`; None if the defence records no scores."""
    aggregated_scores = {
        n: round_record.get_median_scores([UpdateStatus.AGGREGATED])
        for n, round_record in enumerate(rounds, start=1)
    }
    aggregated_scores = {height: scores for height, scores in aggregated_scores.items() if scores}
    if not aggregated_scores:
        return None
    lows, medians, highs = np.transpose(
        [np.percentile(s, (0, 50, 100)) for s in aggregated_scores.values()]
    )
    rejected = [
        (n, s)
        for n, round_record in enumerate(rounds, 1)
        for s in round_record.get_median_scores([UpdateStatus.REJECTED])
    ]
    rejected_in, rejected_scores = np.reshape(rejected, (-1, 2)).T
    lowest = min(lows.min(), rejected_scores.min(initial=0.9))
    x, y = _build_round_axis(len(rounds)), build_number_axis(100 * lowest, 100, "Score, %")
    layers = {
        "range": plots.draw_band(x, y, [*aggregated_scores], 100 * lows, 100 * highs),
        "score": plots.draw_line(x, y, [*aggregated_scores], 100 * medians),
        "refused": plots.draw_dots(x, y, rejected_in, 100 * rejected_scores),
    }
    return Plot(x, y, layers)


def plot_votes(rounds: Sequence[RoundRecord]) -> Plot:
    """Plot the yes and no votes of `rounds`. Beyond `MAX_BARS` rounds, each bar is a mean."""
    starts = np.arange(0, len(rounds), -(-len(rounds) // MAX_BARS))
    edges = np.append(starts, len(rounds))
    vote_counts = np.array(
        [(round_record.yes_votes, round_record.no_votes) for round_record in rounds]
    )
    yes, no = np.add.reduceat(vote_counts, starts).T / np.diff(edges)
    x = _build_round_axis(len(rounds))
    y = build_number_axis(0, max((yes + no).max(), 1), "Votes in a round", integer_ticks=True)
    layers = {
        "yes": plots.draw_bars(x, y, edges + 0.5, 0 * yes, yes),
        "no": plots.draw_bars(x, y, edges + 0.5, yes, yes + no),
    }
    return Plot(x, y, layers)


def plot_timeline(machine: MachineReport) -> Plot:
    """Plot the power of `machine`, or else the model's probability, with alarms and labels."""
    prediction, record = machine.prediction, machine.prediction.record
    xs, step = record.seconds, machine.step_seconds
    if record.has_timestamps:
        x = plots.build_time_axis(xs[0], xs[-1] + step)
    else:
        xs, step = np.arange(len(record), dtype=np.float64), 1
        x = build_number_axis(0, len(record), "Row", integer_ticks=True)
    if prediction.expected_kw is None:
        y = build_number_axis(0, 100, "Probability, %")
        lines = {"actual": 100 * prediction.probability}
    else:
        power = record.get_channel("power")
        y = _build_reading_axis(np.append(power, prediction.expected_kw), _get_power_title(record))
        lines = {"usual": prediction.expected_kw, "actual": power}
    layers = {
        "unknown": plots.draw_spans(
            x, xs[prediction.unknown], step, CANVAS_SIZE - CANVAS_SIZE // 25, CANVAS_SIZE
        )
    }
    layers["alarm"] = plots.draw_spans(x, xs[prediction.alarm], step)
    layers |= {
        style: plots.draw_line(x, y, xs, ys, GAP_STEPS * step) for style, ys in lines.items()
    }
    layers["label"] = plots.draw_spans(x, xs[record.labels == 1], step, 0, CANVAS_SIZE // 25)
    return Plot(x, y, layers)


def plot_power_curve(machine: MachineReport) -> Plot | None:
    """Plot the power of `machine` over wind speed; None if it has no power curve."""
    prediction, record = machine.prediction, machine.prediction.record
    if prediction.power_curve is None:
        return None
    wind, power = record.get_channel("wind_speed"), record.get_channel("power")
    x = _build_reading_axis(wind, "Wind speed, m/s")
    y = _build_reading_axis(power, _get_power_title(record))
    layers = {
        "quiet": plots.draw_dots(x, y, wind[~prediction.alarm], power[~prediction.alarm]),
        "alarmed": plots.draw_dots(x, y, wind[prediction.alarm], power[prediction.alarm]),
        "curve": plots.draw_line(
            x, y, prediction.power_curve.wind_ms, prediction.power_curve.usual
        ),
    }
    return Plot(x, y, layers)


def _get_power_title(record: SensorRecord) -> str:
    return "Power, kW" if record.has_power_in_kw else "Power"


def _build_round_axis(round_count: int) -> Axis:
    return build_number_axis(0.5, round_count + 0.5, "Round", integer_ticks=True)


def _build_reading_axis(values: NDArray[np.float32], title: str) -> Axis:
    known = values[np.isfinite(values)]
    highest = float(np.quantile(known, 1 - OUTLIER_FRACTION)) if len(known) else 0
    return build_number_axis(0, max(1.08 * highest, 1), title, integer_ticks=True)
