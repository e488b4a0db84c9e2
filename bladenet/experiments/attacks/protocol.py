"""Protocol attacks: these peers also vote, propose and endorse in the coalition's favour."""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from bladenet.consensus.messages import (
    MAX_GAIN,
    Ballot,
    Block,
    Commitment,
    Endorsement,
    Verdict,
    Vote,
)
from bladenet.experiments.attacks.base import Attack, Coalition
from bladenet.experiments.attacks.poisoning import LabelFlip
from bladenet.incentives.parameters import PPM
from bladenet.roles import miner
from bladenet.roles.attempt_context import AttemptContext, Phase, RoleCoroutine
from bladenet.roles.effects import SendMessage
from bladenet.roles.peer import RoleHandlers

RoleHandler = Callable[[AttemptContext], RoleCoroutine]


class GainInflator(Attack):
    """Submits honest updates, and reports the extreme gain that favours the coalition."""

    def conduct(self, honest: RoleHandlers, coalition: Coalition) -> RoleHandlers:
        """Replace the validator handler with one that biases the gains."""

        def bias_vote(vote: Vote) -> Vote:
            is_hostile = vote.worker in coalition.members
            return (
                _maximize_vote(vote)
                if is_hostile
                else msgspec.structs.replace(vote, gain=-MAX_GAIN)
            )

        return replace(
            super().conduct(honest, coalition), validate=_wrap_validator(honest, bias_vote)
        )


class Censor(Attack):
    """Submits honest updates, and excludes honest peers' from its votes and its blocks.

    It endorses only the coalition's blocks.
    """

    def conduct(self, honest: RoleHandlers, coalition: Coalition) -> RoleHandlers:
        """Replace the validator, miner and endorser handlers with censoring ones."""

        def filter_vote(vote: Vote) -> Vote | None:
            return vote if vote.worker in coalition.members else None

        handlers = _add_censorship(super().conduct(honest, coalition), coalition)
        return replace(handlers, validate=_wrap_validator(honest, filter_vote))


class Liar(LabelFlip):
    """Flips labels, votes for the coalition and against the rest, and censors blocks."""

    def conduct(self, honest: RoleHandlers, coalition: Coalition) -> RoleHandlers:
        """Replace the validator handler with a biased one, and censor as miner and endorser."""

        def bias_vote(vote: Vote) -> Vote:
            return (
                _maximize_vote(vote) if vote.worker in coalition.members else _minimize_vote(vote)
            )

        handlers = _add_censorship(super().conduct(honest, coalition), coalition)
        return replace(handlers, validate=_wrap_validator(honest, bias_vote))


class EquivocationAttack(LabelFlip):
    """Flips labels, sends conflicting messages to half of the peers, and endorses any block."""

    def conduct(self, honest: RoleHandlers, coalition: Coalition) -> RoleHandlers:
        """Make the worker and validator handlers equivocate, and skip the endorser's checks."""
        handlers = super().conduct(honest, coalition)
        work = _wrap_with_equivocation(handlers.work)
        validate = _wrap_with_equivocation(handlers.validate)
        return replace(handlers, work=work, validate=validate, endorse=_endorse_without_validation)


def _maximize_vote(vote: Vote) -> Vote:
    return msgspec.structs.replace(
        vote, verdict=Verdict.YES, gain=MAX_GAIN, quality_ppm=PPM, copied=False, scale_ppm=PPM
    )


def _minimize_vote(vote: Vote) -> Vote:
    return msgspec.structs.replace(vote, verdict=Verdict.RAISES_LOSS, gain=-MAX_GAIN, quality_ppm=0)


def _wrap_validator(honest: RoleHandlers, transform: Callable[[Vote], Vote | None]) -> RoleHandler:
    """Return the `honest` validator handler with `transform` applied to each vote."""

    def run_validator(turn: AttemptContext) -> RoleCoroutine:
        for step in honest.validate(turn):
            if isinstance(step, SendMessage) and isinstance(step.message.payload, Ballot):
                changed = map(transform, step.message.payload.votes)
                step = turn.send(Ballot(tuple(vote for vote in changed if vote)))
            yield step

    return run_validator


def _wrap_with_equivocation(role: RoleHandler) -> RoleHandler:
    def run_role(turn: AttemptContext) -> RoleCoroutine:
        for step in role(turn):
            if not (
                isinstance(step, SendMessage)
                and (conflicting_payload := _build_conflicting_payload(step))
            ):
                yield step
                continue
            receivers = list(step.to or turn.ledger.member_set.by_address)
            yield replace(step, to=receivers[::2])
            yield turn.send(conflicting_payload, to=receivers[1::2])

    return run_role


def _build_conflicting_payload(send: SendMessage) -> Ballot | Commitment | None:
    match send.message.payload:
        case Ballot(votes):
            inverted_votes = (
                _minimize_vote(v) if v.verdict == Verdict.YES else _maximize_vote(v) for v in votes
            )
            return Ballot(tuple(inverted_votes))
        case Commitment(digest):
            return Commitment(digest[::-1])
    return None


def _endorse_without_validation(turn: AttemptContext, block: Block) -> RoleCoroutine:
    yield turn.send(Endorsement(block.header.compute_digest()), to=[block.body.proposer])


def _add_censorship(handlers: RoleHandlers, coalition: Coalition) -> RoleHandlers:
    """Propose a block of only the coalition's updates first, and endorse only its blocks."""

    def run_miner(turn: AttemptContext) -> RoleCoroutine:
        message_pool = turn.inbox
        yield from turn.wait(
            Phase.PROPOSE, lambda: len(message_pool.ballots) == len(turn.deal.validators)
        )
        body = message_pool.build_body(turn.me, skip_aggregation=False)
        hostile_updates = tuple(
            update for update in body.updates if update.sender in coalition.members
        )
        yield from miner.propose_block(turn, msgspec.structs.replace(body, updates=hostile_updates))
        yield lambda: message_pool.find_final_block() is not None
        yield from miner.run_miner(turn)

    def endorse_block(turn: AttemptContext, block: Block) -> RoleCoroutine:
        if block.body.proposer in coalition.members:
            yield from _endorse_without_validation(turn, block)

    return replace(handlers, mine=run_miner, endorse=endorse_block)
