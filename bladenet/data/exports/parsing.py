"""Parses one table of signals into a record per machine, with rows in file order."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import tzinfo

import numpy as np
import polars as pl

from bladenet.data.channels import CHANNELS
from bladenet.data.exports import cells, timestamps
from bladenet.data.exports.cleaning import clean_channels
from bladenet.data.exports.keys import TimeColumns, find_title_machine
from bladenet.data.exports.layout import TableLayout
from bladenet.data.exports.parse_report import ParseReport
from bladenet.data.exports.tables import RawTable
from bladenet.data.records import UNLABELLED, SensorRecord
from bladenet.errors import BadInput
from bladenet.settings import Settings

MAX_RECORDS = 4096  # Per file. A column with more distinct names is not a machine column.
# Totals, footers and repeated headers have no time. More such rows indicate another error.
MAX_UNTIMED_ROWS, MAX_UNTIMED_FRACTION = 12, 0.02
TIME_COLUMN = "\0time"


def parse_records(
    table: RawTable, layout: TableLayout, settings: Settings, parse_report: ParseReport
) -> list[SensorRecord]:
    """Parse `table` by `layout` into one record per machine, whose name may be empty."""
    rows = _parse_rows(table, layout, settings, parse_report)
    machines = parse_machine_names(rows[layout.machine]) if layout.machine and len(rows) else None
    if layout.time:
        column = rows[TIME_COLUMN].alias(" + ".join(layout.time.names))
        zone = resolve_time_zone(table, layout.time, settings)
        times = timestamps.parse_timestamps(column, settings.date_format, zone, machines)
        parse_report.time_columns |= dict.fromkeys(layout.time.names)
    else:
        times = timestamps.Timestamps(np.arange(len(rows), dtype=np.float64), has_timestamps=False)
    _record_time_range(times, parse_report)
    labels_by_column = {
        column: _parse_label_column(rows[column], settings) for column in layout.labels.values()
    }
    # Column-major order, because every step up to resampling works on columns.
    matrix = rows.select(layout.signal_columns).to_numpy(order="fortran", writable=True)
    numbers = dict(zip(layout.signal_columns, matrix.T, strict=True))
    del rows
    records = []
    for tag, signals in layout.signals.items():
        channels = clean_channels(numbers, signals, table, settings, parse_report)
        reuses_matrix = [signals.get(name) for name in channels] == [
            (column_name,) for column_name in numbers
        ]
        values = matrix if reuses_matrix else np.empty((len(channels), len(matrix)), np.float32).T
        for column_index, column_values in enumerate(channels.values()):
            values[:, column_index] = column_values
        unlabelled = np.full(len(values), UNLABELLED, np.int8)
        labels = (
            labels_by_column[layout.labels[tag]].to_numpy() if tag in layout.labels else unlabelled
        )
        name = tag or find_title_machine(table) or ""
        combined = SensorRecord(
            name,
            tuple(channels),
            times.seconds,
            values,
            labels,
            layout.ignored,
            times.has_timestamps,
        )
        records += (
            [combined]
            if machines is None
            else _split_by_machine(combined, machines, bool(layout.time))
        )
    return records


def resolve_time_zone(table: RawTable, time: TimeColumns, settings: Settings) -> tzinfo | None:
    """Return the time zone that `table` declares, or else that of `settings`, or None."""
    configured_zone = timestamps.parse_time_zone(settings.time_zone) if settings.time_zone else None
    captions = " ".join(table.captions[name] for name in time.names)
    return timestamps.find_declared_zone(captions, table.title) or configured_zone


def parse_machine_names(column: pl.Series) -> pl.Series:
    """Return the normalized names in `column`; reject more than `MAX_RECORDS` distinct ones."""
    distinct_values = column.unique()
    names = cells.normalize_names(distinct_values)
    if names.n_unique() > MAX_RECORDS:
        raise BadInput(f"column '{column.name}' holds more than {MAX_RECORDS} names")
    return column.replace_strict(distinct_values, names, return_dtype=pl.String)


def iter_data_rows(
    table: RawTable,
    batches: Iterator[pl.DataFrame],
    time: TimeColumns | None,
    parse_report: ParseReport,
) -> Iterator[tuple[pl.DataFrame, pl.Series]]:
    """Yield the data rows of each of `batches`, with `TIME_COLUMN` added, and their row indices."""
    row_offset, untimed_count, data_row_count, first_untimed_location = 0, 0, 0, ""
    first = time.combine_columns(table.sample).cast(pl.String).drop_nulls() if time else pl.Series()
    time_pattern = r"^[-+.]?\d" if len(first) and first[0][:1].isdigit() else r"\d"
    for batch in batches:
        if time:
            batch = batch.with_columns(time.combine_columns(batch).alias(TIME_COLUMN))
            keep = _has_time(batch[TIME_COLUMN], time_pattern)
            if not keep.all() and len(
                untimed_rows := (_mask_nonempty_rows(batch) & ~keep).arg_true()
            ):
                first_untimed_location = (
                    first_untimed_location
                    or f"column '{time.names[0]}': data row {row_offset + untimed_rows[0] + 1}"
                )
                untimed_count += len(untimed_rows)
        else:
            keep = _mask_nonempty_rows(batch)
        data_row_count += int(keep.sum())
        yield batch if keep.all() else batch.filter(keep), keep.arg_true() + row_offset
        row_offset += len(batch)
    if untimed_count > max(
        min(MAX_UNTIMED_ROWS, data_row_count // 2), MAX_UNTIMED_FRACTION * data_row_count
    ):
        raise BadInput(f"{first_untimed_location} has no time, nor have {untimed_count - 1} more")
    if untimed_count:
        parse_report.dropped_rows["no time, such as totals and repeated headers"] += untimed_count


def _has_time(column: pl.Series, time_pattern: str) -> pl.Series:
    # If the minimum and maximum cells begin with a digit, all do.
    if column.dtype != pl.String or "0" <= str(column.min()) <= str(column.max()) < ":":
        return column.is_not_null()
    return column.str.contains(time_pattern).fill_null(False)


def _mask_nonempty_rows(batch: pl.DataFrame) -> pl.Series:
    """Mark the rows of `batch` in which any cell holds more than whitespace."""
    filled = pl.repeat(False, len(batch), eager=True)
    for column in batch:
        if not filled.all():
            known = column.str.strip_chars() != "" if column.dtype == pl.String else None
            filled |= column.is_not_null() if known is None else known.fill_null(False)
    return filled


def _parse_rows(
    table: RawTable, layout: TableLayout, settings: Settings, parse_report: ParseReport
) -> pl.DataFrame:
    decimal_separators = {
        name: cells.detect_decimal_separator(table.first_cells[name])
        for name in layout.signal_columns
    }
    # A column of integers, or of `1,200`, takes the decimal mark of the others.
    if len(detected_separators := set(filter(None, decimal_separators.values()))) == 1:
        decimal_separators = dict.fromkeys(decimal_separators, detected_separators.pop())
    keys = {TIME_COLUMN, layout.machine, *layout.labels.values()} - decimal_separators.keys()
    measured = {
        column
        for signals in layout.signals.values()
        for channel in signals.keys() & CHANNELS.keys()
        for column in signals[channel]
        if settings.task_spec.has_turbine_data
    }
    parts = []
    batches = table.iter_batches(layout.columns, float32_columns=layout.signal_columns)
    for batch, row_indices in iter_data_rows(table, batches, layout.time, parse_report):
        try:
            numbers = cells.parse_numbers(
                batch, decimal_separators, measured, parse_report.state_word_counts
            )
        except cells.InvalidCellError as error:
            raise error.copy_with_row(row_indices[error.row]) from None
        parts.append(numbers.hstack([column for column in batch if column.name in keys]))
    return pl.concat(parts)


def _parse_label_column(column: pl.Series, settings: Settings) -> pl.Series:
    if settings.events or settings.weak_labels:
        column = column.clear(len(column))
    elif settings.icing_codes:
        codes = cells.normalize_codes(column)
        iced, unknown = (
            codes.is_in(
                cells.normalize_codes(pl.Series(configured_codes, dtype=pl.String)).implode()
            )
            for configured_codes in (settings.icing_codes, settings.unknown_codes)
        )
        column = iced.cast(pl.Int8).set(unknown.fill_null(False), None)
    return cells.parse_labels(column).fill_null(UNLABELLED)


def _record_time_range(times: timestamps.Timestamps, parse_report: ParseReport) -> None:
    parse_report.row_count += len(times.seconds)
    if len(times.seconds):
        first, last = (
            (float(times.seconds[row]), times.format_row(row))
            for row in (int(times.seconds.argmin()), int(times.seconds.argmax()))
        )
        parse_report.first_time = min(
            parse_report.first_time or first, first, key=lambda bound: bound[0]
        )
        parse_report.last_time = max(
            parse_report.last_time or last, last, key=lambda bound: bound[0]
        )


def _split_by_machine(
    combined: SensorRecord, machines: pl.Series, has_time: bool
) -> list[SensorRecord]:
    for row in machines.is_null().arg_true()[:1]:
        raise BadInput(f"column '{machines.name}': data row {row + 1} has no name")
    groups = machines.to_frame("name").with_row_index().group_by("name").agg("index").sort("name")
    records = []
    for name, row_indices in zip(groups["name"], groups["index"], strict=True):
        record = combined if len(groups) == 1 else combined[row_indices.to_numpy().astype(np.intp)]
        seconds = record.seconds if has_time else np.arange(len(record), dtype=np.float64)
        records.append(replace(record, name=name, seconds=seconds))
    return records
