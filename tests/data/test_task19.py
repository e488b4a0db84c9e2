import numpy as np
import pytest

from bladenet.data.records import UNLABELLED, SensorRecord
from bladenet.data.task19 import correct_wind_speed, derive_task19_labels


def create_year(loss):
    """Return warm rows, then rows at -15 °C whose power follows air density, and the iced ones."""
    rng, rows = np.random.default_rng(0), np.arange(8000)
    wind, ambient = rng.uniform(5, 10, len(rows)), np.where(rows < 4000, 15, -15)
    is_iced = (rows >= 4000) & (rows % 200 < 40)
    power = wind**3 * 288.15 / (273.15 + ambient) * rng.normal(1, 0.03, len(rows))
    values = np.float32([wind, power * (1 - loss * is_iced), ambient]).T
    channels, labels = ("wind_speed", "power", "ambient_temp"), np.zeros(len(rows), np.int8)
    return SensorRecord("t", channels, 600.0 * rows, values, labels), is_iced


def test_wind_is_corrected_by_the_cube_root_of_air_density():
    corrected = correct_wind_speed(np.float32([10, 10, 10]), np.float32([15, -20, np.nan]))
    assert corrected == pytest.approx([10, 10.441, 10], abs=1e-3)


def test_dense_cold_air_does_not_hide_light_ice():
    record, is_iced = create_year(loss=0.15)
    labels = derive_task19_labels(record)
    assert labels[is_iced].mean() > 0.95
    assert labels[~is_iced].mean() < 0.02


def test_a_stuck_anemometer_gives_no_label():
    record, _ = create_year(loss=0)
    record.get_channel("wind_speed")[5000:5500] = 10
    assert (derive_task19_labels(record)[5020:5500] == UNLABELLED).all()
