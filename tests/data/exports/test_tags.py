"""A long table with one row per tag and value gives the same record as a wide one."""

import numpy as np
import pytest

from bladenet.data.exports.reading import NotSignalsError, read_records
from bladenet.errors import BadInput
from bladenet.settings import Settings

TIMES = [f"2024-10-27 {hour:02}:{minute}0" for hour in (0, 1, 2, 2, 3) for minute in range(6)]
SIGNALS = {
    "WindSpeed": ("m/s", 5, 1),
    "ActivePower": ("MW", 0.5, 1000),
    "AmbientTemp": ("°C", -3, 1),
}


def iter_tag_rows():
    for step, time in enumerate(TIMES):
        for tag, (unit, level, _) in SIGNALS.items():
            yield time, tag, f"{level + step / 100:.2f}", unit


def read_tag_rows(tmp_path, header, rows, **settings):
    file = tmp_path / "T1.csv"
    file.write_text("\n".join([header, *(";".join(row) for row in rows)]))
    return read_records(file, Settings(time_zone="Europe/Oslo", **settings), require_labels=False)


def assert_expected_signals(record):
    assert np.array_equal(np.diff(record.seconds), [600] * (len(TIMES) - 1))
    for channel, (_, level, factor) in zip(
        ("wind_speed", "power", "ambient_temp"), SIGNALS.values(), strict=True
    ):
        expected = factor * (level + np.arange(len(TIMES)) / 100)
        assert np.allclose(record.values[:, record.channels.index(channel)], expected)


@pytest.mark.parametrize("order", [lambda _: 0, lambda row: row[1]])
def test_tag_rows_pivot_in_any_order_across_a_daylight_saving_change(tmp_path, order):
    [record] = read_tag_rows(
        tmp_path, "Timestamp;TagName;Value;Units", sorted(iter_tag_rows(), key=order)
    )
    assert_expected_signals(record)


def test_turbine_names_are_read_from_a_column_or_from_the_tags(tmp_path):
    names = ("WTG01", "WTG02")
    rows_with_column = [(name, *row) for name in names for row in iter_tag_rows()]
    rows_with_prefix = [
        (t, f"{name}.{tag}", value, unit) for name, t, tag, value, unit in rows_with_column
    ]
    for header, rows in (
        ("Turbine;Time;Signal;Value;UoM", rows_with_column),
        ("Time;Tag;Value;UoM", rows_with_prefix),
    ):
        records = read_tag_rows(tmp_path, header, rows)
        assert tuple(record.name for record in records) == names
        for record in records:
            assert_expected_signals(record)


def test_a_value_of_bad_quality_is_read_as_nan(tmp_path):
    rows = [(*row, "Bad" if index == 3 else "Good") for index, row in enumerate(iter_tag_rows())]
    [record] = read_tag_rows(tmp_path, "Time;Tag;Value;UoM;Quality", rows)
    assert np.argwhere(np.isnan(record.values)).tolist() == [
        [1, record.channels.index("wind_speed")]
    ]


def test_a_tag_with_two_units_is_rejected(tmp_path):
    with pytest.raises(BadInput, match="'ActivePower' has several units: MW, kW"):
        read_tag_rows(
            tmp_path, "Time;Tag;Value;UoM", [*iter_tag_rows(), (TIMES[0], "ActivePower", "5", "kW")]
        )


def test_an_event_log_with_a_value_column_is_not_pivoted(tmp_path):
    with pytest.raises(NotSignalsError, match="event log"):
        read_tag_rows(
            tmp_path, "Time;Name;Value;Code", [(time, "Pitch angle", "1", "7") for time in TIMES]
        )
