"""Builds the `bladenet data check` report: how files parse, and whether they fit a federation."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bladenet.data.channels import CORE_CHANNELS
from bladenet.data.exports.events import EventLog
from bladenet.data.exports.layout import DEFAULT_LABEL
from bladenet.data.exports.parse_report import ChannelSource, ParseReport
from bladenet.data.exports.reading import (
    LABEL_SOURCES_HINT,
    read_raw_records,
    require_ignored_columns,
)
from bladenet.data.records import UNLABELLED, SensorRecord
from bladenet.settings import Settings, apply_mapping_file

FORMAT_VERSION = 1
GAP_STEPS = 1.5
MAX_SAMPLED_INTERVALS = 100_000
MAX_LISTED_STATES = 12

DataCheckReport = dict[str, Any]


def check_sensor_data(path: Path, settings: Settings, federated: bool) -> DataCheckReport:
    """Return the report on the exports at `path`.

    If `federated`, `settings` holds a federation's task, channels and step, and the report says
    whether the data can join.
    """
    settings, parse_report = apply_mapping_file(settings), ParseReport()
    has_explicit_label = settings.label != DEFAULT_LABEL
    records = read_raw_records(path, settings, parse_report, require_labels=has_explicit_label)
    require_ignored_columns(settings.model_copy(update={"data": path}), records)
    steps = [_find_modal_step(record) for record in records]
    rows_by_step = Counter[float | None]()
    for record, step in zip(records, steps, strict=True):
        rows_by_step[step] += len(record) * (step is not None)
    channels = sorted({channel for record in records for channel in record.channels})
    report = {
        "format": FORMAT_VERSION,
        "kind": "signals",
        "files": parse_report.file_count,
        "rows": parse_report.row_count,
        "start": parse_report.first_time and parse_report.first_time[1],
        "end": parse_report.last_time and parse_report.last_time[1],
        "step_seconds": rows_by_step.most_common(1)[0][0],
        "time_columns": list(parse_report.time_columns),
        "turbines": [record.name for record in records] if parse_report.has_machine_names else [],
        "channels": {
            name: _summarize_channel(name, records, parse_report.sources[name]) for name in channels
        },
        "labels": {
            "source": parse_report.label_source,
            **_count_labels(records),
            "after_events": parse_report.rows_after_events,
        },
        "records": [
            _summarize_record(*record_and_step)
            for record_and_step in zip(records, steps, strict=True)
        ],
        "dropped_rows": dict(parse_report.dropped_rows),
        "unused_columns": parse_report.unused_columns,
        "notes": [*parse_report.notes, *_collect_warnings(records, settings, parse_report)],
    }
    if federated:
        obstacles = _find_join_obstacles(records, steps, settings, parse_report)
        missing_channels = [name for name in settings.channels or () if name not in channels]
        report["federation"] = {
            "can_join": not obstacles,
            "obstacles": obstacles,
            "blank": missing_channels,
        }
    return report


def describe_log(log: EventLog) -> DataCheckReport:
    """Return the report on the event `log`: its time range, turbines and codes."""
    starts, seconds = log.starts, log.starts.seconds
    return {
        "format": FORMAT_VERSION,
        "kind": "event log",
        "rows": len(log.events),
        "start": starts.format_row(int(seconds.argmin())) if len(seconds) else None,
        "end": starts.format_row(int(seconds.argmax())) if len(seconds) else None,
        "step_seconds": None,
        "turbines": log.events["machine"].drop_nulls().unique().sort().to_list(),
        "channels": {},
        "code_columns": log.codes.columns,
        "codes": log.summarize_codes(),
    }


def _find_modal_step(record: SensorRecord) -> float | None:
    """Return the most frequent interval between the rows of `record`."""
    stride = len(record) // MAX_SAMPLED_INTERVALS + 1
    intervals = np.round(record.seconds[1::stride] - record.seconds[:-1:stride], 3)
    distinct_intervals, counts = np.unique(intervals[intervals > 0], return_counts=True)
    if not len(distinct_intervals):
        return None
    step = float(distinct_intervals[counts.argmax()])
    return int(step) if step.is_integer() else step


def _summarize_channel(
    name: str, records: Sequence[SensorRecord], source: ChannelSource
) -> DataCheckReport:
    total, value_count = 0.0, 0
    for values in (record.get_channel(name) for record in records if name in record.channels):
        if np.isnan(part := values.sum(dtype=np.float64)):
            values = values[~np.isnan(values)]
            part = values.sum(dtype=np.float64)
        total, value_count = total + float(part), value_count + len(values)
    columns = list(source.columns)
    return {
        "column": columns[0] if len(columns) == 1 else columns,
        "mean": float(f"{total / value_count:.7g}") if value_count else None,
        "unit": ", ".join(source.units) or None,
        "missing": sum(map(len, records)) - value_count,
        "blanked": source.blanked_count,
    }


def _count_labels(records: Sequence[SensorRecord]) -> dict[str, int]:
    return {
        name: sum(int(np.count_nonzero(record.labels == label)) for record in records)
        for name, label in (("positive", 1), ("negative", 0), ("unknown", UNLABELLED))
    }


def _summarize_record(record: SensorRecord, step: float | None) -> DataCheckReport:
    gaps = int(np.count_nonzero(np.diff(record.seconds) > GAP_STEPS * step)) if step else 0
    described = {"name": record.name, "rows": len(record), "step_seconds": step, "gaps": gaps}
    return described | _count_labels([record])


def _collect_warnings(
    records: Sequence[SensorRecord], settings: Settings, parse_report: ParseReport
) -> list[str]:
    warnings = [
        f"column '{column}': {word[:40]!r} is read as a blank in {count:,} row(s)"
        for (column, word), count in parse_report.state_word_counts.most_common(MAX_LISTED_STATES)
    ]
    if not all(record.has_timestamps for record in records):
        warnings.append("no dates and times were found; name them with --set columns.time=COLUMN")
    if settings.task_spec.has_turbine_data:
        if parse_report.label_source is None:
            warnings.append(f"to train, name a label column with --label, {LABEL_SOURCES_HINT}")
        elif not _count_labels(records)["positive"]:
            warnings.append("no row is iced, so these files alone cannot train a model")
        if any("ambient_temp" not in record.channels for record in records):
            warnings.append("without ambient_temp, ice cannot be told from other losses of power")
    return warnings


def _find_join_obstacles(
    records: Sequence[SensorRecord],
    steps: Sequence[float | None],
    settings: Settings,
    parse_report: ParseReport,
) -> list[str]:
    obstacles = []
    if _count_labels(records)["unknown"] == sum(map(len, records)):
        obstacles.append("no row has a label")
    icing = settings.task_spec.has_turbine_data
    if parse_report.is_scaled:
        obstacles.append("the values are scaled, so 0 °C cannot be found")
    required_channels = [
        name
        for name in settings.channels or CORE_CHANNELS * icing
        if name in CORE_CHANNELS or not icing
    ]
    for record, step in zip(records, steps, strict=True):
        for name in required_channels if len(record) else ():
            if name not in record.channels or np.isnan(record.get_channel(name)).all():
                obstacles.append(f"'{record.name}' has no {name}")
        if icing and record.has_timestamps and step and step > GAP_STEPS * settings.step_seconds:
            obstacles.append(
                f"'{record.name}' has a row every {step:g} s, and the federation needs one every "
                f"{settings.step_seconds} s"
            )
    return obstacles
