"""A model's prediction for one machine, and the tables that `bladenet predict` writes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bladenet.alarms.debouncer import AlarmEvent
from bladenet.data.conditions import Reason, list_reasons
from bladenet.data.conforming import find_latest_steps
from bladenet.data.features import WindCurve
from bladenet.data.records import SensorRecord
from bladenet.data.sensor_faults import Fault
from bladenet.data.windows import GAP_STEPS

STATES = CLEAR, ICE, UNKNOWN = "clear", "ice", "unknown"
# Reasons that concern a turbine's feed, and so no row.
STALE, UNREADABLE = "stale_data", "unreadable_file"
STALE_AFTER_SECONDS = 2 * 3600


@dataclass(frozen=True)
class Prediction:
    """The model's output for `record`, at the model's step. Arrays have one entry per row."""

    record: SensorRecord
    probability: NDArray[np.float32]
    alarm: NDArray[np.bool_]
    reason_codes: NDArray[np.uint16]  # Indices into `list_reasons`.
    faults: NDArray[np.uint8]  # A `Fault` per row and channel.
    blind: NDArray[np.bool_]
    events: list[AlarmEvent]
    calibration: str
    opening_digest: str
    expected_kw: NDArray[np.float32] | None
    power_curve: WindCurve | None

    @property
    def unknown(self) -> NDArray[np.bool_]:
        """The rows whose state is `unknown`."""
        return np.asarray(~self.alarm & (self.reason_codes > 0))

    def get_state(self, row: int = -1) -> tuple[str, str | None]:
        """Return the state of `row`, and its reason unless that state is `clear`."""
        reason = list_reasons(self.record.channels)[self.reason_codes[row]] or None
        return ICE if self.alarm[row] else UNKNOWN if reason else CLEAR, reason

    def get_sensor_faults(self, row: int = -1) -> dict[str, str]:
        """Return the kind of fault of each channel that has one in `row`."""
        faults = zip(self.record.channels, self.faults[row].tolist(), strict=True)
        return {channel: Fault(fault).name.lower() for channel, fault in faults if fault}

    def count_sensor_faults(self) -> dict[tuple[str, str], int]:
        """Return the count of rows for each channel and kind of fault that occurs."""
        return {
            (channel, fault.name.lower()): row_count
            for channel, column in zip(self.record.channels, self.faults.T, strict=True)
            for fault in [*Fault][1:]
            if (row_count := int(np.count_nonzero(column == fault)))
        }

    def count_unknown_rows(self) -> dict[str, int]:
        """Return the count of `unknown` rows for each reason, the most frequent first."""
        names = list_reasons(self.record.channels)
        counts = np.bincount(self.reason_codes[self.unknown])
        return {names[code]: int(counts[code]) for code in np.argsort(-counts) if counts[code]}

    @property
    def lost_kwh(self) -> float | None:
        """The net energy lost in all events, or None without a power curve in kW."""
        if self.expected_kw is None or not self.record.supports_energy_estimate:
            return None
        return sum(event.net_loss_kwh or 0 for event in self.events)


@dataclass(frozen=True)
class Results:
    """`rows` has each row of the file, by turbine and time. `events` has each alarm."""

    rows: pl.DataFrame
    events: pl.DataFrame
    turbines: list[Prediction]


def is_stale(latest_seconds: float, step_seconds: float) -> bool:
    """Return whether a feed of step `step_seconds`, last seen at `latest_seconds`, is stale."""
    return time.time() - latest_seconds > max(STALE_AFTER_SECONDS, GAP_STEPS * step_seconds)


def build_results(records: Sequence[SensorRecord], predictions: Sequence[Prediction]) -> Results:
    """Combine `records` and their `predictions` into the row and event tables."""
    timed = all(record.has_timestamps for record in records)
    # As an enum, a name takes no more memory per row than a number.
    names = pl.Enum([record.name for record in records])
    rows, events = [], []
    for record, prediction in zip(records, predictions, strict=True):
        turbine = pl.lit(record.name, names).alias("turbine")
        rows.append(_build_row_table(record, prediction).with_columns(turbine))
        events.append(_build_event_table(prediction.events).select(turbine, pl.all()))
    all_rows, all_events = pl.concat(rows), pl.concat(events)
    if timed:
        all_rows = all_rows.with_columns(_to_datetime("time"))
        hours = ((pl.col("end") - pl.col("start")) / 3600).round(2).alias("hours")
        all_events = all_events.insert_column(3, hours).with_columns(_to_datetime("start", "end"))
    if len(records) == 1:
        all_rows = all_rows.drop("turbine")
    return Results(all_rows, all_events, list(predictions))


def _build_row_table(record: SensorRecord, prediction: Prediction) -> pl.DataFrame:
    """A row that is finer than the model's step gets the prediction of the last complete step."""
    steps = np.arange(len(record))
    if prediction.record.seconds is not record.seconds:
        steps = find_latest_steps(record.seconds, prediction.record)
    # Before the first step is complete, index -1 finds the zero that is appended.
    probability, alarm = (
        np.pad(column, (0, 1))[steps] for column in (prediction.probability, prediction.alarm)
    )
    codes = np.append(prediction.reason_codes, Reason.UNCALIBRATED)[steps]
    names = list_reasons(prediction.record.channels)
    state_indices = np.where(alarm, STATES.index(ICE), STATES.index(UNKNOWN) * (codes > 0))
    return pl.DataFrame(
        {
            "time": record.seconds,
            "probability": probability,
            "alarm": alarm.view(np.int8),
            "state": pl.Series(STATES, dtype=pl.Enum(STATES)).gather(state_indices),
            "reason": pl.Series([None, *names[1:]], dtype=pl.Categorical).gather(codes),
        }
    )


def _build_event_table(events: Sequence[AlarmEvent]) -> pl.DataFrame:
    numbers = dict.fromkeys(("start", "end", "peak_probability", "lost_kwh"), pl.Float64)
    cells = [(e.start_s, e.end_s, e.peak_probability, e.net_loss_kwh, e.ongoing) for e in events]
    return pl.DataFrame(cells, numbers | {"ongoing": pl.Int8}, orient="row")


def _to_datetime(*columns: str) -> pl.Expr:
    microseconds = (pl.col(*columns) * 1e6).round().cast(pl.Int64)
    return microseconds.cast(pl.Datetime("us", "UTC"))
