"""Measures a workbook without expanding it, and rejects one that exceeds a limit.

fastexcel allocates the whole rectangle around a sheet's filled cells, and copies a shared string
into every cell that uses it. A file of a few kilobytes can thus take gigabytes.
"""

import io
import re
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from xml.parsers import expat

from bladenet.errors import BadInput

MAX_UNPACKED_BYTES = 2**30
MAX_CELLS = 2**25  # In the rectangles of all sheets, filled or not.
MAX_EMPTY_CELLS = 2**22  # Beyond these, at least one cell in MAX_SPARSITY must be filled.
MAX_SPARSITY = 16
MAX_TEXT_LENGTH = 2**28  # Summed over all cells, counting each use of a shared string.
CELL_REFERENCE = re.compile(r"([A-Za-z]{1,7})(\d{1,12})")
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"


@dataclass
class WorkbookSize:
    """Totals over the sheets so far, and the extent of the last one. Indices count from 1."""

    earlier_cell_count: int = 0
    filled_count: int = 0
    text_length: int = 0
    row_count: int = 0
    column_count: int = 0

    def add_cells(self, last_row: int, last_column: int, count: int = 1) -> None:
        """Add `count` filled cells, of which the last is at `last_row` and `last_column`."""
        self.filled_count += count
        if last_row > self.row_count or last_column > self.column_count:
            self.row_count = max(self.row_count, last_row)
            self.column_count = max(self.column_count, last_column)
            self._require_cells_within(MAX_CELLS)

    def add_text(self, length: int) -> None:
        """Add `length` characters; raise `BadInput` if the total exceeds `MAX_TEXT_LENGTH`."""
        self.text_length += length
        if self.text_length > MAX_TEXT_LENGTH:
            raise BadInput(
                f"its cells expand to more than the limit of {MAX_TEXT_LENGTH:,} characters; "
                "remove long repeated text, or save it as CSV"
            )

    def finish_sheet(self) -> None:
        """Check the current sheet's sparsity, and add its cells to the totals."""
        self._require_cells_within(max(MAX_EMPTY_CELLS, MAX_SPARSITY * self.filled_count))
        self.earlier_cell_count += self.row_count * self.column_count
        self.row_count = self.column_count = 0

    def _require_cells_within(self, limit: int) -> None:
        if self.earlier_cell_count + self.row_count * self.column_count > limit:
            raise BadInput(
                f"a sheet reaches to cell {_format_column(self.column_count)}{self.row_count}, "
                f"past the limit of {limit:,} cells for this workbook; delete any stray cells "
                "outside the table, or save it as CSV"
            )


@dataclass
class XmlMeasurer:
    """Adds the parts of an Office Open XML or OpenDocument workbook to `size`."""

    size: WorkbookSize
    string_lengths: list[int] = field(default_factory=list)
    string_uses: Counter[str] = field(default_factory=Counter)
    unmatched_sheet_count: int = 0  # Sheets that are listed, less those that are stored.
    row: int = 0
    column: int = 0
    row_repeats: int = 1
    column_repeats: int = 1
    is_shared: bool = False
    text_target: str = ""  # The element that the next characters belong to.
    string_index: str = ""

    def start_element(self, name: str, attributes: dict[str, str]) -> None:
        """Handle the start tag `name`, which may have a namespace prefix."""
        match name.rpartition(":")[2]:
            case "c":
                self._finish_cell()
                self.column += 1
                if reference := CELL_REFERENCE.fullmatch(attributes.get("r", "")):
                    self.row, self.column = int(reference[2]), _parse_column(reference[1])
                self.is_shared = attributes.get("t") == "s"
            case "v" | "is":
                self._finish_cell()
                self.size.add_cells(self.row, self.column)
                self.text_target = "index" if self.is_shared else ""
            case "row":
                self.row, self.column = int(attributes.get("r", self.row + 1)), 0
            case "si":
                self.string_lengths.append(0)
                self.text_target = "shared string"
            case "sheet":
                self.unmatched_sheet_count += 1
            case "worksheet" | "chartsheet" | "dialogsheet" | "macrosheet":
                self.unmatched_sheet_count -= 1
            case _:
                self._start_open_document_element(name, attributes)

    def add_characters(self, text: str) -> None:
        """Count `text` towards the element that `text_target` names."""
        if self.text_target == "index":
            self.string_index += text
        elif self.text_target == "shared string":
            self.string_lengths[-1] += len(text)
        elif self.text_target == "repeated cell":
            self.size.add_text(len(text) * self.row_repeats * self.column_repeats)

    def finish_sheet(self) -> None:
        """Finish the current cell and sheet, and reset the position."""
        self._finish_cell()
        self.size.finish_sheet()
        self.row = self.column = 0

    def finish_workbook(self) -> None:
        """Check that every listed sheet is stored, and count each use of a shared string."""
        if self.unmatched_sheet_count > 0:
            raise BadInput("cannot be read as a workbook: it lists more sheets than it stores")
        for index, use_count in self.string_uses.items():
            if index.isdecimal() and int(index) < len(self.string_lengths):
                self.size.add_text(use_count * self.string_lengths[int(index)])

    def _finish_cell(self) -> None:
        if self.string_index:
            self.string_uses[self.string_index.strip()] += 1
        self.string_index = self.text_target = ""

    def _start_open_document_element(self, name: str, attributes: dict[str, str]) -> None:
        if name == "table:table":
            self.finish_sheet()
        elif name == "table:table-row":
            self.row_repeats = _get_repeat_count(attributes, "table:number-rows-repeated")
            self.row, self.column = self.row + self.row_repeats, 0
        elif name in ("table:table-cell", "table:covered-table-cell"):
            self.column_repeats = _get_repeat_count(attributes, "table:number-columns-repeated")
            self.column += self.column_repeats
            self.text_target = "repeated cell"
            if any(key.startswith("office:") or key == "table:formula" for key in attributes):
                self.size.add_cells(self.row, self.column, self.row_repeats * self.column_repeats)
                self.add_characters(attributes.get("office:string-value", ""))
        elif name == "text:s":
            space_count = _get_repeat_count(attributes, "text:c")
            self.size.add_text(space_count * self.row_repeats * self.column_repeats)


def validate_workbook_size(path: Path) -> None:
    """Raise `BadInput` if the workbook at `path` would expand past a limit."""
    with path.open("rb") as file:
        is_binary_workbook = file.read(len(OLE_SIGNATURE)) == OLE_SIGNATURE
    try:
        if is_binary_workbook:
            _measure_binary_workbook(path)
        else:
            _measure_archive(path)
    except (
        zipfile.BadZipFile,
        zlib.error,
        expat.ExpatError,
        ValueError,
        RuntimeError,
        EOFError,
    ) as error:
        raise BadInput(f"cannot be read as a workbook: {error}") from error


def _require_unpacked_size(byte_count: int) -> None:
    if byte_count > MAX_UNPACKED_BYTES:
        raise BadInput(
            f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB; save it as CSV"
        )


def _measure_archive(path: Path) -> None:
    measurer = XmlMeasurer(WorkbookSize())
    with zipfile.ZipFile(path) as archive:
        _require_unpacked_size(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            if member.file_size and member.filename.lower().endswith(".xml"):
                parser = expat.ParserCreate()
                parser.StartElementHandler = measurer.start_element
                parser.CharacterDataHandler = measurer.add_characters
                with archive.open(member) as stream:
                    while chunk := stream.read(2**20):
                        parser.Parse(chunk)
                measurer.finish_sheet()
    measurer.finish_workbook()


def _measure_binary_workbook(path: Path) -> None:
    """xlrd keeps one copy of a shared string, and allocates only the cells that a row has."""
    import xlrd

    _require_unpacked_size(path.stat().st_size)
    size = WorkbookSize()
    try:
        with xlrd.open_workbook(
            str(path), io.StringIO(), on_demand=True, ragged_rows=True
        ) as workbook:
            for sheet_index in range(workbook.nsheets):
                sheet = workbook.sheet_by_index(sheet_index)
                for row in range(sheet.nrows):
                    values = sheet.row_values(row)
                    size.add_cells(row + 1, len(values), len(values) - values.count(""))
                    size.add_text(sum(len(value) for value in values if isinstance(value, str)))
                size.finish_sheet()
                workbook.unload_sheet(sheet_index)
    except BadInput:
        raise
    except Exception as error:  # A damaged file raises anything from struct.error to IndexError.
        raise BadInput(f"cannot be read as a workbook: {error}") from error


def _get_repeat_count(attributes: dict[str, str], key: str) -> int:
    return max(int(attributes.get(key, 1)), 1)


@lru_cache(maxsize=16_384)
def _parse_column(letters: str) -> int:
    """Return 1 for the `letters` A, and 27 for AA."""
    return sum((int(letter, 36) - 9) * 26**power for power, letter in enumerate(letters[::-1]))


def _format_column(column: int) -> str:
    quotient, remainder = divmod(column - 1, 26)
    return (_format_column(quotient) if quotient > 0 else "") + chr(ord("A") + remainder)
