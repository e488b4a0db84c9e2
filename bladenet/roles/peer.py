"""A peer's state machine: it applies final blocks and runs the roles assigned to it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from bladenet.consensus.membership import MemberSet
from bladenet.consensus.messages import Block
from bladenet.consensus.voting import Score
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.signing import SigningKey
from bladenet.roles import endorser, miner, validator, worker
from bladenet.roles.attempt_context import AttemptContext, Condition, RoleCoroutine, WorkerPolicy
from bladenet.roles.effects import (
    AttemptOpened,
    BlockFinalised,
    Effect,
    EvaluateModel,
    Event,
    JobCompleted,
    MemberSetChanged,
    MessageReceived,
    MessageRejected,
)
from bladenet.roles.peer_state import PeerState


@dataclass(frozen=True)
class RoleHandlers:
    """The function that a peer runs for each role. Tests and attacks replace them."""

    work: Callable[[AttemptContext], RoleCoroutine] = worker.run_worker
    validate: Callable[[AttemptContext], RoleCoroutine] = validator.run_validator
    mine: Callable[[AttemptContext], RoleCoroutine] = miner.run_miner
    endorse: Callable[[AttemptContext, Block], RoleCoroutine] = endorser.endorse_block


class Peer:
    """Converts events into effects for one peer.

    `score` is that of the final model on local data, and `best` the score with the lowest loss so
    far.
    """

    def __init__(
        self,
        key: SigningKey,
        state: PeerState,
        policy: WorkerPolicy,
        handlers: RoleHandlers,
        best: Score | None = None,
    ) -> None:
        self.key, self.state, self.best = key, state, best
        self.score: Score | None = None
        self._policy, self.handlers = policy, handlers
        self.context: AttemptContext | None = None
        self._electorate: MemberSet | None = None
        self._waiting: list[tuple[RoleCoroutine, Condition | None]] = []

    def handle_event(self, event: Event, now_ms: float) -> list[Effect]:
        """Return the effects of `event`. `now_ms` is local time since the attempt opened."""
        return self.handle_events([event], now_ms)

    def handle_events(self, events: Iterable[Event], now_ms: float) -> list[Effect]:
        """Apply all `events`, then resume the roles once, and return the effects."""
        effects: list[Effect] = []
        for event in events:
            try:
                self._apply_event(event, now_ms)
            except ProtocolError as error:
                effects.append(MessageRejected(error))
        return effects + self._resume_roles(now_ms)

    def _apply_event(self, event: Event, now_ms: float) -> None:
        context = self.context
        match event:
            case MessageReceived(message, tensors) if context:
                is_new = context.inbox.add_message(message, tensors, now_ms)
                if is_new and isinstance(message.payload, Block):
                    self._waiting.append((self.handlers.endorse(context, message.payload), None))
            case JobCompleted(job, result) if context:
                context.results[job] = result
            case AttemptOpened(attempt, recovered):
                self._open_attempt(attempt)
                for received in recovered:
                    # A message that is now invalid must not block the others.
                    with suppress(ProtocolError):
                        self._apply_event(received, now_ms)
            case MemberSetChanged(electorate):
                self._electorate = electorate
                if context:
                    context.inbox.electorate = electorate
            case BlockFinalised(state):
                self._advance_state(state)

    def _open_attempt(self, attempt: int) -> None:
        self.context = context = AttemptContext(
            self.key, self._policy, self.state, self.best, attempt
        )
        context.inbox.electorate = self._electorate or self.state.ledger.member_set
        if self.score:
            context.results[EvaluateModel(self.state.model)] = self.score
        roles = (
            (context.deal.committees, self.handlers.work),
            (context.deal.validators, self.handlers.validate),
            (context.deal.miners, self.handlers.mine),
        )
        self._waiting = [
            (handler(context), None) for assigned, handler in roles if context.me in assigned
        ]

    def _advance_state(self, state: PeerState) -> None:
        if (model := state.model) != self.state.model:
            self.score = score = (
                self.context.results.get(EvaluateModel(model)) if self.context else None
            )
            if score and score.is_finite and (not self.best or score.loss < self.best.loss):
                self.best = score
        self.state, self.context, self._waiting = state, None, []

    def _resume_roles(self, now_ms: float) -> list[Effect]:
        """Run each role coroutine until it waits for a condition that does not hold yet."""
        if self.context:
            self.context.now_ms = now_ms
        effects: list[Effect] = []
        waiting, self._waiting = self._waiting, []
        for coroutine, condition in waiting:
            if condition and not condition():
                self._waiting.append((coroutine, condition))
                continue
            for step in coroutine:
                if not callable(step):
                    effects.append(step)
                elif not step():
                    self._waiting.append((coroutine, step))
                    break
        return effects
