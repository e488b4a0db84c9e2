from bladenet.bootstrap.quote import calculate_quote
from bladenet.settings import parse_settings
from tests.support.toy import ToyTask


def quote_members(**settings):
    return calculate_quote(parse_settings({"processes": 1, **settings}), ToyTask([200] * 5))[
        "members"
    ]


def test_model_fair_client_stakes_nothing():
    quoted = quote_members(incentive="model-fair", contribution="size")
    assert [member["stake_wei"] for member in quoted] == ["0", "0", *3 * [str(10**18)]]


def test_pay_that_only_the_run_can_measure_has_an_upper_bound():
    for member in quote_members(reward="0.02", worker_fee="0.001"):
        assert member["pay_per_update_wei"] is None
        assert int(member["most_pay_wei"]) == member["expected_updates"] * 21 * 10**15 > 0
