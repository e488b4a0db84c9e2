"""Reads a list of icing periods, or a general event log, into a table of events."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bladenet.data.exports import cells, timestamps
from bladenet.data.exports.keys import (
    PLACEHOLDER_TIME,
    TimeColumns,
    find_time_columns,
    find_title_machine,
    infer_cell_type,
    is_end_caption,
)
from bladenet.data.exports.layout import find_key_columns, get_configured_columns
from bladenet.data.exports.parse_report import ParseReport
from bladenet.data.exports.parsing import (
    TIME_COLUMN,
    iter_data_rows,
    parse_machine_names,
    resolve_time_zone,
)
from bladenet.data.exports.tables import RawTable, normalize_column_name
from bladenet.data.records import SECONDS_PER_DAY
from bladenet.data.vocabulary import parse_name
from bladenet.errors import BadInput
from bladenet.settings import Settings

MAX_LOG_NUMERIC_COLUMNS = 8  # A table with more columns of numbers holds measurements or counters.
MAX_LOGGER_STEP_SECONDS = 3600
CODE_RANK, KIND_RANK, MESSAGE_RANK, COMMENT_RANK = range(4)
DURATION_UNITS = {r"s|sec|seconds?": 1, r"min|minutes?": 60, r"h|hrs?|hours?": 3600}
ALL_TURBINES = r"(?i)^(\*|all( turbines)?|alle)$"
RAISED_WORDS = ("on", "active", "raised", "set", "came", "coming", "in", "kommt", "gekommen")
CLEARED_WORDS = (
    "off", "inactive", "cleared", "reset", "gone", "going", "out", "geht", "gegangen",
)  # fmt: skip
HEADING_PREFIX = r"(?i)^(turbine|wtg|wea|anlage|unit|device)( name| id)? ?: ?"


@dataclass(frozen=True)
class EventLog:
    """Each event has a `machine`, which may be null, a `start`, and an `end`, which may be NaN."""

    source: str
    events: pl.DataFrame
    codes: pl.DataFrame  # The columns that identify the event type, best first.
    has_ends: bool
    starts: timestamps.Timestamps

    def summarize_codes(self) -> list[dict[str, str | int | None]]:
        """Return the first code column's codes, most frequent first, each with a sample message."""
        if not self.codes.width:
            return []
        code, *others = self.codes.columns
        messages = [name for name in others if parse_name(name).meanings & {"message", "comment"}]
        example_message = pl.col(messages[0]).drop_nulls().first() if messages else pl.lit(None)
        coded = self.codes.drop_nulls(code)
        groups = coded.group_by(
            cells.normalize_codes(coded[code]).alias(TIME_COLUMN), maintain_order=True
        )
        counted = groups.agg(code=pl.col(code).mode().min(), events=pl.len(), about=example_message)
        return (
            counted.drop(TIME_COLUMN)
            .sort("events", descending=True, maintain_order=True)
            .to_dicts()
        )


def is_event_log(table: RawTable) -> bool:
    """Return whether the columns of `table` are those of an event log or a list of periods."""
    cell_types = [infer_cell_type(table, column) for column in table.captions]
    time_types = {"moment", "date"} & set(cell_types)
    meanings = {
        meaning for caption in table.captions.values() for meaning in parse_name(caption).meanings
    }
    periods = meanings & {"start", "time"} and any(map(is_end_caption, table.captions.values()))
    described = "duration" in meanings or any(
        _rank_code_column(table, candidate) is not None for candidate in table.captions
    )
    return (
        bool(periods or (time_types and described))
        and cell_types.count("number") <= MAX_LOG_NUMERIC_COLUMNS
    )


def is_log_with_readings(
    table: RawTable, time_columns: TimeColumns | None, settings: Settings
) -> bool:
    """Whether `table`, which has a few channels, describes events and has no logger's step."""
    ranks = {_rank_code_column(table, column) for column in table.captions}
    if time_columns is None or not (is_event_log(table) and ranks & {CODE_RANK, MESSAGE_RANK}):
        return False
    column = time_columns.combine_columns(table.sample).drop_nulls()
    try:
        seconds = _parse_event_times(
            column.filter(column.str.contains(r"^\d")), table, time_columns, settings
        ).seconds
    except BadInput:
        return False  # Reading it as signals reports the error with its row.
    steps, counts = np.unique(np.diff(np.unique(seconds)), return_counts=True)
    return len(steps) > 0 and not (
        2 * counts.max() > counts.sum() and steps[counts.argmax()] <= MAX_LOGGER_STEP_SECONDS
    )


def read_log(
    table: RawTable, source: Path | str, settings: Settings, default_turbine: str | None = None
) -> EventLog:
    """Return the events of `table`. Those are of `default_turbine` if the table names none."""
    columns = [
        column for column, caption in table.captions.items() if normalize_column_name(caption)
    ]
    end_columns = [column for column in columns if is_end_caption(table.captions[column])]
    start_columns = [column for column in columns if column not in end_columns]
    configured = {
        key: candidate
        for key, candidate in get_configured_columns(table, settings).items()
        if key == "turbine"
    }
    start, machine = find_key_columns(table, start_columns, configured, ("turbine", "asset"))
    start = start or _find_bound_column(table, start_columns, "start")
    end = find_time_columns(table, end_columns)
    if start is None:
        raise BadInput(f"has no column of start times among {', '.join(columns)}")
    end = (
        end
        or _find_bound_column(table, end_columns)
        or _find_second_time_column(table, start_columns, start)
    )
    same_day = end is not None and infer_cell_type(table, end.date[0]) == "clock"
    if end and same_day:
        if not start.time_of_day:
            raise BadInput(f"column '{end.date[0]}' has no date; write each end with its date")
        end = replace(start, time_of_day=end.date)
    durations = [
        candidate
        for candidate in columns
        if "duration" in parse_name(table.captions[candidate]).meanings
    ]
    used = {machine, *start.names, *(end.names if end else ()), *durations}
    code_columns = _select_code_columns(
        table, [candidate for candidate in columns if candidate not in used], bool(end or durations)
    )
    all_rows = table.read_columns(columns)
    headings, first_heading = _find_group_headings(all_rows, machine, table)
    is_header = pl.col(start.names[0]).cast(pl.String).eq_missing(start.names[0])
    event_rows = all_rows.with_columns(
        pl.when(headings.is_null() & ~is_header).then(pl.all()).name.keep()
    )
    ((rows, indices),) = iter_data_rows(table, iter([event_rows]), start, ParseReport())
    if end and len(rows) < len(event_rows):
        has_end = (
            end.combine_columns(event_rows).cast(pl.String).str.contains(r"\d[-/.]\d.*\d:\d\d")
        )
        for row in has_end.scatter(indices, False).arg_true()[:1]:
            raise BadInput(f"the event in data row {row + 1} has an end, but no start")
    start_times = _parse_event_times(
        rows[TIME_COLUMN].alias(start.names[0]), table, start, settings
    )
    starts = start_times.seconds
    if end:
        ends = _parse_end_times(end.combine_columns(rows), table, end, settings)
        ends[same_day & (ends < starts)] += SECONDS_PER_DAY  # Past midnight.
    else:
        ends = starts + (_parse_durations(rows[durations[0]], table) if durations else np.nan)
    for row in np.flatnonzero(ends < starts)[:1]:
        raise BadInput(f"the event in data row {row + 1} ends before it starts")
    turbines = _get_turbines(
        rows[machine] if machine else None,
        headings.forward_fill().fill_null(pl.lit(first_heading, pl.String)).gather(indices),
        find_title_machine(table) or default_turbine,
        settings,
    )
    events = pl.DataFrame({"start": starts, "end": ends, "machine": turbines})
    codes = _add_combined_code(
        pl.DataFrame([cells.normalize_names(rows[column]) for column in code_columns])
    )
    log = EventLog(str(source), events, codes, bool(end or durations), start_times)
    return log if log.has_ends else _pair_transitions(log)


def _pair_transitions(log: EventLog) -> EventLog:
    """Return `log` with ends, if it has one entry where an alarm comes and one where it goes.

    The entry that clears an alarm stays, as an event without duration.
    """
    for column in log.codes if log.codes.width > 1 else ():
        words = cells.normalize_text(column)
        is_raised, is_cleared = words.is_in(RAISED_WORDS), words.is_in(CLEARED_WORDS)
        if words.has_nulls() or not (is_cleared.any() and (is_raised | is_cleared).all()):
            continue
        code = cells.normalize_codes(log.codes.drop(column.name).to_series())
        if not code.filter(is_raised).is_in(code.filter(is_cleared).implode()).any():
            continue
        entries = log.events.with_columns(code=code, is_cleared=is_cleared)
        cleared_at = pl.when("is_cleared").then("start").backward_fill()
        end = cleared_at.over("machine", "code", order_by="start").fill_null(np.nan)
        return replace(
            log, events=entries.select("start", end.alias("end"), "machine"), has_ends=True
        )
    return log


def _find_group_headings(
    rows: pl.DataFrame, machine: str | None, table: RawTable
) -> tuple[pl.Series, str | None]:
    """Return the turbine that each of `rows` introduces or null, and any such above the header."""
    text = rows.select(pl.all().cast(pl.String).str.strip_chars().replace("", None))
    is_alone = pl.sum_horizontal(pl.all().is_not_null()) == 1
    lone_cells = text.select(pl.when(is_alone).then(pl.coalesce(pl.all()))).to_series()
    turbine_cells = set(text[machine]) if machine else set()
    turbines = {
        cell: _parse_heading(cell, cell in turbine_cells)
        for cell in lone_cells.drop_nulls().unique()
    }
    headings = lone_cells.replace_strict(turbines, default=None, return_dtype=pl.String)
    is_filled = text.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    # A grouped list begins with a heading. Other single-cell rows are footers or remarks.
    if headings.is_null().all() or headings.filter(is_filled)[0] is not None:
        return headings, None
    last_title_line = table.title.strip(",;\t\n ").rpartition("\n")[2]
    if first_heading := find_title_machine(table) or _parse_heading(last_title_line, False):
        return headings, first_heading
    return headings.clear(len(headings)), None


def _parse_heading(cell: str, is_in_turbine_column: bool) -> str | None:
    """Return the turbine that the lone `cell` of a row names, or None for any other text."""
    if re.match(r"(?i)page|week|month|day|total|sum|count", cell):
        return None
    is_numbered = re.fullmatch(r"[^\W\d_]\D{0,30}\d{1,3}[a-zA-Z]?:?", cell)
    if is_numbered or is_in_turbine_column or re.match(HEADING_PREFIX, cell):
        return re.sub(HEADING_PREFIX, "", cell).removesuffix(":")
    return None


def _get_turbines(
    column: pl.Series | None, headings: pl.Series, default: str | None, settings: Settings
) -> pl.Series:
    """Return the turbine of each event, or null for an event of all turbines.

    `column` holds the turbine cells, and `headings` the group heading above each event.
    """
    turbines = cells.normalize_names(headings)
    if column is not None:
        cell_names = parse_machine_names(column)
        # Under a heading, the turbine's column may number the events.
        is_row_id = cell_names.is_unique().all() and cell_names.str.contains(r"^\d+$").all()
        if not (is_row_id and turbines.is_not_null().any()):
            turbines = cell_names.fill_null(turbines)
        if settings.blank_turbine == "above":
            turbines = turbines.replace(['"', "\u3003", "ditto"], None).forward_fill()
            if default is None and turbines.has_nulls():
                raise BadInput(
                    f"column '{column.name}' is blank in the first event; write the turbine's "
                    "name or 'all', or pass --set blank_turbine=all"
                )
    if default is not None:
        turbines = turbines.fill_null(default)
    return turbines.set(turbines.str.contains(ALL_TURBINES).fill_null(False), None)


def _add_combined_code(codes: pl.DataFrame) -> pl.DataFrame:
    """Add a column of codes such as `14:11` if `codes` has a main and a sub-status."""
    main, sub = (
        [name for name in codes.columns if re.match(prefix, normalize_column_name(name))]
        for prefix in ("main|haupt", "sub|neben|zusatz")
    )
    if not (main and sub):
        return codes
    combined = pl.concat_str(main[0], sub[0], separator=":").alias(f"{main[0]}:{sub[0]}")
    return codes.select(main[0], pl.exclude(main[0]), combined)


def _find_bound_column(
    table: RawTable, candidates: list[str], meaning: str | None = None
) -> TimeColumns | None:
    """Find a column such as `start` or `end` that holds Unix times, or is still empty."""
    for column in candidates:
        meanings = parse_name(table.captions[column]).meanings - {"state", "ice"}
        if len(meanings) == 1 and meaning in (None, *meanings):
            return TimeColumns((column,))
    return None


def _find_second_time_column(
    table: RawTable, candidates: list[str], start: TimeColumns
) -> TimeColumns | None:
    """If the column names are unrecognized, treat the second of two time columns as the end."""
    rest = [
        candidate
        for candidate in candidates
        if candidate not in start.names and infer_cell_type(table, candidate) == "moment"
    ]
    return TimeColumns((rest[0],)) if len(rest) == 1 and parse_name(rest[0]).unknown else None


def _select_code_columns(table: RawTable, candidates: list[str], has_ends: bool) -> list[str]:
    """Return the columns that give each event's type. A list of icing periods has only comments."""
    ranks = {
        column: rank
        for column in candidates
        if (rank := _rank_code_column(table, column)) is not None
    }
    if has_ends and set(ranks.values()) <= {COMMENT_RANK}:
        return []
    return sorted(ranks, key=ranks.__getitem__)


def _rank_code_column(table: RawTable, column: str) -> int | None:
    """Return the priority of `column` as the event type, lowest first; None if unsuitable."""
    parsed, cell_type = parse_name(table.captions[column]), infer_cell_type(table, column)
    if cell_type in ("moment", "date", "clock"):
        return None
    if "comment" in parsed.meanings:
        return COMMENT_RANK
    if "code" in parsed.meanings:
        return CODE_RANK
    if "message" in parsed.meanings:
        return MESSAGE_RANK
    if cell_type == "number":
        is_event_id = "name" in parsed.meanings and "event" in parsed.words
        return (
            KIND_RANK if parsed.meanings & {"state", "error", "ice"} and not is_event_id else None
        )
    return KIND_RANK if table.first_cells[column] else None


def _parse_event_times(
    column: pl.Series, table: RawTable, time_columns: TimeColumns, settings: Settings
) -> timestamps.Timestamps:
    return timestamps.parse_timestamps(
        column,
        settings.date_format,
        resolve_time_zone(table, time_columns, settings),
        is_regular=False,
    )


def _parse_end_times(
    column: pl.Series, table: RawTable, time_columns: TimeColumns, settings: Settings
) -> NDArray[np.float64]:
    known = ~cells.normalize_text(column).str.contains(PLACEHOLDER_TIME).fill_null(True)
    ends = np.full(len(column), np.nan)
    column = column.filter(known)
    ends[known.to_numpy()] = _parse_event_times(column, table, time_columns, settings).seconds
    has_time_of_day = column.cast(pl.String).str.contains(":").any()
    if infer_cell_type(table, time_columns.date[0]) == "date" and not has_time_of_day:
        ends += SECONDS_PER_DAY - 1  # "Until 3 March" includes that day.
    return ends


def _parse_durations(column: pl.Series, table: RawTable) -> NDArray[np.float64]:
    text = cells.normalize_text(column)
    clock = text.str.extract_groups(r"^(\d+):(\d\d):(\d\d)$").struct.unnest().cast(pl.Float64)
    if clock.to_series().null_count() == text.null_count():
        return np.asarray(clock.to_numpy() @ [3600, 60, 1])
    for unit, seconds in DURATION_UNITS.items():
        if re.search(rf"(^|_)({unit})(_|$)", normalize_column_name(table.captions[column.name])):
            amounts = cells.parse_numbers(column.to_frame(), {column.name: None}).to_series()
            return np.asarray(amounts.to_numpy() * np.float64(seconds))
    raise BadInput(f"column '{column.name}' needs hh:mm:ss, or s, min or h in its name")
