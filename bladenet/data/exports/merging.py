"""Merges one machine's rows from all its files, sorted by time and deduplicated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bladenet.data.conforming import select_channels
from bladenet.data.exports.parse_report import ParseReport
from bladenet.data.records import UNLABELLED, SensorRecord, require_same_channels
from bladenet.errors import BadInput

# Corrected rows and the repeated DST hour conflict occasionally; two machines conflict always.
MAX_CONFLICT_FRACTION_WITHIN_FILE = 0.3
MAX_CONFLICT_FRACTION_BETWEEN_FILES = 0.1


@dataclass(frozen=True)
class RecordPart:
    """The rows of one machine that were read from the file `source`."""

    source: str
    record: SensorRecord


def merge_parts(
    parts: Sequence[RecordPart], is_turbine: bool, parse_report: ParseReport
) -> SensorRecord:
    """Merge `parts` into one record, and count the dropped rows in `parse_report`.

    If `is_turbine`, the parts may have different channels. Otherwise rows may share a timestamp.
    """
    filled = [part for part in parts if len(part.record)]
    filled.sort(key=lambda part: part.record.seconds.min())
    if not filled:
        return parts[0].record
    if not is_turbine:
        require_same_channels([part.record.copy_with_name(part.source) for part in filled])
    records = [
        part.record if is_turbine else _drop_duplicate_rows(part.record, parse_report)
        for part in filled
    ]
    combined = _concatenate_records(records)
    if _is_strictly_increasing(combined):
        return combined
    files = np.repeat(np.arange(len(records)), list(map(len, records)))
    occurrences = (
        np.zeros(len(combined))
        if is_turbine
        else np.concatenate(list(map(_count_earlier_occurrences, records)))
    )
    order = np.lexsort((occurrences, combined.seconds))
    is_first = (np.diff(combined.seconds[order], prepend=-np.inf) > 0) | (
        np.diff(occurrences[order], prepend=0) != 0
    )
    result = combined[order[is_first]]
    duplicates = combined[order[~is_first]]
    target_rows = np.cumsum(is_first)[~is_first] - 1
    is_conflict = _merge_duplicates(result, duplicates, target_rows)
    pairs = np.column_stack([files[order[is_first]][target_rows], files[order[~is_first]]])
    for (first, second), count in zip(
        *np.unique(pairs[is_conflict], axis=0, return_counts=True), strict=True
    ):
        _require_one_machine(
            filled[first], filled[second], count, "turbine" if is_turbine else "machine"
        )
    if count := int(np.count_nonzero(~is_conflict)):
        parse_report.dropped_rows["repeats or completes another row"] += count
    if count := int(np.count_nonzero(is_conflict)):
        parse_report.dropped_rows["has the time of an earlier row, but other values"] += count
        parse_report.add_note(
            "if repeated times come from a clock change, pass --set time_zone=AREA/CITY"
        )
    return result


def _is_strictly_increasing(record: SensorRecord) -> bool:
    return bool((record.seconds[1:] > record.seconds[:-1]).all())


def _concatenate_records(records: Sequence[SensorRecord]) -> SensorRecord:
    if len(records) == 1:
        return records[0]
    channels = sorted({channel for record in records for channel in record.channels})
    return replace(
        records[0],
        channels=tuple(channels),
        seconds=np.concatenate([record.seconds for record in records]),
        values=np.concatenate([select_channels(record, channels).values for record in records]),
        labels=np.concatenate([record.labels for record in records]),
        ignored=frozenset().union(*(record.ignored for record in records)),
    )


def _drop_duplicate_rows(record: SensorRecord, parse_report: ParseReport) -> SensorRecord:
    if _is_strictly_increasing(record):
        return record
    rows = pl.DataFrame([record.seconds, record.labels, *record.values.T])
    is_first = rows.select(pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()
    if not is_first.all():
        parse_report.dropped_rows["repeats or completes another row"] += int((~is_first).sum())
    return record[np.flatnonzero(is_first)]


def _count_earlier_occurrences(record: SensorRecord) -> NDArray[np.float64]:
    """Return, for each row, the number of earlier rows with the same timestamp."""
    counts = pl.DataFrame({"time": record.seconds}).select(pl.int_range(pl.len()).over("time"))
    return counts.to_series().to_numpy().astype(np.float64)


def _merge_duplicates(
    target: SensorRecord, duplicates: SensorRecord, target_rows: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Fill missing values of `target` from `duplicates`, and mark the duplicates that conflict."""
    is_conflict = np.zeros(len(duplicates), bool)
    for target_values, duplicate_values in zip(target.values.T, duplicates.values.T, strict=True):
        known = ~np.isnan(duplicate_values)
        filling = known & np.isnan(target_values[target_rows])
        target_values[target_rows[filling]] = duplicate_values[filling]
        is_conflict |= known & ~np.isclose(target_values[target_rows], duplicate_values)
    known = duplicates.labels != UNLABELLED
    filling = known & (target.labels[target_rows] == UNLABELLED)
    target.labels[target_rows[filling]] = duplicates.labels[filling]
    return np.asarray(is_conflict | (known & (target.labels[target_rows] != duplicates.labels)))


def _require_one_machine(
    first: RecordPart, second: RecordPart, conflict_count: int, noun: str
) -> None:
    row_count = min(len(first.record), len(second.record))
    if first is second and conflict_count > max(MAX_CONFLICT_FRACTION_WITHIN_FILE * row_count, 1):
        raise BadInput(
            f"{first.source}: {conflict_count} of {row_count} rows repeat a time with other "
            f"values; if they are of several {noun}s, name the column with --set "
            "columns.turbine=COLUMN, and if the times lost their seconds, export them again"
        )
    if first is not second and conflict_count > MAX_CONFLICT_FRACTION_BETWEEN_FILES * row_count:
        raise BadInput(
            f"{first.source} and {second.source} hold different rows for '{first.record.name}' "
            f"in the same period; if these are two {noun}s, give each its own name"
        )
