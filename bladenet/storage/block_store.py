"""A ledger on disk: blocks in SQLite, and tensors in files named by their digest."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from bladenet.consensus.genesis import Genesis
from bladenet.consensus.ledger import TensorsByDigest
from bladenet.consensus.membership import MembershipChange
from bladenet.consensus.messages import FinalBlock, decode_record, encode_record
from bladenet.consensus.voting import Score
from bladenet.errors import BadInput
from bladenet.primitives.protocol_errors import MissingTensors
from bladenet.primitives.signing import Domain
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest
from bladenet.storage.database import DamagedLedger, has_schema, open_transaction
from bladenet.storage.files import get_tensor_path, read_tensors, write_tensors
from bladenet.storage.tensor_store import memory_map_tensors, store_tensors

FORMAT_VERSION = 1
_NEVER_PRUNED_HEIGHT = 2**32
_SCHEMA = f"""
BEGIN;
CREATE TABLE founding (genesis BLOB NOT NULL, domain BLOB NOT NULL);
CREATE TABLE blocks (height INTEGER PRIMARY KEY, final BLOB NOT NULL);
CREATE TABLE turnovers (height INTEGER PRIMARY KEY, turnover BLOB NOT NULL);
CREATE TABLE uses (tensors BLOB PRIMARY KEY, height INTEGER NOT NULL);
CREATE INDEX uses_by_height ON uses (height);
CREATE TABLE pruned (through INTEGER NOT NULL);
INSERT INTO pruned VALUES (0);
CREATE TABLE best_scores (peer BLOB PRIMARY KEY, quality REAL NOT NULL, loss REAL NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
"""


class BlockStore:
    """Stores the blocks and tensors of one ledger in `directory`.

    Tensors are on disk before the block that names them, and a block before it is announced.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / "ledger.sqlite"
        self._tensor_directory = directory / "tensors"

    def write_genesis(self, genesis: Genesis, domain: Domain, model: Tensors) -> None:
        """Create the database with `genesis` and `domain`, and store the initial `model`."""
        self._tensor_directory.mkdir(exist_ok=True)
        write_tensors(self.get_tensor_path(model.digest), model)
        with open_transaction(self._path, "rwc") as database:
            database.executescript(_SCHEMA)
            row = (msgspec.json.encode(genesis), msgspec.json.encode(domain))
            database.execute("INSERT INTO founding VALUES (?, ?)", row)
            self._record_use(database, [model.digest], _NEVER_PRUNED_HEIGHT)

    def read_genesis(self) -> tuple[Genesis, Domain] | None:
        """Return the genesis and the domain, or None if `write_genesis` never completed."""
        if not self._path.exists():
            return None
        with open_transaction(self._path) as database:
            if not has_schema(database, self._path, FORMAT_VERSION):
                return None
            for genesis, domain in database.execute("SELECT genesis, domain FROM founding"):
                return (
                    msgspec.json.decode(genesis, type=Genesis),
                    msgspec.json.decode(domain, type=Domain),
                )
        raise DamagedLedger(f"{self._path} has lost its genesis")

    def append_block(
        self,
        final: FinalBlock,
        tensors_by_digest: TensorsByDigest,
        best_scores: Mapping[Address, Score],
        membership_change: MembershipChange | None = None,
    ) -> None:
        """Store `final`, its tensors, and any `membership_change` before it.

        `best_scores` are the baselines of the peers' vetoes, stored so that they survive a restart.
        """
        for digest, tensors in tensors_by_digest.items():
            store_tensors(self.get_tensor_path(digest), tensors)
        with open_transaction(self._path) as database:
            height = final.block.header.height
            database.execute("INSERT INTO blocks VALUES (?, ?)", (height, encode_record(final)))
            self._record_use(database, tensors_by_digest, height)
            if membership_change:
                row = (height, msgspec.json.encode(membership_change))
                database.execute("INSERT INTO turnovers VALUES (?, ?)", row)
            scores = ((peer, score.quality, score.loss) for peer, score in best_scores.items())
            database.executemany("REPLACE INTO best_scores VALUES (?, ?, ?)", scores)

    def iter_blocks(self, after: int = 0) -> Iterator[FinalBlock]:
        """Yield the blocks above height `after`.

        It holds no lock between blocks, so that a slow reader cannot stall a running node.
        """
        query = "SELECT height, CAST(final AS BLOB) FROM blocks WHERE height > ? ORDER BY 1 LIMIT 1"
        while True:
            with open_transaction(self._path) as database:
                row = database.execute(query, (after,)).fetchone()
            if row is None:
                return
            after = row[0]
            yield decode_record(row[1], FinalBlock)

    def read_membership_change(self, height: int) -> MembershipChange:
        """Return the change before the block at `height`; an empty one if none is stored."""
        query = "SELECT CAST(turnover AS BLOB) FROM turnovers WHERE height = ?"
        with open_transaction(self._path) as database:
            row = database.execute(query, (height,)).fetchone()
            return msgspec.json.decode(row[0], type=MembershipChange) if row else MembershipChange()

    def read_pruned_height(self) -> int:
        """Return the last height whose updates were deleted. The models after that block remain."""
        with open_transaction(self._path) as database:
            query = "SELECT coalesce(max(CAST(through AS INTEGER)), 0) FROM pruned"
            return int(database.execute(query).fetchone()[0])

    def prune_tensors(self, through: int, models: TensorsByDigest) -> None:
        """Delete the tensors last used up to height `through`, and keep that block's `models`."""
        for digest, model in models.items():
            write_tensors(self.get_tensor_path(digest), model)
        with open_transaction(self._path) as database:
            self._record_use(database, models, through + 1)
            database.execute("UPDATE pruned SET through = ?", (through,))
        with open_transaction(self._path) as database:
            database.execute("BEGIN IMMEDIATE")  # No block may name a file while it is deleted.
            query = "SELECT tensors FROM uses WHERE height <= ?"
            for (digest,) in database.execute(query, (through,)).fetchall():
                self.get_tensor_path(digest).unlink(missing_ok=True)
            database.execute("DELETE FROM uses WHERE height <= ?", (through,))

    def read_best_scores(self) -> dict[Address, Score]:
        """Return each peer's best score so far, by address."""
        with open_transaction(self._path) as database:
            rows = database.execute("SELECT peer, quality, loss FROM best_scores")
            return {peer: Score(quality, loss) for peer, quality, loss in rows}

    def load_tensors(self, digest: Digest, author: Address | None = None) -> Tensors:
        """Return the tensors with `digest`, or raise a protocol error that names `author`."""
        try:
            tensors = read_tensors(self.get_tensor_path(digest))
        except BadInput as error:
            raise MissingTensors(str(error), author) from error
        if tensors.digest != digest:
            raise MissingTensors(f"{self.get_tensor_path(digest)} has been changed", author)
        memory_map_tensors(self.get_tensor_path(digest), tensors)
        return tensors

    def load_block_tensors(self, final: FinalBlock) -> TensorsByDigest:
        """Return the tensors of the updates in `final`, by digest."""
        references = (
            (update.payload.tensors, update.sender) for update in final.block.body.updates
        )
        return {digest: self.load_tensors(digest, worker) for digest, worker in references}

    def get_tensor_path(self, digest: Digest) -> Path:
        """Return the path of the tensors with `digest`."""
        return get_tensor_path(self._tensor_directory, digest)

    def _record_use(
        self, database: sqlite3.Connection, digests: Iterable[Digest], height: int
    ) -> None:
        """Record that `height` uses `digests`, so that no file is pruned before its last use."""
        query = """INSERT INTO uses VALUES (?, ?)
            ON CONFLICT (tensors) DO UPDATE SET height = max(height, excluded.height)"""
        database.executemany(query, ((digest, height) for digest in digests))
