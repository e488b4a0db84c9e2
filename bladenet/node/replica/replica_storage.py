"""The state that a replica keeps across a crash. Each write is atomic, and durable on return."""

from collections.abc import Sequence
from typing import Protocol

from bladenet.consensus.ledger import TensorsByDigest
from bladenet.consensus.membership import MembershipChange
from bladenet.consensus.messages import AnyMessage, Block, Message
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Digest
from bladenet.roles.effects import TrainedModel


class ReplicaStorage(Protocol):
    """Final blocks, and a write-ahead log (WAL) of the latest attempt."""

    @property
    def signer_id(self) -> bytes:
        """Identifies this journal across restarts. A copy or a restored backup has another id."""

    def enter_attempt(self, height: int, attempt: int) -> bool:
        """Return whether the WAL is now at `height` and `attempt`.

        A later attempt than the WAL's clears it. An earlier one returns False.
        """

    def append_to_wal(self, message: AnyMessage, tensors: TensorsByDigest) -> None:
        """Append `message` and its `tensors` to the WAL, unless it is already there."""

    def read_wal(self) -> Sequence[AnyMessage]:
        """Return the messages in the WAL, in order."""

    def save_trained_model(self, trained: TrainedModel) -> None:
        """Store `trained` for the current attempt."""

    def load_trained_model(self) -> TrainedModel | None:
        """Return the trained model of the current attempt, if any."""

    def append_block(
        self, proposal: Message[Block], tensors: TensorsByDigest, change: MembershipChange
    ) -> None:
        """Store the final `proposal` with its `tensors` and the membership `change` after it."""

    def get_block(self, height: int) -> Message[Block] | None:
        """Return the final proposal at `height`, if it is stored."""

    def get_tensors(self, digest: Digest) -> Tensors | None:
        """Return the tensors with `digest` from a final block or the WAL, if they are stored."""

    def read_chunk(self, digest: Digest, offset: int, length: int) -> tuple[int, bytes]:
        """Return the encoded size of the tensors `digest`, and up to `length` bytes from `offset`.

        The size is 0 if they are not stored.
        """
