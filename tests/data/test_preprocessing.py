from dataclasses import replace

import numpy as np
import pytest

from bladenet.data.dataset import SENSOR_TASK_CONFIGS, build_dataset
from bladenet.data.simulator import simulate_farm
from tests.data.samples import clear_channels, replace_channel

FARM = simulate_farm(3, 90, seed=2)
PREPROCESSING = build_dataset(FARM, [], 3, SENSOR_TASK_CONFIGS["turbine"]).preprocessing
(TURBINE,) = (item.copy_with_name("new") for item in simulate_farm(1, 150, seed=5))
DAYS = np.arange(len(TURBINE)) / 144
POWER_RESIDUAL = len(TURBINE.channels)


def scale_power(factor):
    return replace_channel(TURBINE, "power", factor * TURBINE.get_channel("power"))


def calculate_median_residual(record, rows):
    windy = np.abs(record.get_channel("wind_speed") - 8) < 2
    return np.median(PREPROCESSING.preprocess_record(record).inputs[rows & windy, POWER_RESIDUAL])


def test_recalibration_removes_a_small_persistent_drift():
    drifted = scale_power(np.where(DAYS < 90, 1, 0.94))
    assert calculate_median_residual(drifted, (DAYS > 90) & (DAYS < 100)) < -0.2
    assert abs(calculate_median_residual(drifted, (DAYS > 135) & (TURBINE.labels == 0))) < 0.1


def test_recalibration_does_not_adapt_to_weeks_of_ice():
    assert calculate_median_residual(scale_power(np.where(DAYS < 110, 1, 0.7)), DAYS > 140) < -0.8


def test_recalibration_does_not_adapt_to_an_outage():
    stopped = scale_power((DAYS < 20) | (DAYS > 100))
    assert abs(calculate_median_residual(stopped, (DAYS > 100) & (DAYS < 110))) < 0.2


def test_a_stored_calibration_is_used_only_if_the_power_curve_fits():
    known = FARM[0][-3000:]
    assert PREPROCESSING.preprocess_record(known).calibration == "from training"
    iced_day = replace_channel(known, "power", 0.6 * known.get_channel("power"))[:144]
    assert PREPROCESSING.preprocess_record(iced_day).calibration == "from training"
    for size in (0.5, 2):
        namesake = replace_channel(known, "power", size * known.get_channel("power"))
        assert PREPROCESSING.preprocess_record(namesake).calibration.startswith(
            "its first 2,016 rows"
        )


def test_skipping_history_changes_no_later_input():
    whole = PREPROCESSING.preprocess_record(TURBINE[:4000]).inputs
    for first in (2015, 2016, 2447, 3999):
        later = PREPROCESSING.preprocess_record(TURBINE[:4000], first).inputs
        np.testing.assert_array_equal(later[first:], whole[first:])


@pytest.mark.parametrize("name", ["current", "generator_speed", "rotor_speed"])
def test_a_missing_channel_is_imputed_from_correlated_channels(name):
    complete = PREPROCESSING.preprocess_record(TURBINE[:2000]).inputs
    estimated = PREPROCESSING.preprocess_record(clear_channels(TURBINE[:2000], name)).inputs
    assert np.abs(estimated - complete).mean(axis=0).max() < 0.2


def test_a_sensor_installed_after_calibration_is_imputed_and_not_scaled():
    late = np.where(DAYS < 15, np.nan, TURBINE.get_channel("current"))
    inputs = PREPROCESSING.preprocess_record(
        replace_channel(TURBINE, "current", late)[:2400]
    ).inputs
    complete = PREPROCESSING.preprocess_record(TURBINE[:2400]).inputs
    assert np.abs(inputs - complete).mean(axis=0).max() < 0.1


def test_peers_that_lack_channels_train_on_imputed_values():
    sparse = clear_channels(FARM[0], "current", "reactive_power")
    mixed, complete = (
        build_dataset([item, *FARM[1:]], [], 3, SENSOR_TASK_CONFIGS["turbine"])
        for item in (sparse, FARM[0])
    )
    column_index = sparse.channels.index("current")
    imputed, measured = (item.training[0].inputs[:, column_index] for item in (mixed, complete))
    assert np.abs(imputed - measured).mean() < 0.05


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 3000])
@pytest.mark.parametrize("value", [np.nan, 0.0, 3e38])
def test_constant_or_empty_records_give_finite_inputs(rows, value):
    record = TURBINE[:rows]
    dead = replace(record, values=np.full_like(record.values, value))
    assert np.isfinite(PREPROCESSING.preprocess_record(dead).inputs).all()
