"""The events that a peer receives, and the effects that it asks its driver to perform."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from bladenet.consensus.ledger import TensorsByDigest
from bladenet.consensus.membership import MemberSet
from bladenet.consensus.messages import FinalBlock, Message, Payload
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest
from bladenet.roles.peer_state import PeerState


@dataclass(frozen=True)
class TrainModel:
    """Job: train `model` on local data, in a target time of `duration_ms`.

    Its result is a `TrainedModel`.
    """

    model: Tensors
    seed: int = field(repr=False)
    progress: float
    effort: float
    available_data_fraction: float
    duration_ms: int
    batch_transform: Callable[..., Any] | None = None  # As in `Lesson`.
    entropy: int | None = field(default=None, repr=False)  # As in `Lesson`.


@dataclass(frozen=True)
class TrainedModel:
    """The result of `TrainModel`: the model, and the digest of its training data."""

    model: Tensors
    data: Digest


@dataclass(frozen=True)
class EvaluateModel:
    """Job: compute the `Score` of `model` on the peer's local data."""

    model: Tensors


@dataclass(frozen=True)
class FindNonce:
    """Job: find the lowest nonce that solves `puzzle` at `difficulty`."""

    puzzle: Digest
    difficulty: int


Job = TrainModel | EvaluateModel | FindNonce


@dataclass(frozen=True)
class SendMessage:
    """Effect: send `message` and `tensors` to the peers in `to`.

    If `to` is None, the recipients are all members and no client. A member also validates its own
    messages.
    """

    message: Message[Payload]
    to: Collection[Address] | None = None
    tensors: TensorsByDigest = field(default_factory=dict)


@dataclass(frozen=True)
class ScheduleTimeout:
    """Effect: deliver `TimeoutElapsed` at `at_ms` after the attempt opened."""

    at_ms: float


@dataclass(frozen=True)
class SubmitFinalBlock:
    """Effect: submit the block `final` to the contract."""

    final: FinalBlock
    tensors: TensorsByDigest


@dataclass(frozen=True)
class MessageRejected:
    """Effect: report that a message was rejected with `error`."""

    error: ProtocolError


Effect = Job | SendMessage | ScheduleTimeout | SubmitFinalBlock | MessageRejected


@dataclass(frozen=True)
class MessageReceived:
    """Event: `message` arrived, with `tensors`."""

    message: Message[Payload]
    tensors: TensorsByDigest


@dataclass(frozen=True)
class AttemptOpened:
    """Event: the contract has opened `attempt` at the peer's next height.

    After a restart, `recovered` has the messages that the peer had already sent or endorsed in it.
    """

    attempt: int
    recovered: Sequence[MessageReceived] = ()


@dataclass(frozen=True)
class MemberSetChanged:
    """Event: members joined or left, and the contract now counts endorsements by `electorate`."""

    electorate: MemberSet


@dataclass(frozen=True)
class JobCompleted:
    """Event: `job` finished with `result`."""

    job: Job
    result: object


@dataclass(frozen=True)
class TimeoutElapsed:
    """Event: a timeout set by `ScheduleTimeout` has elapsed."""


@dataclass(frozen=True)
class BlockFinalised:
    """Event: a block is final, and `state` is the result of applying it to the peer's state."""

    state: PeerState


Event = (
    AttemptOpened
    | MemberSetChanged
    | MessageReceived
    | JobCompleted
    | TimeoutElapsed
    | BlockFinalised
)
