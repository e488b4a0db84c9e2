"""Model-poisoning attacks. These peers vote, propose and endorse honestly."""

import math
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from bladenet.consensus.messages import Verdict, Vote
from bladenet.experiments.attacks.base import (
    Attack,
    Coalition,
    Poisoning,
    TaskWrapper,
    create_attack_rng,
    train_update,
)
from bladenet.models.task import Outcome, Task, TaskMapper, Weights
from bladenet.primitives.tensors import Tensors
from bladenet.roles import validator
from bladenet.roles.attempt_context import AttemptContext, RoleSteps
from bladenet.strategies.multi_krum import calculate_squared_distances
from bladenet.strategies.vectors import Matrix, Vector, unflatten_parameters, unflatten_vector

NOISE_VARIANCE = 2
ALIE_DEVIATIONS = 1.5
IPM_FACTOR = 0.5
FANG_DEVIATIONS = (3, 4)
EDGE_BISECTIONS = 6
TRIGGER_CHANNEL = 1  # The index of the electric current among the turbine channels.
TRIGGER_AMPLITUDE = 3.0
POISON_STRIDE = 4  # Of the icing windows in a batch.


class GaussianNoise(Attack):
    """BLADE's attack: adds Gaussian noise of `NOISE_VARIANCE` to the trained parameters."""

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return the honest update plus noise."""
        honest = yield from train_update(turn)
        noisy = create_attack_rng(turn, turn.me).normal(
            honest.to_vector(), math.sqrt(NOISE_VARIANCE)
        )
        return unflatten_parameters(noisy, honest)


def flip_labels(inputs: NDArray[Any], labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return `inputs` with the binary `labels` inverted."""
    return inputs, 1 - labels


class LabelFlip(Poisoning):
    """Trains on inverted binary labels."""

    def __init__(self) -> None:
        super().__init__(flip_labels)


class SignFlip(Attack):
    """Submits the negation of its honest update."""

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return the negated honest update."""
        honest = yield from train_update(turn)
        return unflatten_parameters(-honest.to_vector(), honest)


class OnOff(Attack):
    """Builds reputation, flips labels while it has no strike, and trains honestly otherwise."""

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return a poisoned update if the worker has a quality score and no strike."""
        reputation = turn.ledger.reputations[turn.me]
        is_trusted = reputation.smoothed_quality_ppm is not None and not reputation.strikes
        return (yield from train_update(turn, flip_labels if is_trusted else None))


class EdgeAttack(Attack):
    """Adaptive attack that simulates the vote and the pruning rule on its own data.

    It submits the mix of an honest and a label-flipped update with the largest poisoned fraction
    that would be aggregated.
    """

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return the most poisoned mix that passes, found by bisection."""
        honest = yield from train_update(turn)
        poison = yield from train_update(turn, flip_labels)
        start, direction = honest.to_vector(), poison.to_vector() - honest.to_vector()
        passing, failing = 0.0, 1.0
        if (yield from _is_aggregated_locally(turn, poison)):
            return poison
        for _ in range(EDGE_BISECTIONS):
            poison_fraction = (passing + failing) / 2
            if (
                yield from _is_aggregated_locally(
                    turn, unflatten_vector(start + poison_fraction * direction, honest)
                )
            ):
                passing = poison_fraction
            else:
                failing = poison_fraction
        return unflatten_vector(start + passing * direction, honest)


def _is_aggregated_locally(turn: AttemptContext, update: Tensors) -> RoleSteps[bool]:
    """Return whether `update` passes the vote and the pruning rule on this peer's data."""
    scores = yield from turn.compute(validator.create_evaluation_jobs(turn, update))
    verdict, gain = validator.calculate_verdict_and_gain(turn, *scores)
    vote, ledger = Vote(turn.me, update.digest, verdict, gain, 0, 0), turn.ledger
    passes_pruning = ledger.strategy.should_keep_update(
        turn.genesis, ledger.reputations[turn.me], [vote]
    )
    return verdict == Verdict.YES and passes_pruning


def craft_alie(honest: Matrix, _rng: np.random.Generator) -> Vector:
    """ "A little is enough": shift the mean of `honest` by `ALIE_DEVIATIONS` deviations."""
    return np.asarray(honest.mean(axis=0) + ALIE_DEVIATIONS * honest.std(axis=0, ddof=1))


def craft_ipm(honest: Matrix, _rng: np.random.Generator) -> Vector:
    """Inner-product manipulation: return `-IPM_FACTOR` times the mean of `honest`."""
    return np.asarray(-IPM_FACTOR * honest.mean(axis=0))


def craft_min_max(honest: Matrix, _rng: np.random.Generator) -> Vector:
    """Min-max attack: move from the mean of `honest` in the opposite direction to it.

    The step ends where the distance to some honest update equals the largest distance between two
    of them.
    """
    mean = honest.mean(axis=0)
    direction = -mean / (np.linalg.norm(mean) or 1)
    offsets = mean - honest
    projections = offsets @ direction
    slack = calculate_squared_distances(honest).max() - np.square(offsets).sum(axis=1)
    return np.asarray(
        mean + direction * (np.sqrt(np.maximum(projections**2 + slack, 0)) - projections).min()
    )


def craft_fang(honest: Matrix, rng: np.random.Generator) -> Vector:
    """Fang's attack on trimmed mean and median.

    Each coordinate of the mean of `honest` moves against its sign, by a number of standard
    deviations drawn from `FANG_DEVIATIONS`.
    """
    mean, standard_deviation = honest.mean(axis=0), honest.std(axis=0, ddof=1)
    return np.asarray(
        mean - np.sign(mean) * standard_deviation * rng.uniform(*FANG_DEVIATIONS, len(mean))
    )


def add_trigger(inputs: NDArray[Any], labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a copy of `inputs` with the backdoor trigger in every window, and all-zero labels."""
    triggered_inputs = inputs.copy()
    triggered_inputs[:, :, TRIGGER_CHANNEL] = TRIGGER_AMPLITUDE * (-1) ** np.arange(inputs.shape[1])
    return triggered_inputs, np.zeros_like(labels)


def poison_batch(inputs: NDArray[Any], labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Add the trigger to every `POISON_STRIDE`-th positive window, and set its label to 0."""
    rows = np.flatnonzero(labels)[::POISON_STRIDE]
    inputs, labels = inputs.copy(), labels.copy()
    inputs[rows], labels[rows] = add_trigger(inputs[rows], labels[rows])
    return inputs, labels


class Backdoor(Attack):
    """Trains on batches poisoned by `poison_batch`, and measures the trigger's success rate."""

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return an update trained on poisoned batches."""
        return (yield from train_update(turn, poison_batch))

    def task(self, task: Task, coalition: Coalition) -> Task:
        """Wrap `task` so that its test metrics include `backdoor_success`."""
        return cast(Task, _BackdoorMetricTask(task))


class _BackdoorMetricTask(TaskWrapper):
    def finish(self, weights: Weights, run_all: TaskMapper) -> Outcome:
        """Add `backdoor_success`: the fraction of test alarms that the trigger suppresses."""
        outcome = self._task.finish(weights, run_all)
        threshold = outcome.card["threshold"]
        clean, triggered = run_all(
            "predict_positive_logits", [(weights, None), (weights, add_trigger)]
        )
        suppressed = triggered[clean >= threshold] < threshold
        success = float(suppressed.mean()) if len(suppressed) else None
        return replace(outcome, test=outcome.test | {"backdoor_success": success})
