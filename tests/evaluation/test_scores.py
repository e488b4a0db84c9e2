import numpy as np
import pytest

from bladenet.evaluation.scores import MONTH_SECONDS, MachinePredictions, calculate_alarm_metrics


def make_predictions(labels, alarms):
    labels = np.int8([{".": 0, "I": 1, "?": -1}[symbol] for symbol in labels])
    alarm = np.array([symbol == "A" for symbol in alarms])
    return MachinePredictions(
        600.0 * np.arange(len(labels)), 600, labels, alarm - np.float32(0.5), alarm
    )


def test_events_delays_and_false_alarms_are_counted():
    one = make_predictions(
        "..III..III.......II.......??....",
        "........AAAA....A....AA...AA.A.A",
    )  # fmt: skip
    metrics = calculate_alarm_metrics([one, make_predictions("II", "AA")], has_timestamps=True)
    assert (metrics["events"], metrics["events_caught"], metrics["false_alarms"]) == (3, 2, 4)
    assert metrics["median_delay_minutes"] == 30
    assert metrics["rows"] == 32
    assert metrics["false_alarms_per_month"] == pytest.approx(4 * MONTH_SECONDS / (32 * 600))


def test_undefined_metrics_are_none():
    metrics = calculate_alarm_metrics([make_predictions("....", ".A..")], has_timestamps=False)
    assert (
        metrics["mcc"]
        is metrics["median_delay_minutes"]
        is metrics["false_alarms_per_month"]
        is None
    )
    assert (metrics["events"], metrics["false_alarms"]) == (0, 1)
