"""Shares one round's budget by cost, contribution and time spent waiting.

This is Zhong & Liu's federated learning incentiviser in integers, and agrees with contracts/Fli.sol
to the wei.
"""

from collections.abc import Sequence
from typing import NamedTuple

from bladenet.incentives.parameters import PPM

# Bounds the gas; ordinary debts take a few. Each pass quarters the product of the unspent budget
# and the weights left, so contrived debts leave at most 2**-16 of all weights for a later round.
MAX_PASSES = 16


class Queues(NamedTuple):
    """The state that a payee carries from round to round. Amounts are in wei."""

    debt: int = 0  # Y: claimed and not yet paid.
    wait: int = 0  # Q: grows while a debt is unpaid.
    claimed: int = 0  # The sum of all costs so far.
    claim_count: int = 0  # The number of rounds with a cost.


class Payee(NamedTuple):
    """A payee's queues, with its cost and contribution share in this round."""

    queues: Queues
    cost: int = 0
    share_ppm: int = 0


class Payout(NamedTuple):
    """A payee's pay and weight in this round, and its queues afterwards."""

    pay: int
    weight: int
    queues: Queues


def distribute_budget(
    payees: Sequence[Payee], budget: int, omega: int, *, capped: bool
) -> list[Payout]:
    """Distribute `budget` among `payees`, with `omega` as the weight of contribution.

    With `capped`, pay stops at a payee's debt. Without it, the whole budget is spent.
    """
    accrued = [_accrue_cost(payee) for payee in payees]
    weights = [
        omega * payee.share_ppm // PPM + queues.debt + queues.wait
        for payee, queues in zip(payees, accrued, strict=True)
    ]
    if capped:
        pay = _split_up_to_debts(budget, weights, [queues.debt for queues in accrued])
    else:
        pay = _split_proportionally(budget, weights)
    return [
        Payout(amount, weight, _apply_payment(queues, amount))
        for amount, weight, queues in zip(pay, weights, accrued, strict=True)
    ]


def _accrue_cost(payee: Payee) -> Queues:
    debt, wait, claimed, claim_count = payee.queues
    mean_past_cost = claimed // claim_count if debt else 0
    cost = payee.cost
    return Queues(debt + cost, wait + mean_past_cost, claimed + cost, claim_count + (cost > 0))


def _apply_payment(queues: Queues, pay: int) -> Queues:
    debt, wait, claimed, claim_count = queues
    return Queues(max(debt - pay, 0), max(wait - pay, 0), claimed, claim_count)


def _split_proportionally(budget: int, weights: Sequence[int]) -> list[int]:
    total = sum(weights)
    return [budget * weight // total if weight else 0 for weight in weights]


def _split_up_to_debts(budget: int, weights: Sequence[int], debts: Sequence[int]) -> list[int]:
    """Pay in full each debt that its share covers, and redistribute the remaining `budget`."""
    unpaid_weights = [weight if debt else 0 for weight, debt in zip(weights, debts, strict=True)]
    for _ in range(MAX_PASSES):
        total = sum(unpaid_weights)
        covered = [i for i, w in enumerate(unpaid_weights) if w and budget * w >= debts[i] * total]
        if not covered:
            break
        for i in covered:
            budget -= debts[i]
            unpaid_weights[i] = 0
    shares = _split_proportionally(budget, unpaid_weights)
    return [
        min(shares[i], debts[i]) if weight else debts[i] for i, weight in enumerate(unpaid_weights)
    ]
