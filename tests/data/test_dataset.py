from dataclasses import replace

import numpy as np
import pytest

from bladenet.data.baseline import calibrate_ice_free
from bladenet.data.dataset import SENSOR_TASK_CONFIGS, build_dataset, partition_records
from bladenet.data.features import calibrate_series
from bladenet.data.records import UNLABELLED
from bladenet.data.simulator import simulate_farm
from tests.data.samples import make_series, replace_channel


@pytest.mark.parametrize("peers", [1, 2, 3, 4, 9])
def test_partitioning_assigns_every_row_once(peers):
    records = [
        make_series("a", 100),
        make_series("b", 30, start=100),
        make_series("c", 7, start=130),
    ]
    partitions = partition_records(records, peers)
    parts = [part for partition in partitions for part in partition]
    assert len(partitions) == peers
    assert all(partitions)
    assert len({part.name for part in parts}) == len(parts)
    assert sorted(np.concatenate([part.seconds for part in parts])) == list(range(137))


def test_the_last_fifth_is_test_data():
    dataset = build_dataset([make_series(rows=100)], [], 1, SENSOR_TASK_CONFIGS["series"])
    (training,), (test,) = dataset.training, dataset.test
    assert training.seconds.tolist() == list(range(80))
    assert test.seconds[test.labels != UNLABELLED].tolist() == list(range(80, 100))


def test_a_test_series_is_calibrated_on_its_first_third_regardless_of_name():
    test = make_series("0", seed=1, start=1000)
    dataset = build_dataset([make_series("0")], [test], 1, SENSOR_TASK_CONFIGS["series"])
    assert len(dataset.training[0].labels) == 300
    expected = calibrate_series(test[:100]).build_inputs(test)
    np.testing.assert_array_equal(dataset.test[0].inputs, expected)


def test_a_turbine_split_among_peers_keeps_its_calibration_by_name():
    (turbine,) = simulate_farm(1, 30, seed=0)
    preprocessing = build_dataset([turbine], [], 3, SENSOR_TASK_CONFIGS["turbine"]).preprocessing
    reading = preprocessing.preprocess_record(turbine[-100:])
    assert reading.power_curve == preprocessing.calibrations["simulated_01#3"].curves["power"]
    assert not reading.conditions.blind.any()
    assert preprocessing.preprocess_record(
        turbine[-100:].copy_with_name("other")
    ).conditions.blind.all()


def test_a_later_file_of_a_known_turbine_uses_its_owners_curves():
    (turbine,) = simulate_farm(1, 12, seed=0)
    past, later = turbine[:1128], turbine[1128:]
    unknown_turbine, same_name_turbine = (
        later.copy_with_name("other"),
        replace(later, seconds=past.seconds[:600]),
    )
    larger = replace_channel(later, "power", 2 * later.get_channel("power"))
    dataset = build_dataset(
        [past],
        [later, unknown_turbine, same_name_turbine, larger],
        1,
        SENSOR_TASK_CONFIGS["turbine"],
    )
    assert [test_source.peer_index for test_source in dataset.test_sources] == [0, None, None, None]
    for windows, basis in zip(dataset.test[:3], (past, later, later), strict=True):
        np.testing.assert_array_equal(windows.inputs, calibrate_ice_free(basis).build_inputs(later))


@pytest.mark.parametrize(
    ("test_rows", "offset_seconds", "peer"),
    [
        (np.arange(800, 1500), 0, 0),
        (np.r_[300:700, 1200:1600], 0, 0),
        (np.arange(4, 2304, 5), 0, 0),
        (np.arange(800, 1500), -800 * 600 + 300, None),
    ],
    ids=["one period", "two periods", "every fifth row", "a namesake with a shifted clock"],
)
def test_test_rows_in_a_gap_of_the_training_rows_are_of_a_trained_turbine(
    test_rows, offset_seconds, peer
):
    (turbine,) = simulate_farm(1, 16, seed=0)
    training, test = turbine[np.setdiff1d(np.arange(len(turbine)), test_rows)], turbine[test_rows]
    test = replace(test, seconds=test.seconds + offset_seconds)
    [test_source] = build_dataset(
        [training], [test], 1, SENSOR_TASK_CONFIGS["turbine"]
    ).test_sources
    assert test_source.peer_index == peer
