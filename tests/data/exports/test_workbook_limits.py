"""Small workbooks that would expand to gigabytes are rejected before they are loaded."""

import zipfile

import fastexcel
import pytest
import xlsxwriter
import xlwt

from bladenet.data.exports.reading import read_records
from bladenet.errors import BadInput
from bladenet.settings import Settings

TABLE = [["time", "wind_speed", "power"], ["2024-01-13 00:00", 5, 300]]
LONG_TEXT = "x" * 32_000


def write_xlsx(path, extra_cells, sheet_count=1):
    with xlsxwriter.Workbook(path) as workbook:
        for _ in range(sheet_count):
            sheet = workbook.add_worksheet()
            for row, values in enumerate(TABLE):
                sheet.write_row(row, 0, values)
            for (row, column), value in extra_cells.items():
                sheet.write(
                    row,
                    column,
                    value,
                    workbook.add_format({"bold": True}) if value is None else None,
                )
    return path


def write_xls(path, extra_cells):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("T1")
    cells = {(r, c): value for r, row in enumerate(TABLE) for c, value in enumerate(row)}
    for (row, column), value in (cells | extra_cells).items():
        sheet.write(row, column, value)
    workbook.save(path)
    return path


def write_ods(path, row_repeats, column_repeats, text):
    cell = '<table:table-cell office:value-type="string"{}><text:p>{}</text:p></table:table-cell>'
    rows = ["".join(cell.format("", value) for value in row) for row in TABLE]
    last = cell.format(f' table:number-columns-repeated="{column_repeats}"', text)
    blank = f'<table:table-cell table:number-columns-repeated="{column_repeats}"/>'
    content = (
        '<office:document-content><table:table table:name="T1">'
        + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
        + f'<table:table-row table:number-rows-repeated="{row_repeats}">{last if text else blank}'
        + "</table:table-row></table:table></office:document-content>"
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", content)
    return path


REPEATED_TEXT = {(row, 3): LONG_TEXT for row in range(2, 9000)}
TOO_LARGE = {
    "far.xlsx": (lambda path: write_xlsx(path, {(1_048_575, 16_383): 1}), "XFD1048576"),
    "sparse.xlsx": (lambda path: write_xlsx(path, {(900_000, 9): "x"}), "J900001"),
    "corners.xlsx": (lambda path: write_xlsx(path, {(1, 9000): 1, (9000, 0): 1}), "cells"),
    "sheets.xlsx": (lambda path: write_xlsx(path, {(900_000, 2): 1}, sheet_count=9), "cells"),
    "text.xlsx": (lambda path: write_xlsx(path, REPEATED_TEXT), "characters"),
    "far.xls": (lambda path: write_xls(path, {(65_535, 255): 1}), "IV65536"),
    "text.xls": (lambda path: write_xls(path, REPEATED_TEXT), "characters"),
    "far.ods": (lambda path: write_ods(path, 10**6, 1000, "1"), "cells"),
    "text.ods": (lambda path: write_ods(path, 1000, 100, LONG_TEXT), "characters"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_workbook_over_a_limit_is_rejected_before_it_is_loaded(tmp_path, monkeypatch, name):
    write_workbook, cause = TOO_LARGE[name]
    monkeypatch.setattr(fastexcel, "read_excel", lambda _: pytest.fail("the workbook was loaded"))
    with pytest.raises(BadInput, match=rf"(?=.*limit).*{cause}"):
        read_records(write_workbook(tmp_path / name), Settings(), require_labels=False)


def test_formatted_empty_cells_do_not_count_towards_the_limit(tmp_path):
    for path in (
        write_xlsx(tmp_path / "a.xlsx", {(1_048_575, 16_383): None}),
        write_xls(tmp_path / "a.xls", {(65_535, 255): None}),
        write_ods(tmp_path / "a.ods", 10**6, 1000, ""),
    ):
        (record,) = read_records(path, Settings(), require_labels=False)
        assert record.values.tolist() == [[300, 5]]
