"""The single path from export files to records, for training, prediction and `data check`."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bladenet.data.channels import CHANNELS, ESSENTIAL_CHANNELS, match_channels
from bladenet.data.conforming import conform_record, resample_record, select_channels
from bladenet.data.exports.directories import derive_turbine_names, list_export_files
from bladenet.data.exports.events import EventLog, is_event_log, is_log_with_readings, read_log
from bladenet.data.exports.keys import infer_cell_type
from bladenet.data.exports.labelling import label_by_events
from bladenet.data.exports.layout import (
    TableLayout,
    find_key_columns,
    find_layout,
    get_configured_columns,
    require_known_keys,
)
from bladenet.data.exports.merging import RecordPart, merge_parts
from bladenet.data.exports.parse_report import ParseReport
from bladenet.data.exports.parsing import parse_records
from bladenet.data.exports.tables import (
    RawTable,
    normalize_column_name,
    open_tables,
    wrap_read_errors,
)
from bladenet.data.exports.tags import pivot_tag_table
from bladenet.data.records import SensorRecord, require_same_channels
from bladenet.data.task19 import STEP_SECONDS, WEAK_LABELS_DESCRIPTION, derive_task19_labels
from bladenet.data.vocabulary import parse_name, split_signal_name
from bladenet.errors import BadInput
from bladenet.settings import Settings, apply_mapping_file

MAX_LISTED_COLUMNS = 12
LABEL_SOURCES_HINT = "list icing periods with --events FILE, or pass --set weak_labels=true"


class NotSignalsError(BadInput):
    """The file is readable but holds no signals. `log` is set if it is an event log."""

    def __init__(self, message: str, log: EventLog | None = None) -> None:
        super().__init__(message)
        self.log = log


def read_records(
    path: Path,
    settings: Settings,
    *,
    require_labels: bool = True,
    keep_source_step: bool = False,
    optional_keys: Collection[str] = (),
    failures: dict[str, str] | None = None,
) -> list[SensorRecord]:
    """Read one record per machine from `path`, with `settings.channels` and `step_seconds`.

    Unless `require_labels`, labels are optional and come only from a label column.
    `keep_source_step` skips resampling. The files may lack what the `optional_keys` of
    `settings.columns` and `settings.units` name. If `failures` is given, an error in one file or
    turbine is stored there under the turbine's name, and the others are read.
    """
    if not require_labels:
        settings = apply_mapping_file(settings).model_copy(
            update={"events": None, "weak_labels": False}
        )
    records = read_raw_records(
        path, settings, ParseReport(), require_labels, optional_keys, failures
    )
    channels = settings.channels or sorted(
        {name for source_record in records for name in source_record.channels}
    )
    if keep_source_step:
        return [select_channels(record, channels) for record in records]
    settings = settings.model_copy(update={"channels": tuple(channels)})
    return [conform_record(record, settings) for record in records]


def read_raw_records(
    path: Path,
    settings: Settings,
    parse_report: ParseReport,
    require_labels: bool,
    optional_keys: Collection[str] = (),
    failures: dict[str, str] | None = None,
) -> list[SensorRecord]:
    """Like `read_records`, but keep each machine's channels and step, and fill `parse_report`."""
    settings = apply_mapping_file(settings)
    require_known_keys(settings)
    if settings.events and settings.weak_labels:
        raise BadInput("labels come from 'events' or from 'weak_labels'; set only one")
    parts = _read_parts(path, settings, parse_report, require_labels, failures)
    _require_configured_columns(path, settings, parse_report, optional_keys)
    by_name: dict[str, list[RecordPart]] = {}
    for part in parts:
        by_name.setdefault(part.record.name, []).append(part)
    icing, records = settings.task_spec.has_turbine_data, []
    for name, machine_parts in by_name.items():
        with _record_failure(failures, name):
            record = merge_parts(machine_parts, icing, parse_report)
            if icing and len(record):
                _require_essentials(record, machine_parts[0].source, parse_report)
            records.append(_apply_weak_labels(record) if settings.weak_labels else record)
    filled = list(filter(len, records))
    if not filled:
        raise BadInput(next(iter((failures or {}).values()), f"{path} holds no data rows"))
    if not icing and not settings.channels:
        require_same_channels(filled)
    records = [
        merged_record if len(merged_record) else filled[0][:0].copy_with_name(merged_record.name)
        for merged_record in records
    ]
    if parse_report.is_scaled or parse_report.power_is_fraction:
        records = [replace(merged_record, has_power_in_kw=False) for merged_record in records]
    if settings.events:
        parse_report.label_source = f"the events in {settings.events}"
        records = label_by_events(records, settings.events, settings, parse_report)
    elif settings.weak_labels:
        parse_report.label_source = WEAK_LABELS_DESCRIPTION
    elif require_labels and parse_report.label_source is None:
        raise BadInput(f"{path} has no label column; name it with --label, {LABEL_SOURCES_HINT}")
    return [replace(record, notices=tuple(parse_report.notices)) for record in records]


def require_ignored_columns(settings: Settings, records: Sequence[SensorRecord]) -> None:
    """Raise `BadInput` unless each of `settings.ignore` was a column of `records`.

    A misspelt name would leave the column among the inputs.
    """
    settings = apply_mapping_file(settings)
    for name in settings.ignore:
        if normalize_column_name(name) == normalize_column_name(settings.label):
            raise BadInput(f"'{name}' is the label column and cannot be ignored")
        if not any(normalize_column_name(name) in record.ignored for record in records):
            raise BadInput(f"{settings.data}: no column '{name}' to ignore")


@contextmanager
def _record_failure(failures: dict[str, str] | None, name: str) -> Iterator[None]:
    """Store a `BadInput` as `failures[name]`, or let it propagate if `failures` is None."""
    try:
        yield
    except BadInput as error:
        if failures is None:
            raise
        failures[name] = str(error)


def _read_parts(
    path: Path,
    settings: Settings,
    parse_report: ParseReport,
    require_labels: bool,
    failures: dict[str, str] | None,
) -> list[RecordPart]:
    icing = settings.task_spec.has_turbine_data
    file_records: list[tuple[Path, SensorRecord]] = []
    skipped: list[NotSignalsError] = []
    file_errors: dict[str, str] = {}
    for file in list_export_files(path, icing, excluded=(settings.events, settings.test)):
        with (
            _record_failure(None if failures is None else file_errors, str(file)),
            wrap_read_errors(file),
        ):
            file_records += _read_file(
                file, file == path, settings, parse_report, require_labels, skipped
            )
        parse_report.file_count += 1
    if file_errors and not file_records:
        raise BadInput(next(iter(file_errors.values())))
    if skipped and not file_records:
        with wrap_read_errors(path):
            raise skipped[0]
    unnamed = {file: record for file, record in file_records if not record.name}
    parse_report.has_machine_names = len(file_records) > 1 or not unnamed
    unnamed |= {Path(file): SensorRecord.create_empty("") for file in file_errors}
    names = derive_turbine_names(path, unnamed) if icing else {file: file.stem for file in unnamed}
    if failures is not None:
        failures |= {names[Path(file)]: message for file, message in file_errors.items()}
    return [
        RecordPart(str(file), parsed_record.copy_with_name(parsed_record.name or names[file]))
        for file, parsed_record in file_records
    ]


def _read_file(
    file: Path,
    is_only_file: bool,
    settings: Settings,
    parse_report: ParseReport,
    require_labels: bool,
    skipped: list[NotSignalsError],
) -> list[tuple[Path, SensorRecord]]:
    """Return the records in `file` with their paths, and add its other tables to `skipped`."""
    file_records = []
    configured_names = {
        *dict(settings.units),
        *(name for _, names in settings.columns for name in names),
    }
    for opened in open_tables(file, settings.encoding):
        for note in opened.notes:
            parse_report.add_notice(f"{file.name}: {note}")
        table = opened
        if settings.task_spec.has_turbine_data:
            table = add_signal_name(pivot_tag_table(opened, settings), file, settings)
        parse_report.matched_column_names.update(
            filter(table.find_column, configured_names - parse_report.matched_column_names)
        )
        try:
            records = _read_table_records(table, file, settings, parse_report, require_labels)
        except NotSignalsError as error:
            # Vendors put logs beside the signals, and notes on a sheet of their own.
            if not table.sheet and (is_only_file or not error.log):
                raise
            skipped.append(error)
            parse_report.add_note(f"{file.name} {table.sheet or ''}".strip() + " holds no signals")
            continue
        file_records += [(_get_table_path(file, table), record) for record in records]
    return file_records


def _require_configured_columns(
    path: Path, settings: Settings, parse_report: ParseReport, optional_keys: Collection[str]
) -> None:
    for key, names in settings.columns:
        if key not in optional_keys and parse_report.matched_column_names.isdisjoint(names):
            raise BadInput(f"{path}: no column '{names[0]}', which columns.{key} names")
    for key, _ in settings.units:
        if key not in {*optional_keys, *CHANNELS, *parse_report.matched_column_names}:
            raise BadInput(
                f"{path}: no channel or column '{key}', which has a unit in the settings"
            )


def _get_table_path(file: Path, table: RawTable) -> Path:
    """Return the path of `table`, treating a workbook as a directory of sheets."""
    return file / f"{table.sheet}{file.suffix}" if table.sheet else file


def _read_table_records(
    table: RawTable, file: Path, settings: Settings, parse_report: ParseReport, require_labels: bool
) -> list[SensorRecord]:
    if not table.captions:
        return [SensorRecord.create_empty("")]
    layout = find_layout(table, settings, parse_report)
    has_essentials = any(
        set(ESSENTIAL_CHANNELS) <= signals.keys() for signals in layout.signals.values()
    )
    if not layout.signal_columns and not settings.task_spec.has_turbine_data:
        raise BadInput("has no sensor columns")
    if settings.task_spec.has_turbine_data and not has_essentials:
        if (
            is_log_with_readings(table, layout.time, settings)
            if layout.signal_columns
            else is_event_log(table)
        ):
            message = (
                "is an event log, not SCADA signals; to label signals, pass it as --events FILE"
            )
            raise NotSignalsError(message, read_log(table, file, settings))
        if not layout.signal_columns:
            raise NotSignalsError(_format_missing_channel("wind_speed", list(table.captions)))
    parse_report.unused_columns |= layout.unused
    if not (settings.events or settings.weak_labels):
        _record_label_source(table, layout, settings, parse_report, require_labels)
    return parse_records(table, layout, settings, parse_report)


def _record_label_source(
    table: RawTable,
    layout: TableLayout,
    settings: Settings,
    parse_report: ParseReport,
    require_labels: bool,
) -> None:
    if layout.labels:
        parse_report.label_source = f"the column '{next(iter(layout.labels.values()))}'"
    elif require_labels and any(
        set(ESSENTIAL_CHANNELS) <= signals.keys() for signals in layout.signals.values()
    ):
        raise BadInput(f"{_format_missing_label(table, settings)}, {LABEL_SOURCES_HINT}")
    elif require_labels and not settings.task_spec.has_turbine_data:
        raise BadInput(_format_missing_label(table, settings))


def _format_missing_label(table: RawTable, settings: Settings) -> str:
    columns = _format_column_list(list(table.captions))
    return f"no label column '{settings.label}' among {columns}; name it with --label"


def _require_essentials(record: SensorRecord, source: str, parse_report: ParseReport) -> None:
    for channel in ESSENTIAL_CHANNELS:
        if channel not in record.channels and channel not in record.ignored:
            raise NotSignalsError(
                f"{source}: {_format_missing_channel(channel, list(parse_report.unused_columns))}"
            )


def _format_missing_channel(channel: str, columns: list[str]) -> str:
    among = f" among {_format_column_list(columns)}" if columns else ""
    return (
        f"does not look like a turbine's SCADA signals: no column '{channel}' was recognised"
        f"{among}; name it with --set columns.{channel}=COLUMN, or for other sensors use "
        "--task series"
    )


def _format_column_list(columns: list[str]) -> str:
    more = f" and {len(columns) - MAX_LISTED_COLUMNS} more" if columns[MAX_LISTED_COLUMNS:] else ""
    return ", ".join(column[:40] for column in columns[:MAX_LISTED_COLUMNS]) + more


def _apply_weak_labels(record: SensorRecord) -> SensorRecord:
    """The Task 19 rule needs ten-minute means, so each row takes the label of its step."""
    if not len(record):
        return record
    if not record.has_timestamps:
        raise BadInput(f"'{record.name}' has no dates and times, which weak labels need")
    steps = resample_record(record, STEP_SECONDS)
    return replace(
        record, labels=derive_task19_labels(steps)[steps.seconds.searchsorted(record.seconds)]
    )


def add_signal_name(table: RawTable, file: Path, settings: Settings) -> RawTable:
    """Return `table`, with the signal that its sheet or `file` names in its columns' captions.

    That applies only to columns such as `Value` or `T01`, which name no signal themselves.
    """
    signal, _ = split_signal_name(table.sheet or file.stem)
    if not match_channels({signal: signal}) or match_channels(table.captions):
        return table
    configured = get_configured_columns(table, settings)
    time, machine = find_key_columns(table, list(table.captions), configured, ("turbine", "asset"))
    if time is None or configured.keys() - {"time", "turbine"}:
        return table
    captions = dict(table.captions)
    for column in captions.keys() - {*time.names, machine}:
        parsed = parse_name(captions[column])
        is_turbine = parsed.unknown or parsed.numbers
        if infer_cell_type(table, column) in ("number", None) and re.search(
            r"\w", captions[column]
        ):
            captions[column] += f"{'.' if is_turbine else ' '}{signal}"
    return replace(table, captions=captions)
