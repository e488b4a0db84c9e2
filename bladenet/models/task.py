"""The `Task` interface: all that the protocol knows about models and data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from bladenet.data.counts import round_up
from bladenet.models.skill import Skill

Weights = Mapping[str, NDArray[Any]]
# Rewrites a batch of inputs and labels before training on it. Attacks poison data with it.
BatchTransform = Callable[[NDArray[Any], NDArray[Any]], tuple[NDArray[Any], NDArray[Any]]]

FINAL_LEARNING_RATE_FACTOR = 0.1


@dataclass(frozen=True)
class Participant:
    """A data owner: its `name`, and its counts of `samples` and of `classes` (or scenes)."""

    name: str
    samples: int
    classes: int


@dataclass(frozen=True)
class Lesson:
    """Parameters of one local training call."""

    seed: int
    progress: float  # Runs from 0 in the first round towards 1.
    effort: float = 1.0  # The fraction of the default step count.
    arrived: float = 1.0  # The fraction of the peer's data, oldest first, that it may use.
    edit: BatchTransform | None = None
    entropy: int | None = field(default=None, repr=False)  # On a node, 256 secret bits.

    def create_rng(self) -> np.random.Generator:
        """Return a generator seeded with `entropy`, or with `seed` if there is none."""
        return np.random.default_rng(self.seed if self.entropy is None else self.entropy)

    def steps(self, usual: float) -> int:
        """Return the step count at this `effort`, given `usual` steps at full effort."""
        return round_up(usual * self.effort)

    @property
    def rate_share(self) -> float:
        """The learning-rate multiplier at `progress`, on a cosine decay schedule."""
        falling = (1 + math.cos(math.pi * self.progress)) / 2
        return FINAL_LEARNING_RATE_FACTOR + (1 - FINAL_LEARNING_RATE_FACTOR) * falling


@dataclass(frozen=True)
class Outcome:
    """A task's result: `test` metrics for summary.json, and the model `card`.

    `skill` tells whether the model beats guessing, where `test` has no `mcc`, `map50` or `r2`.
    """

    test: dict[str, float | int | None]
    card: dict[str, Any]
    skill: Skill | None = None

    def __post_init__(self) -> None:
        """JSON has neither NaN nor infinity, so such a score in `test` becomes None."""
        scores = {
            name: None if isinstance(score, float) and not math.isfinite(score) else score
            for name, score in self.test.items()
        }
        object.__setattr__(self, "test", scores)


class Task(Protocol):
    """A model, and each peer's private data for it.

    Methods run in any of several processes, so each must depend on its arguments alone.
    `peer` is an index into `participants`, and selects the only data that a call may read.
    """

    @property
    def participants(self) -> Sequence[Participant]:
        """The data owners, in the order that `peer` indexes."""

    @property
    def source(self) -> str:
        """A short description of the data source, for the user."""

    @property
    def data_hashes(self) -> Mapping[str, str]:
        """Recorded with a run, so that it is never resumed on other data."""

    @property
    def max_update_length(self) -> float:
        """An L2 norm that honest updates seldom exceed. Longer updates are clipped to it."""

    @property
    def max_cosine(self) -> float:
        """A cosine similarity that honest updates seldom exceed. Those that do are not paid."""

    def initial_weights(self, seed: int) -> Weights:
        """Return the initial model for `seed`."""

    def train(self, peer: int, weights: Weights, lesson: Lesson) -> Weights:
        """Return `weights` after training on the data of `peer`, as `lesson` specifies.

        A peer without samples is never asked to train or score.
        """

    def data_digest(self, peer: int, arrived: float) -> bytes:
        """Return 32 bytes that identify the oldest fraction `arrived` of the data of `peer`.

        They must change when, and only when, those data do.
        """

    def score(self, peer: int, weights: Weights) -> tuple[float, float, float]:
        """Return quality in [0, 1], loss and accuracy of `weights` on the data of `peer`.

        It uses a fixed sample of the non-test data.
        """

    def finish(self, weights: Weights, run_all: TaskMapper) -> Outcome:
        """Evaluate the final `weights` on the test data; `run_all` runs calls in parallel."""


class TaskMapper(Protocol):
    """Maps a method of the task over a sequence of argument tuples."""

    def __call__(self, method: str, arguments: Sequence[tuple[Any, ...]], /) -> list[Any]:
        """Call the task's `method` once per tuple in `arguments`, in parallel."""


def create_serial_mapper(task: Task) -> TaskMapper:
    """Return a `TaskMapper` that calls `task` sequentially, in this process."""
    return lambda method, arguments: [
        getattr(task, method)(*call_arguments) for call_arguments in arguments
    ]
