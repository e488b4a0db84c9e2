"""Describes what a replica is waiting for, and from which peers."""

from collections.abc import Iterable
from dataclasses import dataclass

from bladenet.incentives.parameters import MIN_MEMBERS
from bladenet.node.replica.replica import Replica
from bladenet.primitives.types import Address
from bladenet.roles.attempt_context import AttemptContext, Phase


@dataclass(frozen=True)
class WaitReason:
    """What a replica waits for, and from which `peers`. If `is_idle`, the wait is not a stall."""

    description: str
    peers: tuple[Address, ...] = ()
    is_idle: bool = False  # No block is due, so the wait is never a stall.


def describe_membership_error(replica: Replica) -> str | None:
    """Return why the contract no longer counts `replica` as a member, or None if it still may."""
    if replica.address in replica.contract_state.slashed:
        return (
            f"0x{replica.address.hex()} was slashed: "
            "its key signed two commitments or ballots in one "
            "attempt, so it has lost its stake and its membership"
        )
    if replica.address in replica.contract_state.departed:
        return (
            f"0x{replica.address.hex()} is no longer a member: "
            "a majority removed it, or it resigned. "
            "`bladenet withdraw` takes out its earnings, and its stake once that is unbonded"
        )
    return None


def get_wait_reason(replica: Replica, now: float) -> WaitReason:
    """Return what `replica` is waiting for at `now`."""
    contract_state, block_sync = replica.contract_state, replica.block_sync
    height = replica.state.ledger.height + 1
    others = contract_state.admitted.keys() - {replica.address}
    if not contract_state.is_deployed or contract_state.height < height - 1:
        return WaitReason(f"the chain to confirm block {height - 1} of the federation")
    if replica.address in contract_state.departed:
        return WaitReason("nothing: this node is no longer a member", is_idle=True)
    if not contract_state.is_participant(replica.address):
        return _create_wait_reason("admission by a majority", others)
    if replica.key_guard.is_probing(now):
        return WaitReason("the check that no other process is using this node's key")
    if not replica.may_link:
        return WaitReason("the contract to take this node's announcement")
    if block_sync.error:
        return WaitReason(f"nothing: the contract took a wrong block {height} ({block_sync.error})")
    if block_sync.is_behind:
        return _create_wait_reason(
            f"the tensors of block {height}" if block_sync.proposal else f"block {height}", others
        )
    if contract_state.closed:
        return WaitReason("nothing: the federation has closed", is_idle=True)
    if contract_state.is_finished:
        return WaitReason("the contract to close")
    if replica.address in contract_state.admitted and replica.address not in contract_state.staked:
        return WaitReason("the contract to take this node's stake")
    if contract_state.pending_founders:
        return _create_wait_reason("stakes", contract_state.pending_founders)
    if len(contract_state.electorate.members) < MIN_MEMBERS:
        return WaitReason(f"an admission or the closing: rounds need {MIN_MEMBERS} members")
    if now < replica.opens_at:
        return WaitReason(f"round {height} to begin", is_idle=True)
    if replica.attempt:
        return _get_attempt_wait_reason(replica.attempt.context)
    if not replica.may_sign:
        return WaitReason(
            "the next attempt: another journal with this key may have signed in this one"
        )
    loading = replica.is_refreshing and now < replica.deadline
    return WaitReason("its own data to load" if loading else "the next attempt")


def _get_attempt_wait_reason(context: AttemptContext) -> WaitReason:
    pool, assignment = context.inbox, context.deal
    if context.me in context.ledger.member_set.client_addresses:
        return _create_wait_reason(f"block {assignment.height}", assignment.miners)
    if pool.find_final_block():
        return WaitReason(f"the contract to take block {assignment.height}")
    if pool.proposals:
        signed = max(pool.endorsements.values(), key=len)
        return _create_wait_reason(
            "endorsements", pool.electorate.by_address.keys() - signed.keys()
        )
    for description, phase, late in (
        ("commitments", Phase.COMMIT, assignment.committees.keys() - pool.commitments.keys()),
        ("updates", Phase.VOTE, pool.commitments.keys() - pool.reveals.keys()),
        ("ballots", Phase.PROPOSE, set(assignment.validators) - pool.ballots.keys()),
    ):
        if late and not context.passed(phase):
            return _create_wait_reason(description, late)
    return _create_wait_reason("a block", assignment.miners)


def _create_wait_reason(description: str, peers: Iterable[Address]) -> WaitReason:
    return WaitReason(description, tuple(sorted(peers)))
