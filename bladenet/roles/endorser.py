"""Every member endorses a valid block, unless it omits a message or makes the model worse."""

from functools import lru_cache

from bladenet.consensus.messages import Block, Body, Endorsement, Verdict
from bladenet.consensus.voting import calculate_verdict, is_voting_complete
from bladenet.primitives.protocol_errors import WorseModel
from bladenet.primitives.types import Address
from bladenet.roles.attempt_context import AttemptContext, Phase, RoleCoroutine
from bladenet.roles.effects import EvaluateModel, MessageRejected, SendMessage


def endorse_block(context: AttemptContext, block: Block, vetoes: bool = True) -> RoleCoroutine:
    """Endorse `block` once it is due, or forward the messages that it omits to its proposer.

    With `vetoes`, reject a block whose model is clearly worse on local data than the best so far.
    """
    header, body = block.header, block.body
    yield from context.wait(context.due_share(body.proposer, body.skip_aggregation))
    # Until the votes have arrived, an omission cannot be detected.
    if not _has_all_votes(len(context.deal.validators), body):
        yield from context.wait(Phase.PROPOSE)
    # A new member's stake may still be pending.
    yield lambda: context.me in context.inbox.electorate.by_address
    member = context.inbox.electorate.by_address[context.me]
    if omitted := _forward_omitted_messages(context, body):
        yield from omitted
        return
    # A block that keeps the model is exempt, so that a veto cannot halt the network.
    if vetoes and header.model != context.model.digest and member.samples:
        [score] = yield from context.compute(
            [EvaluateModel(context.inbox.tensors_by_digest[header.model])]
        )
        verdict = calculate_verdict(
            context.best or score, score, context.rules.threshold_ppm, context.rules.veto_margin
        )
        if verdict != Verdict.YES:
            yield MessageRejected(WorseModel(verdict.name.lower().replace("_", " "), body.proposer))
            return
    yield context.send(Endorsement(header.compute_digest()), to=[body.proposer])


def _forward_omitted_messages(context: AttemptContext, body: Body) -> list[SendMessage]:
    """Return a send to the proposer for each message in the pool that `body` lacks."""
    pool, to = context.inbox, [body.proposer]
    workers, validators = _get_senders(body)
    updates = (
        pool.reveals[w] for w in sorted(pool.reveals.keys() - workers - pool.invalid_updates.keys())
    )
    return [
        *(SendMessage(update, to, pool.get_tensors(update)) for update in updates),
        *(SendMessage(pool.ballots[v], to) for v in sorted(pool.ballots.keys() - validators)),
    ]


@lru_cache(maxsize=2)  # Every endorser in a process calls these two with the same block.
def _get_senders(body: Body) -> tuple[set[Address], set[Address]]:
    return {update.sender for update in body.updates}, {ballot.sender for ballot in body.ballots}


@lru_cache(maxsize=2)
def _has_all_votes(validator_count: int, body: Body) -> bool:
    return is_voting_complete(validator_count, body.ballots, _get_senders(body)[0])
