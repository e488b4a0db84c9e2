"""The icing rule of IEA Wind Task 19: weak labels for an owner who has none, and a baseline.

A turbine counts as iced once its power has stayed under the 10th percentile of its warm-weather
curve for 30 minutes, near or below freezing, and until it has stayed above for as long.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bladenet.data.channels import CHANNELS, CORE_CHANNELS, ESSENTIAL_CHANNELS
from bladenet.data.conforming import select_channels
from bladenet.data.records import UNLABELLED, SensorRecord
from bladenet.data.sensor_faults import MIN_PRODUCING_FRACTION, check_sensors, get_elapsed_seconds
from bladenet.errors import BadInput

WEAK_LABELS_DESCRIPTION = "weak labels by the rule of IEA Wind Task 19"
WARM_C = 3.0
FREEZING_C = 1.0
PERCENTILE = 10
STEP_SECONDS = 600
MIN_DURATION_SECONDS = 1800
WIND_BIN_MS = 0.5
MIN_BIN_ROWS = 12  # Two hours of ten-minute rows. Fewer give no 10th percentile worth the name.
STANDARD_C = 15.0
ZERO_CELSIUS_K = 273.15


@dataclass(frozen=True)
class WarmCurve:
    """The power that the running turbine exceeds nine times in ten, in warm weather."""

    wind_ms: NDArray[np.float64]
    low_power: NDArray[np.float64]


def correct_wind_speed(
    wind_ms: NDArray[np.float32], ambient_c: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the wind speed with the same power at `STANDARD_C` as `wind_ms` has at `ambient_c`.

    Elevation scales all of a site's speeds alike, so it cancels. A blank temperature has no effect.
    """
    limits = CHANNELS["ambient_temp"]
    kelvin = np.nan_to_num(ambient_c, nan=STANDARD_C).clip(limits.low, limits.high) + ZERO_CELSIUS_K
    return np.asarray(wind_ms * np.cbrt((STANDARD_C + ZERO_CELSIUS_K) / kelvin), np.float32)


def fit_warm_curve(record: SensorRecord) -> WarmCurve | None:
    """Fit the low-percentile power curve of `record`; return None if it has too few warm rows."""
    wind, power, ambient = _get_core_signals(record)
    warm = (ambient > WARM_C) & np.isfinite(wind) & np.isfinite(power)
    if not warm.any():
        return None
    # The method leaves out stops by their status code. Lacking one, they are told by their power.
    warm &= power > MIN_PRODUCING_FRACTION * np.nanpercentile(power, 99)
    wind, power = wind[warm], power[warm]
    bins = np.round(wind / WIND_BIN_MS)
    bin_ids, counts = np.unique(bins, return_counts=True)
    points = [
        (wind[bins == bin_id].mean(), np.percentile(power[bins == bin_id], PERCENTILE))
        for bin_id in bin_ids[counts >= MIN_BIN_ROWS]
    ]
    return WarmCurve(*np.array(points, np.float64).T) if len(points) > 1 else None


def detect_task19_alarms(
    record: SensorRecord, reference: SensorRecord | None = None
) -> NDArray[np.bool_]:
    """Apply the rule causally: a row's alarm depends on earlier rows and the curve of `reference`.

    If `reference`, by default `record`, has too few warm rows, no alarm is raised.
    """
    curve = fit_warm_curve(record if reference is None else reference)
    return (
        np.zeros(len(record), bool)
        if curve is None
        else _detect_icing(record, curve, look_ahead=False)
    )


def derive_task19_labels(record: SensorRecord) -> NDArray[np.int8]:
    """Label `record` with look-ahead, so that an event includes the 30 minutes that confirm it."""
    curve = fit_warm_curve(record)
    if curve is None:
        raise BadInput(
            f"'{record.name}' has too few rows of production above {WARM_C:g} °C for the power "
            "curve that weak labels need; add warmer months"
        )
    known = np.isfinite(np.stack(_get_core_signals(record))).all(axis=0)
    return np.where(known, _detect_icing(record, curve, look_ahead=True), UNLABELLED).astype(
        np.int8
    )


def _get_core_signals(record: SensorRecord) -> list[NDArray[np.float32]]:
    """Return density-corrected wind, power and temperature, with NaN for stuck wind or power."""
    for name in CORE_CHANNELS:
        if name not in record.channels:
            raise BadInput(f"'{record.name}' has no channel '{name}', which the Task 19 rule needs")
    essential = select_channels(record, ESSENTIAL_CHANNELS)
    wind, power = check_sensors(essential).mask_faults(essential).values.T
    ambient = record.get_channel("ambient_temp")
    return [correct_wind_speed(wind, ambient), power, ambient]


def _detect_icing(record: SensorRecord, curve: WarmCurve, look_ahead: bool) -> NDArray[np.bool_]:
    if len(record) < 2:
        return np.zeros(len(record), bool)
    wind, power, ambient = _get_core_signals(record)
    low = power < np.interp(wind, curve.wind_ms, curve.low_power, left=-np.inf)
    seconds = get_elapsed_seconds(record)
    intervals = np.diff(seconds)
    step = float(np.median(intervals))
    after_gap = np.concatenate([[True], intervals > max(MIN_DURATION_SECONDS, 1.5 * step)])
    starts, ends = (
        _find_sustained_rows(state, seconds, step, after_gap, look_ahead)
        for state in (low & (ambient <= FREEZING_C), ~low)
    )
    rows = np.arange(len(record))
    return np.asarray(starts[np.maximum.accumulate(rows * (starts | ends | after_gap))])


def _find_sustained_rows(
    state: NDArray[np.bool_],
    seconds: NDArray[np.float64],
    step: float,
    after_gap: NDArray[np.bool_],
    look_ahead: bool,
) -> NDArray[np.bool_]:
    """Mark where `state` has held for `MIN_DURATION_SECONDS` or, with `look_ahead`, will do so."""
    changes = after_gap | np.diff(state, prepend=state[0])
    run_starts, run_index = np.flatnonzero(changes), np.cumsum(changes) - 1
    end_seconds = (
        seconds[np.append(run_starts[1:], len(state)) - 1][run_index] if look_ahead else seconds
    )
    return np.asarray(
        state & (end_seconds - seconds[run_starts][run_index] + step >= 0.99 * MIN_DURATION_SECONDS)
    )
