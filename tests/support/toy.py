"""A task that trains in microseconds: logistic regression, with a counter and a flag."""

import hashlib
import math

import numpy as np

from bladenet.models.task import Outcome, Participant


class ToyTask:
    source = "toy data"
    features = 6
    max_update_length = 5.0
    max_cosine = 0.99999

    def __init__(self, rows=(200,) * 10, label_noise=None):
        """`label_noise` maps a peer to the share of its labels that are flipped."""
        self.participants = [Participant(f"p{i}", n, 2 if n else 0) for i, n in enumerate(rows)]
        self.data_hashes = {f"p{i}": str(n) for i, n in enumerate(rows)}
        noise = label_noise or {}
        self._data = [
            _generate_data(i, n, self.features, noise.get(i, 0)) for i, n in enumerate(rows)
        ]

    def initial_weights(self, seed):
        slopes = np.random.default_rng(seed).normal(0, 0.01, self.features).astype(np.float32)
        return {"slopes": slopes, "steps": np.array(0), "trained": np.array([False])}

    def train(self, peer, weights, config):
        x, y = self._data[peer]
        rng, slopes = np.random.default_rng(config.seed), weights["slopes"].copy()
        steps = math.ceil(10 * config.effort)
        for rows in rng.integers(0, math.ceil(len(y) * config.arrived), (steps, 32)):
            xs, ys = config.edit(x[rows], y[rows]) if config.edit else (x[rows], y[rows])
            slopes -= (0.2 * xs.T @ (_predict_probabilities(xs, slopes) - ys) / 32).astype("f4")
        return {"slopes": slopes, "steps": weights["steps"] + steps, "trained": np.array([True])}

    def data_digest(self, peer, arrived):
        return hashlib.sha256(f"{peer}/{arrived}".encode()).digest()

    def score(self, peer, weights):
        return _calculate_scores(*self._data[peer], weights)

    def finish(self, weights, run_all):
        return Outcome({"accuracy": calculate_accuracy(weights)}, {"task": "toy"})


def calculate_accuracy(weights):
    return _calculate_scores(*_generate_data(999, 2000, len(weights["slopes"]), 0), weights)[0]


def _generate_data(seed, rows, features, noise):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features))
    return x, ((x @ np.linspace(-2, 2, features) > 0) ^ (rng.random(rows) < noise)).astype(float)


def _predict_probabilities(x, slopes):
    return (1 + np.tanh(x @ slopes / 2)) / 2


def _calculate_scores(x, y, weights):
    margins = x @ weights["slopes"].astype(float) * (2 * y - 1)
    correct_fraction = float((margins > 0).mean())
    return correct_fraction, float(np.logaddexp(0, -margins).mean()), correct_fraction
