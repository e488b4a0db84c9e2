"""One turbine's live alarms, kept equal to those of `predict` whatever order its rows arrive in.

Each day's rows have a digest, and a checkpoint of the debouncer. A row that arrives late changes
its day's digest, so scoring resumes from that day's checkpoint. Rows that vanish change nothing:
an export may hold only recent rows, or be half written.
"""

import hashlib
from dataclasses import dataclass
from itertools import pairwise

import msgspec
import numpy as np

from bladenet.alarms.debouncer import AlarmDebouncer, AlarmEvent
from bladenet.alarms.detector import Detector
from bladenet.alarms.prediction import Prediction
from bladenet.data.records import SECONDS_PER_DAY, SensorRecord
from bladenet.data.windows import estimate_step


class DayDigest(msgspec.Struct, frozen=True, array_like=True):
    """Identifies the rows of one day."""

    row_count: int
    digest: str


@dataclass(frozen=True)
class Revision:
    """What one pass changed: logged events that no longer hold, and new starts and ends."""

    retracted: list[AlarmEvent]
    started: list[AlarmEvent]
    ended: list[AlarmEvent]


class TurbineHistory(msgspec.Struct):
    """The stored state of one turbine. Format 1 has only the first three fields."""

    watch: AlarmDebouncer = msgspec.field(default_factory=AlarmDebouncer)
    probability: float = 0.0
    alarms: int = 0  # Started so far, including retracted ones.
    reason: str | None = None  # Of the latest row.
    sensor_faults: dict[str, str] = {}
    step_s: float | None = None  # None for a record without a clock.
    first_s: float | None = None  # The earliest row that was ever scored.
    migrated_until_s: float | None = None  # Rows up to here were scored without checkpoints.
    model_digest: str = ""
    opening_digest: str = ""
    ended_events: list[AlarmEvent] = []
    days: dict[int, DayDigest] = {}
    checkpoints: dict[int, AlarmDebouncer] = {}

    def process_record(self, detector: Detector, record: SensorRecord) -> Revision:
        """Score the new and changed rows of `record`, which is at the model's step."""
        if not self.checkpoints:
            self.migrated_until_s = self.watch.latest_s
        if not len(record):
            return Revision([], [], [])
        active_event = self.watch.copy_state().event
        logged = [*self.ended_events, *filter(None, [active_event])]
        changed_day = self._find_changed_day(record)
        prediction, checkpoints, debouncer = self._score_from(changed_day, detector, record)
        if not len(prediction.record):
            return Revision([], [], [])
        if self._is_recalibrated(prediction, detector, record):
            changed_day = min(self.checkpoints)
            prediction, checkpoints, debouncer = self._score_from(changed_day, detector, record)
        resume_seconds = float(prediction.record.seconds[0])
        events = [
            event for event in self.ended_events if self._has_ended_before(event, changed_day)
        ]
        events += prediction.events
        if active_event and changed_day is not None and not debouncer.event:
            events = _keep_unless_refuted(active_event, events, debouncer, detector, record)
        self.watch, self.checkpoints = debouncer, checkpoints
        self.ended_events = [event for event in events if not event.ongoing]
        self._store_latest_row(prediction, detector, record, resume_seconds)
        revision = _compare_events(logged, events)
        self.alarms += len(revision.started)
        return revision

    def _find_changed_day(self, record: SensorRecord) -> int | None:
        """Return the first day with a new or changed row among those up to the latest scored."""
        if self.watch.latest_s is None:
            return None
        scored = self._hash_days(record[: _count_rows_until(record, self.watch.latest_s)])
        for day, current in scored.items():
            stored = self.days.get(day)
            if not stored or (current != stored and current.row_count >= stored.row_count):
                return day
        return None

    def _hash_days(self, record: SensorRecord) -> dict[int, DayDigest]:
        record = record[_count_rows_until(record, self.migrated_until_s) :]
        days, starts = np.unique(record.seconds // SECONDS_PER_DAY, return_index=True)
        values = np.ascontiguousarray(record.values)
        digests = {}
        for day, (start, end) in zip(days, pairwise([*starts.tolist(), len(record)]), strict=True):
            content = record.seconds[start:end].tobytes() + values[start:end].tobytes()
            digest = hashlib.blake2b(content, digest_size=8).hexdigest()
            digests[int(day)] = DayDigest(end - start, digest)
        return digests

    def _get_debouncer_before(self, day: int | None) -> AlarmDebouncer:
        """Return the debouncer's state before `day`, or the latest if `day` is None."""
        later_days = [] if day is None else [key for key in self.checkpoints if key >= day]
        return self.checkpoints[min(later_days)] if later_days else self.watch

    def _score_from(
        self, day: int | None, detector: Detector, record: SensorRecord
    ) -> tuple[Prediction, dict[int, AlarmDebouncer], AlarmDebouncer]:
        debouncer = self._get_debouncer_before(day).copy_state()
        checkpoints = {
            key: state for key, state in self.checkpoints.items() if day is None or key < day
        }
        return detector.score_record(record, debouncer, checkpoints), checkpoints, debouncer

    def _has_ended_before(self, event: AlarmEvent, day: int | None) -> bool:
        """Return whether `event` had ended at the checkpoint of `day`."""
        debouncer = self._get_debouncer_before(day)
        if debouncer.latest_s is None:
            return False
        return (
            event.start_s < debouncer.event.start_s
            if debouncer.event
            else event.start_s <= debouncer.latest_s
        )

    def _is_recalibrated(
        self, prediction: Prediction, detector: Detector, record: SensorRecord
    ) -> bool:
        """Return whether new rows have changed the calibration of rows that were scored before."""
        return (
            self.first_s is not None
            and record.seconds[0] <= self.first_s
            and detector.digest == self.model_digest
            and prediction.opening_digest != self.opening_digest
        )

    def _store_latest_row(
        self,
        prediction: Prediction,
        detector: Detector,
        record: SensorRecord,
        resume_seconds: float,
    ) -> None:
        self.probability, self.reason = float(prediction.probability[-1]), prediction.get_state()[1]
        self.sensor_faults = prediction.get_sensor_faults()
        step_seconds = estimate_step(record.seconds) or detector.card.step_seconds
        self.step_s = step_seconds if record.has_timestamps else None
        self.first_s = min(
            float(record.seconds[0]), np.inf if self.first_s is None else self.first_s
        )
        self.model_digest, self.opening_digest = detector.digest, prediction.opening_digest
        resumed_day = resume_seconds // SECONDS_PER_DAY
        self.days = {day: digest for day, digest in self.days.items() if day < resumed_day}
        self.days |= self._hash_days(
            record[np.searchsorted(record.seconds, resumed_day * SECONDS_PER_DAY) :]
        )


def _keep_unless_refuted(
    active: AlarmEvent,
    events: list[AlarmEvent],
    debouncer: AlarmDebouncer,
    detector: Detector,
    record: SensorRecord,
) -> list[AlarmEvent]:
    """Return `events`, with `active` still on unless a row after its start is evidence against it.

    Rescoring may miss an alarm for lack of rows or under another model, which is no such evidence.
    If the alarm stays on, it is also restored in `debouncer`.
    """
    if any(event.end_s > active.start_s for event in events):
        return events
    trial_event = msgspec.structs.replace(active)
    detector.score_record(record, AlarmDebouncer(latest_s=active.start_s, event=trial_event))
    if not trial_event.ongoing:
        return events
    debouncer.event, debouncer.evidence = msgspec.structs.replace(active), 0
    return [*events, debouncer.event]


def _compare_events(logged: list[AlarmEvent], current: list[AlarmEvent]) -> Revision:
    """Events are identified by their start. A logged end that has moved retracts its event."""
    current_by_start = {event.start_s: event for event in current}
    confirmed, retracted = {}, []
    for event in logged:
        match = current_by_start.get(event.start_s)
        if match and (event.ongoing or (not match.ongoing and match.end_s == event.end_s)):
            confirmed[event.start_s] = event
        else:
            retracted.append(event)
    started = [event for event in current if event.start_s not in confirmed]
    ended = [
        event
        for event in current
        if not event.ongoing
        and (event.start_s not in confirmed or confirmed[event.start_s].ongoing)
    ]
    return Revision(retracted, started, ended)


def _count_rows_until(record: SensorRecord, timestamp: float | None) -> int:
    return 0 if timestamp is None else int(np.searchsorted(record.seconds, timestamp, side="right"))
