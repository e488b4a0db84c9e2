"""Prints the result of `bladenet predict` on sensor records for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bladenet.alarms.prediction import Prediction
from bladenet.cli.display import build_table, create_console, sanitize_text
from bladenet.data.features import has_readings
from bladenet.data.preprocessing import MIN_CALIBRATION_DAYS, OPENING_DAYS, TOO_FEW_ROWS_NOTE
from bladenet.data.records import collect_notices

MAX_LISTED_NAMES = 6


def show_predictions(predictions: Sequence[Prediction], notes: Sequence[str]) -> None:
    """Print one row for each of `predictions`, then their warnings and `notes`."""
    rows = (
        (
            prediction.record.name,
            prediction.calibration,
            ", ".join(filter(None, prediction.get_state())) if len(prediction.record) else "-",
            len(prediction.events),
            f"{prediction.alarm.sum() / max(len(prediction.record), 1):.1%}",
            "-" if prediction.lost_kwh is None else f"{prediction.lost_kwh:,.0f}",
        )
        for prediction in predictions
    )
    names_by_warning = defaultdict(list)
    for prediction in predictions:
        for warning in _iter_warnings(prediction):
            names_by_warning[warning].append(prediction.record.name)
    terminal = create_console()
    headings = ("Turbine", "Calibration", "Last row", "Alarms", "Rows in alarm", "Lost kWh")
    terminal.print(build_table(headings, rows, text_columns=3))
    terminal.print()
    for warning, names in names_by_warning.items():
        more = f" and {len(names) - MAX_LISTED_NAMES} more" if names[MAX_LISTED_NAMES:] else ""
        terminal.print(
            sanitize_text(f"{', '.join(names[:MAX_LISTED_NAMES])}{more}: {warning}"), soft_wrap=True
        )
    for note in (*collect_notices([prediction.record for prediction in predictions]), *notes):
        terminal.print(sanitize_text(note), soft_wrap=True)


def _iter_warnings(prediction: Prediction) -> Iterator[str]:
    record = prediction.record
    missing_channels = [name for name in record.channels if not has_readings(record, name)]
    if missing_channels and len(record):
        yield f"no readings of {', '.join(missing_channels)}, so expect more errors."
    if prediction.calibration.endswith(TOO_FEW_ROWS_NOTE):
        yield (
            f"no alarm is possible yet. A new turbine needs {MIN_CALIBRATION_DAYS} day of rows, "
            f"and better {OPENING_DAYS}. If it took part in training, give the file its name."
        )
    for (channel, fault), row_count in prediction.count_sensor_faults().items():
        if channel not in missing_channels:
            yield f"{channel} is {fault} in {row_count:,} of {len(record):,} rows."
