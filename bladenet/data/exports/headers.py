"""Finds the separator and the header among the first lines of a text file."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, takewhile, zip_longest

from bladenet.data.channels import ESSENTIAL_CHANNELS, match_channels
from bladenet.data.exports.cells import FLAG_WORDS, MISSING_VALUE_WORDS
from bladenet.data.vocabulary import UNITS, parse_name
from bladenet.errors import BadInput

SEPARATORS = ";\t|,"  # The comma comes last and loses ties: it may be a decimal mark.
VALUE_PATTERN = re.compile(
    r"[-+\u2212]?[\d.,\s']*\d[.,]?(e[-+]?\d+)?|\d+[-/. ]\w+[-/. ]\d.*|.*\d:\d\d\b.*"
)
MAX_UNIT_ROWS = 3
MAX_SHORT_UNIT_LENGTH = 3
UNIT_MEANINGS = {*UNITS, "mean", "other"}


class MissingHeaderError(BadInput):
    """The text is not a table with named columns."""


@dataclass(frozen=True)
class TableHeader:
    """The separator, column names and units at the top of a delimited file."""

    separator: str
    title: str  # The lines above the header.
    names: list[str]
    captions: list[str]  # Each name with the units or statistics below it.
    line_count: int  # Lines before the first data row.
    texts: list[str]  # The raw lines that hold the names and units.
    unit_cells: frozenset[str]


def normalize_column_name(name: str) -> str:
    """Return the form of `name` in which columns are compared: `Wind Speed` is `wind_speed`."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def matches_header_names(cells: list[str], names: list[str]) -> bool:
    """Whether at least two of the `cells`, and at least half, are among a header's `names`."""
    keys = set(map(normalize_column_name, cells)) - {""}
    return 2 * len(keys.intersection(map(normalize_column_name, names))) >= max(len(keys), 4)


def find_header(lines: list[str]) -> TableHeader:
    """Find the header in the first `lines` of a file, or raise `MissingHeaderError`."""
    separator, width = _detect_separator(lines)
    rows, ends = _read_first_rows(lines, separator)
    wide_indices = [
        index for index, row in enumerate(rows) if 2 * _count_filled(row) >= width and len(row) > 1
    ]
    text_indices = [index for index in wide_indices if not _has_value(rows[index])]
    candidate_indices = [
        index
        for index in text_indices
        if index - 1 not in text_indices or not _are_units(rows[index])
    ]

    def get_unit_rows(index: int) -> list[list[str]]:
        def is_header_continuation(row: list[str]) -> bool:
            return _are_units(row) or _is_index_name_row(row, rows[index])

        return list(takewhile(is_header_continuation, rows[index + 1 : index + 1 + MAX_UNIT_ROWS]))

    def score_candidate(index: int) -> tuple[bool, int]:
        """A title can be as wide as the table, but has no data below it or fewer filled cells."""
        following = rows[index + 1 + len(get_unit_rows(index)) :]
        below = next((row for row in following if any(row) and not _is_heading(row)), None)
        return below is not None and _has_value(below), _count_filled(rows[index])

    header = max(candidate_indices, key=score_candidate, default=min(wide_indices, default=None))
    if header is None or all(_has_value([cell]) for cell in rows[header] if cell):
        raise MissingHeaderError("has no header row")
    # In concatenated exports, a later one may have more columns.
    earlier = (
        index
        for index in candidate_indices
        if score_candidate(index)[0] and matches_header_names(rows[index], rows[header])
    )
    header = min(header, next(earlier, header))
    names, units = [re.sub(r"^#+ ?", "", rows[header][0]), *rows[header][1:]], get_unit_rows(header)
    if "\0" in "".join(names):
        raise BadInput(
            "has null characters in its header; name its encoding with --set encoding=NAME"
        )
    if header and len(rows[header - 1]) <= len(names):
        names = _add_group_names(names, rows[header - 1])
    for row in units:
        if _is_index_name_row(row, rows[header]):
            names = [
                cell or name for name, cell in zip_longest(names, row[: len(names)], fillvalue="")
            ]
    captions = [
        " ".join([name, *(f"({cell})" for cell in cells if cell and cell != name)])
        for name, *cells in zip_longest(names, *units, fillvalue="")
    ]
    title = "\n".join(lines[: ends[header]])
    line_count = ends[header + 1 + len(units)]
    unit_cells = frozenset(cell for row in units for cell in row)
    return TableHeader(
        separator, title, names, captions[: len(names)], line_count, lines[:line_count], unit_cells
    )


def _read_first_rows(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows in `lines`, and for each the number of lines before it."""
    reader = csv.reader(lines, delimiter=separator)
    rows, ends = [], [0]
    for row in reader:
        rows.append(list(map(" ".join, map(str.split, row))))
        ends.append(reader.line_num)
    return rows, ends


def _is_index_name_row(row: list[str], names: list[str]) -> bool:
    """Whether `row` only names columns that have no `names`, as pandas writes its index."""
    if _has_value(row):
        return False
    names_time = _count_filled(row) == 1 and bool(parse_name(row[0]).meanings & {"date", "time"})
    return names_time or not any(cell and name for cell, name in zip(row, names, strict=False))


def _add_group_names(names: list[str], row_above: list[str]) -> list[str]:
    """Return `names`, each after its group in `row_above` if it is incomplete without that."""
    # A group, such as a turbine's columns, shares one merged header cell.
    padded = [*row_above, *[""] * (len(names) - len(row_above))]
    groups: Iterable[str] = accumulate(padded, lambda before, cell: cell or before)
    grouped = [f"{group} {name}".strip() for group, name in zip(groups, names, strict=True)]
    if _count_filled(row_above) < 2 and len(row_above) < len(names):
        return names
    if _count_filled(names) > len(set(names) - {""}):
        return grouped
    bare_count, grouped_count = (
        len(match_channels({name: name for name in choice}).keys() & set(ESSENTIAL_CHANNELS))
        for choice in (names, grouped)
    )
    if _count_filled(row_above) > 1 and grouped_count == len(ESSENTIAL_CHANNELS) > bare_count:
        return grouped
    # A cell merged over both rows, such as the time's, has its name only in the upper row.
    return (
        [name or cell for name, cell in zip(names, padded, strict=True)]
        if _count_filled(row_above) > 1
        else names
    )


def _is_heading(row: list[str]) -> bool:
    """Whether `row` holds only a numbered name, such as that of a turbine above its events."""
    return _count_filled(row) == 1 and bool(re.search(r"\d", row[0])) and not _has_value(row)


def _are_units(row: list[str]) -> bool:
    """Whether most cells are units or statistics, such as `m/s`, `[bar]` and `Avg`."""
    if _has_value(row) or _is_heading(row):
        return False
    cell_meanings = [(cell, parse_name(cell).meanings) for cell in row if cell]
    unit_flags = [
        len(cell) <= MAX_SHORT_UNIT_LENGTH
        or cell[0] in "[("
        or (bool(meanings) and meanings <= UNIT_MEANINGS)
        for cell, meanings in cell_meanings
    ]
    return 2 * sum(unit_flags) >= len(unit_flags)


def _has_value(row: list[str]) -> bool:
    if any(
        VALUE_PATTERN.fullmatch(cell[:40]) or cell in FLAG_WORDS for cell in map(str.lower, row)
    ):
        return True
    return all(cell.lower() in MISSING_VALUE_WORDS for cell in row)


def _count_filled(row: list[str]) -> int:
    return len(row) - list(map(str.strip, row)).count("")


def _detect_separator(lines: list[str]) -> tuple[str, int]:
    """Return the separator that splits most `lines` into the same cell count, and that count."""
    uncommented = [line for line in lines if not line.startswith("#")]
    for sample in (uncommented, lines):
        shapes = Counter(
            (separator, len(row))
            for separator in SEPARATORS
            if any(separator in line for line in sample)
            for row in csv.reader(sample, delimiter=separator)
            if _count_filled(row) > 1
        )
        if shapes:
            max_count = max(shapes.values())
            tied = [shape for shape, count in shapes.items() if count == max_count]
            return min(tied, key=lambda shape: (SEPARATORS.index(shape[0]), -shape[1]))
    raise MissingHeaderError("has no columns separated by commas, semicolons, tabs or bars")
