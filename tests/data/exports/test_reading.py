import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bladenet.data.exports import parsing, tables
from bladenet.data.exports.reading import read_records
from bladenet.data.records import UNLABELLED
from bladenet.errors import BadInput
from bladenet.settings import Settings

SHARED = Path(__file__).parents[4] / "shared" / "data"
HEADER = "time,turbine,wind_speed,power,icing\n"
ROWS = [
    "2024-01-13 12:50:00,Mörö 1,3.5,1200.5,0\n",
    "2024-01-13 13:00:00,Mörö 1,,-4.25,1\n",
    "2024-01-13 13:10:00,Mörö 1,7.25,80,\n",
]
CLEAN = HEADER + "".join(ROWS)
CONTINENTAL = CLEAN.replace(",", ";").replace(".", ",")


def read_content(directory, content, **options):
    file = directory / "farm.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(file, Settings(**options))


def read_files(directory, files, **options):
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")
    return read_records(directory, Settings(**options))


def add_column(name, *cells):
    lines = zip(CLEAN.splitlines(), (name, *cells), strict=True)
    return "".join(f"{line},{cell}\n" for line, cell in lines)


def assert_matches_clean_file(records):
    (record,) = records
    start = datetime(2024, 1, 13, 12, 50, tzinfo=UTC).timestamp()
    assert (record.name, record.channels) == ("Mörö 1", ("power", "wind_speed"))
    assert record.seconds.tolist() == [start, start + 600, start + 1200]
    np.testing.assert_array_equal(record.values, [[1200.5, 3.5], [-4.25, np.nan], [80, 7.25]])
    assert record.labels.tolist() == [0, 1, UNLABELLED]


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a byte order mark": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "decimal commas": CONTINENTAL,
    "continental thousands": CONTINENTAL.replace("1200,5", "1.200,5"),
    "english thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "title and empty rows": "Export of farm A\n\n" + CLEAN + ",,,,\n\n",
    "spelt headers": CLEAN.replace("wind_speed", " Wind Speed").replace("icing", "ICING"),
    "newest first": HEADER + "".join(reversed(ROWS)),
    "repeated rows": CLEAN + ROWS[1],
    "day first": CLEAN.replace("2024-01-13", "13/01/2024"),
    "zone": CLEAN.replace(" 13:", "T14:").replace(" 12:", "T13:").replace(":00,", ":00+01:00,"),
    "label words": CLEAN.replace(",0\n", ",No\n").replace(",1\n", ",TRUE\n"),
    "spreadsheet error": CLEAN.replace("1,,", "1,#DIV/0!,"),
    "too large for float32": CLEAN.replace("1,,", "1,1e300,"),
    "no-break space in a name": CLEAN.replace("Mörö 1", "Mörö\u00a01", 1),
    "remarks": add_column("remarks", "checked", "", "see log"),
    "old Macintosh": CLEAN.replace("\n", "\r"),
    "separator hint": "sep=;\n" + CONTINENTAL,
    "wide title": "Farm,North,by,Kim,\nFrom,2024-01-13,to,2024-01-14,\n" + CLEAN,
    "title of words alone": "Wind farm North,turbine one,signals,export,by Kim\n" + CLEAN,
    "compact date and clock": CLEAN.replace("time", "date,time")
    .replace("2024-01-13 ", "20240113,")
    .replace(":", ""),
    "commented header": "# Exported at 2024-02-01, by us\n#\n# " + CLEAN,
    "totals": CLEAN + "Total,,10.75,1276.25,1\n",
    "repeated header": HEADER + ROWS[0] + HEADER + ROWS[1] + ROWS[2],
    "trailing separators": HEADER + "".join(row.replace("\n", ",\n") for row in ROWS),
    "padded cells": CLEAN.replace(",", " , "),
    "placeholder": CLEAN.replace("1,,", "1,-9999,"),
    "unknown label": CLEAN.replace("80,", "80,-1"),
    "time as a nameless index": CLEAN.replace("time", ""),
    "date and time": CLEAN.replace("time", "Date,Time").replace("13 ", "13,"),
    "calendar parts": CLEAN.replace("time", "year,month,day,hour,minute")
    .replace("2024-01-13 ", "2024,1,13,")
    .replace(":00,", ",")
    .replace(":", ","),
    "compact times": CLEAN.replace("2024-01-13 ", "20240113").replace(":", ""),
    "twelve-hour clock": CLEAN.replace("12:50:00", "12:50pm")
    .replace("13:", "1:")
    .replace(":00,", "pm,"),
    "dotted clock": CLEAN.replace("13 ", "13_").replace(":", "."),
    "named zone": CLEAN.replace(":00,", ":00 UTC,"),
    "month names": CLEAN.replace("2024-01-13", "13-JAN-2024"),
    "some fractions": CLEAN.replace("13:00:00", "13:00:00.000"),
    "zone in the header": CLEAN.replace("time", "Time (UTC-1)")
    .replace(" 12:", " 11:")
    .replace(" 13:", " 12:"),
    "unix milliseconds": CLEAN.replace("2024-01-13 12:50:00", "1705150200000")
    .replace("2024-01-13 13:00:00", "1705150800000")
    .replace("2024-01-13 13:10:00", "1705151400000"),
    "spreadsheet days": CLEAN.replace("2024-01-13 12:50:00", "45304.53472222")
    .replace("2024-01-13 13:00:00", "45304.54166667")
    .replace("2024-01-13 13:10:00", "45304.54861111"),
    "row index": add_column("", "0", "1", "2"),
}


@pytest.mark.parametrize("task", ["icing", "series"])
@pytest.mark.parametrize("content", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_equivalent_file_formats_give_the_same_record(tmp_path, content, task):
    assert_matches_clean_file(read_content(tmp_path, content, task=task))


INVALID_FILES = {
    "no label column 'icing' among": CLEAN.replace("icing", "state"),
    "'about 3' in data row 1 is not a number": CLEAN.replace("3.5", "about 3"),
    "'2' in data row 2 is not a label": CLEAN.replace(",1\n", ",2\n"),
    "data row 2 has no time, nor have 1 more": re.sub("2024-01-13 13:.0:00", "", CLEAN),
    "'13 noon' in data row 2 is not a time": CLEAN.replace("2024-01-13 13:00:00", "13 noon"),
    "-1 may mean no ice or unknown": CLEAN.replace(",0\n", ",-1\n"),
    "has no header row": "1,2,3\n4,5,6\n",
    "day or the month first": CLEAN.replace("2024-01-13", "01/02/2024"),
    "decimal or group thousands": "power;icing\n1,200;0\n3,400;1\n",
    "data row 1 has no name": CLEAN.replace("Mörö 1", "", 1),
    "2 columns named 'power'": add_column("Power", "1", "2", "3"),
    "no sensor columns": "time,icing\n1,0\n",
    "no columns separated": "just words\n",
    "holds no data rows": HEADER,
    "--set encoding=NAME": bytes(range(256)) * 9,
    "data row 4 has more cells than the header": CLEAN + ROWS[0].strip() + ",5,6\n",
}


@pytest.mark.parametrize(("cause", "content"), INVALID_FILES.items(), ids=INVALID_FILES)
def test_a_read_error_names_the_file_and_the_cause_in_one_line(tmp_path, cause, content):
    with pytest.raises(BadInput, match=rf"\A.*farm\.csv.*{cause}.*\Z"):
        read_content(tmp_path, content, task="series")


@pytest.mark.parametrize("name", ["Mörö 1", "Ærø Å3", "Ž-ü"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_name_in_every_row_keeps_its_accents(tmp_path, name, encoding):
    rows = (f"2024-01-13 {n // 6:02}:{n % 6}0:00,{name},7.8,{n}.5,0\n" for n in range(144))
    (record,) = read_content(tmp_path, "".join([HEADER, *rows]).encode(encoding))
    assert record.name == name


def test_date_format_resolves_day_month_ambiguity(tmp_path):
    text = CLEAN.replace("2024-01-13", "01/02/2024")
    (record,) = read_content(tmp_path, text, date_format="%d/%m/%Y %H:%M:%S")
    assert datetime.fromtimestamp(record.seconds[0], UTC).month == 2


def test_flags_are_a_channel_and_an_ignored_column_is_not_parsed(tmp_path):
    (record,) = read_content(tmp_path, add_column("heater", "On", "off", ""), task="series")
    np.testing.assert_array_equal(record.get_channel("heater"), [1, 0, np.nan])
    orders = add_column("Work order", "A1", "B2", "")
    assert_matches_clean_file(read_content(tmp_path, orders, task="series", ignore=["work_order"]))


def test_overlapping_exports_of_one_turbine_are_joined(tmp_path):
    files = {"a.csv": HEADER + ROWS[1] + ROWS[2], "b.csv": HEADER + ROWS[0] + ROWS[1]}
    assert_matches_clean_file(read_files(tmp_path, files))


def test_one_table_saved_in_two_formats_counts_once(tmp_path):
    table = pl.DataFrame({"time": [1, 2], "flow": [0.5, None], "icing": [False, True]})
    table.write_parquet(tmp_path / "0.parquet")
    (record,) = read_files(tmp_path, {"0.csv": table.write_csv()}, task="series")
    assert (record.name, record.labels.tolist()) == ("0", [0, 1])


def test_two_machines_with_the_same_name_are_rejected(tmp_path):
    with pytest.raises(BadInput, match=r"a\.csv and .*b\.csv hold different rows for 'Mörö 1'"):
        read_files(tmp_path, {"a.csv": CLEAN, "b.csv": CLEAN.replace("3.5", "9.5")})


@pytest.mark.parametrize("text", ["", "\n\n", HEADER])
def test_a_file_without_rows_among_valid_ones_is_an_empty_record(tmp_path, text):
    empty, good = read_files(tmp_path, {"a.csv": text, "b.csv": CLEAN})
    assert (empty.name, len(empty), empty.channels) == ("a", 0, good.channels)


def test_series_files_with_different_channels_are_rejected(tmp_path):
    other = CLEAN.replace("Mörö", "B").replace("power", "yaw")
    with pytest.raises(BadInput, match="has the column 'power'"):
        read_files(tmp_path, {"a.csv": CLEAN, "b.csv": other}, task="series")


def test_missing_and_empty_directories_are_rejected(tmp_path):
    with pytest.raises(BadInput, match="no such file or directory"):
        read_records(tmp_path / "gone", Settings())
    with pytest.raises(BadInput, match=r"holds no \.parquet"):
        read_records(tmp_path, Settings())


def test_too_many_machines_and_oversized_files_are_rejected(tmp_path):
    rows = "".join(f"{number},1,0\n" for number in range(parsing.MAX_RECORDS + 1))
    with pytest.raises(BadInput, match="holds more than 4096 names"):
        read_content(tmp_path, "turbine,power,icing\n" + rows, task="series")
    with (tmp_path / "farm.csv").open("wb") as file:
        file.truncate(tables.MAX_TEXT_BYTES + 1)
    with pytest.raises(BadInput, match="larger than 4 GiB"):
        read_records(tmp_path, Settings())


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(
        st.tuples(st.none() | st.integers(-(10**6), 10**6), st.sampled_from([0, 1])),
        min_size=1,
        max_size=12,
    ),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|."]),
    layout=st.sampled_from(["%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    order=st.permutations(range(3)),
    shuffler=st.randoms(),
)
def test_any_table_round_trips_through_any_text_dialect(
    tmp_path_factory, rows, marks, layout, encoding, order, shuffler
):
    separator, decimal = marks
    times = [datetime(2024, 3, 20, tzinfo=UTC) + timedelta(hours=5 * i) for i in range(len(rows))]
    lines = [
        (f"{time:{layout}}", "" if n is None else f"{n / 4:.2f}".replace(".", decimal), str(label))
        for time, (n, label) in zip(times, rows, strict=True)
    ]
    shuffler.shuffle(lines)
    lines.insert(0, ("Time", "Température °C", "Icing"))
    text = "\n".join(separator.join(line[i] for i in order) for line in lines)
    (record,) = read_content(tmp_path_factory.mktemp("saved"), text.encode(encoding), task="series")
    assert record.seconds.tolist() == [time.timestamp() for time in times]
    assert record.labels.tolist() == [label for _, label in rows]
    expected = [np.nan if n is None else n / 4 for n, _ in rows]
    np.testing.assert_array_equal(record.get_channel("température_c"), expected)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    at=st.integers(0, len(CLEAN)),
    removed=st.integers(0, 40),
    added=st.text(',;"\n\r\t\0 .-:01eT', max_size=6),
)
def test_a_corrupt_file_is_read_or_rejected_in_one_line(tmp_path_factory, at, removed, added):
    try:
        records = read_content(
            tmp_path_factory.mktemp("damaged"), CLEAN[:at] + added + CLEAN[at + removed :]
        )
    except BadInput as error:
        assert len(str(error).splitlines()) == 1
        return
    for record in records:
        assert record.values.shape == (len(record), len(record.channels))
        assert (np.diff(record.seconds) >= 0).all()
        assert set(record.labels) <= {UNLABELLED, 0, 1}


@pytest.mark.skipif(not (SHARED / "skab").is_dir(), reason="needs ../shared/data/skab")
def test_skab_pump_files_have_the_expected_shape_and_step():
    pumps = Settings(task="series", label="anomaly", ignore=["changepoint"])
    records = read_records(SHARED / "skab" / "valve1", pumps)
    assert (len(records), len(records[0]), len(records[0].channels)) == (16, 1147, 8)
    assert np.median(np.diff(records[0].seconds)) == 1
