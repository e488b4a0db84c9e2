"""A node's storage: its block history, and a write-ahead log of the latest attempt."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bladenet.consensus.ledger import TensorsByDigest
from bladenet.consensus.membership import MembershipChange
from bladenet.consensus.messages import (
    AnyMessage,
    Block,
    FinalBlock,
    Message,
    decode_record,
    encode_record,
)
from bladenet.node.signer_identity import JournalPosition, SignerIdentity
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest
from bladenet.roles.effects import TrainedModel
from bladenet.roles.peer_state import PeerState
from bladenet.storage.block_store import BlockStore
from bladenet.storage.database import DamagedLedger, has_schema, open_transaction
from bladenet.storage.files import get_tensor_path, read_tensors
from bladenet.storage.replay import replay_to_state
from bladenet.storage.tensor_store import link_tensor_file, memory_map_tensors, store_tensors
from bladenet.strategies.loading import create_genesis_ledger

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE attempt (height INTEGER NOT NULL, attempt INTEGER NOT NULL, model BLOB, data BLOB);
CREATE TABLE notes (message BLOB NOT NULL);
INSERT INTO attempt VALUES (0, 0, NULL, NULL);
PRAGMA user_version = {FORMAT};
"""


class DiskStorage:
    """Implements `ReplicaStorage` in `directory`. `allow_copy` is as in `SignerIdentity`."""

    def __init__(self, directory: Path, allow_copy: bool = False) -> None:
        self._store = BlockStore(directory)
        self._path, self._drafts_directory = directory / "journal.sqlite", directory / "drafts"
        self._drafts_directory.mkdir(exist_ok=True)
        with open_transaction(self._path, "rwc") as database:
            if not has_schema(database, self._path, FORMAT):
                database.executescript(_SCHEMA)
            self._attempt = database.execute("SELECT height, attempt FROM attempt").fetchone()
            rows = database.execute("SELECT message FROM notes ORDER BY rowid")
            self._wal = [decode_record(raw, AnyMessage) for (raw,) in rows]
        self._identity = SignerIdentity(directory, self._position, allow_copy)
        self.signer_id = self._identity.signer_id

    @property
    def _position(self) -> JournalPosition:
        height, attempt = self._attempt
        return height, attempt, len(self._wal)

    def enter_attempt(self, height: int, attempt: int) -> bool:
        """Clear the WAL if `height` and `attempt` are newer; return whether they are current."""
        if (height, attempt) > self._attempt:
            with open_transaction(self._path) as database:
                database.execute("DELETE FROM notes")
                query = "UPDATE attempt SET height = ?, attempt = ?, model = NULL, data = NULL"
                database.execute(query, (height, attempt))
            self._attempt, self._wal = (height, attempt), []
            self._identity.record_position(self._position)
            for draft in self._drafts_directory.iterdir():
                draft.unlink()
        return bool((height, attempt) == self._attempt)

    def append_to_wal(self, message: AnyMessage, tensors: TensorsByDigest) -> None:
        """Log `message` and its `tensors`, unless it is already logged."""
        if message not in self._wal:
            for value in tensors.values():
                self._write_draft(value)
            with open_transaction(self._path) as database:
                database.execute("INSERT INTO notes VALUES (?)", (encode_record(message),))
            self._wal.append(message)
            self._identity.record_position(self._position)

    def read_wal(self) -> Sequence[AnyMessage]:
        """Return the logged messages of the current attempt."""
        return tuple(self._wal)

    def save_trained_model(self, trained: TrainedModel) -> None:
        """Store `trained` for the current attempt."""
        self._write_draft(trained.model)
        with open_transaction(self._path) as database:
            row = (trained.model.digest, trained.data)
            database.execute("UPDATE attempt SET model = ?, data = ?", row)

    def load_trained_model(self) -> TrainedModel | None:
        """Return the trained model of the current attempt, if any."""
        with open_transaction(self._path) as database:
            digest, data = database.execute("SELECT model, data FROM attempt").fetchone()
        model = self.get_tensors(digest) if digest else None
        return None if model is None else TrainedModel(model, data)

    def append_block(
        self, proposal: Message[Block], tensors: TensorsByDigest, change: MembershipChange
    ) -> None:
        """Store the final `proposal` with its `tensors` and membership `change`."""
        for digest in tensors:
            link_tensor_file(
                get_tensor_path(self._drafts_directory, digest), self._store.get_tensor_path(digest)
            )
        # The endorsements are on the chain, and a hostile proposer may not gossip them.
        self._store.append_block(FinalBlock(proposal, ()), tensors, {}, change)

    def get_block(self, height: int) -> Message[Block] | None:
        """Return the final proposal at `height`, if it is stored."""
        return next((final.proposal for final in self._store.iter_blocks(after=height - 1)), None)

    def get_tensors(self, digest: Digest) -> Tensors | None:
        """Return the memory-mapped tensors with `digest`, if they are stored."""
        if (file := self._find_tensor_file(digest)) is None:
            return None
        memory_map_tensors(file, tensors := read_tensors(file))
        return tensors

    def read_chunk(self, digest: Digest, offset: int, length: int) -> tuple[int, bytes]:
        """Return the file size of the tensors `digest`, and up to `length` bytes from `offset`."""
        if (path := self._find_tensor_file(digest)) is None:
            return 0, b""
        with path.open("rb") as file:
            return os.fstat(file.fileno()).st_size, os.pread(file.fileno(), length, offset)

    def _write_draft(self, tensors: Tensors) -> None:
        if not (file := get_tensor_path(self._drafts_directory, tensors.digest)).exists():
            store_tensors(file, tensors)

    def _find_tensor_file(self, digest: Digest) -> Path | None:
        candidates = (
            get_tensor_path(self._drafts_directory, digest),
            self._store.get_tensor_path(digest),
        )
        return next(filter(Path.exists, candidates), None)


class BlockHistory:
    """Replays and prunes `store` for the peer `owner`. None stands for any member."""

    def __init__(self, store: BlockStore, owner: Address | None = None) -> None:
        if (genesis_and_domain := store.read_genesis()) is None:
            raise DamagedLedger("the node's ledger has no genesis")
        self._store = store
        genesis_ledger = create_genesis_ledger(*genesis_and_domain)
        ledger = replay_to_state(store, genesis_ledger, store.read_pruned_height())
        self._oldest_state = PeerState.from_storage(ledger, owner, store.load_tensors)

    def replay_to_head(self) -> PeerState:
        """Return the state after all stored blocks."""
        return replay_to_state(self._store, self._oldest_state)

    def prune(self, through: int) -> None:
        """Delete the updates of the blocks up to the height `through`.

        A strategy state is not stored, so the updates from which it is recomputed are kept.
        """
        if (block_count := through - self._oldest_state.ledger.height) > 0:
            state = replay_to_state(self._store, self._oldest_state, block_count)
            if not state.strategy_state:
                self._store.prune_tensors(through, state.models)
            self._oldest_state = replace(state, recent_updates=())
