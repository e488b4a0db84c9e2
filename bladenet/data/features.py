"""Normalizes a record's channels into model inputs that are comparable across machines.

A calibration is fitted without labels, and only on the rows passed to it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from bladenet.data.channels import CHANNELS, CORE_CHANNELS
from bladenet.data.records import SensorRecord
from bladenet.data.windows import RowIndices, find_segment_starts
from bladenet.errors import BadInput

# A curve is of the first channel that has readings. The generator turns in step with the rotor.
CURVE_CHANNELS = (("power",), ("rotor_speed", "generator_speed"), ("pitch_angle",))
WIND_BIN_MS = 0.5
MAX_BINS = 1000
MIN_BIN_ROWS = 5
INPUT_LIMIT = 6.0  # In spreads. One wild reading must not swamp a batch's statistics.
AMBIENT_SCALE_C = 4.0
MEMORY_ROWS = 64
MIN_INDEPENDENT_READINGS = 30  # Independent ones. With fewer, a channel has not shown its range.
MAX_CORRELATION = 0.9999


@dataclass(frozen=True)
class WindCurve:
    """A channel's median (`usual`) and spread per wind speed bin. Empty without readings."""

    wind_ms: list[float]
    usual: list[float]
    spread: list[float]

    def interpolate_median(self, wind_ms: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return the channel's median at each of `wind_ms`."""
        return self._interpolate_points(self.usual, wind_ms)

    def interpolate_spread(self, wind_ms: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return the channel's spread at each of `wind_ms`."""
        return self._interpolate_points(self.spread, wind_ms)

    def calculate_residuals(
        self, wind_ms: NDArray[np.float32], values: NDArray[np.float32]
    ) -> NDArray[np.float64]:
        """Return the deviations of `values` from the median at `wind_ms`, in spreads."""
        return np.asarray(
            (values - self.interpolate_median(wind_ms)) / self.interpolate_spread(wind_ms)
        )

    def _interpolate_points(
        self, points: list[float], wind_ms: NDArray[np.float32]
    ) -> NDArray[np.float64]:
        return np.interp(wind_ms, self.wind_ms, points) if points else np.full(len(wind_ms), np.nan)


@dataclass(frozen=True)
class BaselineCurve(WindCurve):
    """Ice-free power over density-corrected wind. Above `verified_ms`, it may rest on iced rows."""

    verified_ms: float

    @property
    def rated_power(self) -> float:
        """The highest power of the curve."""
        return max(self.usual, default=0.0)

    @property
    def is_verified(self) -> bool:
        """Whether the curve is free of ice in any wind."""
        return self.verified_ms >= CHANNELS["wind_speed"].high


@dataclass(frozen=True)
class Scaling:
    """The centre and scale that standardize each channel."""

    centres: list[float]
    scales: list[float | None]  # None for a channel that was blank throughout, and so stays blank.

    def iter_scaled_channels(self, record: SensorRecord) -> Iterator[NDArray[np.float64]]:
        """Yield the standardized channels of `record` one at a time, to limit memory use."""
        for column, centre, scale in zip(record.values.T, self.centres, self.scales, strict=True):
            yield (column - np.float64(centre)) / (scale or np.nan)


@dataclass(frozen=True)
class TurbineCalibration(Scaling):
    """A turbine's channel scaling, and its power, speed and pitch curves over wind speed."""

    curves: dict[str, WindCurve]
    baseline: BaselineCurve | None = None  # None in format 1, and for values without units.

    def build_inputs(self, record: SensorRecord) -> NDArray[np.float32]:
        """Return the scaled channels of `record`, then one residual per curve, with NaN left to
        impute.
        """
        residuals = (
            np.arcsinh(
                curve.calculate_residuals(
                    record.get_channel("wind_speed"), record.get_channel(name)
                )
            )
            for name, curve in self.curves.items()
        )
        inputs = np.empty((len(record), len(self.centres) + len(self.curves)), np.float32)
        for column_index, column in enumerate(chain(self.iter_scaled_channels(record), residuals)):
            inputs[:, column_index] = _clip_inputs(column)
        return inputs


@dataclass(frozen=True)
class SeriesCalibration(Scaling):
    """A generic series' channel scaling, and the length of its moving average."""

    memory_rows: int

    def build_inputs(self, record: SensorRecord) -> NDArray[np.float32]:
        """Return the scaled channels of `record`, then their moving averages over `memory_rows`.

        The averages give the model context from before its window.
        """
        channel_count = len(self.centres)
        ends = np.arange(1, len(record) + 1)
        # Rows from before a gap count as the centre, and so do blanks.
        starts = np.maximum(ends - self.memory_rows, find_segment_starts(record.seconds))
        inputs = np.empty((len(record), 2 * channel_count), np.float32)
        for column_index, column in enumerate(self.iter_scaled_channels(record)):
            inputs[:, column_index] = current_values = np.nan_to_num(
                _clip_inputs(np.arcsinh(column)), copy=False
            )
            sums = np.cumsum(np.pad(current_values, (1, 0)), dtype=np.float64)
            inputs[:, channel_count + column_index] = (sums[1:] - sums[starts]) / self.memory_rows
        return inputs


Calibration = TurbineCalibration | SeriesCalibration


def calibrate_series(record: SensorRecord) -> SeriesCalibration:
    """Fit a scaling on `record`.

    A strongly autocorrelated channel gets a wider scale, since these rows underestimate its range.
    """
    centres: list[float] = []
    scales: list[float | None] = []
    for name in record.channels:
        column = _get_finite_or_zero(record.get_channel(name))
        spread = float(column.std())
        step_variance = np.square(np.diff(column)).sum() / len(column)
        correlation = np.clip(1 - step_variance / (2 * spread**2 or 1), 0, MAX_CORRELATION)
        # The effective sample size of a first-order autoregressive series.
        effective_count = len(column) * float((1 - correlation) / (1 + correlation))
        centres.append(float(column.mean()))
        scale = spread * max(1, MIN_INDEPENDENT_READINGS / effective_count) or 1.0
        scales.append(scale if has_readings(record, name) else None)
    return SeriesCalibration(centres, scales, MEMORY_ROWS)


def require_core_channels(record: SensorRecord) -> None:
    """Raise `BadInput` unless `record` has every channel of `CORE_CHANNELS`."""
    for name in CORE_CHANNELS:
        if name not in record.channels:
            raise BadInput(
                f"'{record.name}' has no column '{name}', which --task icing needs; "
                "for other sensors use --task series"
            )


def calibrate_turbine(record: SensorRecord) -> TurbineCalibration:
    """Fit the scaling and wind curves of the turbine in `record`."""
    require_core_channels(record)
    centres: list[float] = []
    scales: list[float | None] = []
    has_values = {}
    for name, column in zip(record.channels, record.values.T, strict=True):
        known = _get_finite_values(column)
        has_values[name], (centre, scale) = bool(len(known)), _calculate_mean_and_std(known)
        if name == "ambient_temp":  # Water freezes alike on every farm, so this keeps its zero.
            centre, scale = 0.0, AMBIENT_SCALE_C
        centres.append(centre)
        scales.append((scale or 1.0) if has_values[name] else None)
    curves = {}
    for choices in CURVE_CHANNELS:
        if present := [name for name in choices if name in record.channels]:
            name = max(present, key=has_values.__getitem__)
            curves[name] = fit_curve(record, name)
    return TurbineCalibration(centres, scales, curves)


def has_readings(record: SensorRecord, channel: str) -> bool:
    """Return whether `channel` has any finite value in `record`."""
    return bool(np.isfinite(record.get_channel(channel)).any())


def fit_curve(record: SensorRecord, channel: str) -> WindCurve:
    """Fit `channel` over wind speed by quartiles, which resist stops, curtailment and ice."""
    return fit_binned_curve(record.get_channel("wind_speed"), record.get_channel(channel))


def fit_binned_curve(
    wind_ms: NDArray[np.float32], values: NDArray[np.float32], min_bin_rows: int = MIN_BIN_ROWS
) -> WindCurve:
    """Return the median and interquartile range of `values` per bin of at least `min_bin_rows`."""
    mean, spread = _calculate_mean_and_std(_get_finite_values(values))
    # Where a channel sits at its limit, as at rated power, the quartiles coincide.
    min_spread = 0.01 * spread or 1.0
    known = np.isfinite(wind_ms) & np.isfinite(values)
    wind_ms, values = wind_ms[known].astype(np.float64), values[known]
    bins = (np.rint(wind_ms / WIND_BIN_MS).clip(-MAX_BINS, MAX_BINS) + MAX_BINS).astype(np.int16)
    counts = np.bincount(bins)
    filled_bins = np.flatnonzero(counts >= min_bin_rows)
    if not len(filled_bins):
        return WindCurve([0.0], [mean], [min_spread]) if len(bins) else WindCurve([], [], [])
    ends, counts = counts.cumsum()[filled_bins], counts[filled_bins]
    values = values.take(np.argsort(bins, kind="stable"))
    for start, end in zip((ends - counts).tolist(), ends.tolist(), strict=True):
        values[start:end].sort()
    low, medians, high = _calculate_quartiles(values, ends - counts, counts)
    mean_winds = np.bincount(bins, wind_ms)[filled_bins] / counts
    return WindCurve(mean_winds.tolist(), medians.tolist(), (high - low + min_spread).tolist())


def _calculate_quartiles(
    values: NDArray[np.float32], starts: RowIndices, counts: RowIndices
) -> NDArray[np.float64]:
    """Return the quartiles of each sorted run. `np.percentile` per run is slower than inference."""
    parts, whole = np.modf(np.outer([0.25, 0.5, 0.75], counts - 1))
    below = starts + whole.astype(np.intp)
    low, high = values[below], values[below + 1]
    rise = high - low
    return np.asarray(np.where(parts < 0.5, low + rise * parts, high - rise * (1 - parts)))


def _clip_inputs(column: NDArray[np.float64]) -> NDArray[np.float32]:
    return np.clip(column, -INPUT_LIMIT, INPUT_LIMIT).astype(np.float32)


def _get_finite_or_zero(column: NDArray[np.float32]) -> NDArray[np.float64]:
    return known if len(known := _get_finite_values(column)) else np.zeros(1)


def _get_finite_values(column: NDArray[np.float32]) -> NDArray[np.float64]:
    wide = column.astype(np.float64)
    return wide if (finite := np.isfinite(wide)).all() else wide[finite]


def _calculate_mean_and_std(known: NDArray[np.float64]) -> tuple[float, float]:
    """Equal to `mean` and `std`, in half the time. A long record is recalibrated many times."""
    count = len(known) or 1
    mean = float(known.sum()) / count
    return mean, math.sqrt(np.square(known - mean).sum() / count)
