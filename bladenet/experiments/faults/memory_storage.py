"""Replica storage in memory. Tests compare it with the storage on disk."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bladenet.chain.events import SIGNER_ID_BYTES
from bladenet.consensus.ledger import TensorsByDigest
from bladenet.consensus.membership import MembershipChange
from bladenet.consensus.messages import AnyMessage, Block, FinalBlock, Message
from bladenet.node.replica.frames import CHUNK_BYTES
from bladenet.primitives.protocol_errors import MissingTensors
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest
from bladenet.roles.effects import TrainedModel


@dataclass(frozen=True)
class StorageSnapshot:
    """The final blocks and tensors of a `MemoryStorage`, in the form that the audit reads."""

    entries: tuple[tuple[Message[Block], MembershipChange], ...]
    files: frozenset[Tensors]

    def iter_blocks(self, after: int = 0) -> Iterator[FinalBlock]:
        """Yield the final blocks above height `after`, without their endorsements."""
        return (FinalBlock(proposal, ()) for proposal, _ in self.entries if proposal.height > after)

    def read_membership_change(self, height: int) -> MembershipChange:
        """Return the membership change after the block at `height`."""
        return next(change for proposal, change in self.entries if proposal.height == height)

    def read_pruned_height(self) -> int:
        """Return 0, since no block is ever pruned."""
        return 0

    def load_tensors(self, digest: Digest, author: Address | None = None) -> Tensors:
        """Return the tensors with `digest`, or raise `MissingTensors`."""
        for tensors in self.files:
            if tensors.digest == digest:
                return tensors
        raise MissingTensors(f"the archive lacks {digest.hex()}", author)

    def load_block_tensors(self, final: FinalBlock) -> TensorsByDigest:
        """Return the tensors of the updates in `final`, by digest."""
        digests = (update.payload.tensors for update in final.block.body.updates)
        return {digest: self.load_tensors(digest) for digest in digests}


class MemoryStorage:
    """Implements `ReplicaStorage`. `before_write` may raise, to simulate a crash at that point.

    A small `chunk_bytes` splits tiny tensors into several chunks.
    """

    def __init__(
        self,
        model: Tensors,
        before_write: Callable[[], None] = lambda: None,
        chunk_bytes: int = CHUNK_BYTES,
        signer_id: bytes = bytes(SIGNER_ID_BYTES),
    ) -> None:
        self._before_write, self._chunk_bytes = before_write, chunk_bytes
        self.signer_id = signer_id
        self._attempt = (0, 0)
        self._wal: list[AnyMessage] = []
        self._trained: TrainedModel | None = None
        self._attempt_tensors: dict[Digest, Tensors] = {}
        self._entries: dict[int, tuple[Message[Block], MembershipChange]] = {}
        self._files = {model.digest: model}

    def create_copy(self, signer_id: bytes, before_write: Callable[[], None]) -> MemoryStorage:
        """Return an independent copy with another `signer_id`, as a copied directory has."""
        storage = copy.copy(self)
        storage.signer_id, storage._before_write = signer_id, before_write
        storage._wal, storage._attempt_tensors = list(self._wal), dict(self._attempt_tensors)
        storage._entries, storage._files = dict(self._entries), dict(self._files)
        return storage

    def take_snapshot(self) -> StorageSnapshot:
        """Return an immutable snapshot of the final blocks and their tensors."""
        return StorageSnapshot(tuple(self._entries.values()), frozenset(self._files.values()))

    def enter_attempt(self, height: int, attempt: int) -> bool:
        """Clear the log if `height` and `attempt` are newer; return whether they are current."""
        if (height, attempt) > self._attempt:
            self._before_write()
            self._attempt, self._trained = (height, attempt), None
            self._wal, self._attempt_tensors = [], {}
        return (height, attempt) == self._attempt

    def append_to_wal(self, message: AnyMessage, tensors: TensorsByDigest) -> None:
        """Log `message` and its `tensors`, unless it is already logged."""
        if message not in self._wal:
            self._before_write()
            self._attempt_tensors.update(tensors)
            self._wal.append(message)

    def read_wal(self) -> Sequence[AnyMessage]:
        """Return the logged messages of the current attempt."""
        return tuple(self._wal)

    def save_trained_model(self, trained: TrainedModel) -> None:
        """Store `trained` for the current attempt."""
        self._before_write()
        self._attempt_tensors[trained.model.digest], self._trained = trained.model, trained

    def load_trained_model(self) -> TrainedModel | None:
        """Return the trained model of the current attempt, if any."""
        return self._trained

    def append_block(
        self, proposal: Message[Block], tensors: TensorsByDigest, change: MembershipChange
    ) -> None:
        """Store the final `proposal` with its `tensors` and membership `change`."""
        assert proposal.height not in self._entries
        self._before_write()
        self._files.update(tensors)
        self._entries[proposal.height] = (proposal, change)

    def get_block(self, height: int) -> Message[Block] | None:
        """Return the final proposal at `height`, if it is stored."""
        return self._entries[height][0] if height in self._entries else None

    def get_tensors(self, digest: Digest) -> Tensors | None:
        """Return the tensors with `digest`, if they are stored."""
        return self._attempt_tensors.get(digest, self._files.get(digest))

    def read_chunk(self, digest: Digest, offset: int, length: int) -> tuple[int, bytes]:
        """Return the encoded size of the tensors `digest`, and `length` bytes from `offset`."""
        tensors = self.get_tensors(digest)
        raw = b"" if tensors is None else tensors.to_bytes()
        return len(raw), raw[offset : offset + min(length, self._chunk_bytes)]
