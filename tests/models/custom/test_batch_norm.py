"""Batch norm on unscaled inputs, whose statistics are far from the layer's defaults."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import bladenet
from bladenet.consensus.aggregation import calculate_update, combine_updates
from bladenet.consensus.allocation import rebase_update
from bladenet.models.custom.batch_norm import CONVERGED_COUNT
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings
from tests.support.own import FEATURES, QUADRANT_LABELS, build_network, load_plugin_task, train_once

UNSCALED = 900 + 200 * FEATURES


def build_batch_norm_network(norm=None):
    return nn.Sequential(norm or nn.BatchNorm1d(8), build_network())


def make_torch_task(inputs=UNSCALED, model=build_batch_norm_network):
    return bladenet.TorchTask(model=model, data=(inputs, QUADRANT_LABELS))


@pytest.mark.parametrize(
    "model", [build_batch_norm_network, lambda: build_batch_norm_network(nn.LazyBatchNorm1d())]
)
def test_initial_model_holds_no_statistics_of_the_founders_data(model):
    tasks = [
        load_plugin_task(make_torch_task(inputs, model), "founder")
        for inputs in (UNSCALED, FEATURES)
    ]
    assert all(task.max_update_length for task in tasks)  # It trains, as a founding does.
    first, second = (Tensors(task.initial_weights(0)) for task in tasks)
    assert first == second and not first["0.running_mean"].any()


def test_batch_norm_model_learns_pays_no_poisoner_and_stores_its_statistics(tmp_path):
    settings = {"peers": 4, "rounds": 8, "steps": 12, "learning_rate": 0.02, "processes": 1}
    attack = {"attack": "label-flip", "attackers": 0.25}
    summary = bladenet.run(make_torch_task(), out=tmp_path, chain="none", **settings, **attack)
    hostile, honest = (int(summary["pay"][f"{side}_mean_wei"]) for side in ("hostile", "honest"))
    assert summary["updates"]["hostile"] and hostile < honest / 20
    predictions = bladenet.load_weights(build_batch_norm_network(), tmp_path)(
        torch.tensor(UNSCALED).float()
    ).argmax(1)
    assert min(summary["test"]["accuracy"], np.mean(predictions.numpy() == QUADRANT_LABELS)) > 0.85


def test_tampered_batch_counter_cannot_hide_statistics_from_the_vote():
    task = load_plugin_task(make_torch_task())
    first, settled = Tensors(task.initial_weights(0)), train_once(task)
    unsettled = combine_updates(settled, ((0.2, calculate_update(first, settled)),))
    assert task.score(1, unsettled)[1] > task.score(1, settled)[1] + Settings().veto_margin
    hurried = {**settled, "0.num_batches_tracked": np.int64(5 * CONVERGED_COUNT)}
    assert math.isnan(task.score(1, hurried)[1])


def test_lagging_client_does_not_lower_the_joint_models_batch_counter():
    task = load_plugin_task(make_torch_task())
    lagging, joint = Tensors(task.initial_weights(0)), train_once(task, peer=1)
    update = rebase_update(calculate_update(train_once(task), lagging), lagging, joint)
    assert combine_updates(joint, ((0.2, update),))["0.num_batches_tracked"] == CONVERGED_COUNT


def test_a_pretrained_layer_keeps_its_statistics():
    model = build_batch_norm_network()
    model(torch.tensor(FEATURES).float())
    task = load_plugin_task(make_torch_task(FEATURES, model))
    assert task.initial_weights(0)["0.running_var"].tolist() == model[0].running_var.tolist()
    assert train_once(task)["0.num_batches_tracked"] == 1 + 3
