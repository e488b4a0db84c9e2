"""Peers that each have only some of the classes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import bladenet
from bladenet.models.custom.skew import SkewCorrection
from tests.support import own
from tests.support.own import load_plugin_task, train_once

CLASSES = 6
_rng = np.random.default_rng(0)
_CENTRES = _rng.normal(size=(CLASSES, 8))


def generate_partition(*classes):
    labels = np.resize(classes, 120)
    return _CENTRES[labels] + 0.3 * _rng.normal(size=(120, 8)), labels


SKEWED = bladenet.TorchTask(
    model=lambda: own.build_network(CLASSES),
    data={
        f"owner {n}": generate_partition(n, (n + 1) % CLASSES, (n + 3) % CLASSES)
        for n in range(CLASSES)
    },
)


def calculate_opaque_loss(outputs, targets):
    return functional.cross_entropy(outputs, targets)


def test_label_skewed_updates_pass_the_vote_and_all_peers_are_paid(tmp_path):
    settings = {"rounds": 10, "steps": 12, "learning_rate": 0.01, "chain": "none", "processes": 1}
    summary = bladenet.run(SKEWED, out=tmp_path, **settings)
    members = summary["members"]
    assert summary["test"]["accuracy"] > 0.9
    assert sum(member["aggregated"] for member in members) > 0.8 * summary["updates"]["honest"]
    assert all(int(member["update_pay_wei"]) > 10**16 for member in members)


def test_skew_correction_applies_to_every_form_of_plain_cross_entropy():
    pairs = {name: list(zip(*data, strict=True)) for name, data in SKEWED.data.items()}
    forms = [{"loss": nn.CrossEntropyLoss()}, {"loss": functional.cross_entropy}, {"data": pairs}]
    default_result = train_once(load_plugin_task(SKEWED))
    assert all(
        train_once(load_plugin_task(replace(SKEWED, **form))) == default_result for form in forms
    )
    assert (
        train_once(load_plugin_task(replace(SKEWED, loss=calculate_opaque_loss))) != default_result
    )


def test_a_peer_with_every_class_trains_and_votes_on_the_plain_loss():
    default_task, plain = (
        load_plugin_task(replace(own.sides, loss=x), peers=3) for x in (None, calculate_opaque_loss)
    )
    assert (weights := train_once(default_task)) == train_once(plain)
    assert default_task.score(1, weights) == plain.score(1, weights)


def test_per_pixel_targets_give_the_same_loss_as_per_sample_targets():
    skew, rng = SkewCorrection(torch.tensor([30.0, 4, 0])), torch.Generator().manual_seed(0)
    outputs, earlier = torch.randn(2, 5, 3, 4, 2, generator=rng)
    targets = torch.randint(2, (5, 4, 2), generator=rng)
    rows, earlier_rows = (
        tensor.permute(0, 2, 3, 1).reshape(-1, 3) for tensor in (outputs, earlier)
    )
    labels = targets.flatten()
    by_pixel = skew.calculate_training_loss(outputs, targets, earlier)
    assert float(by_pixel) == pytest.approx(
        float(skew.calculate_training_loss(rows, labels, earlier_rows))
    )
    judged = skew.calculate_loss_and_accuracy(skew.mask_absent_classes(outputs), targets)
    assert judged == pytest.approx(
        skew.calculate_loss_and_accuracy(skew.mask_absent_classes(rows), labels)
    )
