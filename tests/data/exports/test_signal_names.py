"""Which column a channel is read from, and in which unit."""

import numpy as np
import polars as pl
import pytest

from bladenet.data.exports.reading import read_records
from bladenet.data.records import collect_notices
from bladenet.errors import BadInput
from bladenet.settings import Settings
from tests.data.samples import START, make_export, write_csv_file

WIND = np.linspace(4, 12, 24).round(2)
POWER = (WIND**3).round(1)
CELSIUS = np.linspace(-8, 3, 24).round(2)
FAHRENHEIT = CELSIUS * 1.8 + 32
ESSENTIALS = {"wind_speed": WIND, "power": POWER}


def read_columns(directory, columns, **options):
    path = write_csv_file(directory / "T1.csv", make_export(columns))
    return read_records(path, Settings(**options), require_labels=False)


def assert_channels(record, **expected):
    assert record.channels == tuple(sorted(expected))
    for name, values in expected.items():
        np.testing.assert_allclose(record.get_channel(name), values, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "columns",
    [
        {"rWindSpeed": WIND, "fActivePower": POWER, "iAmbientTemp": CELSIUS},
        {"g_lrWindSpeed": WIND, "GRGRIDACTIVEPOWER": POWER, "grambienttemp": CELSIUS},
        {"MAIN.rWindSpeed": WIND, "MAIN.rPower": POWER, "MAIN.rOutdoorTemp": CELSIUS},
        {"GVL.stX.WindSpeed": WIND, "GVL.stX.Power": POWER, "GVL.stX.AirTemp": CELSIUS},
        {"wind [feet/sec]": WIND / 0.3048, "power (hp)": POWER / 0.7457, "TempF": FAHRENHEIT},
        {"wind_fps": WIND / 0.3048, "Power (raw)": POWER, "Ambient ℉": FAHRENHEIT},
        {"wind (cm/s)": WIND * 100, "power": POWER, "ambient_temp_F_avg": FAHRENHEIT},
        {"ws": WIND, "p": POWER, "ot": CELSIUS},
        {"wind_3": WIND, "power_3": POWER, "temp_3": CELSIUS},
        {**ESSENTIALS, "Temperature 2m": CELSIUS},
        {**ESSENTIALS, "air_temp": CELSIUS, "wind_speed_avg_3s": WIND + 1, "power_avg_1h": -POWER},
        {**ESSENTIALS, "T": CELSIUS, "Power 1 min mean": -POWER, "Power 10 min mean": POWER + 9},
        {**ESSENTIALS, "T": CELSIUS, "power_avg_1m": -POWER, "power_avg_5m": POWER + 9},
        {"wind": WIND, "T": CELSIUS, "power_avg_30s": -POWER, "power_avg_600s": POWER},
    ],
    ids=lambda columns: "|".join(columns),
)
def test_caption_variants_give_the_expected_channel_values(tmp_path, columns):
    assert_channels(*read_columns(tmp_path, columns), **ESSENTIALS, ambient_temp=CELSIUS)


@pytest.mark.parametrize(
    "columns",
    [
        {"ot": np.arange(24), "rt": np.arange(24) + 290, "yt": np.arange(24)},
        {"ot_avg": np.arange(24) + 570},
        {"temp_1": CELSIUS + 30, "Temperature 2": CELSIUS + 35},
        {"Temperature": CELSIUS + 65},
    ],
)
def test_counters_and_unnamed_probes_are_not_read_as_temperatures(tmp_path, columns):
    assert_channels(*read_columns(tmp_path, ESSENTIALS | columns), **ESSENTIALS)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"ambient_temp": FAHRENHEIT + 18}, "Fahrenheit.*too high"),
        ({"ambient_temp": np.linspace(10, 58, 24)}, "Fahrenheit.*too high"),
        ({"ambient_temp": FAHRENHEIT, "nacelle_temp": CELSIUS + 9}, "Fahrenheit.*nacelle_temp"),
        ({"ambient_temp": FAHRENHEIT, "gear_oil_temp": WIND + 125}, "Fahrenheit.*gear_oil_temp"),
        ({"ambient_temp": FAHRENHEIT, "Hub temp (°F)": WIND + 40}, "Fahrenheit.*hub_temp"),
        ({"power": POWER * 200}, "units.power=W or kW"),
        ({"wind_speed": WIND * 3.6}, "units.wind_speed=km/h"),
        ({"Air temp (0.1 °C)": CELSIUS * 10}, "unit '0.1 °C'"),
        ({"Rotor speed [rpm x10]": WIND * 10}, "unit 'rpm x10'"),
        ({"Rotor speed (rps)": WIND / 60}, "unit 'rps'"),
        ({"Wind speed avg (yd/s)": WIND, "wind_speed": None}, "unit 'yd/s'"),
        ({"wind_speed_bft": WIND, "wind_speed": None}, "unit 'bft'"),
    ],
)
def test_an_ambiguous_or_unknown_unit_is_rejected(tmp_path, columns, cause):
    present = {
        name: values for name, values in (ESSENTIALS | columns).items() if values is not None
    }
    with pytest.raises(BadInput, match=cause):
        read_columns(tmp_path, present)


def test_configured_units_resolve_fahrenheit_and_farm_total_power(tmp_path):
    columns = {"wind_speed": WIND, "power": POWER * 200, "ambient_temp": FAHRENHEIT + 18}
    (record,) = read_columns(tmp_path, columns, units={"power": "kW", "ambient_temp": "F"})
    assert_channels(record, wind_speed=WIND, power=POWER * 200, ambient_temp=CELSIUS + 10)


def test_a_unit_that_is_deduced_is_reported(tmp_path):
    records = read_columns(tmp_path, ESSENTIALS | {"ambient_temp": CELSIUS + 273.15})
    assert "is read as 'kelvin'" in collect_notices(records)[0]


def test_outlying_temperatures_are_masked_and_not_read_as_fahrenheit(tmp_path):
    (record,) = read_columns(tmp_path, ESSENTIALS | {"air_temp": [*CELSIUS[:20], 85, 90, 95, 99]})
    assert_channels(record, **ESSENTIALS, ambient_temp=[*CELSIUS[:20], *[np.nan] * 4])


@pytest.mark.parametrize("blank_rows", [slice(0, 5), slice(250, 253)])
def test_the_time_column_without_blanks_is_preferred(tmp_path, blank_rows):
    table = make_export({"wind_speed": [5] * 300, "power": [400] * 300}).rename({"time": "Logged"})
    sparse = table["Logged"].dt.offset_by("1h").scatter(range(300)[blank_rows], None)
    path = write_csv_file(
        tmp_path / "T1.csv", table.insert_column(0, sparse.alias("Timestamp UTC"))
    )
    (record,) = read_records(path, Settings(), require_labels=False)
    assert (len(record), record.seconds[0]) == (300, START.timestamp())


@pytest.mark.parametrize(
    ("tags", "names"),
    [
        (["EU.NORD.L1.V1", "EU.NORD.L1.V2", "EU.NORD.L2.V3"], ["V1", "V2", "V3"]),
        (["NORD.T1", "NORD.T2", "SUD.T1"], ["NORD.T1", "NORD.T2", "SUD.T1"]),
        (["Site/Alder", "Site/Birch"], ["Alder", "Birch"]),
        (["WF1:WTG01", "WF1:WTG02"], ["WTG01", "WTG02"]),
    ],
)
@pytest.mark.parametrize("suffix", ["", ".AVG"])
def test_a_tags_path_names_its_turbine(tmp_path, tags, names, suffix):
    columns = {}
    for index, tag in enumerate(tags):
        columns[f"{tag}.Wind Speed (m/s){suffix}"] = WIND + index
        columns[f"{tag}.Active Power{suffix}"] = POWER
    records = read_columns(tmp_path, columns)
    assert [record.name for record in records] == names
    assert_channels(records[1], wind_speed=WIND + 1, power=POWER)


@pytest.mark.parametrize(
    ("file_name", "column"),
    [
        ("export_{signal}", "{turbine}.{signal}"),
        ("{signal}", "{turbine}"),
        ("{signal}_2024-01", "{signal} {turbine}"),
        ("{turbine}_{signal}", "{signal}"),
        ("{signal} - {turbine}", "Value"),
        ("{turbine}/{signal}", "value"),
        ("{signal}/{turbine}", "{signal}"),
    ],
)
def test_files_of_one_signal_each_are_joined_by_turbine(tmp_path, file_name, column):
    signals = {"Wind speed": WIND, "Active power (MW)": POWER / 1e3, "Outdoor temp": CELSIUS}
    files = {}
    for signal, values in signals.items():
        for turbine, factor in (("WTG1", 1), ("WTG2", 0.5)):
            names = {"signal": signal, "turbine": turbine}
            files.setdefault(file_name.format(**names), {})[column.format(**names)] = (
                values * factor
            )
    for name, columns in files.items():
        write_csv_file(tmp_path / f"{name}.csv", make_export(columns))
    first, second = read_records(tmp_path, Settings(), require_labels=False)
    assert (first.name, second.name) == ("WTG1", "WTG2")
    assert_channels(second, wind_speed=WIND / 2, power=POWER / 2, ambient_temp=CELSIUS / 2)


def test_files_of_one_signal_each_may_have_a_turbine_column(tmp_path):
    for name, values in ESSENTIALS.items():
        parts = [make_export({"turbine": [turbine] * 24, "value": values}) for turbine in "AB"]
        write_csv_file(tmp_path / f"{name}.csv", pl.concat(parts))
    assert_channels(read_records(tmp_path, Settings(), require_labels=False)[1], **ESSENTIALS)
