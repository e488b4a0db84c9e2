"""Converts a block's decisions and an epoch's scores into the claims that the contract prices."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from statistics import median_high, median_low

from msgspec.structs import replace

from bladenet.consensus.genesis import ConsensusRules, ContributionMeasure, Genesis
from bladenet.consensus.membership import Member, MemberSet
from bladenet.consensus.messages import Body
from bladenet.consensus.reputation import WorkerReputation
from bladenet.consensus.voting import UpdateDecision, UpdateStatus
from bladenet.incentives import contribution
from bladenet.incentives.parameters import PPM, Claim, WorkKind
from bladenet.primitives.types import Address


def is_epoch_end(genesis: Genesis, height: int) -> bool:
    """Return whether `height` is the last block of an epoch or of the run."""
    return height % genesis.epoch.rounds == 0 or height == genesis.terms.rounds


def calculate_claims(
    genesis: Genesis,
    member_set: MemberSet,
    height: int,
    body: Body,
    decisions: Sequence[UpdateDecision],
    reputations: Mapping[Address, WorkerReputation],
) -> tuple[Claim, ...]:
    """Return the claims of the block at `height`, one per member, past members included.

    The contract needs every account with a debt listed, and only it knows which those are.
    `reputations` already include this block's `decisions`.
    """
    claims = {
        address: Claim(address)
        for address in reputations
        if address not in member_set.client_addresses
    }
    for ballot in body.ballots:
        if ballot.payload.votes:
            claims[ballot.sender] = Claim(ballot.sender, WorkKind.BALLOT)
    claims[body.proposer] = Claim(body.proposer, WorkKind.PROPOSAL)
    for decision in decisions:
        if decision.fate is UpdateStatus.AGGREGATED and decision.worker in claims:
            claims[decision.worker] = Claim(
                decision.worker,
                WorkKind.UPDATE,
                accuracy_ppm=median_low(vote.quality_ppm for vote in decision.votes.values()),
                freshness_ppm=PPM // (1 + height - reputations[decision.worker].newest_data_round),
                elapsed_ms=median_high(vote.elapsed_ms for vote in decision.votes.values()),
            )
    if is_epoch_end(genesis, height):
        active_reputations = {address: reputations[address] for address in member_set.by_address}
        for address, share in zip(
            active_reputations,
            _calculate_pool_shares(genesis, member_set, height, active_reputations),
            strict=True,
        ):
            claims[address] = replace(claims[address], share_ppm=contribution.to_ppm(share))
    return tuple(claims.values())


def calculate_admission_shares(
    measure: ContributionMeasure, members: Sequence[Member], samples: Sequence[int]
) -> list[Fraction]:
    """Return the shares of `members` under `measure` that are known before the first round.

    A measure that needs training results falls back to the sample counts in `samples`.
    """
    classes = [member.classes for member in members]
    match measure:
        case "variety":
            return contribution.calculate_proportional_shares(classes)
        case "blend":
            return contribution.calculate_blended_shares(samples, classes)
        case "standalone" | "gant":
            return contribution.calculate_proportional_shares(
                [member.assessed_ppm for member in members]
            )
    return contribution.calculate_proportional_shares(samples)


def calculate_contribution_shares(
    rules: ConsensusRules,
    member_set: MemberSet,
    owners: Sequence[Member],
    reputations: Mapping[Address, WorkerReputation],
) -> list[Fraction]:
    """Return each owner's fraction of the total contribution of `owners` so far."""
    owner_reputations = [reputations[owner.address] for owner in owners]
    match rules.measure:
        case "influence":
            return contribution.calculate_proportional_shares(
                [reputation.calculate_influence(rules) for reputation in owner_reputations]
            )
        case "dynamic":
            qualities = (reputation.smoothed_quality_ppm or 0 for reputation in owner_reputations)
            return contribution.calculate_dynamic_shares(
                [Fraction(quality, PPM) for quality in qualities]
            )
    samples = [member_set.capped_sample_counts[owner.address] for owner in owners]
    return calculate_admission_shares(rules.measure, owners, samples)


def _calculate_pool_shares(
    genesis: Genesis,
    member_set: MemberSet,
    height: int,
    reputations: Mapping[Address, WorkerReputation],
) -> list[Fraction]:
    """Return each member's fraction of the epoch's pool. The unearned rest stays in escrow."""
    epoch_work = [reputation.work for reputation in reputations.values()]
    if genesis.rules.measure == "influence":
        payable = [
            reputation.calculate_payable_influence(genesis.rules)
            for reputation in reputations.values()
        ]
        # Only a federation that has grown can earn more than the founders' pool.
        pool = max(genesis.rules.full_reward_gain * genesis.epoch.updates, sum(payable))
        return [Fraction(influence, pool) for influence in payable]
    shares = calculate_contribution_shares(
        genesis.rules, member_set, member_set.members, reputations
    )
    elapsed = Fraction((height - 1) % genesis.epoch.rounds + 1, genesis.epoch.rounds)
    return [
        share * elapsed * Fraction(work.aggregated, work.assigned or 1)
        for share, work in zip(shares, epoch_work, strict=True)
    ]
