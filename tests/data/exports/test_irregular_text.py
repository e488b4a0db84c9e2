"""Text files with other encodings, stray quotes, short rows, state words and several headers."""

import numpy as np
import pytest

from bladenet.data.exports.reading import read_records
from bladenet.data.exports.validation import check_sensor_data
from bladenet.data.records import collect_notices
from bladenet.errors import BadInput
from bladenet.settings import Settings

HEADER = "time,wind_speed,power,ambient_temp,pitch_angle"
VALUES = [[5 + index / 8, 400 + 25 * index, -9 + index / 4, 30 + index] for index in range(24)]
ROWS = [
    f"2024-01-13 {index // 6:02}:{index % 6}0," + ",".join(map(str, values))
    for index, values in enumerate(VALUES)
]


def write_lines(directory, lines, encoding="utf-8"):
    path = directory / "T1.csv"
    path.write_bytes("\r\n".join(lines).encode(encoding))
    return path


def read_lines(directory, lines, encoding="utf-8", options=None):
    path = write_lines(directory, lines, encoding)
    (record,) = read_records(path, Settings(**options or {}), require_labels=False)
    return record


def get_values(record):
    return np.column_stack([record.get_channel(name) for name in HEADER.split(",")[1:]])


def select_cells(lines, *indices):
    return [",".join(line.split(",")[index] for index in indices) for line in lines]


@pytest.mark.parametrize("row_count", [2, 24])
@pytest.mark.parametrize(
    ("encoding", "header", "name"),
    [
        ("utf-8", "time,turbine,wind,power", "Mörö 1"),
        ("utf-16-be", "time,turbine,wind,power", "北山 1"),
        ("utf-16", "时间,风机,风速,功率", "北山1号"),
        ("cp1252", "time,turbine,wind,power", "Château 2"),
        ("cp1252", "Fecha,Turbina,Viento,Potencia", "Peñón 2"),
        ("cp1252", "Zeit,Anlage,Windgeschwindigkeit Ø,Leistung", "Büttel 3"),
        ("cp1252", "time,turbine,wind,power", "España 1"),
        ("cp1250", "Czas,Turbina,Prędkość wiatru,Moc", "Łódź 1"),
        ("cp1251", "Время,WTG,Скорость ветра,Мощность", "ВЭУ 1"),
        ("cp1254", "Tarih,Türbin,Rüzgar Hızı,Aktif Güç", "Çeşme 1"),
        ("gbk", "时间,风机名称,风速,有功功率", "B07"),
        ("gbk", "time,turbine,wind,power", "北山1号"),
        ("cp932", "time,turbine,風速,出力", "1号機"),
    ],
)
def test_the_encoding_is_detected(tmp_path, encoding, header, name, row_count):
    rows = [row.replace(",", f",{name},", 1) for row in select_cells(ROWS[:row_count], 0, 1, 2)]
    record = read_lines(tmp_path, [header, *rows], encoding)
    assert (record.name, record.get_channel("power")[1]) == (name, 425)


def test_the_encoding_setting_overrides_detection(tmp_path):
    lines = ["time,turbine,wind,power", "2024-01-13 00:00,Šilutė 1,5,400"]
    assert read_lines(tmp_path, lines, "cp1257", {"encoding": "cp1257"}).name == "Šilutė 1"


@pytest.mark.parametrize(
    "remarks",
    [
        {3: '5" of snow'},
        {3: '"check', 4: 'done"'},
        {0: '"never closed'},
        {23: '"never closed'},
        {3: '"a" and "b', 9: '"fine, really"', 20: '""2 cm'},
        {3: '"two\r\nlines, ""quoted"""', 7: '3/4"'},
    ],
)
@pytest.mark.parametrize("template", ["{row},{remark}", "{remark},{row}"])
def test_a_stray_quote_drops_no_row(tmp_path, remarks, template):
    rows = [template.format(row=row, remark=remarks.get(i, "")) for i, row in enumerate(ROWS)]
    record = read_lines(tmp_path, [template.format(row=HEADER, remark="remark"), *rows])
    np.testing.assert_array_equal(get_values(record), VALUES)


@pytest.mark.parametrize("kept", [(0, 1, 2, 4), (0, 2, 3, 4), (0, 1, 4)])
@pytest.mark.parametrize("short", [slice(10, 24), slice(0, 8), slice(5, 6), slice(0, 24)])
@pytest.mark.parametrize("remark", ["", ","])
def test_rows_that_lack_an_inner_cell_are_rejected(tmp_path, kept, short, remark):
    rows = list(ROWS)
    rows[short] = select_cells(ROWS[short], *kept)
    lines = [HEADER + ",remark" * bool(remark), *(row + remark for row in rows)]
    with pytest.raises(BadInput, match=rf"line \d+ has {len(kept) + len(remark)} cells, fewer"):
        read_lines(tmp_path, lines)


def test_rows_may_omit_trailing_blanks(tmp_path):
    rows = [*ROWS[:5], *select_cells(ROWS[5:9], 0, 1, 2, 3), *ROWS[9:]]
    expected = np.array(VALUES)
    expected[5:9, 3] = np.nan
    np.testing.assert_array_equal(get_values(read_lines(tmp_path, [HEADER, *rows])), expected)


def test_a_last_row_that_is_still_being_written_is_left_out(tmp_path):
    record = read_lines(tmp_path, [HEADER, *ROWS[:-1], "2024-01-13 03:50,7.875,97"])
    np.testing.assert_array_equal(get_values(record), VALUES[:-1])
    assert "line 25 was left out" in collect_notices([record])[0]


@pytest.mark.parametrize("order", [(0, 1, 2, 4, 3), (4, 3, 2, 1, 0), (2, 0, 1, 3, 4)])
@pytest.mark.parametrize("change_case", [str, str.upper])
def test_a_second_header_reorders_the_following_columns(tmp_path, order, change_case):
    second = select_cells([change_case(HEADER), *ROWS[8:16]], *order)
    lines = [HEADER, *ROWS[:8], "", *second, HEADER, *ROWS[16:]]
    np.testing.assert_array_equal(get_values(read_lines(tmp_path, lines)), VALUES)


def test_a_second_header_may_add_a_column(tmp_path):
    lines = [*select_cells([HEADER, *ROWS[:8]], 0, 1, 2, 4), HEADER, *ROWS[8:]]
    expected = np.array(VALUES)
    expected[:8, 2] = np.nan
    np.testing.assert_array_equal(get_values(read_lines(tmp_path, lines)), expected)


@pytest.mark.parametrize(
    "second",
    [
        [HEADER.replace("power", "power (MW)")],
        ["Zeit,Leistung,Windgeschwindigkeit,Blattwinkel,Außentemperatur"],
        [HEADER, ",km/h,kW,°C,°"],
    ],
)
def test_a_second_header_with_other_names_or_units_is_rejected(tmp_path, second):
    with pytest.raises(BadInput, match="line 10 is a second header"):
        read_lines(tmp_path, [HEADER, *ROWS[:8], *second, *ROWS[8:]])


@pytest.mark.parametrize(
    "state",
    ["Comm Fail", "Scan Off", "Off", "ungültig", "####", "[-11059] No Good Data", "-1.#IND"],
)
def test_a_state_word_in_a_numeric_column_is_read_as_nan(tmp_path, state):
    lines = [HEADER, *ROWS[:2], ROWS[2].replace(",450,", f",{state},"), *ROWS[3:]]
    power = read_lines(tmp_path, lines).get_channel("power")
    np.testing.assert_array_equal(power[:4], [400, 425, np.nan, 475])
    notes = check_sensor_data(tmp_path / "T1.csv", Settings(), federated=False)["notes"]
    assert f"column 'power': {state!r} is read as a blank in 1 row(s)" in notes


def test_a_sensor_may_begin_with_a_long_outage(tmp_path):
    rows = [f"{1705104000 + 600 * i},5,400,{'Shutdown' if i < 300 else -3}" for i in range(310)]
    record = read_lines(tmp_path, ["time,wind_speed,power,ambient_temp", *rows])
    assert record.get_channel("ambient_temp")[300:].tolist() == [-3] * 10


@pytest.mark.parametrize(
    "header",
    [
        [",T01,T01,T02,T02", ",wind,power,wind,power", "time,,,,"],
        ["turbine,T01,T01,T02,T02", "signal,wind,power,wind,power", "time,,,,"],
        ["time,T01,,T02,", ",Wind speed,Power,Wind speed,Power", ",m/s,kW,m/s,kW"],
        [",T01,,T02", "time,wind,power,wind,power"],
        ["time,Wind speed,Power,Wind speed,Power", ",T01,T01,T02,T02"],
        ["time,Wind speed,Power,Wind speed,Power", ",WTG01,WTG01,WTG02,WTG02"],
    ],
)
def test_turbines_and_signals_may_be_in_two_header_rows(tmp_path, header):
    rows = ["2024-01-13 00:00,5,300,6,400", "2024-01-13 00:10,7,500,8,600"]
    records = read_records(
        write_lines(tmp_path, [*header, *rows]), Settings(), require_labels=False
    )
    assert [record.name[-2:] for record in records] == ["01", "02"]
    assert records[1].values.tolist() == [[400, 6], [600, 8]]
    assert np.diff(records[1].seconds).tolist() == [600]


def test_a_bad_file_affects_only_its_own_turbine(tmp_path):
    (tmp_path / "farm").mkdir()
    for name, row in (("T1", ROWS[1]), ("T2", ROWS[1].replace("425", "4 2 x"))):
        (tmp_path / "farm" / f"{name}.csv").write_text(f"{HEADER}\n{ROWS[0]}\n{row}\n")
    failures = {}
    records = read_records(tmp_path, Settings(), require_labels=False, failures=failures)
    assert ([record.name for record in records], list(failures)) == (["farm-T1"], ["farm-T2"])
    assert "T2.csv: column 'power'" in failures["farm-T2"]
