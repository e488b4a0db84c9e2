import pytest

from bladenet.bootstrap.pricing import PayoutEstimate, Pricing
from bladenet.bootstrap.quote import calculate_quote
from bladenet.errors import BadInput
from bladenet.incentives.parameters import Admission, PayoutRule
from bladenet.incentives.payout_rules import PAYOUT_RULES, PayoutRuleSpec
from bladenet.roles.attempt_context import WorkerPolicy
from bladenet.settings import Settings, parse_settings
from tests.support.toy import ToyTask

FLAT_FEE = 7


def price_flat_fee(request):
    estimates = [
        PayoutEstimate(Admission(member.address), WorkerPolicy(), "flat fee", FLAT_FEE)
        for member in request.members
    ]
    return Pricing(estimates, max_update_cost=FLAT_FEE, worker_fee=FLAT_FEE)


@pytest.mark.parametrize("name", PAYOUT_RULES)
def test_every_payout_rule_is_a_valid_setting_and_prices_every_member(name):
    settings = parse_settings({"processes": 1, "incentive": name, "contribution": "size"})
    quote = calculate_quote(settings, ToyTask([200] * 5))
    assert [member["pay_per_update_wei"].isdigit() for member in quote["members"]] == [True] * 5


def test_a_table_entry_is_enough_to_price_a_new_payout_rule(monkeypatch):
    rule = PayoutRuleSpec(f"{__name__}:price_flat_fee", PayoutRule.FLI, None)
    monkeypatch.setitem(PAYOUT_RULES, "flat", rule)
    # Settings reads the valid names on import, so the new one must skip validation.
    settings = Settings(processes=1).model_copy(update={"incentive": "flat"})
    quote = calculate_quote(settings, ToyTask([200] * 5))
    assert quote["terms"]["worker_fee_wei"] == str(FLAT_FEE)


def test_the_error_for_an_unknown_payout_rule_lists_the_table():
    with pytest.raises(BadInput, match="incentive = flat") as caught:
        parse_settings({"incentive": "flat"})
    assert all(f"'{name}'" in str(caught.value) for name in PAYOUT_RULES)
