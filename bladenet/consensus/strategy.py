"""The interface through which the state transition calls an aggregation strategy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from bladenet.consensus.genesis import Genesis
from bladenet.consensus.membership import Member
from bladenet.consensus.messages import Vote
from bladenet.consensus.reputation import WorkerReputation
from bladenet.primitives.tensors import Tensors

EMPTY_STRATEGY_STATE = Tensors({})


@dataclass(frozen=True)
class WeightedUpdate:
    """One input to aggregation: a member's update, its relative weight and its votes."""

    member: Member
    weight: int  # Relative to the other updates' weights.
    tensors: Tensors
    votes: tuple[Vote, ...]


class AggregationStrategy(ABC):
    """Filters and aggregates accepted updates. `bladenet.strategies` has the implementations.

    Every member and the audit repeat each call, so a result must be a bit-reproducible function of
    the arguments.
    """

    def should_keep_update(
        self, genesis: Genesis, reputation: WorkerReputation, votes: Sequence[Vote]
    ) -> bool:
        """Return whether an accepted update is aggregated, given its `votes` and `reputation`."""
        return True

    @abstractmethod
    def aggregate(
        self,
        genesis: Genesis,
        height: int,
        worker_count: int,
        model: Tensors,
        updates: Sequence[WeightedUpdate],
        state: Tensors,
    ) -> tuple[Tensors, Tensors]:
        """Apply `updates` to `model` in the block at `height`; return the new model and state.

        `worker_count` is the number of worker slots in the role assignment. `state`, such as a
        momentum buffer, is empty at the genesis and then what the last final block's call returned.
        A block without updates makes no call.
        """
