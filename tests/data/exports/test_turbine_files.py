"""Turbine exports: units, time zones, farm layouts, directories and workbooks."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from bladenet.data.exports import tables
from bladenet.data.exports.reading import read_records
from bladenet.data.exports.validation import check_sensor_data
from bladenet.errors import BadInput
from bladenet.settings import Settings
from tests.data.samples import START, make_export, write_csv_file

SHARED = Path(__file__).parents[4] / "shared" / "data"
WIND = np.linspace(4, 12, 24).round(2)
POWER = (WIND**3).round(1)
AMBIENT = np.linspace(-8, 3, 24).round(2)


def read_table(directory, table, **options):
    return read_records(
        write_csv_file(directory / "T1.csv", table), Settings(**options), require_labels=False
    )


def assert_standard_units(record):
    for name, expected in {"wind_speed": WIND, "power": POWER, "ambient_temp": AMBIENT}.items():
        np.testing.assert_allclose(record.get_channel(name), expected, atol=1e-3)


@pytest.mark.parametrize(
    "columns",
    [
        {"Wind (km/h)": WIND * 3.6, "Power [W]": POWER * 1e3, "Air temp (K)": AMBIENT + 273.15},
        {"wind_mph": WIND / 0.44704, "P (MW)": POWER / 1e3, "Ambient °F": AMBIENT * 1.8 + 32},
        {"Wind speed": WIND, "Power": POWER * 1e3, "Outdoor temperature": AMBIENT + 273.15},
        {"WS 1": WIND - 1, "WS 2": WIND + 1, "WTUR_W": POWER, "WMET_EnvTmp": AMBIENT},
    ],
    ids=["stated", "other stated", "evident", "two anemometers"],
)
def test_values_are_converted_to_standard_units(tmp_path, columns):
    assert_standard_units(*read_table(tmp_path, make_export(columns)))


def test_units_are_read_from_a_row_under_the_header(tmp_path):
    header, rest = (
        make_export({"Wind": WIND, "P": POWER / 1e3, "T": AMBIENT}).write_csv().split("\n", 1)
    )
    assert_standard_units(*read_table(tmp_path, f"{header}\nTS,m/s,MW,degC\n,Avg,Avg,Avg\n{rest}"))


@pytest.mark.parametrize(
    ("columns", "cause", "remedy"),
    [
        (
            {"Active power": POWER, "Grid power (kW)": POWER + 9},
            "power may be 'Active power' or 'Grid power.*--set columns.power=",
            {"columns": {"power": "active_power"}},
        ),
        ({"Power 1": POWER, "Power 2": -POWER}, "may be", {"columns": {"power": "Power 1"}}),
        ({"Power": POWER / 1e3}, "no unit.*--set units.power=MW", {"units": {"power": "MW"}}),
        ({"X17": POWER}, "no column 'power'.*--set columns.power=", {"columns": {"power": "X17"}}),
    ],
)
def test_an_ambiguity_error_names_the_setting_that_resolves_it(tmp_path, columns, cause, remedy):
    table = make_export({"Wind speed": WIND, "Temp": AMBIENT, **columns})
    with pytest.raises(BadInput, match=cause):
        read_table(tmp_path, table)
    assert_standard_units(*read_table(tmp_path, table, **remedy))


def test_a_mapping_file_is_applied_and_settings_override_it(tmp_path):
    table = make_export({"a": WIND, "b": POWER * 1e3, "c": AMBIENT, "d": AMBIENT + 9})
    mapping = write_csv_file(
        tmp_path / "map.toml",
        'time_zone = "UTC+2"\n[columns]\nwind_speed = "a"\npower = "b"\nambient_temp = "d"\n'
        '[units]\nb = "W"\n',
    )
    (record,) = read_table(tmp_path, table, mapping=mapping, columns={"ambient_temp": "c"})
    assert_standard_units(record)
    assert record.seconds[0] == START.timestamp() - 7200


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": {"powr": "power"}}, "did you mean 'power'"),
        ({"columns": {"power": "gone"}}, "no column 'gone'"),
        ({"units": {"power": "kWh"}}, "not a unit of power"),
        ({"units": {"powr": "W"}}, "no channel or column 'powr'"),
        ({"time_zone": "Europe/Olso"}, "is not like Europe/Oslo"),
        ({"time_zone": "../../etc"}, "is not like Europe/Oslo"),
    ],
)
def test_an_invalid_column_unit_or_time_zone_setting_is_rejected(tmp_path, options, cause):
    with pytest.raises(BadInput, match=cause):
        read_table(tmp_path, make_export({"wind_speed": WIND, "power": POWER}), **options)


def test_placeholders_and_out_of_range_values_are_read_as_nan(tmp_path):
    wind, power = [5, -9999, 999, -1, 7, 8], [999, 65535, -999, 9999, 123, -20]
    (record,) = read_table(
        tmp_path, make_export({"wind_speed": wind, "power": power}), missing=[123]
    )
    np.testing.assert_array_equal(record.get_channel("wind_speed"), [5, *[np.nan] * 3, 7, 8])
    np.testing.assert_array_equal(record.get_channel("power"), [999, *[np.nan] * 4, -20])


def test_an_integer_column_uses_the_files_decimal_separator(tmp_path):
    text = "time;wind_speed;power\n2024-01-13 12:50;9,5;1.200\n2024-01-13 13:00;6,25;850\n"
    assert read_table(tmp_path, text)[0].get_channel("power").tolist() == [1200, 850]


def test_yaw_error_is_wrapped_to_180_degrees(tmp_path):
    bearings = {"Wind direction": [359, 2, 180], "Nacelle position": [3, 358, 175 + 360]}
    (record,) = read_table(
        tmp_path, make_export({"wind_speed": WIND[:3], "power": POWER[:3], **bearings})
    )
    assert record.channels == ("power", "wind_speed", "yaw_error")
    assert record.get_channel("yaw_error").tolist() == [-4, 4, 5]


@pytest.mark.parametrize("order", ["as logged", "newest first", "by local time"])
@pytest.mark.parametrize("night", ["2024-03-30T23:00Z", "2024-10-26T23:00Z"])
def test_both_daylight_saving_changes_give_a_constant_step(tmp_path, night, order):
    moments = [datetime.fromisoformat(night) + timedelta(minutes=10 * i) for i in range(24)]
    local = [f"{moment.astimezone(ZoneInfo('Europe/Oslo')):%d.%m.%Y %H:%M}" for moment in moments]
    one = pl.DataFrame({"time": local, "wind_speed": WIND, "power": POWER, "ambient_temp": AMBIENT})
    farm = pl.concat(one.with_columns(turbine=pl.lit(name)).with_row_index() for name in "AB")
    farm = farm.sort("index", descending=order == "newest first").drop("index")
    if order == "by local time":
        farm = farm.sort("time", maintain_order=True)
    for record in read_table(tmp_path, farm, time_zone="Europe/Oslo"):
        assert record.seconds.tolist() == [moment.timestamp() for moment in moments]
        assert_standard_units(record)


def test_a_nonexistent_local_time_is_rejected(tmp_path):
    with pytest.raises(BadInput, match="02:30:00 does not exist in Europe/Oslo"):
        read_table(tmp_path, "time,wind,power\n2024-03-31 02:30,5,100\n", time_zone="Europe/Oslo")


@pytest.mark.parametrize(
    "layout", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%y/%m/%d %H:%M", "%m.%d.%Y %T"]
)
def test_rows_across_midnight_resolve_day_month_order(tmp_path, layout):
    start = datetime(2011, 2, 3, 22, tzinfo=UTC)
    table = make_export({"wind_speed": WIND, "power": POWER}, start)
    (record,) = read_table(tmp_path, table.with_columns(pl.col("time").dt.strftime(layout)))
    assert record.seconds[[0, -1]].tolist() == [start.timestamp(), start.timestamp() + 23 * 600]


def test_two_turbines_in_an_unrecognized_column_are_not_merged(tmp_path):
    one = make_export(
        {"wind_speed": WIND, "power": POWER, "ambient_temp": AMBIENT, "Kone": ["a"] * 24}
    )
    farm = pl.concat([one, one.with_columns(pl.col("power") + 1, Kone=pl.lit("b"))])
    with pytest.raises(BadInput, match=r"24 of 48 rows repeat a time.*columns\.turbine"):
        read_table(tmp_path, farm)
    assert_standard_units(read_table(tmp_path, farm, columns={"turbine": "Kone"})[0])


@pytest.mark.parametrize("name", ["WTG0{n}_{signal}", "Hill {n} - {signal}", "{signal}_{n}"])
def test_a_farm_may_have_columns_per_turbine(tmp_path, name):
    signals = {"Wind speed": WIND, "Power": POWER}
    columns = {name.format(n=n, signal=s): signals[s] * n for n in (1, 2) for s in signals}
    first, second = read_table(tmp_path, make_export(columns | {"Mast temperature": AMBIENT}))
    assert_standard_units(first)
    assert (first.name[-1], second.name[-1]) == ("1", "2")
    np.testing.assert_allclose(second.values, first.values * [1, 2, 2])


def test_configured_columns_are_assigned_per_turbine_or_shared(tmp_path):
    signals = {"Wind speed": WIND, "Power": POWER, "Beta": WIND}
    turbine_columns = {
        f"T{n}_{name}": values + n for n in (1, 10) for name, values in signals.items()
    }
    columns = {"pitch_angle": ["T1_Beta", "T10_Beta"], "ambient_temp": "X"}
    records = read_table(tmp_path, make_export(turbine_columns | {"X": AMBIENT}), columns=columns)
    for record, number in zip(records, (1, 10), strict=True):
        np.testing.assert_allclose(record.get_channel("pitch_angle"), WIND + number, atol=1e-3)
        np.testing.assert_allclose(record.get_channel("ambient_temp"), AMBIENT, atol=1e-3)


def test_turbine_names_are_read_from_a_row_above_the_header(tmp_path):
    text = ",T01,,T02,\ntime,wind,power,wind,power\n2024-01-13 00:00,5,300,6,400\n"
    actual = {record.name: record.values.tolist() for record in read_table(tmp_path, text)}
    assert actual == {"T01": [[300, 5]], "T02": [[400, 6]]}


def test_midnight_is_parsed_from_a_bare_date_or_hour_24(tmp_path):
    for midnight in ("2024-01-14", "2024-01-13 24:00"):
        (record,) = read_table(
            tmp_path, f"time,wind,power\n2024-01-13 23:50,5,300\n{midnight},6,400\n"
        )
        assert np.diff(record.seconds).tolist() == [600]


@pytest.mark.parametrize(
    "path",
    [
        "{name}/2024-0{month}.csv",
        "{name}/part{month}.csv",
        "{name}/2024/export ({month}).csv",
        "{name}_2024-0{month}.csv",
        "20240{month}_{name}.csv",
        "2024-0{month}/{name}.csv",
    ],
)
def test_monthly_files_are_joined_by_turbine(tmp_path, path):
    whole = make_export({"wind_speed": WIND, "power": POWER, "ambient_temp": AMBIENT})
    for name in ("T01", "T02"):
        for month, rows in ((1, whole[:13]), (2, whole[12:])):
            write_csv_file(tmp_path / path.format(name=name, month=month), rows)
    write_csv_file(tmp_path / "status.csv", "Start,End,Code\n2024-01-13 00:00,2024-01-13 01:00,7\n")
    write_csv_file(tmp_path / "out" / "run.json", "{}")
    write_csv_file(tmp_path / "out" / "statement.csv", "peer,wei\nT01,5\n")
    later = write_csv_file(tmp_path / "later" / "T03.csv", whole).parent
    records = read_records(tmp_path, Settings(test=later), require_labels=False)
    assert [record.name for record in records] == ["T01", "T02"]
    assert_standard_units(records[1])


def test_tables_of_different_signals_are_merged_and_missing_channels_are_nan(tmp_path):
    station_column = {"StationId": [7] * 24}
    write_csv_file(
        tmp_path / "grid.csv", make_export({**station_column, "wtc_ActPower_mean": POWER})
    )
    write_csv_file(
        tmp_path / "met.csv",
        make_export({**station_column, "wtc_AcWindSp_mean": WIND, "AmbieTmp": AMBIENT}),
    )
    write_csv_file(
        tmp_path / "other.csv", make_export({"wind": WIND, "power": POWER, "pitch": WIND})
    )
    station, other = read_records(tmp_path, Settings(), require_labels=False)
    assert_standard_units(station)
    assert np.isnan(station.get_channel("pitch_angle")).all()
    assert np.isnan(other.get_channel("ambient_temp")).all()


def test_a_workbook_may_have_a_title_a_sheet_per_turbine_and_notes(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "farm.xlsx") as workbook:
        day, clock = (
            workbook.add_format({"num_format": number_format})
            for number_format in ("dd/mm/yyyy", "hh:mm")
        )
        workbook.add_worksheet("About").write_row(0, 0, ["Exported by", "Kim"])
        workbook.add_worksheet("Changes").write_row(0, 0, [1, 2])
        for name in ("T01", "T02"):
            sheet = workbook.add_worksheet(name)
            sheet.write(0, 1, "Ten-minute report")
            sheet.write_row(2, 1, ["Date", "Time", "Wind (m/s)", "Power (kW)", "Temp (°C)"])
            for row, values in enumerate(zip(WIND, POWER, AMBIENT, strict=True)):
                moment = START + timedelta(minutes=10 * row)
                sheet.write_datetime(row + 3, 1, moment.date(), day)
                sheet.write_datetime(row + 3, 2, moment.time(), clock)
                sheet.write_row(row + 3, 3, values)
    records = read_records(tmp_path / "farm.xlsx", Settings(), require_labels=False)
    assert [record.name for record in records] == ["T01", "T02"]
    assert records[0].seconds.tolist() == [START.timestamp() + 600 * row for row in range(24)]
    assert_standard_units(records[0])


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_a_corrupt_workbook_or_parquet_file_is_rejected(tmp_path, suffix):
    with pytest.raises(BadInput, match=rf"farm\{suffix}: cannot be read"):
        read_records(write_csv_file(tmp_path / f"farm{suffix}", "time,power\n" * 9), Settings())


def test_batch_size_changes_neither_the_result_nor_the_reported_row(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_CELLS", 20)
    text = make_export({"wind_speed": WIND, "power": POWER, "ambient_temp": AMBIENT}).write_csv()
    assert_standard_units(*read_table(tmp_path, text))
    with pytest.raises(BadInput, match="'2 MW' in data row 24 is not a number"):
        read_table(tmp_path, text.replace("1728.0", "2 MW"))


def require_shared_data(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return SHARED / name


def test_real_exports_read_as_expected():
    for name, expected in json.loads(require_shared_data("exports/expected.json").read_text())[
        "files"
    ].items():
        if expected["kind"] != "signals":
            with pytest.raises(BadInput, match=r"not .*SCADA signals"):
                check_sensor_data(SHARED / "exports" / name, Settings(), federated=False)
            continue
        actual = check_sensor_data(SHARED / "exports" / name, Settings(), federated=False)
        keys = {"start": "first_timestamp", "end": "last_timestamp", "turbines": "turbine_ids"}
        for key in ("rows", "step_seconds", *keys):
            assert actual[key] == expected[keys.get(key, key)], (name, key)
        for channel, column in expected["columns"].items():
            described = actual["channels"].get(channel.replace("pitch", "pitch_angle"), {})
            assert described.get("column") == column, name
            if mean := expected.get(f"mean_{channel}"):
                assert described["mean"] == pytest.approx(mean, abs=6e-4), name
                assert described["missing"] == expected[f"missing_{channel}"], name


def test_the_raw_edp_files_have_the_channels_of_the_cleaned_ones():
    (raw,) = read_records(
        require_shared_data("edp/T1_test.parquet"), Settings(), require_labels=False
    )
    tidy = pl.read_parquet(require_shared_data("icing/turbine_01.parquet"))
    (record,) = read_records(require_shared_data("icing/turbine_01.parquet"), Settings())
    assert raw.channels == record.channels == tuple(sorted(set(tidy.columns) - {"time", "icing"}))
    np.testing.assert_array_equal(record.values, tidy.select(record.channels).cast(pl.Float32))
