"""A node's live alarms: scores rows as they arrive, and logs each change exactly once.

The state is stored together with its pending log lines, which are appended only afterwards. If the
process is killed in between, the next call completes the append.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np

from bladenet.alarms.detector import Detector
from bladenet.alarms.prediction import CLEAR, ICE, STALE, UNKNOWN, UNREADABLE, is_stale
from bladenet.alarms.turbine_history import Revision, TurbineHistory
from bladenet.data.conditions import Reason
from bladenet.data.exports.reader_config import SIGNAL_READER_KEYS
from bladenet.data.records import SECONDS_PER_DAY, SensorRecord
from bladenet.data.windows import find_segment_starts
from bladenet.errors import BadInput
from bladenet.settings import Settings
from bladenet.storage.files import VersionedDocument, read_versioned, write_atomically

FORMAT = 2
LOG_FILE_NAME = "alarms.jsonl"
STATE_FILE_NAME = "alarms.state.json"
MAX_CLOCK_LEAD_SECONDS = (
    SECONDS_PER_DAY  # A feed in local time that is read as UTC runs ahead by less.
)


@dataclass(frozen=True)
class TurbineStatus:
    """One turbine's present state. `reason` is None if that is `clear`."""

    state: str
    reason: str | None
    sensor_faults: dict[str, str]  # The kind of fault of each channel that has one.
    probability: float
    latest_seconds: float | None  # The time of the last row that was scored.
    alarms: int  # Begun so far, across restarts.

    @property
    def alarm(self) -> bool:
        """Whether the state is `ice`."""
        return self.state == ICE


class _StoredState(VersionedDocument):
    turbines: dict[str, TurbineHistory] = msgspec.field(default_factory=dict)
    failures: dict[str, str] = msgspec.field(default_factory=dict)  # By turbine.
    logged_states: dict[str, tuple[str, str | None]] = msgspec.field(default_factory=dict)
    owed: str = ""
    owed_at: int = 0  # The log's length before those lines.


class LiveAlarms:
    """The alarms of the node whose `directory` holds `model/`. It is not thread-safe."""

    def __init__(self, directory: Path, settings: Settings) -> None:
        if settings.data is None:
            raise BadInput("name your files with --data")
        self.log_path = directory / LOG_FILE_NAME
        self._directory, self._data, self._state_path = (
            directory,
            settings.data,
            directory / STATE_FILE_NAME,
        )
        self._reader_settings = settings.model_dump(
            include={*SIGNAL_READER_KEYS, "mapping", "label"}
        )
        self._state = self._read_state()

    @property
    def failures(self) -> dict[str, str]:
        """The error of each turbine whose files could not be read in the last update."""
        return self._state.failures

    def update_alarms(self) -> dict[str, TurbineStatus]:
        """Score the new and changed rows, and return each turbine's status.

        A file that cannot be read makes its turbine `unknown`, or leaves its alarm on. If no file
        or no model can be read, that holds for every turbine, and the error is raised.
        """
        state, lines = self._read_state(), list[tuple[float, str]]()
        self._append_pending_lines(state)
        state.failures = {}
        try:
            detector = Detector.load(self._directory)
            records = detector.read_records(self._data, state.failures, **self._reader_settings)
        except BadInput as error:
            state.failures = dict.fromkeys(state.turbines, str(error))
            self._commit_state(state, [])
            raise
        for record in records:
            history = state.turbines.setdefault(record.name, TurbineHistory())
            revision = history.process_record(
                detector, detector.conform_to_model(_drop_future_rows(record))
            )
            lines += _format_revision(revision, record, detector.digest)
        return self._commit_state(
            state, [line for _, line in sorted(lines, key=lambda line: line[0])]
        )

    def check_staleness(self) -> dict[str, TurbineStatus]:
        """Return each turbine's status, and log those that the passing of time has changed."""
        statuses = self.get_statuses()
        if _get_states(statuses) == self._state.logged_states:
            return statuses
        self._append_pending_lines(state := self._read_state())
        return self._commit_state(state, [])

    def get_statuses(self) -> dict[str, TurbineStatus]:
        """Return each turbine's status as of the last update, even one before a restart."""
        return _get_statuses(self._state)

    def _commit_state(self, state: _StoredState, lines: list[str]) -> dict[str, TurbineStatus]:
        """Store `state`, then log `lines` and one more for each turbine whose state has changed."""
        statuses, now = _get_statuses(state), datetime.now(UTC).replace(microsecond=0)
        states = _get_states(statuses)
        for name, (state_name, reason) in states.items():
            if state.logged_states.get(name) != (state_name, reason):
                lines.append(_format_line(name, "state", now, state=state_name, reason=reason))
        state.logged_states, state.format = states, FORMAT
        if lines or state != self._state:
            state.owed = "".join(lines)
            state.owed_at = self.log_path.stat().st_size if self.log_path.exists() else 0
            self._write_state(state)
            self._append_pending_lines(state)
        self._state = state
        return statuses

    def _append_pending_lines(self, state: _StoredState) -> None:
        if not state.owed:
            return
        with self.log_path.open("ab") as log:
            written = max(log.tell() - state.owed_at, 0)
            log.write(state.owed.encode()[written:])
            log.flush()
            os.fsync(log.fileno())
        state.owed = ""
        self._write_state(state)

    def _write_state(self, state: _StoredState) -> None:
        write_atomically(self._state_path, msgspec.json.encode(state))

    def _read_state(self) -> _StoredState:
        if not self._state_path.exists():
            return _StoredState(FORMAT)
        return read_versioned(self._state_path, _StoredState, FORMAT)


def _get_statuses(state: _StoredState) -> dict[str, TurbineStatus]:
    statuses = {}
    for name in state.turbines | state.failures:
        history = state.turbines.get(name) or TurbineHistory()
        latest_seconds, reason = history.watch.latest_s, history.reason
        if name in state.failures:
            reason = UNREADABLE
        elif (
            latest_seconds is None
            or not history.model_digest  # Format 1 stored no reason, so a new row must decide.
            or (history.step_s and is_stale(latest_seconds, history.step_s))
        ):
            reason = STALE
        elif history.watch.event and not reason:
            reason = Reason.NOT_RECOVERED.name.lower()
        statuses[name] = TurbineStatus(
            state=ICE if history.watch.event else UNKNOWN if reason else CLEAR,
            reason=reason,
            sensor_faults=history.sensor_faults,
            probability=history.probability,
            latest_seconds=latest_seconds,
            alarms=history.alarms,
        )
    return statuses


def _get_states(statuses: dict[str, TurbineStatus]) -> dict[str, tuple[str, str | None]]:
    return {name: (status.state, status.reason) for name, status in statuses.items()}


def _drop_future_rows(record: SensorRecord) -> SensorRecord:
    """Rows that follow a gap and lie in the future are misdated, and wait for their time."""
    if not record.has_timestamps:
        return record
    now, starts = time.time(), find_segment_starts(record.seconds)
    is_misdated = (starts > 0) & (record.seconds[starts] > now)
    is_misdated |= record.seconds > now + MAX_CLOCK_LEAD_SECONDS
    return record[: len(record) - int(np.count_nonzero(is_misdated))]


def _format_revision(
    revision: Revision, record: SensorRecord, model_digest: str
) -> Iterator[tuple[float, str]]:
    """Yield the log's new lines, each with its sort key. Retractions come first."""

    def format_event(kind: str, timestamp: float, **fields: object) -> str:
        event_time = datetime.fromtimestamp(timestamp, UTC) if record.has_timestamps else timestamp
        return _format_line(record.name, kind, event_time, **fields, model=model_digest)

    for event in revision.retracted:
        yield -np.inf, format_event("retract", event.start_s)
    for event in revision.started:
        reason = Reason.DETECTED.name.lower()
        yield event.start_s, format_event("start", event.start_s, state=ICE, reason=reason)
    for event in revision.ended:
        totals = {
            "peak_probability": round(event.peak_probability, 6),
            "lost_kwh": event.net_loss_kwh,
        }
        yield event.end_s, format_event("end", event.end_s, **totals)


def _format_line(turbine: str, kind: str, event_time: datetime | float, **fields: object) -> str:
    entry = {"format": FORMAT, "turbine": turbine, "event": kind, "time": event_time, **fields}
    return msgspec.json.encode(entry).decode() + "\n"
