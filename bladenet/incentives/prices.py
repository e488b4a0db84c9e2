"""Prices claims under the federation's parameters, to the wei as contracts/Prices.sol does."""

from collections.abc import Sequence

from bladenet.incentives.parameters import (
    PPM,
    Admission,
    Claim,
    FederationParameters,
    PayoutRule,
    WorkKind,
)

_MS_PER_SECOND = 1000


def calculate_reward(terms: FederationParameters, claim: Claim) -> int:
    """Return the part of the pool that `claim` earns for contribution, in any role."""
    return terms.pool * claim.share_ppm // PPM


def calculate_cost(terms: FederationParameters, claim: Claim, admission: Admission) -> int:
    """Return the reward plus the fee for `claim`, at the prices in `admission`."""
    return calculate_reward(terms, claim) + _calculate_fee(terms, claim, admission)


class PriceList:
    """The parameters, each member's admission, and the cap on a block's total cost."""

    def __init__(self, terms: FederationParameters, founders: Sequence[Admission]) -> None:
        self.terms = terms
        self.admissions = {admission.member: admission for admission in founders}
        # Fixed here, so that a majority cannot run up debts through members it admits later.
        self.claim_cap = max(
            terms.round_cap,
            terms.pool + sum(_calculate_max_fee(terms, admission) for admission in founders),
        )

    def calculate_costs(self, claims: Sequence[Claim]) -> list[int]:
        """Return the costs of one block's `claims`, scaled down to at most `claim_cap` in all."""
        costs = [
            calculate_cost(self.terms, claim, self.admissions[claim.payee]) for claim in claims
        ]
        total = sum(costs)
        return costs if total <= self.claim_cap else [c * self.claim_cap // total for c in costs]


def _calculate_max_fee(terms: FederationParameters, admission: Admission) -> int:
    perfect = Claim(admission.member, WorkKind.UPDATE, accuracy_ppm=PPM, freshness_ppm=PPM)
    return max(terms.validator_fee, terms.miner_fee, _calculate_fee(terms, perfect, admission))


def _calculate_fee(terms: FederationParameters, claim: Claim, admission: Admission) -> int:
    match claim.work, terms.rule:
        case WorkKind.BALLOT, _:
            return terms.validator_fee
        case WorkKind.PROPOSAL, _:
            return terms.miner_fee
        case WorkKind.UPDATE, PayoutRule.FLI:
            return terms.worker_fee
        case WorkKind.UPDATE, PayoutRule.CROWD:
            return terms.worker_fee + _calculate_crowd_pay(terms, claim)
        case WorkKind.UPDATE, PayoutRule.COMPUTE:
            return terms.worker_fee + _calculate_compute_pay(terms, claim, admission)
    return 0


def _calculate_crowd_pay(terms: FederationParameters, claim: Claim) -> int:
    """iFedCrowd: r1 * accuracy / time + r2 * freshness."""
    elapsed_ms = max(claim.elapsed_ms, terms.min_work_ms)
    accuracy, freshness = min(claim.accuracy_ppm, PPM), min(claim.freshness_ppm, PPM)
    return (
        terms.accuracy_rate * accuracy * _MS_PER_SECOND // (PPM * elapsed_ms)
        + terms.freshness_rate * freshness // PPM
    )


def _calculate_compute_pay(terms: FederationParameters, claim: Claim, admission: Admission) -> int:
    """GANT: the member's price for each second saved, up to its budget."""
    saved_ms = max(terms.max_work_ms - claim.elapsed_ms, 0)
    return min(admission.price_per_second * saved_ms // _MS_PER_SECOND, admission.turn_budget)
