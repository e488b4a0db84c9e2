"""Detects blank, stuck and implausible readings per channel, from each row and earlier ones only.

Limits adapt to each channel's own history, so a coarse or forward-filled signal is not stuck, and
one that is logged hourly is not blank.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from bladenet.data.channels import CORE_CHANNELS, ESSENTIAL_CHANNELS
from bladenet.data.records import SECONDS_PER_DAY, SensorRecord
from bladenet.data.windows import estimate_step

Mask = NDArray[np.bool_]

ROW_STEP_SECONDS = 600  # The row counts below are for this step, and grow for a finer one.
MIN_PRODUCING_FRACTION = 0.01  # Fraction of rated power.
# A channel is stuck after this many times its mean count of equal readings in sequence.
STUCK_FACTORS = {"wind_speed": 9, "power": 9, "ambient_temp": 24}
DEFAULT_STUCK_FACTOR = 72
SUSPECT_FACTOR = 2  # From this factor on, the channel may later be classed as stuck.
MAX_RUN_LENGTH = 12  # Cap on each run in that mean, so that one fault does not hide the next.
# A channel is blank after this many times its mean interval between readings.
BLANK_FACTOR = 6
ESSENTIAL_BLANK_FACTOR = 0.5
# Controllers hold these constant over part of the power range.
REGULATED_CHANNELS = ("pitch_angle", "rotor_speed", "generator_speed", "reactive_power")
RATED_FRACTION = 0.95  # Of the maximum so far. Constant power above this is the rated power.
MAX_TEMPERATURE_JUMP_C = 15  # Within an hour.
JUMP_TIMEOUT_SECONDS = SECONDS_PER_DAY  # The level after a jump is then accepted.


class Fault(IntEnum):
    """The condition of one reading."""

    NONE = 0
    BLANK = 1
    STUCK = 2
    IMPLAUSIBLE = 3


@dataclass(frozen=True)
class SensorChecks:
    """Arrays of shape (row, channel).

    `faults` holds a `Fault`. `repeated` marks readings that equal the previous one, and `suspect`
    those that have repeated more often than is typical for their channel.
    """

    faults: NDArray[np.uint8]
    repeated: Mask
    suspect: Mask

    def mask_faults(self, record: SensorRecord) -> SensorRecord:
        """Return `record` with NaN for each stuck or implausible reading."""
        is_wrong = self.faults > Fault.BLANK
        if not is_wrong.any():
            return record
        return replace(record, values=np.where(is_wrong, np.float32(np.nan), record.values))


def check_sensors(record: SensorRecord, is_turbine: bool = True) -> SensorChecks:
    """Check every channel of `record`. Unless `is_turbine`, channel names have no meaning."""
    shape = record.values.shape
    checks = SensorChecks(*(np.zeros(shape, dtype, order="F") for dtype in (np.uint8, bool, bool)))
    seconds = get_elapsed_seconds(record)
    row_scale = (
        max(ROW_STEP_SECONDS / (estimate_step(seconds) or ROW_STEP_SECONDS), 1) if is_turbine else 1
    )
    for index, name in enumerate(record.channels):
        column, faults = np.ascontiguousarray(record.values[:, index]), checks.faults[:, index]
        rows = np.flatnonzero(np.isfinite(column))
        if len(rows) < len(column):
            is_essential = name in ESSENTIAL_CHANNELS or not is_turbine
            factor = ESSENTIAL_BLANK_FACTOR if is_essential else BLANK_FACTOR * row_scale
            faults[_find_blanks(column, factor, is_turbine and name in CORE_CHANNELS)] = Fault.BLANK
        is_new = np.diff(column[rows], prepend=np.nan) != 0
        weights = _get_repeat_weights(record, name)[rows] if is_turbine else np.ones(len(rows))
        run_lengths, mean_lengths = _measure_runs(is_new, weights)
        stuck_factor = STUCK_FACTORS.get(name if is_turbine else "", DEFAULT_STUCK_FACTOR)
        is_stuck = run_lengths > stuck_factor * row_scale * mean_lengths
        if not (is_turbine and name in CORE_CHANNELS):
            # A signal that has rarely changed is a flag or a set point.
            is_stuck &= (mean_lengths < MAX_RUN_LENGTH / 2) & (is_new.cumsum() > MAX_RUN_LENGTH)
        faults[rows[is_stuck]] = Fault.STUCK
        checks.repeated[rows, index] = ~is_new
        checks.suspect[rows, index] = run_lengths > SUSPECT_FACTOR * mean_lengths
        if is_turbine and name == "ambient_temp":
            faults[rows[_find_temperature_jumps(seconds[rows], column[rows])]] = Fault.IMPLAUSIBLE
    return checks


def get_elapsed_seconds(record: SensorRecord) -> NDArray[np.float64]:
    """Return the times of `record`, or multiples of `ROW_STEP_SECONDS` if it has no timestamps."""
    return (
        record.seconds
        if record.has_timestamps
        else ROW_STEP_SECONDS * np.arange(len(record), dtype=np.float64)
    )


def find_last_rows(marked: Mask) -> NDArray[np.intp]:
    """Return for each row the index of the latest `marked` row up to it, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))


def _find_blanks(column: NDArray[np.float32], factor: float, is_required: bool) -> Mask:
    """Before its first reading, a channel is only absent, unless it `is_required`."""
    is_known = np.isfinite(column)
    last_rows = find_last_rows(is_known)
    mean_intervals = (last_rows - is_known.argmax() + 1) / np.maximum(is_known.cumsum(), 1)
    is_overdue = np.arange(len(column)) - last_rows > factor * mean_intervals
    return np.where(last_rows < 0, is_required, is_overdue)


def _get_repeat_weights(record: SensorRecord, channel: str) -> NDArray[np.float64]:
    """Return how much a repeated reading of `channel` counts: 0 where a constant is normal."""
    if channel in ("wind_speed", "ambient_temp"):
        return np.ones(len(record))
    power = record.get_channel("power")
    rated_power = np.fmax.accumulate(power)
    is_producing = power > MIN_PRODUCING_FRACTION * rated_power
    if channel == "power":
        return (is_producing & (power < RATED_FRACTION * rated_power)).astype(np.float64)
    if channel in REGULATED_CHANNELS:
        # The fraction of the power range that the turbine has covered, and each start and stop.
        power_changes = np.abs(np.diff(power, prepend=np.nan)) / np.fmax(rated_power, 1e-6)
        starts = np.diff(is_producing, prepend=False)
        return np.asarray(np.nan_to_num(power_changes).clip(0, 1) + MAX_RUN_LENGTH * starts)
    return is_producing.astype(np.float64)


def _measure_runs(
    is_new: Mask, weights: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each reading's weighted position in its run, and the mean length of earlier runs."""
    starts, run_indices, totals = np.flatnonzero(is_new), is_new.cumsum() - 1, weights.cumsum()
    lengths = np.diff(starts, prepend=-1).clip(max=MAX_RUN_LENGTH)
    mean_lengths = lengths.cumsum() / np.arange(1, len(starts) + 1)
    return 1 + totals - totals[starts][run_indices], mean_lengths[run_indices]


def _find_temperature_jumps(seconds: NDArray[np.float64], readings: NDArray[np.float32]) -> Mask:
    """Mark the readings from an impossible jump until they return, or until the timeout."""
    jumps = (np.abs(np.diff(readings)) > MAX_TEMPERATURE_JUMP_C) & (np.diff(seconds) <= 3600)
    is_implausible, end = np.zeros(len(readings), bool), -1
    for start in (np.flatnonzero(jumps) + 1).tolist():
        if start > end:
            end = int(np.searchsorted(seconds, seconds[start] + JUMP_TIMEOUT_SECONDS))
            offsets = np.abs(readings[start:end] - readings[start - 1])
            has_returned = offsets < MAX_TEMPERATURE_JUMP_C / 2
            end = start + int(has_returned.argmax()) if has_returned.any() else end
            is_implausible[start:end] = True
    return is_implausible
