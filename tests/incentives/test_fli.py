import random

import pytest

from tests.chain.fli_histories import VECTORS, calculate_payouts, generate_history, parse_rounds


@pytest.mark.parametrize("variant", ["capped", "published"])
@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_payouts_match_reference_vectors(case, variant):
    rounds = parse_rounds(case)
    history = calculate_payouts(rounds, int(case["omega_wei"]), variant == "capped")
    actual = [
        {
            "weight": [str(p.weight) for p in paid],
            "pay": [str(p.pay) for p in paid],
            "kept": str(budget - sum(p.pay for p in paid)),
            "Y_after": [str(p.queues.debt) for p in paid],
            "Q_after": [str(p.queues.wait) for p in paid],
        }
        for (budget, _, _), paid in zip(rounds, history, strict=True)
    ]
    assert actual == case["expected_wei_per_round"][variant]


def test_capped_pay_plus_debt_equals_cost_and_only_rounding_is_withheld():
    for seed in range(500):
        rounds, omega = generate_history(random.Random(seed))
        unpaid = [0] * len(rounds[0][1])
        for (budget, costs, _), paid in zip(
            rounds, calculate_payouts(rounds, omega, True), strict=True
        ):
            unpaid = [u + c - p.pay for u, c, p in zip(unpaid, costs, paid, strict=True)]
            unspent = budget - sum(p.pay for p in paid)
            assert unpaid == [p.queues.debt for p in paid]
            assert unspent >= 0
            assert unspent < len(paid) or not any(unpaid)


@pytest.mark.parametrize("capped", [True, False])
def test_payouts_are_independent_of_payee_order(capped):
    for seed in range(100):
        rounds, omega = generate_history(random.Random(seed))
        mirrored = [(budget, costs[::-1], shares[::-1]) for budget, costs, shares in rounds]
        assert calculate_payouts(mirrored, omega, capped) == [
            p[::-1] for p in calculate_payouts(rounds, omega, capped)
        ]
