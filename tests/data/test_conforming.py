import numpy as np
import pytest

from bladenet.data.conforming import align_source_labels, conform_record, find_latest_steps
from bladenet.data.records import UNLABELLED, SensorRecord
from bladenet.settings import Settings


def make_record(seconds, power, yaw=0, labels=0):
    power, yaw, labels = np.broadcast_arrays(power, yaw, labels)
    values = np.column_stack([power, yaw]).astype(np.float32)
    return SensorRecord(
        "t", ("power", "yaw_error"), np.float64(seconds), values, labels.astype(np.int8)
    )


def test_a_step_is_the_mean_of_the_rows_up_to_its_end():
    seconds = [200, 400, 600, 800, 1000, 1200, 3100]
    fine = make_record(
        seconds,
        [1, 2, 6, np.nan, 4, 6, np.nan],
        [179, -177, -179, 1, 2, 3, 0],
        [1, 1, 0, -1, -1, 1, 0],
    )
    steps = conform_record(fine, Settings())
    assert steps.seconds.tolist() == [600, 1200, 3600]
    np.testing.assert_allclose(steps.values, [[3, -179], [5, 2], [np.nan, 0]], atol=1e-3)
    assert steps.labels.tolist() == [1, UNLABELLED, 0]
    assert find_latest_steps(fine.seconds, steps).tolist() == [-1, -1, 0, 0, 0, 1, 1]
    for part, first, step_indices, labels in (
        (steps, 0, [0, 0, 0, 1, 1], [1, 1, 0, 1, 0]),
        (steps, 1, [1, 1], [1, 0]),
        (steps[1:2], 0, [0], [1]),
    ):
        assert [array.tolist() for array in align_source_labels(part, first)] == [
            step_indices,
            labels,
        ]


@pytest.mark.parametrize("step", [1, 7, 60, 300])
def test_resampling_is_causal(step):
    seconds = step * np.arange(1, 3000 // step)
    fine = make_record(seconds, np.random.default_rng(step).random(len(seconds)))
    past = fine[: len(fine) * 2 // 3]
    whole, early = conform_record(fine, Settings()), conform_record(past, Settings())
    used = np.unique(find_latest_steps(past.seconds, early))[1:]
    assert len(used) > 1
    np.testing.assert_array_equal(early.values[used], whole.values[used])


def test_a_series_and_a_record_with_timestamp_jitter_are_not_resampled():
    quick, jittery = make_record([1, 2, 3], [1, 2, 3]), make_record([601, 1199, 1801], [1, 2, 3])
    assert conform_record(quick, Settings(task="series")).hash_content() == quick.hash_content()
    assert conform_record(jittery, Settings()).hash_content() == jittery.hash_content()
