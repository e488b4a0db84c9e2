"""Classifies each row by whether its readings can support an alarm or a recovery."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from bladenet.data.baseline import (
    MIN_USABLE_POWER_FRACTION,
    STARTING_WIND_MS,
    find_implausible_rows,
)
from bladenet.data.channels import CORE_CHANNELS, ESSENTIAL_CHANNELS
from bladenet.data.features import BaselineCurve
from bladenet.data.records import SensorRecord
from bladenet.data.sensor_faults import (
    MIN_PRODUCING_FRACTION,
    Fault,
    Mask,
    SensorChecks,
    find_last_rows,
    get_elapsed_seconds,
)
from bladenet.data.task19 import WARM_C, correct_wind_speed
from bladenet.data.windows import GAP_STEPS, estimate_step

RECOVERY_ROWS = 3  # Task 19's 30 minutes.
NORMAL_YIELD = 0.85  # Of the baseline. Normal power is also within one spread below it.
MAX_SURPLUS_SPREADS = 3  # More power than this suggests an anemometer that reads low.
THAW_SECONDS = 3 * 3600
THAW_CHANGES = 2  # Of the reading, which show that the thermometer works.
MAX_THAW_GAP_SECONDS = 3600
MAX_TEMPERATURE_AGE_SECONDS = 6 * 3600  # Without a reading for longer, the model cannot tell ice.
MAX_POWER_FACTOR = 1.5  # Times rated power. Beyond it, the power is wrong rather than the wind.


class Reason(IntEnum):
    """Why a row is not clear. Higher codes are sensor faults; `list_reasons` names them all."""

    NONE = 0
    DETECTED = 1
    NOT_RECOVERED = 2
    STOPPED = 3
    LOW_WIND = 4
    UNCALIBRATED = 5


@dataclass(frozen=True)
class RowConditions:
    """The reason code and the masks that the debouncer needs, with one entry per row."""

    reasons: NDArray[np.uint16]  # Why the row cannot be called clear, or `Reason.NONE`.
    blind: Mask  # The model's answer rests on readings that may be wrong, and raises no alarm.
    recovered: Mask  # The machine operates normally, by fresh readings.
    repeated: Mask  # The readings are not fresh, so the row neither confirms nor ends a recovery.
    thawed: Mask

    def __getitem__(self, rows: slice) -> RowConditions:
        return RowConditions(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass(frozen=True)
class Production:
    """Each row's power against the baseline of its period. `compare_rows` fills it."""

    expected_kw: NDArray[np.float32]  # NaN where the wind or the baseline is not known.
    producing: Mask
    normal: Mask
    verified: Mask  # The baseline is known to be free of ice in this wind.

    @staticmethod
    def allocate(row_count: int) -> Production:
        """Return `row_count` rows of which nothing is known."""
        masks = (np.zeros(row_count, bool) for _ in range(3))
        return Production(np.full(row_count, np.nan, np.float32), *masks)

    def compare_rows(
        self, record: SensorRecord, rows: slice, baseline: BaselineCurve, checks: SensorChecks
    ) -> None:
        """Fill in `rows` of `record`, and add those that `baseline` rules out to `checks`."""
        part = record[rows]
        wind_ms, power, ambient = (part.get_channel(name) for name in CORE_CHANNELS)
        wind_index, power_index = map(record.channels.index, ESSENTIAL_CHANNELS)
        is_implausible = find_implausible_rows(part, baseline)
        is_power_wrong = checks.suspect[rows, power_index] & ~checks.repeated[rows, wind_index]
        is_power_wrong |= (power > MAX_POWER_FACTOR * baseline.rated_power) & (
            wind_ms > STARTING_WIND_MS
        )
        checks.faults[rows, power_index][is_implausible & is_power_wrong] = Fault.IMPLAUSIBLE
        checks.faults[rows, wind_index][is_implausible & ~is_power_wrong] = Fault.IMPLAUSIBLE
        wind_ms = correct_wind_speed(wind_ms, ambient)
        expected = np.where(
            wind_ms < min(baseline.wind_ms, default=0) - 0.5,
            0,
            baseline.interpolate_median(wind_ms),
        )
        residuals = baseline.calculate_residuals(wind_ms, power)
        self.expected_kw[rows] = np.where(is_implausible, np.nan, expected)
        self.producing[rows] = power > MIN_PRODUCING_FRACTION * baseline.rated_power
        self.verified[rows] = wind_ms < baseline.verified_ms
        self.normal[rows] = (
            (expected >= MIN_USABLE_POWER_FRACTION * baseline.rated_power)
            & (power >= NORMAL_YIELD * expected)
            & (residuals > -1)
            & (residuals < MAX_SURPLUS_SPREADS)
        )

    def compare_scaled_rows(self, record: SensorRecord) -> None:
        """Fill in the rows of a `record` without units, in which only a stop can be told."""
        power = record.get_channel("power")
        idle_power = np.fmin.accumulate(power)
        power_range = np.fmax.accumulate(power) - idle_power
        self.producing[:] = power > idle_power + MIN_PRODUCING_FRACTION * power_range
        self.normal[:] = power > idle_power + MIN_USABLE_POWER_FRACTION * power_range
        self.verified[:] = True


def list_reasons(channels: Sequence[str]) -> list[str]:
    """Return the name of each reason code for a model with these `channels`."""
    faults = (f"{channel}_{fault.name.lower()}" for channel in channels for fault in [*Fault][1:])
    return ["", *(reason.name.lower() for reason in [*Reason][1:]), *faults]


def assess_series(record: SensorRecord, checks: SensorChecks) -> RowConditions:
    """Return the conditions of a `record` of the `series` task, where every channel matters."""
    reasons = _encode_faults(checks, range(len(record.channels)))
    is_blank = np.isnan(record.values)
    reasons[is_blank.all(axis=1)] = len(Reason)  # The first channel is blank.
    repeated = np.asarray((checks.repeated | is_blank).all(axis=1))
    blind, thawed = np.asarray(is_blank.all(axis=1)), np.zeros(len(record), bool)
    return RowConditions(reasons, blind, (reasons == 0) & ~repeated, repeated, thawed)


def assess_turbine(
    record: SensorRecord, checks: SensorChecks, production: Production, needs_temperature: bool
) -> RowConditions:
    """Return the conditions of a raw `record`, from its `checks` and its `production`.

    Unless the model `needs_temperature`, a blank temperature is no fault.
    """
    *essential, ambient_index = map(record.channels.index, CORE_CHANNELS)
    is_faulty = (checks.faults[:, essential] > 0) | np.isnan(record.values[:, essential])
    is_faulty = is_faulty.any(axis=1)
    blind = is_faulty | checks.suspect[:, essential].any(axis=1)
    seconds, ambient = get_elapsed_seconds(record), record.get_channel("ambient_temp")
    if needs_temperature:
        blind |= measure_age_seconds(np.isfinite(ambient), seconds) > MAX_TEMPERATURE_AGE_SECONDS
    is_trusted = checks.faults[:, ambient_index] == Fault.NONE
    thawed = _find_thaws(seconds, np.where(is_trusted, ambient, -np.inf))
    is_windy = record.get_channel("wind_speed") >= STARTING_WIND_MS
    operating_reasons = np.select(
        [thawed, ~production.producing & is_windy, ~production.producing, ~production.verified],
        [Reason.NONE, Reason.STOPPED, Reason.LOW_WIND, Reason.UNCALIBRATED],
    )
    reasons = _encode_faults(checks, [*essential, *[ambient_index] * needs_temperature])
    reasons = np.where(reasons > 0, reasons, operating_reasons).astype(np.uint16)
    repeated = checks.repeated[:, essential].any(axis=1) & ~is_faulty
    recovered = production.normal & production.verified & ~is_faulty & ~repeated
    return RowConditions(reasons, blind, recovered, repeated, thawed)


def mark_uncalibrated(conditions: RowConditions) -> RowConditions:
    """Return `conditions` for a turbine with too few rows for the model to raise an alarm."""
    is_unexplained = (conditions.reasons == Reason.NONE) & ~conditions.thawed
    reasons = np.where(is_unexplained, Reason.UNCALIBRATED, conditions.reasons).astype(np.uint16)
    blind = np.ones(len(reasons), bool)
    return replace(conditions, reasons=reasons, blind=blind, recovered=~blind)


def measure_age_seconds(marked: Mask, seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each row's time since the latest `marked` row, which is infinite before the first."""
    return seconds - np.maximum.accumulate(np.where(marked, seconds, -np.inf))


def _encode_faults(checks: SensorChecks, channel_indices: Sequence[int]) -> NDArray[np.uint16]:
    """Return the reason code of each row's first faulty channel among `channel_indices`."""
    codes = np.zeros(len(checks.faults), np.uint16)
    for index in reversed(channel_indices):
        faults = checks.faults[:, index].astype(np.uint16)
        codes[faults > 0] = len(Reason) + (len(Fault) - 1) * index + faults[faults > 0] - 1
    return codes


def _find_thaws(seconds: NDArray[np.float64], ambient: NDArray[np.float32]) -> Mask:
    """Mark the rows after `THAW_SECONDS` of varying warm readings without a gap."""
    rows = np.flatnonzero(~np.isnan(ambient))
    if not len(rows):
        return np.zeros(len(seconds), bool)
    times, readings = seconds[rows], ambient[rows].clip(WARM_C)
    max_gap_seconds = max(MAX_THAW_GAP_SECONDS, GAP_STEPS * estimate_step(seconds))
    is_warm = readings > WARM_C
    continues = is_warm & np.roll(is_warm, 1) & (np.diff(times, prepend=-np.inf) <= max_gap_seconds)
    starts = find_last_rows(~continues)
    changes = np.cumsum(readings != np.roll(readings, 1))
    is_thawed = np.zeros(len(seconds), bool)
    is_thawed[rows] = (times - times[starts] >= THAW_SECONDS) & (
        changes - changes[starts] >= THAW_CHANGES
    )
    is_known = ~np.isnan(ambient)
    is_fresh = measure_age_seconds(is_known, seconds) <= max_gap_seconds
    return np.asarray(is_thawed[find_last_rows(is_known)] & is_fresh)
