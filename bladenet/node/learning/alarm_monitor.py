"""Scores an owner's rows as they arrive, beside the rounds and after they have ended."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping

import structlog
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bladenet.alarms.live import LiveAlarms, TurbineStatus
from bladenet.alarms.prediction import CLEAR, STALE, STATES, UNREADABLE
from bladenet.data.channels import CORE_CHANNELS
from bladenet.errors import BladenetError
from bladenet.node.learning.task_loading import FileFingerprint, fingerprint_files
from bladenet.node.monitoring.status import StatusReporter
from bladenet.node.node_directory import NodeDirectory
from bladenet.storage.model_directory import CARD_FILE

log = structlog.get_logger()

POLL_INTERVAL_SECONDS = 2


class AlarmMonitor(Collector):
    """Scores the new rows of the node in `directory`, and exports its alarms as metrics."""

    def __init__(self, directory: NodeDirectory) -> None:
        self._card, self._settings = directory.model / CARD_FILE, directory.read_settings()
        self._live = LiveAlarms(directory.path, self._settings)
        self._turbines: Mapping[str, TurbineStatus] = self._live.get_statuses()
        self._scored_fingerprint: FileFingerprint | None = None
        self._failed_inputs: tuple[FileFingerprint, int] | None = None
        self._error: str | None = None  # Of the last pass, if it could score no turbine.

    async def poll_data(self, status: StatusReporter, is_trained: Callable[[], bool]) -> None:
        """Score new rows until cancelled, starting once `is_trained` holds or a history exists.

        Each row is scored once, so an early model would spoil the history permanently.
        """
        while not (self._turbines or is_trained()):
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        log.info("watching for alarms")
        while True:
            await asyncio.to_thread(self._update_turbines)
            status.set_component_error("alarms", self._error, time.monotonic())
            status.report_alarms(self._describe_turbines(), self._list_problems())
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    def collect(self) -> Iterator[Metric]:
        """Yield each turbine's alarm metrics."""
        turbines = self._turbines
        for kind, name, field, meaning in (
            (GaugeMetricFamily, "alarm", "alarm", "1 while the turbine's alarm is on"),
            (GaugeMetricFamily, "probability", "probability", "Of ice, in the latest row"),
            (GaugeMetricFamily, "latest_row_seconds", "latest_seconds", "The latest row's time"),
            (CounterMetricFamily, "alarms", "alarms", "Alarms so far"),
        ):
            family = kind(f"bladenet_{name}", meaning, labels=["turbine"])
            for turbine, turbine_status in turbines.items():
                if (value := getattr(turbine_status, field)) is not None:
                    family.add_metric([turbine], float(value))
            yield family
        states = GaugeMetricFamily(
            "bladenet_state", "1 for the turbine's state", labels=["turbine", "state", "reason"]
        )
        faults = GaugeMetricFamily(
            "bladenet_sensor_fault",
            "1 for each faulty sensor",
            labels=["turbine", "channel", "fault"],
        )
        for turbine, status in turbines.items():
            for state in STATES:
                is_current = state == status.state
                states.add_metric([turbine, state, is_current * (status.reason or "")], is_current)
            for channel, fault in status.sensor_faults.items():
                faults.add_metric([turbine, channel, fault], 1)
        yield from (states, faults)

    def _update_turbines(self) -> None:
        previous = self._turbines
        try:
            self._score_changed_files()
            self._turbines = self._live.check_staleness()
        except BladenetError as error:  # Such as an only file that is still being written.
            self._error, self._turbines = str(error), self._live.get_statuses()
        for turbine, status in self._turbines.items():
            before = previous.get(turbine)
            if status.alarm != bool(before and before.alarm):
                log.warning("alarm on" if status.alarm else "alarm off", turbine=turbine)
            if not before or (before.state, before.reason) != (status.state, status.reason):
                write = log.info if status.state == CLEAR else log.warning
                fields = {"state": status.state, "reason": status.reason}
                write(
                    "turbine state",
                    turbine=turbine,
                    **fields,
                    cause=self._live.failures.get(turbine),
                )

    def _score_changed_files(self) -> None:
        """After a failure it waits for other files or another model."""
        if (
            not self._card.exists()
            or (stamp := fingerprint_files(self._settings)) == self._scored_fingerprint
        ):
            return
        if (tried := (stamp, self._card.stat().st_mtime_ns)) == self._failed_inputs:
            return
        self._failed_inputs, self._scored_fingerprint = tried, None
        self._live.update_alarms()
        self._scored_fingerprint, self._failed_inputs, self._error = stamp, None, None

    def _describe_turbines(self) -> dict[str, dict[str, object]]:
        return {
            turbine: {
                "state": status.state,
                "reason": status.reason,
                "sensor_faults": status.sensor_faults,
            }
            for turbine, status in self._turbines.items()
        }

    def _list_problems(self) -> list[str]:
        """Return a message for each turbine that is not being watched, with the cause."""
        problems = [self._error] if self._error else []
        for turbine, status in self._turbines.items():
            if status.reason == UNREADABLE and not self._error:
                problems.append(f"{turbine}: {self._live.failures[turbine]}")
            elif status.reason == STALE:
                problems.append(f"{turbine}: stale data")
            elif self._settings.task_spec.has_turbine_data:
                faults = status.sensor_faults.items()
                problems += [
                    f"{turbine}: {name} is {kind}" for name, kind in faults if name in CORE_CHANNELS
                ]
        return problems
