import numpy as np
import pytest

from bladenet.data.dataset import SENSOR_TASK_CONFIGS, build_dataset
from bladenet.data.scarcity import subsample_icing
from bladenet.data.simulator import simulate_farm

DATASET = build_dataset(simulate_farm(5, 120, 0), [], 5, SENSOR_TASK_CONFIGS["turbine"])


def count_rows_by_class(dataset):
    return np.array(
        [[len(rows) for rows in windows.group_rows_by_class()] for windows in dataset.training]
    )


def test_icing_is_subsampled_to_the_ratio_by_whole_events():
    scarce = subsample_icing(DATASET, 100, 0, seed=0)
    normal, iced = count_rows_by_class(scarce).T
    assert normal / iced == pytest.approx(100, rel=0.01)
    assert (normal == count_rows_by_class(DATASET)[:, 0]).all()
    assert scarce.test is DATASET.test
    for before, after in zip(DATASET.training, scarce.training, strict=True):
        cut_within_an_event = (before.labels[1:] == 1) & (before.labels[:-1] == 1)
        assert (np.diff(after.labels)[cut_within_an_event] != 0).sum() <= 1


def test_ice_free_peers_lose_all_icing_and_the_others_none():
    lost = (
        count_rows_by_class(subsample_icing(DATASET, None, 0.4, seed=0))[:, 1]
        / count_rows_by_class(DATASET)[:, 1]
    )
    assert sorted(lost) == [0, 0, 1, 1, 1]


def test_an_imbalance_that_the_data_already_exceed_changes_nothing():
    assert (
        count_rows_by_class(subsample_icing(DATASET, 1, 0, seed=0)) == count_rows_by_class(DATASET)
    ).all()
