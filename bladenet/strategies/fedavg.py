"""FedAvg (McMahan et al., 2017): the mean of the updates, weighted by sample count."""

from collections.abc import Mapping

import numpy as np

from bladenet.consensus.aggregation import combine_updates
from bladenet.consensus.messages import Verdict, Vote
from bladenet.incentives.parameters import PPM
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.roles import validator
from bladenet.roles.attempt_context import AttemptContext, RoleSteps
from bladenet.roles.effects import EvaluateModel
from bladenet.strategies.base import FunctionStrategy, Scheme, build_baseline
from bladenet.strategies.vectors import (
    Matrix,
    Vector,
)


def build_scheme(attacker_fraction: float) -> Scheme:
    """Return FedAvg over all updates. `attacker_fraction` is unused."""
    return build_baseline(FunctionStrategy(calculate_weighted_mean))


def build_published_scheme(attacker_fraction: float) -> Scheme:
    """Return FedAvg with BLADE's published vote on accuracy. `attacker_fraction` is unused."""
    return build_baseline(FunctionStrategy(calculate_weighted_mean), _vote_by_accuracy)


def calculate_weighted_mean(updates: Matrix, weights: Vector) -> Vector:
    """Return the mean of the rows of `updates` by `weights`, or zeros if every weight is 0."""
    if not weights.any():
        return np.zeros(updates.shape[1])
    return np.asarray(np.average(updates, axis=0, weights=weights))


def _vote_by_accuracy(
    context: AttemptContext, updates: Mapping[Address, Tensors]
) -> RoleSteps[list[Vote]]:
    models = (combine_updates(context.model, ((1.0, update),)) for update in updates.values())
    before, *scores = yield from context.compute(
        [EvaluateModel(context.model), *map(EvaluateModel, models)]
    )
    min_accuracy = before.accuracy - context.rules.threshold_ppm / PPM
    verdicts = (
        Verdict.YES if s.accuracy >= min_accuracy else Verdict.LOWERS_QUALITY for s in scores
    )
    return [
        validator.create_vote(context, *worker_verdict, gain=0)
        for worker_verdict in zip(updates, verdicts, strict=True)
    ]
