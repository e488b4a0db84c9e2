"""Detects updates that copy a recent update or aggregate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bladenet.consensus.aggregation import calculate_step
from bladenet.consensus.ledger import LedgerState, TensorsByDigest
from bladenet.consensus.similarity import calculate_cosine_matrix
from bladenet.consensus.voting import UpdateStatus
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address

COPY_WINDOW_BLOCKS = 4  # An older update no longer fits the model, and gains nothing.


@dataclass(frozen=True)
class RecentUpdate:
    """An update or aggregate step from the block at `height`, kept for copy detection."""

    height: int
    authors: frozenset[Address]
    tensors: Tensors


def record_recent_updates(
    previous: tuple[RecentUpdate, ...],
    next_ledger: LedgerState,
    tensors_by_digest: TensorsByDigest,
    old: Tensors,
    new: Tensors,
) -> tuple[RecentUpdate, ...]:
    """Return `previous` plus the updates and step of the block that led to `next_ledger`.

    Entries older than `COPY_WINDOW_BLOCKS` are dropped.
    """
    recent_updates = [
        recent for recent in previous if recent.height > next_ledger.height - COPY_WINDOW_BLOCKS
    ]
    for decision in next_ledger.decisions:
        if decision.update:
            tensors = tensors_by_digest[decision.update.tensors]
            recent_updates.append(
                RecentUpdate(next_ledger.height, frozenset({decision.worker}), tensors)
            )
    aggregated = (d for d in next_ledger.decisions if d.fate is UpdateStatus.AGGREGATED)
    if authors := frozenset(decision.worker for decision in aggregated):
        recent_updates.append(RecentUpdate(next_ledger.height, authors, calculate_step(new, old)))
    return tuple(recent_updates)


def find_copiers(
    updates: Mapping[Address, Tensors], recent_updates: Sequence[RecentUpdate], max_cosine: float
) -> set[Address]:
    """Return the workers whose update exceeds `max_cosine` with another author's.

    `recent_updates` are the ones to compare with.
    """
    workers = list(updates)
    is_similar = (
        calculate_cosine_matrix([*updates.values()], [recent.tensors for recent in recent_updates])
        > max_cosine
    )
    pairs = zip(*is_similar.nonzero(), strict=True)
    return {workers[i] for i, j in pairs if workers[i] not in recent_updates[j].authors}
