"""Replays a stored ledger through the state transition."""

from collections.abc import Iterator
from itertools import islice
from typing import Protocol

from bladenet.consensus.ledger import LedgerState, TensorsByDigest, apply_block
from bladenet.consensus.membership import MembershipChange
from bladenet.consensus.messages import FinalBlock
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest
from bladenet.roles.peer_state import PeerState


class LedgerReader(Protocol):
    """The read-only part of `BlockStore` that a replay or an audit needs."""

    def iter_blocks(self, after: int = 0) -> Iterator[FinalBlock]:
        """Yield the blocks above height `after`, in order."""

    def read_membership_change(self, height: int) -> MembershipChange:
        """Return the membership change stored for `height`."""

    def read_pruned_height(self) -> int:
        """Return the last height whose updates were deleted."""

    def load_tensors(self, digest: Digest, author: Address | None = None) -> Tensors:
        """Return the tensors with `digest`, or raise a protocol error that names `author`."""

    def load_block_tensors(self, final: FinalBlock) -> TensorsByDigest:
        """Return the tensors of the updates in `final`, by digest."""


def replay_blocks[State: (LedgerState, PeerState)](
    store: LedgerReader, state: State
) -> Iterator[tuple[FinalBlock, State]]:
    """Yield each block in `store` above the height of `state`, with the state after it.

    A `PeerState` loads and verifies each block's tensors; a `LedgerState` reads none, so it can
    replay pruned blocks. Raise a `ProtocolError` at the first invalid block.
    """
    ledger = state.ledger if isinstance(state, PeerState) else state
    for final in store.iter_blocks(after=ledger.height):
        change = store.read_membership_change(final.block.header.height)
        if isinstance(state, PeerState):
            authors = {update.payload.tensors: update.sender for update in final.block.body.updates}
            tensors_by_digest = {
                digest: store.load_tensors(digest, authors.get(digest))
                for digest in state.list_required_tensors(final.block)
            }
            state = state.apply_block(final.proposal, tensors_by_digest, change)
        else:
            state = apply_block(state, final.proposal).apply_membership_change(change)
        yield final, state


def replay_to_state[State: (LedgerState, PeerState)](
    store: LedgerReader, state: State, block_count: int | None = None
) -> State:
    """Return `state` after the next `block_count` blocks in `store`, or after all of them."""
    for _, next_state in islice(replay_blocks(store, state), block_count):
        state = next_state
    return state
