"""The messages that peers sign, and their MessagePack encoding."""

from enum import IntEnum
from typing import Annotated, ClassVar

import msgspec
from eth_hash.auto import keccak
from msgspec import Meta, Struct

from bladenet.consensus.header import Header
from bladenet.incentives.parameters import PPM
from bladenet.primitives.protocol_errors import MalformedMessage
from bladenet.primitives.signing import Domain, SigningKey, Statement, StatementKind
from bladenet.primitives.types import Address, Digest, Signature, Uint32

MAX_GAIN = 10 * PPM
MAX_MESSAGE_BYTES = 8 * 2**20  # Twice a block in which 128 validators each vote on 128 updates.


class Record(Struct, frozen=True, array_like=True, cache_hash=True, forbid_unknown_fields=True):
    """Base of the structs that are encoded as arrays.

    Unknown fields are forbidden: the decoder would skip them by recursion, to a depth that the
    sender chooses.
    """


class Payload(Record, frozen=True):
    """Base of the signed contents of messages. `KIND` is the kind in the signed statement."""

    KIND: ClassVar[StatementKind]

    def compute_content_digest(self) -> Digest:
        """Return the digest that the sender signs."""
        return hash_record(self)


class Message[P: Payload](Record, frozen=True):
    """A payload that `sender` signed for one height and attempt."""

    sender: Address
    height: Uint32
    attempt: Uint32
    payload: P
    signature: Signature

    def to_statement(self) -> Statement:
        """Return the statement that `signature` covers."""
        return Statement(
            self.payload.KIND, self.height, self.attempt, self.payload.compute_content_digest()
        )


class Commitment(Payload, frozen=True, tag="Commitment"):
    """Binds a worker to an update before it is revealed."""

    KIND = StatementKind.COMMITMENT
    update_hash: Digest


class CommitmentList(Payload, frozen=True, tag="Roster"):
    """A validator's final list of workers whose commitments it received and will vote on."""

    KIND = StatementKind.ROSTER
    workers: tuple[Address, ...]


class Update(Payload, frozen=True, tag="Update"):
    """A worker's revealed update.

    `data` is the digest of the training data, and `newest_data_round` the round of their newest
    row.
    """

    KIND = StatementKind.UPDATE
    tensors: Digest
    salt: Digest
    data: Digest
    newest_data_round: Uint32

    def to_commitment(self, worker: Address) -> Commitment:
        """Return the commitment, which includes `worker` so that a copy of it is useless."""
        return Commitment(keccak(worker + self.compute_content_digest()))


class Verdict(IntEnum):
    """A validator's approval of an update, or its reason for rejection."""

    YES = 0
    LOWERS_QUALITY = 1
    RAISES_LOSS = 2
    NON_FINITE = 3
    MISSHAPEN = 4
    REPLAYED = 5
    BROKEN_COMMITMENT = 6


class Vote(Record, frozen=True):
    """One validator's vote on one worker's update.

    `gain` is the decrease in loss, in millionths, from the update at the candidate weight. A
    `copied` update contains no work of its sender: it is nearly parallel to another worker's, or it
    leaves the model unchanged. `scale_ppm` is for strategies in which validators set an update's
    norm.
    """

    worker: Address
    tensors: Digest
    verdict: Verdict
    gain: Annotated[int, Meta(ge=-MAX_GAIN, le=MAX_GAIN)]
    quality_ppm: Annotated[int, Meta(ge=0, le=PPM)]
    elapsed_ms: Uint32
    copied: bool = False
    scale_ppm: Uint32 = PPM


class Ballot(Payload, frozen=True, tag="Ballot"):
    """All votes of one validator in one attempt, in order of worker address."""

    KIND = StatementKind.BALLOT
    votes: tuple[Vote, ...]


class ClientModelDigest(Record, frozen=True):
    """The digest of one client's model after the block."""

    client: Address
    model: Digest


class Body(Record, frozen=True):
    """The contents of a block, with each list in address order.

    A block with `skip_aggregation` leaves every model unchanged.
    """

    updates: tuple[Message[Update], ...]
    ballots: tuple[Message[Ballot], ...]
    skip_aggregation: bool
    proposer: Address
    nonce: Annotated[int, Meta(ge=0)] = 0
    client_model_digests: tuple[ClientModelDigest, ...] = ()


class Block(Payload, frozen=True, tag="Block"):
    """A miner's proposal for the next block."""

    KIND = StatementKind.PROPOSAL
    header: Header
    body: Body


class Endorsement(Payload, frozen=True, tag="Endorsement"):
    """A member's approval of the block header with digest `header`."""

    KIND = StatementKind.ENDORSEMENT
    header: Digest

    def compute_content_digest(self) -> Digest:
        """Return the header digest itself."""
        return self.header  # The contract checks this signature.


class FinalBlock(Record, frozen=True):
    """A proposal with a majority's `endorsements`, in order of signer address."""

    proposal: Message[Block]
    endorsements: tuple[Signature, ...]

    @property
    def block(self) -> Block:
        """The proposed block."""
        return self.proposal.payload


AnyMessage = Message[Commitment | CommitmentList | Update | Ballot | Block | Endorsement]


def sign_message[Said: Payload](
    key: SigningKey, domain: Domain, height: int, attempt: int, payload: Said
) -> Message[Said]:
    """Return `payload` as a message signed by `key` for `domain`, `height` and `attempt`."""
    statement = Statement(payload.KIND, height, attempt, payload.compute_content_digest())
    return Message(key.address, height, attempt, payload, key.sign(domain, statement))


def encode_record(record: Record) -> bytes:
    """Return the MessagePack encoding of `record`."""
    return msgspec.msgpack.encode(record)


def hash_record(record: Record) -> Digest:
    """Return the Keccak hash of the encoding of `record`."""
    return keccak(encode_record(record))


def decode_record[R: Record](raw: bytes, record_type: type[R]) -> R:
    """Decode `raw` as a `record_type`. Raise `MalformedMessage` if it is invalid or too long."""
    if len(raw) > MAX_MESSAGE_BYTES:
        raise MalformedMessage(f"{len(raw)} bytes, where the limit is {MAX_MESSAGE_BYTES}")
    try:
        return msgspec.msgpack.decode(raw, type=record_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise MalformedMessage(str(error)) from error
