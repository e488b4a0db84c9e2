"""Estimates each side's pay and cost in a run, before any funds move."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from bladenet.bootstrap.federation_setup import FederationSetup, create_setup
from bladenet.bootstrap.pricing import PayoutEstimate
from bladenet.consensus.membership import Member
from bladenet.consensus.role_assignment import assign_roles
from bladenet.execution.selection import open_pool
from bladenet.models.task import Task
from bladenet.primitives.types import Address
from bladenet.settings import Settings, to_wei

FORECAST_ROUNDS = 500  # Roles are assigned for this many rounds; a longer run is extrapolated.


def calculate_quote(settings: Settings, task: Task) -> dict[str, Any]:
    """Return the expected pay and cost of running `task` under `settings`.

    Wei are decimal strings. None stands for an amount that depends on the run's scores.
    """
    with open_pool(task, settings.model_copy(update={"engine": "local"})) as pool:
        setup = create_setup(settings, task, pool.map_method)
    parameters, estimates = setup.payout_plan.parameters, setup.payout_plan.estimates
    update_counts, fees = _forecast_updates_and_fees(setup)
    escrow = setup.payout_plan.budget + sum(to_wei(deposit.ether) for deposit in settings.deposits)
    pay = _sum_amounts([estimate.pay for estimate in estimates], update_counts)
    gain = _sum_amounts([estimate.buyer_utility for estimate in estimates], update_counts)
    cost = None if pay is None else min(pay + sum(fees), escrow)
    if not parameters.capped:
        cost = min(parameters.round_cap * parameters.rounds, escrow)
    members = [setup.genesis.by_address[key.address] for key in setup.keys]
    parameter_names = (
        "worker_fee",
        "validator_fee",
        "miner_fee",
        "pool",
        "accuracy_rate",
        "freshness_rate",
    )
    return {
        "source": task.source,
        "incentive": settings.incentive,
        "rates": setup.payout_plan.rates,
        "terms": {
            f"{key}_wei": str(getattr(parameters, key)) for key in (*parameter_names, "round_cap")
        },
        "members": [*map(_summarize_member, members, estimates, update_counts, fees, strict=True)],
        "buyers": {
            "escrow_wei": str(escrow),
            "expected_claims_wei": _format_wei(None if pay is None else pay + sum(fees)),
            "expected_cost_wei": _format_wei(cost),
            "expected_utility_wei": _format_wei(None if gain is None else gain - sum(fees)),
            "most_claims_wei": str(setup.payout_plan.max_round_cost * parameters.rounds),
        },
    }


def _summarize_member(
    member: Member, estimate: PayoutEstimate, update_count: float, fees: int
) -> dict[str, Any]:
    return {
        "name": member.name,
        "response": estimate.response,
        "stake_wei": str(member.stake),
        "expected_updates": round(update_count, 2),
        "pay_per_update_wei": _format_wei(estimate.pay),
        "most_pay_per_update_wei": _format_wei(estimate.max_pay),
        "utility_per_update_wei": _format_wei(estimate.utility),
        "expected_pay_wei": _format_wei(_sum_amounts([estimate.pay], [update_count])),
        "most_pay_wei": _format_wei(_sum_amounts([estimate.max_pay], [update_count])),
        "expected_fees_wei": str(fees),
    }


def _forecast_updates_and_fees(setup: FederationSetup) -> tuple[list[float], list[int]]:
    """Return each peer's update count and fees, if every round succeeds at its first attempt."""
    genesis, parameters = setup.genesis, setup.genesis.terms
    simulated_rounds = min(parameters.rounds, FORECAST_ROUNDS)
    active_members = {
        estimate.admission.member
        for estimate in setup.payout_plan.estimates
        if estimate.policy.effort
    }
    update_counts, fees = Counter[Address](), Counter[Address]()
    for height in range(1, simulated_rounds + 1):
        assignment = assign_roles(genesis, genesis.member_set, height, 0, frozenset())
        workers = active_members.intersection(assignment.workers)
        update_counts.update(workers)
        voters = {validator for worker in workers for validator in assignment.committees[worker]}
        # Under proof of work, each assigned miner is equally likely to propose the block.
        proposers = assignment.miners if genesis.rules.consensus == "pow" else assignment.miners[:1]
        for peer in {*voters, *proposers}:
            ballot_fee = parameters.validator_fee * (peer in voters)
            # A block has one claim per member, so its proposer is not paid for a ballot too.
            fees[peer] += ballot_fee + (parameters.miner_fee - ballot_fee) // len(proposers) * (
                peer in proposers
            )
    peers = [key.address for key in setup.keys]
    return (
        [update_counts[peer] * parameters.rounds / simulated_rounds for peer in peers],
        [fees[peer] * parameters.rounds // simulated_rounds for peer in peers],
    )


def _sum_amounts(amounts: Sequence[int | None], update_counts: Sequence[float]) -> int | None:
    if None in amounts:
        return None
    return sum(
        round(Fraction(update_count) * (amount or 0))
        for amount, update_count in zip(amounts, update_counts, strict=True)
    )


def _format_wei(amount: int | None) -> str | None:
    return None if amount is None else str(amount)
