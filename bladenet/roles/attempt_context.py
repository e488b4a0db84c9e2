"""One peer's state in one attempt, and the primitives from which roles are written.

A role is a generator. It yields an effect to request it, or a condition to wait for it.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from bladenet.consensus.ledger import TensorsByDigest
from bladenet.consensus.messages import Payload, sign_message
from bladenet.consensus.voting import Score
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address
from bladenet.roles.effects import Effect, Job, ScheduleTimeout, SendMessage
from bladenet.roles.message_pool import MessagePool
from bladenet.roles.peer_state import PeerState

Condition = Callable[[], bool]
type RoleSteps[Result] = Generator[Effect | Condition, None, Result]
RoleCoroutine = RoleSteps[None]


class Phase(float, Enum):
    """The fraction of an attempt after which a peer stops waiting, by its local clock."""

    COMMIT = 0.5
    REVEAL = 0.55
    VOTE = 0.6
    PROPOSE = 0.7
    SKIP_AGGREGATION = 0.85


# The fraction of an attempt, after PROPOSE or SKIP_AGGREGATION, in which fallback miners propose.
FALLBACK_WINDOW_FRACTION = 0.1


@dataclass(frozen=True)
class WorkerPolicy:
    """A worker's effort, training duration and data lag. With zero `effort` it does not train.

    With `lag_rounds` it replays its data that many rounds behind; without, it has all of them.
    """

    effort: float = 1.0
    duration_ms: int = 1000
    lag_rounds: int | None = None


class AttemptContext:
    """One peer's key, state, role assignment and message pool in one attempt."""

    def __init__(
        self,
        key: SigningKey,
        policy: WorkerPolicy,
        state: PeerState,
        best: Score | None,
        attempt: int,
    ) -> None:
        ledger, model = state.ledger, state.model
        self.key, self.plan, self.ledger, self.model, self.best = key, policy, ledger, model, best
        self.view, self.precedents = state, state.recent_updates
        self.me, self.genesis, self.rules = key.address, ledger.genesis, ledger.genesis.rules
        self.deal = ledger.get_assignment(attempt)
        self.inbox = MessagePool(state, self.deal)
        self.results: dict[Job, Any] = {}
        self.now_ms = 0.0
        self._duration_ms = 1000 * ledger.genesis.terms.calculate_attempt_seconds(attempt)

    def send(
        self,
        payload: Payload,
        to: Collection[Address] | None = None,
        tensors: TensorsByDigest | None = None,
    ) -> SendMessage:
        """Return the effect that sends `payload` and `tensors` to the peers in `to`.

        If the peer already sent a message of this kind in this attempt, that one is sent again,
        since equivocation is slashed.
        """
        message = self.inbox.get_message(self.me, payload.KIND) or sign_message(
            self.key, self.ledger.domain, self.deal.height, self.deal.attempt, payload
        )
        return SendMessage(message, to, tensors or {})

    def compute(self, jobs: Sequence[Job]) -> RoleSteps[list[Any]]:
        """Request those `jobs` that have no result yet, wait for them, and return all results."""
        missing = [job for job in dict.fromkeys(jobs) if job not in self.results]
        yield from missing
        for job in missing:
            yield lambda: job in self.results  # noqa: B023 (called only within this iteration)
        return [self.results[job] for job in jobs]

    def passed(self, share: float) -> bool:
        """Return whether the fraction `share` of the attempt has elapsed."""
        return self.now_ms >= share * self._duration_ms

    def wait(self, share: float, unless: Condition = lambda: False) -> RoleCoroutine:
        """Wait until the fraction `share` of the attempt has elapsed, or `unless` holds."""
        if not self.passed(share):
            yield ScheduleTimeout(share * self._duration_ms)
            yield lambda: self.passed(share) or unless()

    def stand_in_share(self, miner: Address, phase: Phase) -> float:
        """Return the fraction of the attempt at which `miner` takes over in `phase`.

        It does so if no earlier miner's block has become final.
        """
        miners = self.deal.miners
        return phase + FALLBACK_WINDOW_FRACTION * miners.index(miner) / len(miners)

    def due_share(self, miner: Address, hold: bool) -> float:
        """Return the fraction of the attempt from which a block by `miner` may be endorsed.

        `hold` is the block's `skip_aggregation` flag.
        """
        if hold:
            return self.stand_in_share(miner, Phase.SKIP_AGGREGATION)
        if self.rules.consensus == "pow" or miner == self.deal.miners[0]:
            return 0.0
        return self.stand_in_share(miner, Phase.PROPOSE)
