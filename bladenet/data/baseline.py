"""A turbine's ice-free power curve by IEA Wind Task 19, and the rows that are fit to calibrate on.

Records that are passed here must have NaN for faulty readings.
"""

from dataclasses import replace

import numpy as np

from bladenet.data.channels import CHANNELS, CORE_CHANNELS
from bladenet.data.features import (
    WIND_BIN_MS,
    BaselineCurve,
    TurbineCalibration,
    WindCurve,
    calibrate_turbine,
    fit_binned_curve,
    require_core_channels,
)
from bladenet.data.records import SECONDS_PER_DAY, SensorRecord
from bladenet.data.sensor_faults import (
    MIN_PRODUCING_FRACTION,
    ROW_STEP_SECONDS,
    Mask,
    check_sensors,
)
from bladenet.data.task19 import MIN_BIN_ROWS, WARM_C, correct_wind_speed
from bladenet.data.windows import estimate_step

MAX_WIND_MS = CHANNELS["wind_speed"].high
STARTING_WIND_MS = 4.5  # A turbine that does not produce in more wind than this is stopped.
CALM_MS = 2.5  # No turbine reaches `MIN_USABLE_POWER_FRACTION` in less wind.
STORM_MS = 40  # No turbine produces in more.
MIN_USABLE_POWER_FRACTION = 0.1  # Of rated power. In less wind, ice does not show in the power.
PARTIAL_LOAD_MS = (6, 11)
# Cold rows are accepted as ice-free if they span this many days and the whole partial load, with an
# interquartile range below this fraction of their median power. Ice comes and goes, and widens it.
MIN_COLD_DAYS = 13
MAX_COLD_SCATTER = 0.25
MIN_COLD_YIELD = 0.9  # Of the warm rows' power, in the wind bins that have both.
MIN_POWER_RANGE = 3  # The ratio of a curve's maximum to its minimum. A flat one is a stop's noise.
# In spreads below the baseline: the mean over `DEFICIT_WINDOW_ROWS` rows, and one row alone.
DEFICIT_WINDOW_ROWS = 7
WINDOW_DEFICIT = 0.8
ROW_DEFICIT = 2.0
# Up to this fraction of low rows stays: it is the tail of a healthy turbine's scatter by Task 19's
# 10th percentile, and lies outside the quartiles on which the curves rest.
MAX_LOW_FRACTION = 0.1
MIN_REFERENCE_ROWS = 36


def count_day_rows(record: SensorRecord) -> int:
    """Return the rows per day of `record`. A coarser step needs as many as ten-minute rows."""
    step_seconds = estimate_step(record.seconds) if record.has_timestamps else 0
    return round(SECONDS_PER_DAY / min(step_seconds or ROW_STEP_SECONDS, ROW_STEP_SECONDS))


def is_scaled(record: SensorRecord) -> bool:
    """Return whether the values of `record` have no physical units, so no limit applies."""
    return not record.has_power_in_kw and bool(
        (record.get_channel("wind_speed") < CHANNELS["wind_speed"].low).any()
    )


def fit_baseline(record: SensorRecord, day_count: float) -> BaselineCurve:
    """Fit power over density-corrected wind to the producing rows of `record`.

    Each wind bin uses warm rows if it has enough, and otherwise cold rows that do not look iced.
    `day_count` is the days' worth of rows that `record` is a sample of.
    """
    wind_ms, power, ambient = (record.get_channel(name) for name in CORE_CHANNELS)
    wind_ms = correct_wind_speed(wind_ms, ambient)
    is_known = np.isfinite(wind_ms) & np.isfinite(power)
    rated_power = float(np.percentile(power[is_known], 99)) if is_known.any() else 0
    is_valid = is_known & (power > max(MIN_PRODUCING_FRACTION * rated_power, 0))
    is_valid &= (wind_ms > CALM_MS) & (wind_ms < STORM_MS)
    wind_ms, power, is_warm = wind_ms[is_valid], power[is_valid], ambient[is_valid] > WARM_C
    overall = fit_binned_curve(wind_ms, power)
    warm = fit_binned_curve(wind_ms[is_warm], power[is_warm], MIN_BIN_ROWS)
    if len(warm.wind_ms) < 2:
        warm = WindCurve([], [], [])
    is_retained = is_warm | (overall.calculate_residuals(wind_ms, power) > -1)
    trimmed = fit_binned_curve(wind_ms[is_retained], power[is_retained])
    points = {
        round(point[0] / WIND_BIN_MS): point
        for curve in (trimmed, warm)
        for point in zip(curve.wind_ms, curve.usual, curve.spread, strict=True)
    }
    winds, medians, spread = np.reshape(sorted(points.values()), (-1, 3)).T
    if len(medians):
        # Curtailment can fill a sparse bin, but power does not fall as the wind rises.
        neighbours = np.lib.stride_tricks.sliding_window_view(np.pad(medians, 1, "edge"), 3)
        medians = np.maximum.accumulate(np.median(neighbours, axis=1))
    verified_ms = max(warm.wind_ms, default=-1) + 2 * WIND_BIN_MS
    if verified_ms > PARTIAL_LOAD_MS[1] + 2 or (
        day_count >= MIN_COLD_DAYS and _is_ice_free(overall, warm)
    ):
        verified_ms = MAX_WIND_MS
    if not len(medians) or medians.max() < MIN_POWER_RANGE * medians.min():
        verified_ms = 0
    return BaselineCurve(winds.tolist(), medians.tolist(), spread.tolist(), verified_ms)


def find_implausible_rows(record: SensorRecord, baseline: BaselineCurve) -> Mask:
    """Mark the rows of `record` with far more power than `baseline` allows in their wind."""
    wind_ms, power = record.get_channel("wind_speed"), record.get_channel("power")
    is_producing = power > MIN_USABLE_POWER_FRACTION * baseline.rated_power
    # The margin covers gusts, air density and an anemometer's drift.
    gust_ms = 1.2 * wind_ms.clip(0, MAX_WIND_MS) + 1.5
    max_power = (
        1.25 * baseline.interpolate_median(gust_ms)
        + MIN_USABLE_POWER_FRACTION * baseline.rated_power
    )
    is_covered = gust_ms < min(baseline.verified_ms, max(baseline.wind_ms, default=0))
    is_covered |= baseline.is_verified and baseline.wind_ms[-1] > PARTIAL_LOAD_MS[1] + 2
    is_impossible = (wind_ms < CALM_MS / 2) | (wind_ms > STORM_MS)
    return np.asarray(
        is_producing
        & ((is_impossible & (baseline.verified_ms > 0)) | (is_covered & (power > max_power)))
    )


def select_reference_rows(record: SensorRecord, baseline: BaselineCurve) -> SensorRecord:
    """Return `record` without stops, faulty rows, and cold rows that `baseline` shows as iced."""
    wind_ms, power, ambient = (record.get_channel(name) for name in CORE_CHANNELS)
    if not baseline.wind_ms or not len(record):
        return record[:0]
    is_producing = power > MIN_PRODUCING_FRACTION * baseline.rated_power
    is_idle = (power <= MIN_PRODUCING_FRACTION * baseline.rated_power) & (
        wind_ms < STARTING_WIND_MS
    )
    is_valid = is_producing & np.isfinite(wind_ms) & ~find_implausible_rows(record, baseline)
    residuals = baseline.calculate_residuals(correct_wind_speed(wind_ms, ambient), power)
    residuals = np.where(is_valid, residuals.clip(-2 * ROW_DEFICIT, ROW_DEFICIT), 0)
    sums = np.convolve(residuals, np.ones(DEFICIT_WINDOW_ROWS))[DEFICIT_WINDOW_ROWS // 2 :][
        : len(record)
    ]
    is_low = (sums < -WINDOW_DEFICIT * DEFICIT_WINDOW_ROWS) | (residuals < -ROW_DEFICIT)
    is_iced = is_valid & is_low & ~(ambient > WARM_C)
    if is_iced.sum() > MAX_LOW_FRACTION * is_valid.sum():
        is_valid &= ~is_iced
    return record[np.flatnonzero(is_idle | is_valid)]


def calibrate_ice_free(record: SensorRecord) -> TurbineCalibration:
    """Return the calibration and baseline of the reference rows of a raw `record`."""
    require_core_channels(record)
    if is_scaled(record):
        return calibrate_turbine(record)
    record = check_sensors(record).mask_faults(record)
    baseline = fit_baseline(record, len(record) / count_day_rows(record))
    reference = select_reference_rows(record, baseline)
    if len(reference) < MIN_REFERENCE_ROWS:  # The inputs still need a scale.
        reference, baseline = record, replace(baseline, verified_ms=0)
    return replace(calibrate_turbine(reference), baseline=baseline)


def _is_ice_free(curve: WindCurve, warm: WindCurve) -> bool:
    """Return whether `curve`, which includes cold rows, is narrow and agrees with `warm`."""
    low_ms, high_ms = PARTIAL_LOAD_MS
    if not curve.wind_ms or curve.wind_ms[0] > low_ms or curve.wind_ms[-1] < high_ms:
        return False
    winds = np.arange(low_ms, high_ms, WIND_BIN_MS, dtype=np.float32)
    scatter = np.median(curve.interpolate_spread(winds) / curve.interpolate_median(winds))
    cold_yield = curve.interpolate_median(np.array(warm.wind_ms, np.float32)).sum()
    return bool(scatter < MAX_COLD_SCATTER and cold_yield >= MIN_COLD_YIELD * sum(warm.usual))
