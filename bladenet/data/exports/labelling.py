"""Labels records from lists of icing periods and from event logs."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bladenet.data.exports import cells, timestamps
from bladenet.data.exports.directories import list_export_files, strip_dates
from bladenet.data.exports.events import EventLog, read_log
from bladenet.data.exports.parse_report import ParseReport
from bladenet.data.exports.tables import normalize_column_name, open_tables, wrap_read_errors
from bladenet.data.exports.turbine_matching import match_turbine_names
from bladenet.data.records import SECONDS_PER_DAY, UNLABELLED, SensorRecord
from bladenet.errors import BadInput
from bladenet.settings import Settings
from bladenet.settings.fields import ONGOING

MAX_LISTED_CODES = 40
# In a log without end times, an entry lasts until the next, up to this limit.
MAX_STATE_SECONDS = 7 * SECONDS_PER_DAY
# Rows further than these margins from a general log, or from a list of periods, stay unlabelled.
LOG_COVERAGE_MARGIN_SECONDS = 30 * SECONDS_PER_DAY
LIST_COVERAGE_MARGIN_SECONDS = 183 * SECONDS_PER_DAY  # Covers a summer, but not another winter.
MAX_ICING_DAYS = 90  # A longer period has a mistyped date.
ICED, CLEAR, UNKNOWN, OTHER = 1, 0, UNLABELLED, 2


class MissingIcingCodesError(BadInput):
    """The settings do not say which codes of `log` mean icing. The message lists its codes."""

    def __init__(self, log: EventLog, problem: str = "is an event log") -> None:
        code_summaries = log.summarize_codes()
        listed = "; ".join(
            f"{summary['code']} ({summary['events']}x, {summary['about']})".replace(", None)", ")")
            for summary in code_summaries[:MAX_LISTED_CODES]
        )
        more = (
            "; `bladenet data check` on the log lists more"
            if code_summaries[MAX_LISTED_CODES:]
            else ""
        )
        super().__init__(
            f"{log.source} {problem}; pick the codes that mean icing with "
            f"--set icing_codes=CODE,CODE. Column '{log.codes.columns[0]}' holds: {listed}{more}"
        )


def get_event_states(log: EventLog, settings: Settings) -> pl.Series:
    """Return ICED, CLEAR, UNKNOWN or OTHER for each event of `log`.

    Raises `BadInput` if an icing period has no plausible end.
    """
    states = _classify_events(log, settings)
    iced = (states == ICED).to_numpy()
    # Without end times, each start would last until the next one. A coded log may have just begun.
    if len(states) > min(log.codes.width, 1) and iced.all() and not log.has_ends:
        raise BadInput(
            f"{log.source} says when icing starts, but not when it stops; add a column 'end' or "
            "'duration', or the entries for the other states"
        )
    days = (log.events["end"] - log.events["start"]).to_numpy() / SECONDS_PER_DAY
    for row in np.flatnonzero(iced & (days > MAX_ICING_DAYS))[:1]:
        raise BadInput(
            f"{log.source}: the icing period from {log.starts.format_row(int(row))} lasts "
            f"{days[row]:,.0f} days, and the limit is {MAX_ICING_DAYS}; correct its dates, "
            "or split it"
        )
    return states


def _classify_events(log: EventLog, settings: Settings) -> pl.Series:
    if not log.codes.width or not len(log.events):
        return pl.repeat(ICED, len(log.events), dtype=pl.Int8, eager=True)
    if settings.icing_codes:
        iced, unknown = (
            _match_codes(log, c) for c in (settings.icing_codes, settings.unknown_codes)
        )
        state = pl.when(iced).then(ICED).when(unknown).then(UNKNOWN).otherwise(OTHER)
        return pl.select(state).to_series()
    for column in log.codes:
        has_state_words = cells.normalize_text(column).is_in(list(cells.STATE_WORDS)).all()
        if has_state_words or normalize_column_name(column.name) == normalize_column_name(
            settings.label
        ):
            states = cells.parse_labels(column)
            if (states == ICED).any():
                return states.fill_null(UNKNOWN)
    raise MissingIcingCodesError(log)


def require_codes(logs: Sequence[EventLog], settings: Settings) -> None:
    """Raise if a code in `settings` is in none of `logs`: a typo would label events as ice-free."""
    coded = [log for log in logs if log.codes.width]
    for code in (*settings.icing_codes, *settings.unknown_codes):
        if coded and not any(_match_codes(log, [code]).any() for log in coded):
            raise MissingIcingCodesError(coded[0], f"has no code '{code}'")


def label_by_events(
    records: Sequence[SensorRecord], path: Path, settings: Settings, parse_report: ParseReport
) -> list[SensorRecord]:
    """Return `records` labelled from the event files at `path`, with notes in `parse_report`."""
    logs = _read_logs(path, settings)
    require_codes(logs, settings)
    for log in logs:
        if len(log.events) and any(
            record.has_timestamps != log.starts.has_timestamps for record in records
        ):
            raise BadInput(f"only one of {log.source} and the signals has dates and times")
    events = pl.concat(_build_periods(log, settings) for log in logs)
    logged = events["machine"].drop_nulls().unique().sort().to_list()
    record_names = match_turbine_names(logged, [record.name for record in records])
    unmatched_names = [name for name in logged if record_names[name] is None]
    if logged and unmatched_names == logged:
        raise BadInput(
            f"{path} names {', '.join(logged[:10])}, but the signals are of "
            f"{', '.join(record.name for record in records[:10])}; use the same names in both"
        )
    if unmatched_names:
        parse_report.add_note(
            f"the events of {', '.join(unmatched_names[:10])} match no turbine's signals"
        )
    is_general_log = (events["state"] == OTHER).any()
    coverage_end = _get_coverage_end(logs, settings)
    labelled = []
    for record in records:
        names = [name for name in logged if record_names[name] == record.name]
        record_events = events.filter(pl.col("machine").is_null() | pl.col("machine").is_in(names))
        # A turbine without events had no ice, unless its events may be under an unmatched name.
        is_covered = len(record_events) > 0 or not (unmatched_names or is_general_log)
        # If ice-free periods are listed too, the remaining rows stay unlabelled.
        default_label = CLEAR if is_covered and not (events["state"] == CLEAR).any() else UNKNOWN
        labels = np.full(len(record), default_label, np.int8)
        covering_events, margin_seconds = (
            (record_events, LOG_COVERAGE_MARGIN_SECONDS)
            if is_general_log
            else (events, LIST_COVERAGE_MARGIN_SECONDS)
        )
        if (
            len(covering_events)
            and (
                uncovered_rows := _mask_uncovered(
                    record.seconds, covering_events, margin_seconds, settings
                )
            ).any()
        ):
            labels[uncovered_rows] = UNKNOWN
            parse_report.add_note(
                f"{path.name} does not label rows from long before or after its entries"
            )
        labels[_mask_periods(record.seconds, record_events.filter(state=CLEAR))] = CLEAR
        after_end = record.seconds > coverage_end
        labels[after_end] = UNKNOWN
        for state in (UNKNOWN, ICED):
            labels[_mask_periods(record.seconds, record_events.filter(state=state))] = state
        parse_report.rows_after_events += int(np.count_nonzero(labels[after_end] == UNKNOWN))
        labelled.append(replace(record, labels=labels))
    if (events["state"] == ICED).any() and not any(
        ICED in labelled_record.labels for labelled_record in labelled
    ):
        parse_report.add_note(
            "no icing period covers a row; check the dates and time zones of both files"
        )
    if row_count := parse_report.rows_after_events:
        last_entry = f"the last entry of {path.name}"
        limit = f"events_until = {settings.events_until}" if settings.events_until else last_entry
        parse_report.add_notice(
            f"{row_count:,} row(s) are unlabelled because they are newer than {limit}; if the "
            f"list is complete up to a later date, pass --set events_until=DATE (or {ONGOING})"
        )
    return labelled


def _get_coverage_end(logs: Sequence[EventLog], settings: Settings) -> float:
    """Return the time, in seconds, up to which `logs` are complete for every turbine."""
    if settings.events_until == ONGOING:
        return np.inf
    if settings.events_until is None:
        # A future entry is planned or mistyped, so it does not extend the log's coverage.
        now = time.time() + SECONDS_PER_DAY
        times = [log.events.select("start", "end").to_numpy() for log in logs]
        return max(
            float(
                seconds[seconds <= (now if log.starts.has_timestamps else np.inf)].max(
                    initial=-np.inf
                )
            )
            for log, seconds in zip(logs, times, strict=True)
        )
    if not all(log.starts.has_timestamps for log in logs):
        raise BadInput(f"{logs[0].source} has no dates, so events_until can only be {ONGOING}")
    limit = datetime.fromisoformat(settings.events_until)
    if len(settings.events_until) <= len("2024-03-31"):  # A date includes that day.
        limit = datetime.combine(limit, datetime.max.time())
    default_zone = timestamps.parse_time_zone(settings.time_zone) if settings.time_zone else UTC
    return limit.replace(tzinfo=limit.tzinfo or default_zone).timestamp()


def _read_logs(path: Path, settings: Settings) -> list[EventLog]:
    logs, files = [], list_export_files(path, recursive=True)
    for file in files:
        with wrap_read_errors(file):
            for table in (
                candidate
                for candidate in open_tables(file, settings.encoding)
                if candidate.captions
            ):
                # Among several logs, one without a turbine column belongs to the turbine in its
                # file name.
                source_name = table.sheet or (strip_dates(file.stem) if len(files) > 1 else "")
                logs.append(
                    read_log(
                        table,
                        file,
                        settings,
                        source_name if re.search(r"\d", source_name) else None,
                    )
                )
    if not logs:
        raise BadInput(f"{path} holds no header and no events")
    return logs


def _match_codes(log: EventLog, codes: Sequence[str]) -> pl.Series:
    """Mark the events that have one of `codes`. A number matches only the first column with it."""
    columns = [cells.normalize_codes(column) for column in log.codes]
    is_match = pl.repeat(False, len(log.events), eager=True)
    for code in cells.normalize_codes(pl.Series(codes, dtype=pl.String)).drop_nulls():
        matches = [match for column in columns if (match := column.eq_missing(code)).any()]
        for match in matches[:1] if code.isdigit() else matches:
            is_match |= match
    return is_match


def _build_periods(log: EventLog, settings: Settings) -> pl.DataFrame:
    """Give every event an end time. An icing event whose end is too uncertain becomes UNKNOWN."""
    events = log.events.with_columns(state=get_event_states(log, settings).cast(pl.Int8)).sort(
        "start"
    )
    start, end, state = pl.col("start"), pl.col("end").fill_nan(None), pl.col("state")
    moments = events.unique(["machine", "start"], maintain_order=True)
    following = moments.select("machine", "start", following=start.shift(-1).over("machine"))
    events = events.join(following, on=["machine", "start"], nulls_equal=True)
    length = (pl.col("following") - start).fill_null(np.inf)
    is_uncertain = end.is_null() & (log.has_ends | (length > MAX_STATE_SECONDS)) & (state == ICED)
    # The interval excludes the timestamp of the next entry.
    inferred_end = (
        start
        + pl.when(is_uncertain).then(length.clip(None, MAX_STATE_SECONDS)).otherwise(length)
        - 1e-3
    )
    return events.select(
        "machine",
        "start",
        end=end.fill_null(inferred_end),
        state=pl.when(is_uncertain).then(pl.lit(UNKNOWN, pl.Int8)).otherwise(state),
    )


def _mask_periods(seconds: NDArray[np.float64], periods: pl.DataFrame) -> NDArray[np.bool_]:
    """Mark the `seconds` that lie within one of `periods`, both ends included."""
    changes = np.zeros(len(seconds) + 1, np.int32)
    np.add.at(changes, np.searchsorted(seconds, periods["start"].to_numpy()), 1)
    np.add.at(changes, np.searchsorted(seconds, periods["end"].to_numpy(), side="right"), -1)
    return np.cumsum(changes[:-1]) > 0


def _mask_uncovered(
    seconds: NDArray[np.float64],
    events: pl.DataFrame,
    min_margin_seconds: float,
    settings: Settings,
) -> NDArray[np.bool_]:
    """The rows far outside `events`. A date in `events_until` replaces the limit after them."""
    starts = np.sort(events["start"].to_numpy())
    margin_seconds = np.diff(starts).max(initial=min_margin_seconds)
    latest = starts[-1] + margin_seconds if settings.events_until in (None, ONGOING) else np.inf
    return np.asarray((seconds < starts[0] - margin_seconds) | (seconds > latest))
