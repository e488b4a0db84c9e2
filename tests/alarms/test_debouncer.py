import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bladenet.alarms.debouncer import AlarmDebouncer, ScoredRows
from bladenet.data.conditions import RowConditions
from bladenet.models.sensor.card import DEFAULT_DEBOUNCE, SENSITIVE_DEBOUNCE


def debounce_rows(
    log_odds, kinds=None, seconds=None, debouncer=None, shortfall_kw=None, rule=DEFAULT_DEBOUNCE
):
    """`kinds` has a letter per row: normal, stopped, blind, repeated or thawed."""
    seconds = 600.0 * np.arange(len(log_odds)) if seconds is None else np.float64(seconds)
    letters = np.array(list("n" * len(log_odds) if kinds is None else kinds), str)
    conditions = RowConditions(
        np.zeros(len(letters), np.uint16), *(letters == key for key in "bnrt")
    )
    rows = ScoredRows(seconds, 600, np.float32(log_odds), conditions, 3, shortfall_kw)
    return (debouncer or AlarmDebouncer()).process_rows(rule, rows)


@pytest.mark.parametrize(("log_odds", "row_count"), [(99, 3), (0, 10)])
def test_the_sensitive_rule_raises_an_alarm_after_the_documented_row_count(log_odds, row_count):
    alarms, _ = debounce_rows([log_odds] * row_count, rule=SENSITIVE_DEBOUNCE)
    assert alarms.tolist() == [0] * (row_count - 1) + [1]


def test_an_alarm_needs_three_confident_rows():
    assert not debounce_rows([-9, 99, 99, -9, 99, 99, -9])[0].any()
    assert debounce_rows([-9, 99, 99, 99, 0])[0].tolist() == [0, 0, 0, 1, 1]
    assert not debounce_rows([99] * 9, "nn" + "b" * 7)[0].any()


def test_weak_evidence_needs_more_rows_to_raise_an_alarm():
    assert debounce_rows([1] * 6)[0].tolist() == [0, 0, 0, 0, 1, 1]
    assert not debounce_rows([-1.1] * 500)[0].any()


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("nnnn", "1100"),
        ("ssssbbbbrrrr", "1" * 12),
        ("nnsnnbnn", "1" * 8),
        ("nrnrn", "11110"),
        ("sst", "110"),
    ],
)
def test_only_normal_rows_in_sequence_or_a_thaw_end_an_alarm(kinds, expected):
    alarms, _ = debounce_rows([9] * 3 + [-9] * len(kinds), "nnn" + kinds)
    assert "".join(map(str, alarms[3:].astype(int))) == expected


def test_an_event_has_its_span_its_peak_and_its_loss():
    shortfall_kw = np.float32([9, 9, 600, 0, 60, 0, 9])
    _, (event,) = debounce_rows([9, 9, 4, 0, -9, -9, -9], shortfall_kw=shortfall_kw)
    assert (event.start_s, event.end_s, event.ongoing) == (1200, 3600, False)
    assert event.peak_probability == pytest.approx(1 / (1 + np.exp(-4)))
    assert event.lost_kwh == pytest.approx(110)


def test_a_gap_ends_no_alarm_and_restarts_the_recovery():
    seconds = [0, 600, 1200, 1800, 2400, 9e6, 9e6 + 600, 9e6 + 1200]
    alarms, _ = debounce_rows([9] * 3 + [-9] * 5, seconds=seconds)
    assert alarms.tolist() == [0, 0, 1, 1, 1, 1, 1, 0]


ROWS = st.tuples(st.sampled_from([-3, -1.3, 0, 2, 9]), st.sampled_from("nnnsbrt"))


@given(st.lists(ROWS, max_size=40), st.integers(0, 40))
def test_a_restored_debouncer_gives_the_same_alarms_as_an_uninterrupted_one(rows, cut):
    log_odds, kinds = [row[0] for row in rows], [row[1] for row in rows]
    seconds, debouncer = 600.0 * np.arange(len(log_odds)), AlarmDebouncer()
    before, early = debounce_rows(log_odds[:cut], kinds[:cut], seconds[:cut], debouncer)
    debouncer = msgspec.json.decode(msgspec.json.encode(debouncer), type=AlarmDebouncer)
    after, late = debounce_rows(log_odds[cut:], kinds[cut:], seconds[cut:], debouncer)
    alarms, events = debounce_rows(log_odds, kinds)
    assert [*before, *after] == alarms.tolist()
    assert [event for event in early if not event.ongoing] + late == events
