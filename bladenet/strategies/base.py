"""`Scheme`, and the parts from which the baseline strategies are built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bladenet.consensus.aggregation import combine_updates
from bladenet.consensus.genesis import Genesis
from bladenet.consensus.messages import Verdict, Vote
from bladenet.consensus.strategy import AggregationStrategy, WeightedUpdate
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.roles import endorser, validator
from bladenet.roles.attempt_context import AttemptContext, RoleSteps
from bladenet.roles.peer import RoleHandlers
from bladenet.strategies.default import DefaultStrategy
from bladenet.strategies.vectors import (
    AggregationFunction,
    Matrix,
    Vector,
    stack_updates,
    unflatten_vector,
)


@dataclass(frozen=True)
class Scheme:
    """A defence: an aggregation strategy (`defence`) and honest role handlers (`conduct`)."""

    defence: AggregationStrategy = field(default_factory=DefaultStrategy)
    conduct: RoleHandlers = field(default_factory=RoleHandlers)


class FunctionStrategy(AggregationStrategy):
    """Aggregates all accepted updates with `function`: no pruning, weight cap or ramp-up."""

    def __init__(self, function: AggregationFunction) -> None:
        self._function = function

    def aggregate(
        self,
        genesis: Genesis,
        height: int,
        worker_count: int,
        model: Tensors,
        updates: Sequence[WeightedUpdate],
        state: Tensors,
    ) -> tuple[Tensors, Tensors]:
        """Return `model` plus the result of the aggregation function."""
        step = self._function(*self._build_inputs(updates))
        return combine_updates(model, ((1.0, unflatten_vector(step, updates[0].tensors)),)), state

    def _build_inputs(self, updates: Sequence[WeightedUpdate]) -> tuple[Matrix, Vector]:
        samples = [update.member.samples for update in updates]
        return stack_updates(update.tensors for update in updates), np.array(samples, dtype=float)


def _approve_all_updates(
    context: AttemptContext, updates: Mapping[Address, Tensors]
) -> RoleSteps[list[Vote]]:
    yield from ()
    return [
        validator.create_vote(context, worker_address, Verdict.YES, gain=0)
        for worker_address in updates
    ]


def build_default_scheme(attacker_fraction: float) -> Scheme:
    """Return `DefaultStrategy` with the honest role handlers. `attacker_fraction` is unused."""
    return Scheme()


def build_baseline(
    strategy: AggregationStrategy, evaluate: validator.UpdateEvaluator = _approve_all_updates
) -> Scheme:
    """Return a scheme of `strategy` with no veto, whose validators vote with `evaluate`."""
    validate = partial(validator.run_validator, evaluate=evaluate)
    endorse = partial(endorser.endorse_block, vetoes=False)
    return Scheme(strategy, RoleHandlers(validate=validate, endorse=endorse))


def build_informed_baseline(
    function: Callable[[Matrix, int], Vector], attacker_fraction: float
) -> Scheme:
    """Return a baseline that passes `function` the updates and the true attacker count.

    The count follows from `attacker_fraction`, clipped to the range that `function` tolerates.
    """

    def aggregate_updates(updates: Matrix, _samples: Vector) -> Vector:
        count = len(updates)
        return function(updates, min(max(round(attacker_fraction * count), 1), (count - 1) // 2))

    return build_baseline(FunctionStrategy(aggregate_updates))
