"""The frames that two nodes exchange over their link. Either end may send any frame."""

from typing import Annotated

from msgspec import Meta

from bladenet.consensus.messages import (
    AnyMessage,
    Block,
    Message,
    Record,
    decode_record,
    encode_record,
)
from bladenet.primitives.signing import StatementKind
from bladenet.primitives.types import Digest, Uint32

CHUNK_BYTES = 2**18  # Small, because a vote may be queued behind a chunk on a slow link.
_CHUNK_HEADER_BYTES = 128
TAG_BYTES = 16
MAX_FRAME_BYTES = 2**21  # Fits a block of 1,024 members, with committees of up to 25.
CHALLENGE_BYTES = PROOF_BYTES = 32
# A member may sign each of these only once per attempt.
SINGLE_USE_KINDS = (
    StatementKind.COMMITMENT,
    StatementKind.ROSTER,
    StatementKind.UPDATE,
    StatementKind.BALLOT,
)

Size = Annotated[int, Meta(ge=0, lt=2**40)]


def calculate_max_message_bytes(member_count: int) -> int:
    """Return the size of the largest block: half of `member_count` each vote on the other half."""
    return 4096 + 512 * member_count + 25 * member_count**2


class _Frame(Record, frozen=True):
    pass


class GossipMessage(_Frame, frozen=True, tag="Say"):
    """Carries one signed message."""

    message: AnyMessage


class GossipSummary(_Frame, frozen=True, tag="Summary"):
    """The concatenated `tags` of the sender's messages. The receiver replies with the others."""

    height: Uint32
    attempt: Uint32
    tags: bytes


class BlockRequest(_Frame, frozen=True, tag="AskBlock"):
    """Requests the block at `height` whose header digest is `head`."""

    height: Uint32
    head: Digest


class BlockResponse(_Frame, frozen=True, tag="GiveBlock"):
    """Answers a `BlockRequest` with the `proposal`."""

    proposal: Message[Block]


class ChunkRequest(_Frame, frozen=True, tag="AskChunk"):
    """Requests the chunk at `offset` of the tensors with the digest `tensors`."""

    tensors: Digest
    offset: Size


class ChunkResponse(_Frame, frozen=True, tag="Chunk"):
    """A part of a safetensors file of `size` bytes. Size 0 means that the sender lacks it."""

    tensors: Digest
    offset: Size
    size: Size
    data: Annotated[bytes, Meta(max_length=CHUNK_BYTES)]


class KeyChallenge(_Frame, frozen=True, tag="KeyChallenge"):
    """Relays the `challenge` of a starting process that has the receiver's key."""

    challenge: Digest


class KeyProof(_Frame, frozen=True, tag="KeyProof"):
    """Answers a `KeyChallenge`. Only a holder of the sender's key can make or verify `proof`."""

    proof: Digest


class StatementsRequest(_Frame, frozen=True, tag="StatementsRequest"):
    """Asks for the sender's own statements at `height` and `attempt`."""

    height: Uint32
    attempt: Uint32


class StatementsResponse(_Frame, frozen=True, tag="StatementsResponse"):
    """The `messages` that the sender holds from the receiver, one of each single-use kind."""

    messages: Annotated[tuple[AnyMessage, ...], Meta(max_length=len(SINGLE_USE_KINDS))]


KeyFrame = KeyChallenge | KeyProof | StatementsRequest | StatementsResponse
Frame = (
    GossipMessage
    | GossipSummary
    | BlockRequest
    | BlockResponse
    | ChunkRequest
    | ChunkResponse
    | KeyFrame
)


class _Envelope(Record, frozen=True):
    frame: Frame


def encode_frame(frame: Frame) -> bytes:
    """Return the wire encoding of `frame`."""
    return encode_record(_Envelope(frame))


def decode_frame(raw: bytes) -> Frame:
    """Decode `raw` as a frame. Raise `MalformedMessage` if it is invalid."""
    return decode_record(raw, _Envelope).frame


def is_chunk(raw: bytes) -> bool:
    """Return whether `raw` is either a `ChunkResponse` or malformed, without decoding it."""
    return len(raw) <= CHUNK_BYTES + _CHUNK_HEADER_BYTES and raw.startswith(_CHUNK_START)


_CHUNK_START = b"".join(encode_frame(ChunkResponse(bytes(32), 0, 0, b"")).partition(b"Chunk")[:2])
