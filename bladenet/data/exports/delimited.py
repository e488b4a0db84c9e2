"""Scans the rows of delimited text, and repairs or rejects lines that do not fit the header.

polars pads a short row, pairs quotes across lines and parses a second header as data, all without
an error. So one pass first selects such lines, and only a file that has some is held in memory.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import polars as pl

from bladenet.data.channels import match_channels
from bladenet.data.exports.headers import (
    MAX_UNIT_ROWS,
    TableHeader,
    find_header,
    matches_header_names,
    normalize_column_name,
)
from bladenet.errors import BadInput

OVERFLOW_COLUMN = "\0"  # An extra column that receives the excess cells of a row.
QUOTED_CELL = r'"(?:[^"]|"")*"'
NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
MAX_CELL_LINES = 100  # Per quoted cell.
MAX_HEADERS = 1000  # Headers that differ from the first.
# A short row's last value must be this many times nearer to its own column than to a later one.
ALIGNMENT_MARGIN = 3


@dataclass(frozen=True)
class Dialect:
    """The cells of lines that have `column_count` columns and `separator` between them."""

    separator: str
    column_count: int

    @property
    def separator_pattern(self) -> str:
        """Matches the separator."""
        return f"[{self.separator}]"

    @property
    def leading_cells_pattern(self) -> str:
        """Matches any number of well-formed cells, each with its separator."""
        return f'^(?:(?:{QUOTED_CELL}|[^"{self.separator}]*){self.separator_pattern})*'

    @property
    def line_pattern(self) -> str:
        """Matches a line whose quotes all enclose whole cells."""
        return f'{self.leading_cells_pattern}(?:{QUOTED_CELL}|[^"{self.separator}]*)$'

    @property
    def value_pattern(self) -> str:
        """Finds a cell that holds a number or a time."""
        edge = self.separator_pattern
        return rf'(?:^|{edge})[ "]*[-+]?[0-9][0-9.,]*(?:[-/:][0-9A-Za-z]|[ "]*(?:{edge}|$))'

    def split_line(self, line: str) -> list[str]:
        """Return the cells of `line`. A quote that does not enclose a whole cell is text."""
        edge = self.separator_pattern
        pattern = f"{edge}(?:({QUOTED_CELL})(?={edge}|$)|([^{self.separator}]*))"
        cells = re.findall(pattern, self.separator + line)
        return [quoted[1:-1].replace('""', '"') if quoted else plain for quoted, plain in cells]

    def join_cells(self, cells: Sequence[str]) -> str:
        """Return `cells` as one line, with every non-empty cell quoted."""
        return self.separator.join(
            '"' + cell.replace('"', '""') + '"' if cell else "" for cell in cells
        )


def scan_rows(
    source: Path | bytes, header: TableHeader
) -> tuple[pl.LazyFrame, TableHeader, list[str]]:
    """Return the rows of the UTF-8 `source` under `header`, the header of all, and any notes."""
    dialect = Dialect(header.separator, len(header.names))
    body = pl.scan_lines(source, glob=False).slice(header.line_count)
    indices = _find_irregular_lines(body, dialect)
    if not indices:
        return _scan_csv(source, dialect, header.line_count), header, []
    lines = body.collect().to_series()
    edits = _repair_quotes(lines, indices, dialect)
    if edits:
        lines.scatter(list(edits), list(edits.values()))
    sections, notes = [], list[str]()
    for section_header, first, stop in _split_at_headers(lines, indices, header, dialect):
        section_dialect = Dialect(header.separator, len(section_header.names))
        section = _check_short_rows(
            lines[first:stop], header.line_count + first, section_header, notes
        )
        text = section.str.join("\n").cast(pl.Binary).item()
        sections.append((section_header, _scan_csv(text, section_dialect, 0)))
    return *_align_sections(sections), notes


def _scan_csv(source: Path | bytes, dialect: Dialect, skip_lines: int) -> pl.LazyFrame:
    columns = [f"{OVERFLOW_COLUMN}{index}" for index in range(dialect.column_count)]
    return pl.scan_csv(
        source,
        has_header=False,
        separator=dialect.separator,
        skip_lines=skip_lines,
        schema=dict.fromkeys([*columns, OVERFLOW_COLUMN], pl.String),
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
        glob=False,
    )


def _is_short(line: pl.Expr, dialect: Dialect) -> pl.Expr:
    return line.str.count_matches(dialect.separator, literal=True) < dialect.column_count - 1


def _find_irregular_lines(body: pl.LazyFrame, dialect: Dialect) -> list[int]:
    """Return the indices of the lines that are short, have stray quotes, or hold only words."""
    line, indices = pl.col("line"), []
    has_only_words = ~line.str.contains(dialect.value_pattern)
    is_suspect = line.str.contains('"', literal=True) | _is_short(line, dialect) | has_only_words
    is_irregular = (
        _is_short(line.str.replace_all(QUOTED_CELL, ""), dialect)
        | ~line.str.contains(dialect.line_pattern)
        | has_only_words
    )
    is_filled = line.str.contains(rf"[^\s{dialect.separator}]")
    for batch in body.with_row_index().filter(is_suspect).collect_batches():
        indices += batch.filter(is_filled & is_irregular)["index"].to_list()
    return indices


def _repair_quotes(lines: pl.Series, indices: list[int], dialect: Dialect) -> dict[int, str | None]:
    """Return well-formed replacements for `lines`, and None for those joined to an earlier one."""
    edits: dict[int, str | None] = {}
    for index, line in zip(indices, lines.gather(indices), strict=True):
        if index not in edits and '"' in line and not re.match(dialect.line_pattern, line):
            parts = _get_multiline_row(lines, index, dialect)
            edits[index] = dialect.join_cells(dialect.split_line(" ".join(parts)))
            edits |= dict.fromkeys(range(index + 1, index + len(parts)))
    return edits


def _get_multiline_row(lines: pl.Series, index: int, dialect: Dialect) -> list[str]:
    """Return the lines of the row at `index`. A quoted cell never swallows another whole row."""

    def is_whole_row(line: str) -> bool:
        has_all_cells = line.count(dialect.separator) >= dialect.column_count - 1
        return has_all_cells and bool(re.search(dialect.value_pattern, line))

    parts = [lines[index]]
    if re.match(f'{dialect.leading_cells_pattern}"(?:[^"]|"")*$', parts[0]):
        for line in lines.slice(index + 1, MAX_CELL_LINES):
            if is_whole_row(line) and any(map(is_whole_row, parts)):
                break
            parts.append(line)
            if '"' in line and re.match(dialect.line_pattern, " ".join(parts)):
                return parts
    return parts[:1]


def _split_at_headers(
    lines: pl.Series, indices: list[int], header: TableHeader, dialect: Dialect
) -> Iterator[tuple[TableHeader, int, int]]:
    """Yield each header that differs from the one before it, with the range of its `lines`."""
    first, first_line_number, header_count = 0, header.line_count + 1, 0
    header_texts = set(header.texts)
    for index, line in zip(indices, lines.gather(indices), strict=True):
        if line is None or index < first or re.search(dialect.value_pattern, line):
            continue
        if not _is_header(dialect.split_line(line), header):
            continue
        following = lines.slice(index, 2 * MAX_UNIT_ROWS).drop_nulls().to_list()
        data = (text for text in following if re.search(dialect.value_pattern, text))
        data_line = next(data, None)
        texts = following[: following.index(data_line)] if data_line else []
        if header_texts.issuperset(text for text in texts if text.strip()):
            continue  # A repeated header, or one without rows, is dropped as a row without a time.
        other = find_header([*texts, *filter(None, [data_line])])
        keys, other_keys = (
            set(map(normalize_column_name, candidate.captions)) for candidate in (header, other)
        )
        is_unique = len(keys) == len(header.names) and len(other_keys) == len(other.names)
        if other.captions != header.captions and not (
            is_unique and (keys <= other_keys or other_keys <= keys)
        ):
            raise BadInput(
                f"line {first_line_number + index} is a second header with other names or units "
                f"({line[:80]}); save each part as a file of its own"
            )
        if (header_count := header_count + 1) > MAX_HEADERS:
            raise BadInput(f"changes its header more than {MAX_HEADERS} times")
        yield header, first, index
        header, first, header_texts = other, index + other.line_count, set(other.texts)
    yield header, first, len(lines)


def _is_header(cells: list[str], header: TableHeader) -> bool:
    """Whether `cells`, which hold no value, repeat the names in `header` or name channels."""
    if matches_header_names(cells, header.names):
        return True
    channels = match_channels({cell: cell for cell in cells if cell not in header.unit_cells})
    return 2 * len(cells) > len(header.names) and len(channels) > 1


def _align_sections(
    sections: list[tuple[TableHeader, pl.LazyFrame]],
) -> tuple[pl.LazyFrame, TableHeader]:
    """Return the rows of all `sections` with their columns matched by name, and their header."""
    header = sections[0][0]
    if all(other.captions == header.captions for other, _ in sections):
        return pl.concat(rows for _, rows in sections), header
    columns: dict[str, tuple[str, str]] = {}
    frames = []
    for other, rows in sections:
        keys = [
            f"{OVERFLOW_COLUMN}{normalize_column_name(caption)}{OVERFLOW_COLUMN}"
            for caption in other.captions
        ]
        for key, name, caption in zip(keys, other.names, other.captions, strict=True):
            columns.setdefault(key, (name, caption))
        frames.append(rows.rename(dict(zip(rows.collect_schema(), keys, strict=False))))
    names, captions = map(list, zip(*columns.values(), strict=True))
    rows = pl.concat(frames, how="diagonal").select(*columns, OVERFLOW_COLUMN)
    return rows, replace(header, names=names, captions=captions)


def _check_short_rows(
    lines: pl.Series, offset: int, header: TableHeader, notes: list[str]
) -> pl.Series:
    """Return `lines`, which begin at line `offset`, if their short rows lack only trailing cells.

    A last row that was cut off while it was written is left out, with an entry in `notes`.
    """
    dialect = Dialect(header.separator, len(header.names))
    short_rows = _select_short_rows(lines, dialect)
    distances: dict[int, list[tuple[float, float, int]]] = {}
    for index, line, reference_line in short_rows.iter_rows():
        cells = dialect.split_line(line)
        missing_captions = header.captions[len(cells) :]
        if reference_line is None:
            # No row is complete. A writer that ends a row with a blank omits no trailing blanks.
            if any(missing_captions) and (_has_channel_caption(missing_captions) or not cells[-1]):
                distances[len(cells)] = [(math.inf, 0, index)]
            continue
        reference = dialect.split_line(reference_line)[: dialect.column_count]
        is_footer = _get_shape(cells[0]) == "word" and _get_shape(reference[0]) != "word"
        if len(cells) == 1 or is_footer:
            continue
        if (
            index == len(lines) - 1
            and len(short_rows) == 1
            and _has_channel_caption(missing_captions)
        ):
            notes.append(f"line {offset + index + 1} was left out: it ends before its last cell")
            return lines.head(-1)
        distances.setdefault(len(cells), []).append((*_measure_alignment(cells, reference), index))
    for cell_count, measures in distances.items():
        own_distances, later_distances, line_indices = zip(*measures, strict=True)
        later = median(later_distances)
        if later < math.inf and ALIGNMENT_MARGIN * median(own_distances) >= later:
            raise BadInput(
                f"line {offset + line_indices[0] + 1} has {cell_count} cells, fewer than the "
                f"header's {dialect.column_count}, so its columns are uncertain; write a "
                "separator for each blank cell, or save rows with other columns in another file"
            )
    return lines


def _select_short_rows(lines: pl.Series, dialect: Dialect) -> pl.DataFrame:
    """Return the index, text and complete neighbour of the short rows that have a neighbour.

    Readings drift, so the others cannot be compared. If no row is complete, return the first.
    """
    line, is_short = pl.col("line"), pl.col("is_short")
    rows = lines.to_frame("line").with_row_index().filter(line.str.contains(dialect.value_pattern))
    rows = rows.with_columns(is_short=_is_short(line.str.replace_all(QUOTED_CELL, ""), dialect))
    complete = pl.when(~is_short).then(line)
    rows = rows.with_columns(reference=pl.coalesce(complete.shift(1), complete.shift(-1)))
    if rows["is_short"].all():
        return rows.drop("is_short").head(1)
    return rows.filter(is_short, pl.col("reference").is_not_null()).drop("is_short")


def _has_channel_caption(captions: Sequence[str]) -> bool:
    return bool(match_channels({caption: caption for caption in captions}))


def _measure_alignment(cells: list[str], reference: list[str]) -> tuple[float, float]:
    """Return how far the last value in `cells` is from its own cell and later ones in `reference`.

    If a column in the middle is missing, that value belongs to a later column.
    """
    index = max(index for index, cell in enumerate(cells) if cell.strip())
    if _get_shape(cells[index]) != "number":
        is_displaced = _get_shape(reference[index]) == "number" and _get_shape(cells[index]) in map(
            _get_shape, reference[index + 1 :]
        )
        return math.inf, 0 if is_displaced else math.inf
    own_distance, *later = (
        abs(float(cells[index].replace(",", ".")) - float(cell.replace(",", ".")))
        if _get_shape(cell) == "number"
        else math.inf
        for cell in reference[index : index + len(reference) - len(cells) + 1]
    )
    return own_distance, min(later, default=math.inf)


def _get_shape(cell: str) -> str:
    if NUMBER.fullmatch(cell := cell.strip()):
        return "number"
    return "blank" if not cell else "mixed" if re.search(r"\d", cell) else "word"
