"""Derives the contract parameters, and each worker's best response, from the settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pkgutil import resolve_name

from bladenet.bootstrap.aggregators import select_client_indices
from bladenet.bootstrap.pricing import PayoutEstimate, Pricing, PricingRequest
from bladenet.consensus.membership import Member, RoleCounts
from bladenet.errors import BadInput
from bladenet.incentives.contract_model import ContractModel, ContractRevertError
from bladenet.incentives.parameters import FederationParameters
from bladenet.settings import Settings, to_wei

# FLI's weight on contribution, in rounds' claims. It is small because claims already reward
# contribution: at 1 it would count twice, and revenue would stray from cost plus contribution.
OMEGA = Fraction(1, 10)
DEFAULT_ROUND_SECONDS = 120
WORK_TIME_MULTIPLIER = 4  # Round length per work time; commitments close halfway through.
CONFIRMATION_TIME_MULTIPLIER = 3  # Extra round length per confirmation time, for the same reason.
STALL_SECONDS = 7 * 86400  # Beyond the pause and the first attempt.
UNBOND_SECONDS = 86400


@dataclass(frozen=True)
class PayoutPlan:
    """Contract parameters with the expected payouts.

    `budget` is the first buyer's deposit, and `estimates` are in the order of the members.
    """

    parameters: FederationParameters
    budget: int
    max_round_cost: int
    estimates: Sequence[PayoutEstimate]
    rates: dict[str, float]  # The equilibrium, in the game's own units.


def create_payout_plan(
    settings: Settings,
    role_counts: RoleCounts | None,
    members: Sequence[Member],
    confirmation_seconds: float = 0,
) -> PayoutPlan:
    """Return the payout plan of `members` under `settings.incentive`.

    Without `settings.budget`, the first buyer deposits the maximum cost of the run.
    """
    max_role_counts = role_counts or RoleCounts(len(members) - 2, len(members) - 2, 1)
    if clients := select_client_indices(settings, members):
        max_role_counts = RoleCounts(len(clients), len(members) - len(clients), 1)
    fees = max_role_counts.validators * to_wei(settings.validator_fee) + to_wei(settings.miner_fee)
    last_deposit_round = max((deposit.after_round for deposit in settings.deposits), default=0)
    if last_deposit_round > settings.rounds:
        raise BadInput(
            f"a deposit follows round {last_deposit_round}, and there are {settings.rounds} rounds"
        )
    later_deposits = sum(to_wei(deposit.ether) for deposit in settings.deposits)
    update_budget = math.inf
    if settings.budget is not None:
        budget_after_fees = max(
            (to_wei(settings.budget) + later_deposits) / settings.rounds - fees, 0
        )
        update_budget = budget_after_fees / max_role_counts.workers / to_wei(settings.game_unit)
    request = PricingRequest(settings, members, role_counts, clients, update_budget)
    pricing: Pricing = resolve_name(settings.payout_rule.pricing_function)(request)
    if not any(estimate.policy.effort for estimate in pricing.estimates):
        raise BadInput("no peer can be hired; raise the budget or compute.deadline_seconds")
    round_cost = fees + max_role_counts.workers * pricing.max_update_cost
    budget = to_wei(settings.budget) if settings.budget else max(round_cost * settings.rounds, 1)
    round_seconds = _calculate_round_seconds(settings, pricing, confirmation_seconds)
    even_cap = max((budget + later_deposits) // settings.rounds, 1)
    parameters = FederationParameters(
        rounds=settings.rounds,
        round_seconds=round_seconds,
        min_interval_seconds=settings.pause_seconds,
        stall_seconds=settings.pause_seconds + round_seconds + STALL_SECONDS,
        unbond_seconds=round_seconds + UNBOND_SECONDS,
        min_stake=to_wei(settings.stake),
        round_cap=to_wei(settings.round_cap) if settings.round_cap else even_cap,
        worker_fee=pricing.worker_fee,
        validator_fee=to_wei(settings.validator_fee),
        miner_fee=to_wei(settings.miner_fee),
        rule=settings.payout_rule.contract_rule,
        capped=settings.fli == "capped",
        omega=int(OMEGA * round_cost),
        pool=pricing.pool,
        accuracy_rate=pricing.accuracy_rate,
        freshness_rate=pricing.freshness_rate,
        min_work_ms=pricing.min_work_ms,
        max_work_ms=pricing.max_work_ms,
    )
    try:
        admissions = [
            estimate.admission
            for index, estimate in enumerate(pricing.estimates)
            if index not in clients
        ]
        ContractModel(parameters, admissions).fund(b"", budget + later_deposits)
    except ContractRevertError as error:
        raise BadInput(
            "the fees, rewards or deposits are more than the contract can hold "
            f"({error.name}; deposits of {budget + later_deposits} wei)"
        ) from error
    return PayoutPlan(parameters, budget, round_cost, pricing.estimates, pricing.rates)


def _calculate_round_seconds(
    settings: Settings, pricing: Pricing, confirmation_seconds: float
) -> int:
    """Return the round duration. Nodes see a round start `confirmation_seconds` late."""
    slowest_ms = max(estimate.policy.duration_ms for estimate in pricing.estimates)
    default_seconds = max(DEFAULT_ROUND_SECONDS, WORK_TIME_MULTIPLIER * slowest_ms // 1000)
    margin_seconds = math.ceil(CONFIRMATION_TIME_MULTIPLIER * confirmation_seconds)
    if (seconds := settings.round_seconds or default_seconds + margin_seconds) < margin_seconds:
        raise BadInput(
            f"this chain takes {confirmation_seconds:.0f} s for its confirmations, so a round "
            f"would be over before anyone had trained; set round_seconds to {margin_seconds} "
            "or more"
        )
    return seconds
