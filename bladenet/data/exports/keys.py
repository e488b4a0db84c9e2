"""Finds a table's key columns: the timestamp and the machine name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from bladenet.data.exports.cells import MISSING_VALUE_WORDS
from bladenet.data.exports.tables import RawTable
from bladenet.data.vocabulary import parse_name

DATE = (
    r"([a-z]+,? )?(\d{1,4}[-/. 年]+\w+[-/. 月]+\d{1,4}日?"
    r"|\d\d[a-z]{3}\d{4}|[a-z]{3,9} \d\d?,? \d{4})"
)
TIME_OF_DAY = r"\d\d?:\d\d.*"
CELL_TYPE_PATTERNS = {
    "number": r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?",
    "date": DATE,
    "moment": rf"{DATE}\D{{1,2}}\d.*|\d{{8}}[t _-]\d.*",
    "clock": TIME_OF_DAY,
}
MIDNIGHT = r"[ T]00:00:00(\.0+)?$"
# End values that mark an open event: blank, zeros, or a system's minimum or maximum date.
EXTREME_YEAR = "(0000|0001|1601|1753|1899|1900|2099|2100|2999|9999)"
PLACEHOLDER_TIME = (
    rf"^[^1-9]*$|^-1$|^{EXTREME_YEAR}[-/.]|^\d\d?[-/. ]\w+[-/. ]{EXTREME_YEAR}\b"
    r"|^1970[-/.]0?1[-/.]0?1([ t]0?[01]:00|$)|^0?1[-/.]0?1[-/.](19)?70\b"
    r"|^00[./]00[./]00"
)
FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
TIME_WORDS = {"date", "time", "utc", "local", "start", "finish", "side", "second", "velocity"}
CALENDAR_FIELDS = ("year", "month", "day")
EPOCH_DATE = pl.date(1970, 1, 1)
MAX_FOOTER_ROWS = 1  # A footer may put a date in one of two time columns.
MACHINE_WORDS = {"turbine", "wind", "asset", "name"}


@dataclass(frozen=True)
class TimeColumns:
    """The columns of a timestamp: one column, a date and a time of day, or the fields of either."""

    date: tuple[str, ...]
    time_of_day: tuple[str, ...] = ()
    has_day_numbers: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """All column names, those of the date first."""
        return self.date + self.time_of_day

    def combine_columns(self, rows: pl.DataFrame) -> pl.Series:
        """Return the timestamps of `rows` as one series."""
        if len(self.names) == 1:
            column = rows[self.names[0]]
            return column.str.strip_chars() if column.dtype == pl.String else column
        date, time_of_day = (
            pl.concat_str(
                (pl.col(name).cast(pl.String).str.strip_chars() for name in part),
                separator=separator,
            )
            for part, separator in ((self.date, "-"), (self.time_of_day or self.date, ":"))
        )
        if self.has_day_numbers:
            days = date.cast(pl.Float64, strict=False).cast(pl.Int32, strict=False)
            date = (EPOCH_DATE + pl.duration(days=days - 1)).cast(pl.String)
        if self.time_of_day:
            time_of_day = time_of_day.str.replace(r"^(\d\d?)$", "${1}:00")
            date = pl.concat_str(date.str.replace(MIDNIGHT, ""), time_of_day, separator=" ")
        return rows.select(date.alias(" + ".join(self.names))).to_series()


def infer_cell_type(table: RawTable, column: str) -> str | None:
    """Return the key of `CELL_TYPE_PATTERNS` that the first value of `column` matches, or None."""
    cells = (cell[:60].lower() for cell in table.first_cells[column])
    filled = (cell for cell in cells if cell not in MISSING_VALUE_WORDS)
    first = next(filled, "")
    if re.search(PLACEHOLDER_TIME, first) and is_end_caption(table.captions[column]):
        first = next((cell for cell in filled if not re.search(PLACEHOLDER_TIME, cell)), first)
    return next(
        (
            cell_type
            for cell_type, pattern in CELL_TYPE_PATTERNS.items()
            if re.fullmatch(pattern, first)
        ),
        None,
    )


def is_end_caption(caption: str) -> bool:
    """Return whether `caption` names the end of a period."""
    parsed = parse_name(caption)
    return "finish" in parsed.meanings or "end" in parsed.words


def find_time_columns(table: RawTable, candidates: Sequence[str]) -> TimeColumns | None:
    """Return those of the `candidates` that form the timestamp of `table`, or None."""
    parsed = {column: parse_name(table.captions[column]) for column in candidates}
    candidates = [column for column in candidates if "duration" not in parsed[column].meanings]
    cell_types = {column: infer_cell_type(table, column) for column in candidates}
    sparse = _find_sparse_columns(
        table, [column for column in candidates if cell_types[column] == "moment"]
    )

    def select_best(*expected_types: str | None, meaning: str | None = None) -> tuple[str, ...]:
        """Of the columns with `expected_types`, prefer one clearly named as a time, in UTC."""
        matches = [
            column
            for column in candidates
            if cell_types[column] in expected_types
            and (meaning is None or has_meaning(column, meaning))
        ]
        matches.sort(
            key=lambda column: (
                column in sparse,
                not any(has_meaning(column, candidate) for candidate in ("date", "time", "start")),
                "utc" not in parsed[column].meanings,
                "start" not in parsed[column].meanings,
                is_end_caption(table.captions[column]),
            )
        )
        return tuple(matches[:1])

    def has_meaning(column: str, meaning: str) -> bool:
        words = parsed[column].meanings - {"state"}
        others = words - TIME_WORDS - {meaning}
        return meaning in words and not others and not parsed[column].unknown

    parts = select_best("number", meaning="hour")
    parts += select_best("number", meaning="minute") if parts else ()
    parts += select_best("number", meaning="second") if len(parts) == 2 else ()
    counters = [
        candidate
        for candidate in candidates
        if cell_types[candidate] == "number" and has_meaning(candidate, "time")
    ]
    compact = [
        candidate
        for candidate in counters
        if _are_all_matching(table, candidate, r"^([0-2]\d[0-5]\d)(\d\d)?$")
    ]
    time_of_day = select_best("clock") or parts or tuple(compact[:1])
    moment = select_best("moment")
    # A spreadsheet gives a date the time 00:00:00.
    if moment and not (
        select_best("clock", meaning="time") and _are_all_matching(table, moment[0], MIDNIGHT)
    ):
        return TimeColumns(moment)
    if unix := [
        candidate for candidate in counters if _are_all_matching(table, candidate, r"^\d{9}")
    ]:
        return TimeColumns((unix[0],))
    days = tuple(
        candidate
        for candidate in select_best("number", meaning="date")
        if candidate not in counters
    )
    if date := moment or select_best("date") or days:
        return TimeColumns(date, time_of_day)
    calendar = sum((select_best("number", meaning=part) for part in CALENDAR_FIELDS), ())
    if len(calendar) == len(CALENDAR_FIELDS):
        return TimeColumns(calendar, time_of_day)
    if time_of_day and len(calendar) == 1 and (day := select_best("number", meaning="day")):
        return TimeColumns(day, time_of_day, has_day_numbers=True)
    named_columns = select_best(*CELL_TYPE_PATTERNS, None, meaning="time") or select_best(
        *CELL_TYPE_PATTERNS, None, meaning="date"
    )
    return TimeColumns(named_columns) if named_columns else None


def _find_sparse_columns(table: RawTable, columns: Sequence[str]) -> set[str]:
    """Return those of the time `columns` that lack times which another of them has."""
    if len(columns) < 2:
        return set()
    counts = {}
    for column in table.read_columns(columns):
        times = (
            column.filter(column.str.contains(r"[1-9]"))
            if column.dtype == pl.String
            else column.drop_nulls()
        )
        counts[column.name] = (len(times), times.n_unique())
    return {
        name
        for name, (filled_count, distinct_count) in counts.items()
        if any(
            other_filled > filled_count + MAX_FOOTER_ROWS and other_distinct >= distinct_count
            for other_filled, other_distinct in counts.values()
        )
    }


def _are_all_matching(table: RawTable, column: str, pattern: str) -> bool:
    return all(re.search(pattern, cell) for cell in table.first_cells[column])


def find_machine_column(
    table: RawTable, candidates: Sequence[str], meanings: Sequence[str]
) -> str | None:
    """Return the first of `candidates` that identifies a machine.

    `meanings` lists the accepted captions by priority: `turbine`, `asset` or `name`.
    """
    for meaning in meanings:
        for column in candidates:
            parsed = parse_name(table.captions[column])
            has_only_machine_words = (
                parsed.meanings <= MACHINE_WORDS and not parsed.unknown and not parsed.numbers
            )
            # "Turbine output" is more likely a reading.
            is_identifier = "name" in parsed.meanings or len(parsed.words) == 1 + (
                "wind" in parsed.meanings
            )
            if has_only_machine_words and is_identifier and meaning in parsed.meanings:
                cells = table.first_cells[column]
                # A bare "id" may be a row number, and "wt" may be a weight.
                repeats = meaning != "name" or 2 * len(set(cells)) <= len(cells)
                if repeats and not any(map(FRACTION.fullmatch, cells)):
                    return column
    return None


def find_title_machine(table: RawTable) -> str | None:
    """Return the machine in a line such as `Turbine: Kelmarsh 2` above the header of `table`."""
    title_match = re.search(r"(?im)^[#\s\"]*turbine(?: name| id)?: *([^,;\t\"\n]*\w)", table.title)
    return title_match[1] if title_match else None
