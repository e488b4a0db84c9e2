"""Scores the machines that a report shows, on a run's test rows or a node's local rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bladenet.alarms.debouncer import AlarmDebouncer
from bladenet.alarms.detector import Detector
from bladenet.alarms.prediction import ICE, STALE, UNKNOWN, UNREADABLE, Prediction, is_stale
from bladenet.data.exports.reading import read_records
from bladenet.data.records import SensorRecord
from bladenet.data.windows import estimate_step
from bladenet.errors import BadInput
from bladenet.evaluation.scores import AlarmMetrics, MachinePredictions, calculate_alarm_metrics
from bladenet.models.loading import load_task
from bladenet.models.sensor.task import SensorTask
from bladenet.report.source import ReportSource
from bladenet.settings import Settings
from bladenet.storage.run_directory import RunDirectory

# About ten seconds of scoring. Above it, each machine keeps an equal number of its latest rows.
MAX_SCORED_ROWS = 500_000


@dataclass(frozen=True)
class MachineReport:
    """The prediction for one machine, with the time step of its rows."""

    name: str
    prediction: Prediction
    step_seconds: float
    feed_problem: str | None = None  # On a node: why the last row is out of date.

    @property
    def latest_state(self) -> tuple[str, str | None]:
        """The state and reason at the last row, or on a node at present."""
        state, reason = self.prediction.get_state()
        if self.feed_problem:
            return ICE if state == ICE else UNKNOWN, self.feed_problem
        return state, reason

    @property
    def alarm_hours(self) -> float:
        """The total duration of the rows in alarm."""
        return float(self.prediction.alarm.sum()) * self.step_seconds / 3600

    @property
    def test_predictions(self) -> MachinePredictions:
        """The rows' labels, margins and alarms, in the form that the metrics take."""
        prediction, record = self.prediction, self.prediction.record
        return MachinePredictions(
            record.seconds,
            self.step_seconds,
            record.labels,
            prediction.probability - 0.5,
            prediction.alarm,
        )


@dataclass(frozen=True)
class TurbineReport:
    """The predictions of `machines`, most rows in alarm first, and their alarm `scores`.

    `test_data_error` says why a run's test rows are unavailable. `is_truncated` says that older
    rows were left out.
    """

    machines: list[MachineReport]
    scores: AlarmMetrics
    has_timestamps: bool
    is_truncated: bool
    test_data_error: str | None = None
    failures: dict[str, str] = field(default_factory=dict)  # The errors of unreadable machines.

    @property
    def alarm_count(self) -> int:
        """The number of alarm events on all machines."""
        return sum(len(machine.prediction.events) for machine in self.machines)

    @property
    def lost_kwh(self) -> float | None:
        """The total lost energy, or None if it is unknown for any machine."""
        losses = [machine.prediction.lost_kwh for machine in self.machines]
        return None if None in losses else sum(filter(None, losses))

    @property
    def machines_in_alarm(self) -> list[MachineReport]:
        """The machines whose last row is in alarm."""
        return [machine for machine in self.machines if machine.prediction.alarm[-1]]

    @property
    def unknown(self) -> list[MachineReport]:
        """The machines whose latest state is `unknown`."""
        return [machine for machine in self.machines if machine.latest_state[0] == UNKNOWN]

    @property
    def labelled_row_recall(self) -> float:
        """The fraction of the rows labelled 1 that were in alarm. Requires one such row."""
        predictions = (machine.prediction for machine in self.machines)
        return float(np.concatenate([p.alarm[p.record.labels == 1] for p in predictions]).mean())


def build_turbine_report(source: ReportSource) -> TurbineReport:
    """Score the test rows of `source`; for a node, or if those are unavailable, all its rows."""
    detector, test_data_error = Detector.load(source.path), None
    if source.state != "node":
        try:
            return _score_machines(detector, _load_test_rows(source))
        except BadInput as error:
            test_data_error = str(error)
    settings = source.settings
    if (data := settings.data) is None:
        raise BadInput(test_data_error or "the node names no data")
    settings = settings.model_copy(update={"channels": detector.card.channels})
    records, failures = _read_all_rows(data, settings)
    turbine_report = _score_machines(
        detector,
        [(record.name, detector.conform_to_model(record), 0) for record in records if len(record)],
    )
    if source.state == "node":
        machines = [_check_feed(machine, failures) for machine in turbine_report.machines]
        turbine_report = replace(turbine_report, machines=machines)
    return replace(turbine_report, test_data_error=test_data_error, failures=failures)


def _read_all_rows(data: Path, settings: Settings) -> tuple[list[SensorRecord], dict[str, str]]:
    """Return the records, with labels if all have them, and the errors of unreadable machines."""
    failures: dict[str, str] = {}
    try:
        records = read_records(data, settings, keep_source_step=True)
    except BadInput:  # Alarms need no labels.
        records = read_records(
            data, settings, require_labels=False, keep_source_step=True, failures=failures
        )
    return records, failures


def _check_feed(machine: MachineReport, failures: dict[str, str]) -> MachineReport:
    record = machine.prediction.record
    if machine.name in failures:
        return replace(machine, feed_problem=UNREADABLE)
    if record.has_timestamps and is_stale(record.seconds[-1], machine.step_seconds):
        return replace(machine, feed_problem=STALE)
    return machine


def _load_test_rows(source: ReportSource) -> list[tuple[str, SensorRecord, int]]:
    task = load_task(source.settings)
    RunDirectory(source.path).pin_data(task.data_hashes)  # For a finished run, this only compares.
    assert isinstance(task, SensorTask)
    return [
        (test_source.record.name, test_source.get_inference_record(), test_source.first_row)
        for test_source in task.dataset.test_sources
    ]


def _score_machines(
    detector: Detector, parts: Sequence[tuple[str, SensorRecord, int]]
) -> TurbineReport:
    """Score `parts`, each of which is a name, a record and the first row to score."""
    lengths = [len(record) - first for _, record, first in parts]
    is_truncated, machines = sum(lengths) > MAX_SCORED_ROWS, []
    for name, record, first in parts:
        if is_truncated:
            first = max(first, len(record) - MAX_SCORED_ROWS // len(parts))
        debouncer = AlarmDebouncer(latest_s=float(record.seconds[first - 1]) if first else None)
        if len(record) and len((prediction := detector.score_record(record, debouncer)).record):
            machines.append(MachineReport(name, prediction, estimate_step(record.seconds)))
    if not machines:
        raise BadInput("the data hold no rows to score")
    machines.sort(key=lambda machine: -int(machine.prediction.alarm.sum()))
    timed = all(machine.prediction.record.has_timestamps for machine in machines)
    return TurbineReport(
        machines,
        calculate_alarm_metrics([machine.test_predictions for machine in machines], timed),
        timed,
        is_truncated,
    )
