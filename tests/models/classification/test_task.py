import pickle

import numpy as np
import pytest
import torch

from bladenet.models.classification.loading import load_local_task, load_task
from bladenet.models.task import Lesson, create_serial_mapper
from bladenet.models.threads import use_single_thread
from bladenet.primitives.tensors import Tensors
from tests.support.images import make_settings, write_colour_dataset

SMALL_SETTINGS = {"classify": {"side": 16, "filters": 4}, "peers": 3, "batch_size": 8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colour_dataset(tmp_path_factory.mktemp("colours"), 20)


@pytest.fixture(scope="module")
def task(data):
    return load_task(make_settings("classify", data, **SMALL_SETTINGS))


def train_once(task, **overrides):
    return Tensors(
        task.train(0, task.initial_weights(0), Lesson(**{"seed": 1, "progress": 0} | overrides))
    )


def record_batches(task, **overrides):
    batches = []
    train_once(task, edit=lambda *batch: batches.append(batch) or batch, **overrides)
    return batches


def test_training_improves_another_peers_score_and_shifted_labels_worsen_it(task):
    start = task.score(1, task.initial_weights(0))
    honest = task.score(1, train_once(task, effort=3))
    poisoned = task.score(1, train_once(task, effort=3, edit=lambda x, y: (x, y + 1)))
    assert honest[0] == 1 and poisoned[0] == 0
    assert honest[1] < start[1] < poisoned[1]


def test_training_depends_only_on_its_arguments(task):
    first, other = train_once(task), train_once(task, seed=2)
    assert train_once(task) == train_once(pickle.loads(pickle.dumps(task))) == first != other


def test_training_is_capped_at_five_epochs_and_scaled_by_effort(task, data):
    assert len(task.training[0]) == 16
    assert [len(record_batches(task, effort=effort)) for effort in (0.3, 1, 2)] == [3, 10, 20]
    assert (
        len(record_batches(load_task(make_settings("classify", data, steps=4, **SMALL_SETTINGS))))
        == 4
    )


def test_training_and_digest_use_only_available_images(task):
    learnt = np.concatenate([labels for _, labels in record_batches(task, arrived=0.25)])
    assert sorted(learnt) == sorted([*task.training[0].labels[:4]] * 5)
    digests = [task.data_digest(0, share) for share in (0.24, 0.25, 0.26)]
    assert digests[0] == digests[1] != digests[2]


def test_a_member_with_one_class_trains_the_federations_network(task, tmp_path):
    settings = make_settings(
        "classify",
        write_colour_dataset(tmp_path, 3, ["red"]),
        {"classes": task.classes},
        **SMALL_SETTINGS,
    )
    member = load_local_task(settings, "me")
    assert [
        (participant.name, participant.samples, participant.classes)
        for participant in member.participants
    ] == [("me", 3, 1)]
    assert Tensors(member.initial_weights(0)) == Tensors(task.initial_weights(0))
    outcome = member.finish(train_once(member), create_serial_mapper(member))
    assert (outcome.test["accuracy"], outcome.card["classes"]) == (None, task.classes)


def test_the_callers_thread_count_neither_changes_nor_affects_the_result(task):
    results = []
    with use_single_thread():  # Restores the original count on exit.
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            weights = train_once(task)
            results.append(
                (weights, task.score(1, weights), task.finish(weights, create_serial_mapper(task)))
            )
            assert torch.get_num_threads() == thread_count
    assert results[0] == results[1]
