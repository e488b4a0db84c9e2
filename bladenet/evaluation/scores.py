"""Row and event metrics of a detector's predictions on test rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bladenet.data.records import SECONDS_PER_DAY, UNLABELLED
from bladenet.data.windows import find_runs
from bladenet.models.sensor.metrics import calculate_binary_metrics

MONTH_SECONDS = 365.25 * SECONDS_PER_DAY / 12
# Labels pause when an iced turbine stops for a moment. Up to this many rows are still one event.
MAX_EVENT_GAP_ROWS = 6

AlarmMetrics = dict[str, float | int | None]


@dataclass(frozen=True)
class MachinePredictions:
    """Predictions for one machine's test rows. A row is positive from `log_odds` of zero."""

    seconds: NDArray[np.float64]
    step_seconds: float
    labels: NDArray[np.int8]
    log_odds: NDArray[np.float32]
    alarm: NDArray[np.bool_]


def calculate_alarm_metrics(
    machines: Sequence[MachinePredictions], has_timestamps: bool
) -> AlarmMetrics:
    """Return metrics pooled over `machines`; those per time are None without `has_timestamps`."""
    labels = np.concatenate([machine.labels for machine in machines])
    log_odds = np.concatenate([machine.log_odds for machine in machines])
    alarm = np.concatenate([machine.alarm for machine in machines])
    is_labelled = labels != UNLABELLED
    debounced = calculate_binary_metrics(
        alarm[is_labelled].astype(np.float32), labels[is_labelled], 1
    )
    delays = np.concatenate([_calculate_alarm_delays(machine) for machine in machines])
    detected_delays = delays[np.isfinite(delays)]
    false_alarms = sum(map(_count_false_alarms, machines))
    # Counted in labelled rows, not calendar time, since a gap cannot raise a false alarm.
    months = (
        sum(np.count_nonzero(m.labels != UNLABELLED) * m.step_seconds for m in machines)
        / MONTH_SECONDS
    )
    return calculate_binary_metrics(log_odds[is_labelled], labels[is_labelled], 0) | {
        "alarm_mcc": debounced["mcc"],
        "events": len(delays),
        "events_caught": len(detected_delays),
        "median_delay_minutes": float(np.median(detected_delays)) / 60
        if has_timestamps and len(detected_delays)
        else None,
        "false_alarms": false_alarms,
        "false_alarms_per_month": false_alarms / float(months)
        if has_timestamps and months
        else None,
    }


def _calculate_alarm_delays(predictions: MachinePredictions) -> NDArray[np.float64]:
    """Return the seconds from each event's start to its first alarmed row; infinite for a miss."""
    delays = []
    for rows in find_runs(predictions.labels == 1, MAX_EVENT_GAP_ROWS):
        alarmed = predictions.seconds[rows[predictions.alarm[rows]]]
        delays.append(alarmed.min(initial=np.inf) - predictions.seconds[rows[0]])
    return np.array(delays, np.float64)


def _count_false_alarms(predictions: MachinePredictions) -> int:
    """Count the alarms that cover no iced row, and at least one row labelled free of ice."""
    return sum(bool(predictions.labels[rows].max() == 0) for rows in find_runs(predictions.alarm))
