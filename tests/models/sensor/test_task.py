import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from bladenet.data.records import UNLABELLED
from bladenet.data.simulator import simulate_farm
from bladenet.models.loading import load_task
from bladenet.models.sensor import batches
from bladenet.models.task import Lesson
from bladenet.settings import Settings
from tests.data.samples import make_series, save_records, unlabel_positives
from tests.support.sensors import PUMPS, finish_task, make_sensor_task, run_federated_averaging

FIRST_ROUND, LATER_ROUND = Lesson(seed=1, progress=0.0), Lesson(seed=2, progress=0.5)


def to_bytes_by_name(weights):
    return {name: array.tobytes() for name, array in weights.items()}


def calculate_distance(one, other):
    floats = [name for name in one if one[name].dtype.kind == "f"]
    return math.sqrt(sum(np.square(one[name] - other[name]).sum() for name in floats))


def scramble_record(record, start):
    """Other readings and the opposite labels, from row `start` on."""
    values, labels = record.values.copy(), record.labels.copy()
    values[start:], labels[start:] = 9 - 2 * values[start:], 1 - labels[start:]
    return replace(record, values=values, labels=labels)


def collect_training_and_test_results(task):
    weights = run_federated_averaging(task, 2, range(3))
    outcome = finish_task(task, weights)
    peers = [(task.score(peer, weights), task.data_digest(peer, 1.0)) for peer in range(3)]
    return (to_bytes_by_name(weights), peers, task.participants, outcome.card), outcome.test


@pytest.mark.parametrize("head", ["linear", "cluster"])
def test_simulated_icing_is_learnt(head):
    task = load_task(Settings(peers=3, simulated_days=60, head=head, steps=20, batch_size=32))
    assert finish_task(task, run_federated_averaging(task, 4, range(3))).test["mcc"] > 0.6


@pytest.mark.parametrize("loss", ["balanced", "published"])
def test_a_series_is_learnt_and_carries_over_to_a_new_record(tmp_path, loss):
    test = make_series(seed=9)
    test = save_records(tmp_path / "test", replace(test, values=50 + 3 * test.values))
    task = make_sensor_task(tmp_path / "data", test=test, steps=15, loss=loss)
    assert finish_task(task, run_federated_averaging(task, 3, range(3))).test["f1"] > 0.8


@pytest.mark.parametrize("name", ["icing", "series"])
def test_held_out_rows_affect_only_the_test_scores(tmp_path, name):
    farm = [turbine[:2000] for turbine in simulate_farm(3, 14, seed=0)]
    results = [
        collect_training_and_test_results(make_sensor_task(tmp_path, records, task=name))
        for records in (
            farm,
            *([scramble_record(record, at) for record in farm] for at in (1600, 1599)),
        )
    ]
    (plain, plain_scores), (changed, changed_scores), (one_row_earlier, _) = results
    assert plain == changed
    assert plain_scores != changed_scores
    assert plain != one_row_earlier


def test_separate_test_files_affect_only_the_test_scores(tmp_path):
    (plain, plain_scores), (changed, changed_scores) = (
        collect_training_and_test_results(
            make_sensor_task(tmp_path / "data", test=save_records(tmp_path / "test", test))
        )
        for test in (make_series("a", seed=9), scramble_record(make_series("a", seed=9), 0))
    )
    assert plain == changed
    assert plain_scores != changed_scores


def test_every_labelled_test_row_is_scored(tmp_path):
    irregular = make_series(rows=100, seed=77)
    irregular.seconds[95:] += 1000  # Five rows after a gap: shorter than a window.
    irregular.values[90] = np.nan
    irregular.labels[[3, 85]] = UNLABELLED
    task = make_sensor_task(tmp_path / "data", [*PUMPS, irregular])
    assert finish_task(task, task.initial_weights(0)).test["rows"] == 3 * 60 + 19
    task = make_sensor_task(
        tmp_path / "other", test=save_records(tmp_path / "test", irregular, make_series("one", 1))
    )
    assert finish_task(task, task.initial_weights(0)).test["rows"] == 98 + 1


def test_results_depend_only_on_the_arguments(tmp_path):
    task = make_sensor_task(tmp_path, head="cluster")
    start = task.initial_weights(0)
    before = to_bytes_by_name(start)
    trained, score = task.train(0, start, FIRST_ROUND), task.score(0, start)
    task.score(2, task.train(1, task.initial_weights(5), LATER_ROUND))
    assert to_bytes_by_name(task.train(0, start, FIRST_ROUND)) == to_bytes_by_name(trained)
    assert task.score(0, start) == score
    assert to_bytes_by_name(start) == before == to_bytes_by_name(task.initial_weights(0))
    assert to_bytes_by_name(task.train(0, start, replace(FIRST_ROUND, seed=7))) != to_bytes_by_name(
        trained
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert to_bytes_by_name(
            pool.submit(task.train, 0, start, FIRST_ROUND).result()
        ) == to_bytes_by_name(trained)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"head": "cluster", "batch_size": 7},
        {"window": 40, "batch_size": 4},
        {"precision": "bfloat16", "steps": 2},
        {"attention": "se", "loss": "published"},
        {"batch_size": 128, "steps": 2},
    ],
)
def test_batched_training_is_bit_identical_to_separate_training(tmp_path, options):
    task = make_sensor_task(
        tmp_path, [*PUMPS, unlabel_positives(make_series("d", seed=3))], **options
    )
    starts = [task.initial_weights(seed) for seed in range(2)]
    configs = [FIRST_ROUND, LATER_ROUND, replace(LATER_ROUND, effort=0.5)]
    requests = [
        (peer, starts[peer % 2], replace(config, seed=peer))
        for peer in range(4)
        for config in configs
    ]
    together = task.train_batched(requests)
    assert list(map(to_bytes_by_name, together)) == [
        to_bytes_by_name(task.train(*request)) for request in requests
    ]
    assert {name: array.shape for name, array in together[0].items()} == {
        name: array.shape for name, array in starts[0].items()
    }


def test_non_finite_model_does_not_affect_others_in_its_training_batch(tmp_path):
    task = make_sensor_task(tmp_path)
    finite = task.initial_weights(0)
    broken = finite | {"blocks.0.attention.kernel": np.full(3, np.nan, np.float32)}
    _, beside = task.train_batched([(0, broken, FIRST_ROUND), (1, finite, FIRST_ROUND)])
    assert to_bytes_by_name(beside) == to_bytes_by_name(task.train(1, finite, FIRST_ROUND))


def test_bfloat16_trains_float32_weights_close_to_full_precision(tmp_path):
    full, half = (
        make_sensor_task(tmp_path, precision=precision) for precision in ("float32", "bfloat16")
    )
    start = full.initial_weights(0)
    exact, rounded = full.train(0, start, FIRST_ROUND), half.train(0, start, FIRST_ROUND)
    assert [array.dtype for array in rounded.values()] == [array.dtype for array in start.values()]
    assert 0 < calculate_distance(exact, rounded) < 0.3 * calculate_distance(exact, start)
    assert half.score(0, exact) == pytest.approx(full.score(0, exact), abs=0.05)


def test_batch_norm_statistics_are_updated_only_in_early_rounds(tmp_path):
    task = make_sensor_task(tmp_path)
    start, name = task.initial_weights(0), "blocks.0.norm.running_var"
    assert (task.train(0, start, FIRST_ROUND)[name] != start[name]).all()
    assert (task.train(0, start, LATER_ROUND)[name] == start[name]).all()


def test_effort_scales_the_number_of_steps(tmp_path):
    long, short = make_sensor_task(tmp_path, steps=100), make_sensor_task(tmp_path, steps=7)
    start = long.initial_weights(0)
    brief = long.train(0, start, replace(FIRST_ROUND, effort=0.07))
    assert to_bytes_by_name(brief) == to_bytes_by_name(short.train(0, start, FIRST_ROUND))
    assert to_bytes_by_name(
        long.train(0, start, replace(FIRST_ROUND, effort=0))
    ) == to_bytes_by_name(start)


def test_training_and_digest_use_only_the_peers_available_rows(tmp_path):
    task = make_sensor_task(tmp_path / "one")
    other = make_sensor_task(
        tmp_path / "two", [scramble_record(PUMPS[0], 180), PUMPS[1], make_series("c", seed=8)]
    )
    start, partial = task.initial_weights(0), replace(FIRST_ROUND, arrived=0.75)
    assert to_bytes_by_name(task.train(0, start, partial)) == to_bytes_by_name(
        other.train(0, start, partial)
    )
    assert to_bytes_by_name(task.train(0, start, FIRST_ROUND)) != to_bytes_by_name(
        other.train(0, start, FIRST_ROUND)
    )
    assert task.data_digest(0, 0.75) == other.data_digest(0, 0.75) != task.data_digest(0, 1.0)
    assert task.data_digest(0, 1.0) != other.data_digest(0, 1.0)
    assert task.data_digest(1, 1.0) == other.data_digest(1, 1.0)


def test_the_update_of_a_turbine_that_never_ices_passes_the_vote(tmp_path):
    *farm, warm = simulate_farm(4, 60, seed=0)
    task = make_sensor_task(
        tmp_path, [*farm, unlabel_positives(warm)], task="icing", steps=30, batch_size=32
    )
    assert task.participants[3].classes == 1
    model = run_federated_averaging(task, 3, range(3))
    update = task.train(3, model, LATER_ROUND)
    assert 0 < calculate_distance(update, model) < task.max_update_length
    for peer in range(3):
        (before, loss_before), (after, loss_after) = (
            task.score(peer, w)[:2] for w in (model, update)
        )
        assert after > before - 0.05 > 0.7
        assert loss_after < loss_before + 0.15


@pytest.mark.parametrize("head", ["linear", "cluster"])
def test_peers_with_almost_no_data_train_and_score(tmp_path, head):
    dead = make_series("f")
    dead.values[:] = [np.nan, 5]
    task = make_sensor_task(
        tmp_path, [PUMPS[0], make_series("d", 0), make_series("e", 1), dead], head=head
    )
    assert [(participant.samples, participant.classes) for participant in task.participants] == [
        (240, 2), (0, 0), (1, 1), (240, 2)
    ]  # fmt: skip
    assert len(task.data_digest(1, 1.0)) == 32
    weights = run_federated_averaging(task, 2, [0, 2, 3])
    assert all(np.isfinite(array).all() for array in weights.values())
    assert np.isfinite([task.score(peer, weights) for peer in (0, 2, 3)]).all()
    outcome = finish_task(task, weights)
    json.dumps([outcome.test, outcome.card], allow_nan=False)


def test_constant_prediction_scores_half_and_negative_variance_gives_non_finite_loss(tmp_path):
    task = make_sensor_task(tmp_path)
    weights = dict(task.initial_weights(0))
    weights["head.linear.bias"] = np.float32([50, -50])
    normal = 1 - PUMPS[0].labels[: task.participants[0].samples].mean()
    assert task.score(0, weights) == pytest.approx((0.5, 50, normal), rel=0.05)
    weights["blocks.0.norm.running_var"] *= -1
    assert not math.isfinite(task.score(0, weights)[1])


def test_series_model_shrinks_the_weights_of_uninformative_channels(tmp_path):
    weights = run_federated_averaging(
        make_sensor_task(tmp_path, steps=40, learning_rate=0.004), 3, range(3)
    )
    flow, heat, *_ = np.sqrt(np.square(weights["blocks.0.convolution.weight"]).sum(axis=(0, 2)))
    assert heat < 0.3 * flow


def test_distillation_limits_the_harm_of_a_peer_with_ten_positive_rows(tmp_path, monkeypatch):
    farm = simulate_farm(3, 120, seed=0)
    scarce = unlabel_positives(farm[0]).copy_with_name("with_ten_rows")
    scarce.labels[np.flatnonzero(farm[0].labels)[:10]] = 1
    task = make_sensor_task(tmp_path, [*farm, scarce], task="icing", steps=30, batch_size=32)
    assert task.participants[3].name == "with_ten_rows"
    model = run_federated_averaging(task, 2, [1, 2])

    def measure_loss_increase():
        return task.score(2, task.train(3, model, LATER_ROUND))[1] - task.score(2, model)[1]

    anchored = measure_loss_increase()
    monkeypatch.setattr(batches, "FULL_LABEL_WEIGHT_ROWS", 1)
    assert anchored < min(0.1, measure_loss_increase() / 2)
