import pytest
from msgspec.structs import replace

from bladenet.incentives.parameters import PPM, Admission, Claim, PayoutRule, WorkKind
from bladenet.incentives.prices import PriceList, calculate_cost
from scripts.support.federations import MILLI, TERMS

A, B, C, D = (bytes([n]) * 20 for n in range(1, 5))
ADMISSION = Admission(A, price_per_second=4 * MILLI, turn_budget=30 * MILLI)


def calculate_cost_in_milliether(rule, claim):
    return calculate_cost(replace(TERMS, rule=rule), claim, ADMISSION) / MILLI


@pytest.mark.parametrize("rule", PayoutRule)
@pytest.mark.parametrize(
    ("work", "fee"), [(WorkKind.NONE, 0), (WorkKind.BALLOT, 3), (WorkKind.PROPOSAL, 5), (9, 0)]
)
def test_non_update_work_earns_its_fee_and_its_share_of_the_pool(rule, work, fee):
    assert calculate_cost_in_milliether(rule, Claim(A, work, PPM // 4, PPM, PPM, 1)) == 25 + fee


def test_an_update_under_fli_earns_the_fee_and_its_share():
    assert (
        calculate_cost_in_milliether(
            PayoutRule.FLI, Claim(A, WorkKind.UPDATE, PPM // 4, PPM, PPM, 1)
        )
        == 25 + 2
    )


@pytest.mark.parametrize(
    ("accuracy", "freshness", "elapsed_ms", "earned"),
    [
        (800_000, 500_000, 2000, 2 + 20 * 0.8 / 2 + 7 * 0.5),
        (800_000, 0, 0, 2 + 20 * 0.8 / 0.5),  # No work counts as faster than half a second.
        (PPM + 5000, PPM + 5000, 1000, 2 + 20 + 7),
    ],
)
def test_crowd_rule_pays_for_accuracy_per_second_and_freshness(
    accuracy, freshness, elapsed_ms, earned
):
    assert (
        calculate_cost_in_milliether(
            PayoutRule.CROWD, Claim(A, WorkKind.UPDATE, 0, accuracy, freshness, elapsed_ms)
        )
        == earned
    )


@pytest.mark.parametrize(("elapsed_ms", "earned"), [(7500, 2 + 4 * 2.5), (0, 2 + 30), (10_001, 2)])
def test_compute_rule_pays_for_time_saved_up_to_the_budget(elapsed_ms, earned):
    assert (
        calculate_cost_in_milliether(
            PayoutRule.COMPUTE, Claim(A, WorkKind.UPDATE, elapsed_ms=elapsed_ms)
        )
        == earned
    )


def test_only_members_admitted_later_can_reach_the_claim_cap():
    terms = replace(TERMS, rule=PayoutRule.COMPUTE, round_cap=1, pool=0)
    prices = PriceList(terms, [ADMISSION, Admission(B), Admission(C)])
    claims = [Claim(A, WorkKind.UPDATE), Claim(B, WorkKind.PROPOSAL), Claim(C, WorkKind.PROPOSAL)]
    assert prices.calculate_costs(claims) == [32 * MILLI, 5 * MILLI, 5 * MILLI]
    prices.admissions[D] = Admission(D, 1000 * MILLI, 40 * MILLI)
    halved = prices.calculate_costs([*claims, Claim(D, WorkKind.UPDATE)])
    assert halved == [16 * MILLI, 5 * MILLI // 2, 5 * MILLI // 2, 21 * MILLI]
