"""Whole FLI histories: the expected values that ship with the tests, and random ones."""

import json
from fractions import Fraction
from pathlib import Path

from bladenet.incentives import fli
from bladenet.incentives.parameters import PPM

VECTORS = json.loads((Path(__file__).parents[1] / "incentives" / "fli_vectors.json").read_text())


def parse_rounds(case):
    return [
        (int(r["budget_wei"]), [*map(int, r["cost_wei"])], r["contribution_ppm"])
        for r in case["rounds"]
    ]


def generate_history(rng):
    """Rounds of (budget, costs, shares) and omega, from single wei to the size limit."""
    payee_count, scale = rng.randint(1, 12), 2 ** rng.choice([2, 6, 20, 60, 112])
    rounds = []
    for _ in range(rng.randint(1, 8)):
        costs = [rng.choice([0, 1, 1, 1]) * rng.randrange(scale) for _ in range(payee_count)]
        shares = [
            rng.choice([0, 1, 1]) * rng.randrange(PPM // payee_count) for _ in range(payee_count)
        ]
        budget = sum(costs) * rng.choice([0, 3, 7, 9, 10, 20]) // 10 + rng.choice([0, 0, 1, scale])
        rounds.append((budget, costs, shares))
    return rounds, rng.choice([0, 1, 20]) * rng.randrange(scale)


def calculate_payouts(rounds, omega, capped):
    """Each round's payouts, from the Python code."""
    queues, history = [fli.Queues()] * len(rounds[0][1]), []
    for budget, costs, shares in rounds:
        history.append(
            fli.distribute_budget(
                [*map(fli.Payee, queues, costs, shares, strict=True)], budget, omega, capped=capped
            )
        )
        queues = [payout.queues for payout in history[-1]]
    return history


def make_worst_case_round(payee_count):
    """A budget, costs, shares and omega with which capped FLI would take 25 passes."""
    omega, slow = 10**24, range(25)
    shares = [240_000 * 3**k // 4**k for k in slow]
    # Debts per weight close in on a half, each just too high for the pass before.
    ratios = [Fraction(1, 2) - Fraction(1, 4 * 5**k) for k in slow]
    costs = [int(omega * s // PPM * r / (1 - r)) for s, r in zip(shares, ratios, strict=True)]
    quick, never = payee_count - len(slow) - 1, 2 * 10**6
    budget = sum(costs) + quick + never // 2
    return budget, [*costs, *[1] * quick, never], [*shares, *[1] * quick, 0], omega
