"""A node's training task, health and metrics when some of its files are bad."""

import asyncio
import json
import time
from contextlib import suppress
from http import HTTPStatus
from unittest.mock import Mock

import pytest

from bladenet.models.sensor.loading import load_node_task
from bladenet.node.learning import alarm_monitor
from bladenet.node.monitoring.monitor import Monitor
from bladenet.node.monitoring.status import StatusReporter
from bladenet.settings import Settings
from tests.alarms.trained import UNSEEN_TURBINE, write_signals
from tests.data.samples import save_records


@pytest.fixture
def settings(tmp_path):
    """Turbine `good` has labels, `frozen` has none and a stuck anemometer, `bad` is no table."""
    data = save_records(tmp_path / "exports", UNSEEN_TURBINE[:2500].copy_with_name("good"))
    frozen = UNSEEN_TURBINE[list(range(2500))].copy_with_name("frozen")
    frozen.get_channel("wind_speed")[-50:] = 12
    write_signals(data / "frozen.parquet", frozen)
    (data / "bad.parquet").write_bytes(b"PAR1")
    return Settings(data=data, channels=UNSEEN_TURBINE.channels)


def test_a_node_trains_on_the_files_that_it_can_use(settings):
    task = load_node_task(settings, "north")
    assert task.participants[0].samples == 2500
    assert "bad.parquet" in task.notices[0] and "no label column" in task.notices[1]
    next(settings.data.glob("good.*")).unlink()
    task = load_node_task(settings, "north")
    assert task.participants[0].samples == 0
    assert "bad.parquet" in task.notices[0]


def test_health_and_metrics_name_each_turbines_state(node, settings, monkeypatch):
    monkeypatch.setattr(alarm_monitor, "asyncio", Mock(to_thread=asyncio.to_thread))
    alarm_monitor.asyncio.sleep.side_effect = TimeoutError  # It ends the watch after one pass.
    monitor = Monitor()
    watch = alarm_monitor.AlarmMonitor(
        Mock(path=node, model=node / "model", read_settings=lambda: settings)
    )
    monitor.registry.register(watch)

    def read_health(age_seconds):
        monkeypatch.setattr(time, "time", lambda: UNSEEN_TURBINE.seconds.item(2499) + age_seconds)
        with suppress(TimeoutError):
            asyncio.run(watch.poll_data(StatusReporter(Mock(), monitor, 0), lambda: True))
        status, _, body = monitor.pages["/health/alarms"](None, "")
        assert status == HTTPStatus.SERVICE_UNAVAILABLE
        return json.loads(body)

    health = read_health(age_seconds=60)
    assert health["turbines"]["bad"]["reason"] == "unreadable_file"
    assert health["turbines"]["frozen"]["state"] == "unknown"
    assert "frozen: wind_speed is stuck" in health["problems"]
    assert not [problem for problem in health["problems"] if problem.startswith("good")]
    labels = {"turbine": "frozen", "state": "unknown", "reason": "wind_speed_stuck"}
    assert monitor.registry.get_sample_value("bladenet_state", labels) == 1
    assert "good: stale data" in read_health(age_seconds=86_400)["problems"]
