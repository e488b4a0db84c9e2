"""A user's defence with state or randomness trains reproducibly, or is refused with the cause."""

import random
from itertools import count

import numpy as np
import pytest
import torch

import bladenet
from bladenet.lab.defences import Scheme
from bladenet.strategies.default import DefaultStrategy
from tests.support.toy import ToyTask

CAUSE = "returned different results for the same updates"


def run_with_defence(defence, path):
    return bladenet.run(ToyTask(), defence=defence, out=path, chain="none", rounds=4, processes=1)


def add_noise(updates, samples):
    noise = np.random.normal(size=updates.shape[1]) + random.random() + torch.rand(1).item()
    return updates.mean(axis=0) + 0.01 * noise


def scale_by_unseeded_random(updates, samples):
    return updates.mean(axis=0) * np.random.default_rng().uniform(0.9, 1)


class Momentum:
    velocity = 0

    def __call__(self, updates, samples):
        self.velocity = 0.9 * self.velocity + updates.mean(axis=0)
        return self.velocity


class AlternatingStrategy(DefaultStrategy):
    def __init__(self):
        self.calls = count()

    def should_keep_update(self, genesis, reputation, votes):
        return next(self.calls) % 2 == 0


def test_global_generators_are_seeded_so_the_run_trains_and_passes_the_audit(tmp_path):
    summary = run_with_defence(add_noise, tmp_path / "first")
    assert summary["updates"]["honest_held"] == 0 and summary["test"]["accuracy"] > 0.9
    state = np.random.get_state()[1].copy()
    assert run_with_defence(add_noise, tmp_path / "second")["head"] == summary["head"]
    assert np.array_equal(np.random.get_state()[1], state)
    assert not bladenet.audit_folder(tmp_path / "first", defence=add_noise).findings


@pytest.mark.parametrize("defence", [scale_by_unseeded_random, Momentum])
def test_irreproducible_function_is_rejected_before_deployment(tmp_path, defence):
    with pytest.raises(bladenet.BadInput, match=CAUSE):
        run_with_defence(defence, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_defence_state_detected_in_a_later_round_stops_the_run(tmp_path):
    calls = count()

    def decay_late(updates, samples):
        return updates.mean(axis=0) / max(next(calls) - 8, 1)

    with pytest.raises(bladenet.BadInput, match=f"decay_late {CAUSE}"):
        run_with_defence(decay_late, tmp_path)


def test_a_scheme_with_state_is_refused(tmp_path):
    with pytest.raises(bladenet.BadInput, match=CAUSE):
        run_with_defence(Scheme(AlternatingStrategy()), tmp_path)
