"""Padded targets, extra state, integer and bool buffers, and tied weights."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import bladenet
from bladenet import BadInput, Lesson, TorchTask
from bladenet.experiments.attacks.poisoning import flip_labels
from bladenet.models.task import create_serial_mapper
from bladenet.primitives.tensors import Tensors
from tests.support.own import FEATURES, QUADRANT_LABELS, load_plugin_task, train_once

QUICK = {"peers": 3, "rounds": 6, "steps": 12, "learning_rate": 0.05, "chain": "none"}
TOKENS = np.random.default_rng(0).integers(1, 4, (240, 6))
IS_PADDING = np.arange(6) >= np.random.default_rng(1).integers(0, 7, (240, 1))


class Tagger(nn.Module):
    """Has tied weights, integer and bool buffers, and a dict as extra state."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(4, 8), nn.Linear(8, 4)
        self.hidden = nn.Linear(8, 8)
        self.head.weight = self.embedding.weight
        self.register_buffer("vocabulary", torch.tensor([0, 3, 1, 2], dtype=torch.int16))
        self.register_buffer("is_enabled", torch.arange(8) > 0)
        self.config = {"version": 2, "languages": ("en", "no")}

    def forward(self, tokens):
        features = self.embedding(self.vocabulary[tokens].long()).tanh() * self.is_enabled
        return self.head(self.hidden(features)).transpose(1, 2)

    def get_extra_state(self):
        return self.config

    def set_extra_state(self, state):
        self.config = state


class StepCounting(nn.Linear):
    """Its extra state is a new tensor on each call."""

    def __init__(self):
        super().__init__(8, 4)
        self.step_count = 0.0

    def forward(self, inputs):
        self.step_count += self.training
        return super().forward(inputs)

    def get_extra_state(self):
        return torch.tensor(self.step_count)

    def set_extra_state(self, state):
        self.step_count = float(state)


def create_tagging_task(padding, loss=None):
    return TorchTask(model=Tagger, data=(TOKENS, np.where(IS_PADDING, padding, TOKENS)), loss=loss)


def calculate_masked_loss(outputs, targets):
    return functional.cross_entropy(outputs, targets, ignore_index=255)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("padding", "loss"),
    [
        (-100, None),
        (0, nn.CrossEntropyLoss(ignore_index=0)),
        (255, partial(functional.cross_entropy, ignore_index=255)),
        (255, calculate_masked_loss),
    ],
)
def test_a_padded_task_trains_passes_the_audit_and_loads_back(tmp_path, padding, loss):
    summary = bladenet.run(create_tagging_task(padding, loss), out=tmp_path, processes=1, **QUICK)
    assert summary["test"]["accuracy"] == 1
    assert not bladenet.audit_folder(tmp_path).findings
    model = bladenet.load_weights(Tagger(), tmp_path)
    assert np.array_equal(model(torch.tensor(TOKENS)).argmax(1), TOKENS)
    assert model.config == Tagger().config and model.head.weight is model.embedding.weight
    assert model.vocabulary.tolist() == [0, 3, 1, 2] and model.is_enabled.sum() == 7


@pytest.mark.parametrize("edit", [None, flip_labels])
def test_inputs_at_padded_positions_affect_neither_training_nor_scores(edit):
    torch_task = create_tagging_task(-100)
    changed = replace(torch_task, data=(np.where(IS_PADDING, 0, TOKENS), torch_task.data[1]))
    results = []
    for task in (load_plugin_task(torch_task), load_plugin_task(changed)):
        weights = Tensors(task.train(0, task.initial_weights(0), Lesson(1, 0, edit=edit)))
        test_scores = task.finish(weights, create_serial_mapper(task)).test
        results.append((weights, task.score(0, weights), test_scores))
    assert results[0] == results[1]


@pytest.mark.parametrize("loss", [None, calculate_masked_loss])
def test_a_batch_of_only_padding_leaves_the_model_finite(loss):
    padding = 255 if loss else -100
    targets = np.where(np.arange(240)[:, None] % 8, padding, TOKENS)
    task = load_plugin_task(
        TorchTask(model=Tagger, data=(TOKENS, targets), loss=loss), peers=3, batch_size=4, steps=20
    )
    assert train_once(task).is_finite


def test_negative_target_other_than_the_padding_index_is_rejected():
    with pytest.raises(BadInput, match=r"outside 0 to 3.*mark padding with -100"):
        load_plugin_task(create_tagging_task(-1))


def test_tensor_extra_state_is_passed_to_the_next_job():
    task = load_plugin_task(
        TorchTask(model=StepCounting, data=(FEATURES, QUADRANT_LABELS)), steps=3
    )
    weights = task.train(0, train_once(task), Lesson(2, 0))
    assert weights["_extra_state"] == 6
