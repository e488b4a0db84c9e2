"""A miner proposes a block of the messages it received, and collects a majority's endorsements."""

from msgspec.structs import replace

from bladenet.consensus.ledger import build_block
from bladenet.consensus.messages import Body
from bladenet.consensus.proof_of_work import compute_puzzle
from bladenet.consensus.voting import is_voting_complete
from bladenet.roles.attempt_context import AttemptContext, Phase, RoleCoroutine
from bladenet.roles.effects import FindNonce, SubmitFinalBlock


def run_miner(context: AttemptContext) -> RoleCoroutine:
    """Propose blocks until a majority endorses one, and submit it.

    Propose again when a missing message arrives, and with `skip_aggregation` when time runs out.
    """
    pool, skip_deadline = context.inbox, context.due_share(context.me, hold=True)
    yield from context.wait(Phase.PROPOSE, unless=lambda: _has_all_votes(context))
    yield from context.wait(context.due_share(context.me, hold=False))
    while (final := pool.find_final_block()) is None:
        size, skip_aggregation = pool.count_block_messages(), context.passed(skip_deadline)
        yield from propose_block(context, pool.build_body(context.me, skip_aggregation))

        def is_outdated(size: int = size) -> bool:
            return pool.count_block_messages() > size or pool.find_final_block() is not None

        if skip_aggregation:
            yield is_outdated
        else:
            yield from context.wait(skip_deadline, unless=is_outdated)
    yield SubmitFinalBlock(final, pool.get_tensors(*final.block.body.updates))


def propose_block(context: AttemptContext, body: Body) -> RoleCoroutine:
    """Build a block from `body` and send it, after finding a nonce under proof of work."""
    pool, attempt = context.inbox, context.deal.attempt
    if context.rules.consensus == "pow":
        search = FindNonce(
            compute_puzzle(context.ledger.head, attempt, body), context.rules.difficulty
        )
        body = replace(body, nonce=(yield from context.compute([search]))[0])
        proposers = {proposal.sender for proposal in pool.proposals.values()}
        if proposers and context.me not in proposers:  # Another miner won the race.
            yield from context.wait(context.stand_in_share(context.me, Phase.PROPOSE))
    block = build_block(
        context.ledger, attempt, body, context.view.model_state, pool.tensors_by_digest
    )
    yield context.send(block, tensors=pool.get_tensors(*body.updates))


def _has_all_votes(context: AttemptContext) -> bool:
    return is_voting_complete(
        len(context.deal.validators), context.inbox.ballots.values(), context.inbox.reveals
    )
