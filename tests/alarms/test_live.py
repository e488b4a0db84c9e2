import json
import os
import stat
import time
from datetime import datetime

import msgspec
import numpy as np
import pytest

from bladenet.alarms import live
from bladenet.alarms.live import LiveAlarms
from bladenet.errors import BadInput
from bladenet.settings import Settings
from bladenet.storage.model_directory import write_model
from tests.alarms.trained import UNSEEN_TURBINE, train_model, write_signals
from tests.data.samples import replace_channel


def update_with_rows(node, record):
    """Write `record` and update the alarms with a new `LiveAlarms`, as after a restart."""
    data = write_signals(node.parent / "signals.parquet", record)
    return LiveAlarms(node, Settings(data=data)).update_alarms()["stranger"]


def read_log_entries(node, kinds=("start", "end", "retract")):
    entries = (json.loads(line) for line in (node / live.LOG_FILE_NAME).read_text().splitlines())
    return [entry for entry in entries if entry["event"] in kinds]


def replay_log(node):
    """Return the start and end of each alarm, as a reader of the log would work them out."""
    ends = {}
    for entry in read_log_entries(node):
        timestamp = datetime.fromisoformat(entry["time"]).timestamp()
        if entry["event"] == "start":
            assert timestamp not in ends
            ends[timestamp] = None
        elif entry["event"] == "retract":
            del ends[timestamp]
        else:
            (start_seconds,) = (
                start_seconds for start_seconds, end_seconds in ends.items() if end_seconds is None
            )
            ends[start_seconds] = timestamp
    return sorted(ends.items())


def list_spans(prediction):
    return [(event.start_s, None if event.ongoing else event.end_s) for event in prediction.events]


def find_alarm_row(detector):
    """Return a row of the last alarm that the model is sure of."""
    prediction = detector.score_record(UNSEEN_TURBINE)
    return int(np.flatnonzero(prediction.alarm & (prediction.probability > 0.99))[-1])


def set_clock(monkeypatch, timestamp):
    monkeypatch.setattr(time, "time", lambda: float(timestamp))


def test_rows_that_arrive_in_pieces_give_the_alarms_of_predict(node, detector):
    whole = detector.score_record(UNSEEN_TURBINE)
    during = int(np.flatnonzero(whole.alarm)[-3])
    assert during > 2500
    for rows in (2016, 2016, 2017, 2450, during, during + 1, len(UNSEEN_TURBINE)):
        status = update_with_rows(node, UNSEEN_TURBINE[:rows])
        assert (status.alarm, status.latest_seconds) == (
            whole.alarm[rows - 1],
            UNSEEN_TURBINE.seconds[rows - 1],
        )
        assert status.probability == pytest.approx(whole.probability[rows - 1], abs=1e-5)
    assert status.alarms == len(whole.events)
    lines = [
        (e["event"], datetime.fromisoformat(e["time"]).timestamp()) for e in read_log_entries(node)
    ]
    assert lines == [at for e in whole.events for at in (("start", e.start_s), ("end", e.end_s))]
    losses = [entry["lost_kwh"] for entry in read_log_entries(node)[1::2]]
    assert losses == pytest.approx([max(entry.lost_kwh, 0) for entry in whole.events], abs=0.1)
    assert LiveAlarms(node, Settings(data=node)).get_statuses() == {"stranger": status}


@pytest.mark.parametrize("torn", [False, True])
@pytest.mark.parametrize("survived", range(3))
def test_a_kill_at_any_write_neither_loses_nor_repeats_a_line(node, monkeypatch, survived, torn):
    record, calls, fsync = UNSEEN_TURBINE[:2500], iter(range(9)), os.fsync

    def interrupt_fsync(file):
        if stat.S_ISREG(os.fstat(file).st_mode) and next(calls) == survived:
            os.ftruncate(file, os.fstat(file).st_size - 20 * torn)
            raise KeyboardInterrupt
        fsync(file)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt_fsync)
        update_with_rows(node, record)
    status = update_with_rows(node, record)
    kinds = [entry["event"] for entry in read_log_entries(node)]
    assert kinds == (["start", "end"] * status.alarms)[: 2 * status.alarms - status.alarm] != []


def test_a_new_model_scores_only_new_rows_and_ends_the_old_ones_alarm(node, detector):
    during = int(np.flatnonzero(detector.score_record(UNSEEN_TURBINE).alarm)[-3])
    before, lines = update_with_rows(node, UNSEEN_TURBINE[:during]), read_log_entries(node)
    weights, card = train_model()
    write_model(node / "model", weights, card | {"threshold": 99})
    assert update_with_rows(node, UNSEEN_TURBINE[:during]) == before
    assert before.alarm
    assert not update_with_rows(node, UNSEEN_TURBINE).alarm
    assert [entry["event"] for entry in read_log_entries(node)[len(lines) :]] == ["end"]


@pytest.mark.parametrize("seed", range(3))
def test_rows_in_any_order_give_the_events_of_predict(node, detector, seed):
    rng, record = np.random.default_rng(seed), UNSEEN_TURBINE[:4000]
    block_rows = (1, 20, 300)[seed]
    batches = rng.integers(5, size=len(record) // block_rows + 1).repeat(block_rows)[: len(record)]
    for batch in range(5):
        arrived = record[np.flatnonzero(batches <= batch)]
        update_with_rows(node, arrived)
    assert replay_log(node) == list_spans(detector.score_record(record)) != []


def test_a_new_turbines_events_follow_its_growing_calibration(node, detector):
    for row_count in (100, 500, 1100, 1900, 2600):
        update_with_rows(node, UNSEEN_TURBINE[:row_count])
        assert replay_log(node) == list_spans(detector.score_record(UNSEEN_TURBINE[:row_count]))


@pytest.mark.parametrize("is_in_future", [False, True])
def test_a_row_dated_ahead_does_not_hide_the_real_ones(node, detector, monkeypatch, is_in_future):
    alarm_row = find_alarm_row(detector)
    for row in (alarm_row - 100, alarm_row):
        if is_in_future:
            set_clock(monkeypatch, UNSEEN_TURBINE.seconds[row])
        record = UNSEEN_TURBINE[np.append(np.arange(row + 1), alarm_row - 100)]
        record.seconds[-1] += 23 * 3600
        status = update_with_rows(node, record)
    assert status.state == "ice"
    assert status.latest_seconds == record.seconds[-1 - is_in_future]
    assert replay_log(node) == list_spans(detector.score_record(record))


def test_a_stale_feed_is_unknown_and_ends_no_alarm(node, detector, monkeypatch):
    prediction = detector.score_record(UNSEEN_TURBINE)
    clear_row = 2100 + int(np.argmin(prediction.reason_codes[2100:]))
    for row, fresh, stale in (
        (clear_row, ("clear", None), ("unknown", "stale_data")),
        (find_alarm_row(detector), ("ice", "detected"), ("ice", "stale_data")),
    ):
        set_clock(monkeypatch, UNSEEN_TURBINE.seconds[row] + 60)
        update_with_rows(node, UNSEEN_TURBINE[: row + 1])
        set_clock(monkeypatch, UNSEEN_TURBINE.seconds[row] + 3 * 3600)
        LiveAlarms(node, Settings(data=node)).check_staleness()
        states = [(entry["state"], entry["reason"]) for entry in read_log_entries(node, ["state"])]
        assert states[-2:] == [fresh, stale]


def test_vanished_rows_and_a_new_model_end_no_alarm(node, detector):
    row = find_alarm_row(detector) + 1
    stopped = replace_channel(
        UNSEEN_TURBINE,
        "power",
        UNSEEN_TURBINE.get_channel("power") * (np.arange(len(UNSEEN_TURBINE)) < row),
    )
    stopped = replace_channel(
        stopped, "ambient_temp", stopped.get_channel("ambient_temp").clip(max=2.9)
    )
    assert update_with_rows(node, stopped[:row]).alarm
    expected = replay_log(node)
    weights, card = train_model()
    write_model(node / "model", weights, card | {"threshold": 99})
    corrected = replace_channel(stopped, "yaw_error", stopped.get_channel("yaw_error") + 1)
    for record in (stopped[:50], corrected[row - 300 : row + 5], stopped[row + 200 : row + 210]):
        assert update_with_rows(node, record).alarm
        assert replay_log(node)[-1] == expected[-1]


def test_an_unreadable_file_affects_only_its_turbine(node, detector, monkeypatch):
    row, data = find_alarm_row(detector), node.parent / "exports"
    data.mkdir()
    set_clock(monkeypatch, UNSEEN_TURBINE.seconds[row])
    alarms = LiveAlarms(node, Settings(data=data))
    for name, row_count in (("a", row + 1), ("b", row - 900), ("c", row - 900)):
        write_signals(data / f"{name}.parquet", UNSEEN_TURBINE[:row_count].copy_with_name(name))
    alarms.update_alarms()
    write_signals(data / "c.parquet", UNSEEN_TURBINE[: row + 1].copy_with_name("c"))
    for name in "ab":
        (data / f"{name}.parquet").write_bytes(b"PAR1")
    assert {
        name: (status.state, status.reason) for name, status in alarms.update_alarms().items()
    } == {
        "a": ("ice", "unreadable_file"),
        "b": ("unknown", "unreadable_file"),
        "c": ("ice", "detected"),
    }
    assert "a.parquet" in alarms.failures["a"]
    (data / "c.parquet").write_bytes(b"PAR1")
    with pytest.raises(BadInput):
        alarms.update_alarms()
    assert (alarms.get_statuses()["c"].state, alarms.get_statuses()["c"].reason) == (
        "ice",
        "unreadable_file",
    )


def test_a_format_1_state_resumes_without_repeating_a_line(node, detector):
    row = find_alarm_row(detector)
    event = detector.score_record(UNSEEN_TURBINE[: row + 1]).events[-1]
    debouncer_state = {
        "latest_s": UNSEEN_TURBINE.seconds.item(row),
        "evidence": 0.0,
        "event": event,
    }
    turbines = {"stranger": {"watch": debouncer_state, "probability": 0.99, "alarms": 7}}
    state = {"format": 1, "turbines": turbines, "owed": "", "owed_at": 0}
    (node / live.STATE_FILE_NAME).write_bytes(msgspec.json.encode(state))
    for row_count in (row + 1, row + 2, len(UNSEEN_TURBINE) - 1, len(UNSEEN_TURBINE)):
        status = update_with_rows(node, UNSEEN_TURBINE[:row_count])
    later = [
        span
        for span in list_spans(detector.score_record(UNSEEN_TURBINE))
        if span[0] >= event.start_s
    ]
    logged_seconds = [
        datetime.fromisoformat(entry["time"]).timestamp() for entry in read_log_entries(node)
    ]
    assert logged_seconds == [timestamp for span in later for timestamp in span][1:]
    assert status.alarms == 7 + len(later) - 1
