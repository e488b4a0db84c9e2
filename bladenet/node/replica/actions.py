"""The actions and contract calls that a replica asks its driver to perform, and their retries."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from bladenet.consensus.messages import FinalBlock, Message, Payload
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.roles.effects import Job, MessageRejected
from bladenet.roles.peer_state import PeerState

MAX_BACKOFF_TICKS = 16


@dataclass(frozen=True)
class SendFrame:
    """Action: send `frame` over the link to `peer`. It may be lost."""

    peer: Address
    frame: bytes


@dataclass(frozen=True)
class SendProbe:
    """Call `answer_probe` of `member` outside any link, and pass the reply to `check_probe_reply`.

    `member` may be this node's own address, whose endpoint another process may have announced.
    """

    member: Address
    challenge: bytes


@dataclass(frozen=True, eq=False)
class RefreshBestScore:
    """Job: reload local data and return the best `Score` so far on them, or None without data."""

    model: Tensors


@dataclass(frozen=True)
class BlockApplied:
    """Action: report that a final block was verified and stored, and led to `state`."""

    state: PeerState


ReplicaJob = Job | RefreshBestScore
Action = SendFrame | SendProbe | ReplicaJob | BlockApplied | MessageRejected


@dataclass(frozen=True)
class Announce:
    """Contract call: publish this node's `contact`.

    `sequence` counts earlier announcements, so that one can be repeated.
    """

    contact: bytes
    sequence: int = 0


@dataclass(frozen=True)
class Stake:
    """Contract call: join with a stake of `wei`."""

    wei: int


@dataclass(frozen=True)
class Submit:
    """Contract call: finalise the block `final`."""

    final: FinalBlock


@dataclass(frozen=True)
class Advance:
    """Contract call: end `attempt` at `height`, and open the next."""

    height: int
    attempt: int


@dataclass(frozen=True)
class Slash:
    """Contract call: slash the sender of the conflicting messages `first` and `second`."""

    first: Message[Payload]
    second: Message[Payload]


@dataclass(frozen=True)
class Close:
    """Contract call: close the federation."""


# A call to the contract. It stays due until confirmed events show that someone has made it.
PendingContractCall = Announce | Stake | Submit | Advance | Slash | Close


class CallScheduler:
    """Tracks the attempt count and the next retry time of each pending call."""

    def __init__(self, tick_seconds: float) -> None:
        self._tick_seconds = tick_seconds
        self._attempts: dict[PendingContractCall, tuple[int, float]] = {}

    def select_call(
        self, pending_calls: Iterable[PendingContractCall], now: float
    ) -> PendingContractCall | None:
        """Return the first of `pending_calls` that is not backing off; forget other calls."""
        self._attempts = {call: self._attempts.get(call, (0, -math.inf)) for call in pending_calls}
        return next((call for call, (_, at) in self._attempts.items() if now >= at), None)

    def record_attempt(self, call: PendingContractCall, now: float) -> None:
        """Record an attempt at `call`, and double its backoff up to `MAX_BACKOFF_TICKS`."""
        count = self._attempts[call][0] + 1
        self._attempts[call] = (count, now + self._tick_seconds * min(2**count, MAX_BACKOFF_TICKS))
