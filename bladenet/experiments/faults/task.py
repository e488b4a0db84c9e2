"""A task that trains in microseconds: a linear fit to a few rows of two classes."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from bladenet.models.task import Lesson, Outcome, Participant, TaskMapper, Weights

ROWS, FEATURES = 12, 4
STEP_SIZE = 0.4


class TinyTask:
    """A linear task in which every integer `peer` has its own rows.

    A node can therefore restart with different data.
    """

    source = "made-up rows"
    max_update_length = 2.0
    max_cosine = 0.9999

    def __init__(self, samples: Sequence[int]) -> None:
        self.participants = [Participant(f"p{i}", n, 2 * bool(n)) for i, n in enumerate(samples)]
        self.data_hashes: dict[str, str] = {}

    def initial_weights(self, seed: int) -> Weights:
        """Return zero weights."""
        return {"slopes": np.zeros(FEATURES, np.float32)}

    def train(self, peer: int, weights: Weights, lesson: Lesson) -> Weights:
        """Take one gradient step on the rows of `peer`."""
        x, y = lesson.edit(*_generate_rows(peer)) if lesson.edit else _generate_rows(peer)
        slope = x.T @ (x @ weights["slopes"] - (2 * y - 1)) / ROWS
        # The seed varies the step, so that the same model gives different updates.
        step = STEP_SIZE + lesson.seed % 1000 / 10**4
        return {"slopes": (weights["slopes"] - step * slope).astype(np.float32)}

    def data_digest(self, peer: int, arrived: float) -> bytes:
        """Return a digest that depends only on `peer`."""
        return hashlib.sha256(str(peer).encode()).digest()

    def score(self, peer: int, weights: Weights) -> tuple[float, float, float]:
        """Return quality, squared loss and accuracy on the rows of `peer`."""
        x, y = _generate_rows(peer)
        margins = x @ weights["slopes"] * (2 * y - 1)
        accuracy = np.count_nonzero(margins > 0) / ROWS
        return float(accuracy), float((1 - margins) @ (1 - margins)) / ROWS, float(accuracy)

    def finish(self, weights: Weights, run_all: TaskMapper) -> Outcome:
        """Return an empty result."""
        return Outcome({}, {})


@lru_cache(maxsize=64)
def _generate_rows(peer: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return rows labelled by a rule that differs by `peer`, so that honest votes differ.

    Vetoes therefore occur too.
    """
    rng = np.random.default_rng(peer)
    x = rng.normal(size=(ROWS, FEATURES))
    return x, (x @ rng.normal(1, 1, FEATURES) > 0).astype(np.int64)
