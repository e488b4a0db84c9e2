"""On a node, the randomness of training and validation derives from the secret key."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from bladenet.execution.jobs import run_job
from bladenet.models.loading import load_task
from bladenet.models.rng import use_seed
from bladenet.models.validation_rows import select_spread_indices, set_validation_entropy
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.roles.attempt_context import AttemptContext, WorkerPolicy
from bladenet.roles.worker import create_secret_training_job, create_training_job
from bladenet.settings import parse_settings
from tests.node.replica.replica_harness import get_shared_environment
from tests.support import images, own, runs, scenes

KEY = SigningKey(bytes(range(1, 33)))


@pytest.fixture(params=["series", "classify", "detect", "custom"])
def create_task(request, tmp_path):
    settings = {"task": request.param, "steps": 2, "batch_size": 4, "validation_rows": 4}
    if request.param == "series":
        settings |= {"data": runs.write_peers(tmp_path / "rows", "abc"), "label": "broken"}
    elif request.param == "classify":
        settings |= {"data": images.write_colour_dataset(tmp_path, 20), "peers": 3}
        settings |= {"classify": {"side": 16, "filters": 4}}
    elif request.param == "detect":
        scenes.require_backbone()
        settings = scenes.TINY_SETTINGS | settings | {"data": scenes.write_scene_dataset(tmp_path)}
    else:
        settings |= {"task": "tests.support.own:sides", "peers": 3}
        settings |= {"data": own.write_rows(tmp_path / "rows.csv", 0)}
    yield lambda: load_task(parse_settings(settings), [settings["task"]])
    set_validation_entropy(None)


def create_context(key, attempt=0):
    return AttemptContext(
        key, WorkerPolicy(), get_shared_environment().genesis_state, None, attempt
    )


def test_a_member_with_the_genesis_and_the_data_cannot_regenerate_an_update(create_task):
    task, job = create_task(), create_secret_training_job(create_context(KEY))
    model = Tensors(task.initial_weights(0))
    guessed_key = copy.copy(KEY)  # The address is public.
    guessed_key.secret = bytes(32)

    def train_and_hash(job):
        return run_job(task, 0, replace(job, model=model)).model.digest

    expected = train_and_hash(job)
    assert (
        train_and_hash(create_secret_training_job(create_context(SigningKey(KEY.secret))))
        == expected
    )
    guesses = (
        create_training_job(create_context(KEY)),
        create_secret_training_job(create_context(guessed_key)),
        replace(job, entropy=None),  # Even with the 63-bit seed.
        replace(job, entropy=job.entropy ^ 2**255),
    )
    assert expected not in map(train_and_hash, guesses)

    def score_with_entropy(entropy):
        set_validation_entropy(entropy)
        return create_task().score(0, model)

    assert (
        score_with_entropy(2**200)
        == score_with_entropy(2**200)
        not in (score_with_entropy(None), score_with_entropy(2**200 + 1))
    )


def test_each_attempt_has_its_own_randomness():
    first, second = (create_secret_training_job(create_context(KEY, attempt)) for attempt in (0, 1))
    assert first.seed != second.seed and first.entropy != second.entropy


def test_the_global_generators_depend_on_high_bits_of_the_entropy_and_not_on_the_seed():
    def sample_generators(seed, entropy):
        with use_seed(seed, entropy):
            return [torch.randn(1).item(), np.random.normal(), random.random()]

    assert sample_generators(1, 7) == sample_generators(2, 7)
    assert not set(sample_generators(1, 7)) & set(sample_generators(1, 7 + 2**255))


@pytest.mark.parametrize("entropy", [None, 2**200])
def test_spread_indices_are_distinct_and_cover_the_rows(entropy):
    set_validation_entropy(entropy)
    try:
        for row_count in (0, 5, 8, 9, 1000):
            indices = select_spread_indices(row_count, 8)
            assert len(set(indices) & set(range(row_count))) == min(row_count, 8)
            assert np.diff([0, *indices, row_count]).max() <= 2 * row_count / 8 + 1
    finally:
        set_validation_entropy(None)
