"""Opens a Parquet, Excel or delimited text file as one or more tables."""

import codecs
import csv
import io
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import polars as pl

from bladenet.data.exports.delimited import OVERFLOW_COLUMN, scan_rows
from bladenet.data.exports.encodings import detect_encoding
from bladenet.data.exports.headers import MissingHeaderError, find_header
from bladenet.data.exports.headers import normalize_column_name as normalize_column_name
from bladenet.data.exports.workbook_limits import validate_workbook_size
from bladenet.errors import BadInput

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".parquet", ".csv", ".tsv", ".txt", ".dat", *WORKBOOK_SUFFIXES)
SAMPLE_BYTES = 2**22
SAMPLE_ROWS = 200  # Enough for data rows to outnumber any title above the header.
BATCH_CELLS = 2**22  # Text takes several times the memory of numbers, so it is batched.
MAX_TEXT_BYTES = 2**32
MAX_COLUMNS = 16_384
UNSUPPORTED_DTYPES = (pl.Binary, pl.Duration)


@dataclass(frozen=True)
class RawTable:
    """The lazily scanned, unparsed rows of one file or sheet, with their captions."""

    rows: pl.LazyFrame
    captions: dict[str, str]  # By column: its name, with any unit below it.
    title: str = ""
    sheet: str | None = None  # Only in a workbook that has several.
    notes: tuple[str, ...] = ()  # About skipped lines.

    @cached_property
    def sample(self) -> pl.DataFrame:
        """The first rows, as trimmed text or null."""
        text = pl.all().cast(pl.String).str.strip_chars().replace("", None)
        return self.rows.head(SAMPLE_ROWS).collect().select(text)

    @cached_property
    def first_cells(self) -> dict[str, list[str]]:
        """The non-empty cells of `sample`, by column."""
        return {column.name: list(filter(None, column.to_list())) for column in self.sample}

    def iter_batches(
        self, columns: Sequence[str], float32_columns: Sequence[str] = ()
    ) -> Iterator[pl.DataFrame]:
        """Yield `columns` in batches, casting `float32_columns` to single precision."""
        guard = [OVERFLOW_COLUMN] if OVERFLOW_COLUMN in self.rows.collect_schema() else []
        narrowed = (pl.selectors.by_name(float32_columns) & pl.selectors.float()).cast(pl.Float32)
        rows = self.rows.select(*dict.fromkeys(columns), *guard).with_columns(narrowed)
        row_offset = 0
        for batch in rows.collect_batches(chunk_size=BATCH_CELLS // len(columns)):
            if guard and batch[OVERFLOW_COLUMN].null_count() < len(batch):
                for row in (batch[OVERFLOW_COLUMN].str.strip_chars() != "").arg_true()[:1]:
                    raise BadInput(
                        f"data row {row_offset + row + 1} has more cells than the header"
                    )
            row_offset += len(batch)
            yield batch.drop(guard)
        if not row_offset:
            yield rows.drop(guard).clear().collect()

    def read_columns(self, columns: Sequence[str]) -> pl.DataFrame:
        """Return all rows of `columns`."""
        return pl.concat(self.iter_batches(columns))

    def find_column(self, name: str) -> str | None:
        """Return the column whose name or caption matches the user's `name`, or None."""
        if name in self.captions:
            return name
        keys = ((column, normalize_column_name(text)) for column, text in self.captions.items())
        expected_key = normalize_column_name(name)
        return next(
            (
                candidate
                for candidate, key in keys
                if expected_key in (key, normalize_column_name(candidate))
            ),
            None,
        )


@contextmanager
def wrap_read_errors(source: Path | str) -> Iterator[None]:
    """Re-raise a read error as a one-line `BadInput` that starts with `source`."""
    try:
        yield
    except BadInput as error:
        error.args = (f"{source}: {' '.join(str(error).splitlines())}",)
        raise
    except UnicodeError as error:
        raise BadInput(f"{source}: {error}; name its encoding with --set encoding=NAME") from error
    except (OSError, csv.Error, pl.exceptions.PolarsError) as error:
        raise BadInput(f"{source}: cannot be read: {str(error).splitlines()[0]}") from error


def open_tables(path: Path, encoding: str | None = None) -> list[RawTable]:
    """One table, or one per sheet. A text file with nothing in it has no columns.

    The `encoding` of a text file is detected unless it is given.
    """
    if path.suffix.lower() == ".parquet":
        rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        dtypes = rows.collect_schema().items()
        flat = [
            name for name, dtype in dtypes if not (dtype.is_nested() or dtype in UNSUPPORTED_DTYPES)
        ]
        rows = rows.select(pl.selectors.by_name(flat))
        return [build_raw_table(rows, flat, flat)]
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _open_sheets(path)
    return [_open_text_file(path, encoding)]


def _open_text_file(path: Path, encoding: str | None) -> RawTable:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise BadInput(f"is larger than {MAX_TEXT_BYTES >> 30} GiB; split it by month or turbine")
    with path.open("rb") as file:
        head = file.read(SAMPLE_BYTES)
    encoding = codecs.lookup(encoding or detect_encoding(head)).name
    with path.open(encoding=encoding) as text:
        first_lines = list(islice(iter(partial(text.readline, SAMPLE_BYTES), ""), SAMPLE_ROWS))
        # polars reads only UTF-8, and does not treat a lone carriage return as a line end.
        if encoding.startswith("utf-8") and text.newlines in (None, "\n", "\r\n", ("\n", "\r\n")):
            return _open_delimited(path, "".join(first_lines))
        recoded = io.BytesIO()
        writer = io.TextIOWrapper(recoded, "utf-8", newline="\n", write_through=True)
        writer.writelines(first_lines)
        shutil.copyfileobj(text, writer)
    return _open_delimited(recoded.getvalue(), "".join(first_lines))


def _open_delimited(source: Path | bytes, head: str, sheet: str | None = None) -> RawTable:
    head = head.removeprefix("\ufeff")
    if not head.strip():
        return RawTable(pl.LazyFrame(), {})
    header = find_header(head.split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS])
    rows, header, notes = scan_rows(source, header)
    table = build_raw_table(rows, header.names, header.captions, header.title, sheet)
    return replace(table, notes=tuple(notes))


def build_raw_table(
    rows: pl.LazyFrame,
    names: list[str],
    captions: list[str],
    title: str = "",
    sheet: str | None = None,
) -> RawTable:
    """Wrap `rows` with unique column names that polars does not interpret as patterns."""
    if len(names) > MAX_COLUMNS:
        raise BadInput(f"has more than {MAX_COLUMNS} columns")
    captions_by_name: dict[str, str] = {}
    for column_number, (name, caption) in enumerate(zip(names, captions, strict=True), start=1):
        choices = (name, caption, f"{name} (column {column_number})".strip())
        usable = (
            choice
            for choice in choices
            if normalize_column_name(choice) and choice not in captions_by_name
        )
        captions_by_name[
            next(usable, str(column_number)).replace("^", " ").replace(OVERFLOW_COLUMN, "").strip()
        ] = caption
    if len(captions_by_name) < len(names):
        raise BadInput("has columns that cannot be told apart by their names")
    renamed = rows.rename(dict(zip(rows.collect_schema(), captions_by_name, strict=False)))
    return RawTable(renamed, captions_by_name, title, sheet)


def _open_sheets(path: Path) -> list[RawTable]:
    import fastexcel

    validate_workbook_size(path)
    try:
        workbook = fastexcel.read_excel(path)
        sheets = [
            workbook.load_sheet(n, header_row=None, dtypes="string") for n in workbook.sheet_names
        ]
        grids = {sheet.name: sheet.to_polars() for sheet in sheets if sheet.width > 1}
    except fastexcel.FastExcelError as error:
        raise BadInput(f"cannot be read as a workbook: {str(error).splitlines()[0]}") from error
    tables = []
    for name, grid in grids.items():
        # A time of day has the date of Excel's epoch.
        cells = grid.select(
            pl.all().str.replace(r"^1899-12-3[01] ", "").str.replace_all(r"[\r\n]+", " ")
        )
        text = cells.write_csv(include_header=False, separator="\t")
        sheet = name if len(grids) > 1 else None
        with suppress(MissingHeaderError) if sheet else nullcontext():  # Such a sheet holds notes.
            tables.append(_open_delimited(text.encode(), text[:SAMPLE_BYTES], sheet))
    return tables or [RawTable(pl.LazyFrame(), {})]
