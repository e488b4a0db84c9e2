"""Small tasks of the kinds that users bring."""

import numpy as np
import torch
from torch import nn

from bladenet import Lesson, TorchTask
from bladenet.models.loading import load_local_task, load_task
from bladenet.plugins import InlinePlugin
from bladenet.primitives.tensors import Tensors
from bladenet.settings import parse_settings

_rng = np.random.default_rng(0)
FEATURES = _rng.normal(size=(600, 8))
QUADRANT_LABELS = (FEATURES[:, 0] > 0) + 2 * (FEATURES[:, 1] > 0)
PRICES = 3e5 + 5e4 * FEATURES[:, 0] + 5e3 * _rng.normal(size=600)
TOKENS = _rng.integers(6, size=(600, 3))


def build_network(outputs=4):
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, outputs))


class EdgeCaseModel(nn.Module):
    """Batch norm, dropout, tied weights, a lazy layer, and buffers of indices and of infinity."""

    def __init__(self):
        super().__init__()
        self.words, self.back = nn.Embedding(6, 8), nn.Linear(8, 6)
        self.back.weight = self.words.weight
        self.body = nn.Sequential(
            nn.Flatten(), nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(0.1)
        )
        self.register_buffer("order", torch.tensor([2, 0, 1], dtype=torch.int32))
        self.register_buffer("floor", torch.tensor(-torch.inf))

    def forward(self, words):
        return self.back(self.body(self.words(words[:, self.order]))).maximum(self.floor)


def read_rows(path):
    rows = np.loadtxt(path, delimiter=",", ndmin=2)
    return rows[:, :8], rows[:, 8].astype(int)


def write_rows(file, part):
    np.savetxt(
        file, np.column_stack([FEATURES, QUADRANT_LABELS])[150 * part :][:150], delimiter=","
    )
    return file


def load_plugin_task(plugin, owner=None, **raw_settings):
    settings = parse_settings({"task": "a:b", "steps": 3} | raw_settings)
    allowed_plugins = [InlinePlugin("a:b", plugin)]
    return (
        load_local_task(settings, owner, allowed_plugins)
        if owner
        else load_task(settings, allowed_plugins)
    )


def train_once(task, seed=1, peer=0):
    return Tensors(task.train(peer, task.initial_weights(0), Lesson(seed, 0)))


sides = TorchTask(model=build_network, data=(FEATURES, QUADRANT_LABELS), read=read_rows)
prices = TorchTask(model=lambda: build_network(1), data=(FEATURES, PRICES))
awkward = TorchTask(model=EdgeCaseModel, data=(TOKENS, TOKENS[:, 0]))
