from dataclasses import replace

import pytest

from bladenet.experiments.papers.registry import ChainChoice, ExperimentOptions
from bladenet.experiments.papers.zhong_liu import fli_fairness, fli_market
from bladenet.experiments.papers.zhong_liu.fli_market import FliMarket
from bladenet.incentives import fli

IN_MEMORY = ExperimentOptions(chain=ChainChoice.NONE)
MARKET = FliMarket(
    costs=[40, 30, 20],
    shares_ppm=[500_000, 300_000, 200_000],
    pool=0,
    budget=50,
    omega=100,
    capped=True,
    rounds=3,
)


@pytest.fixture(autouse=True)
def reduced_trial_count(monkeypatch):
    monkeypatch.setattr(fli_fairness, "TRIAL_COUNT", 4)


def get_failed_claims(result):
    return {check.claim for check in result.checks if not check.held}


def format_pearson_claim(measure, variant):
    return f"Pearson reaches 0.999 in every draw ({measure} contribution, {variant})"


@pytest.mark.parametrize("chain", ChainChoice)
def test_settlement_backends_match_simulated_payouts(chain):
    ample = replace(MARKET, pool=100, budget=1000, rounds=1)
    markets = [MARKET, ample, replace(ample, capped=False)]
    expected = [[[23, 15, 10], [22, 16, 10], [22, 16, 11]], [[90, 60, 40]], [[482, 310, 206]]]
    assert fli_market.settle_markets(markets, chain) == expected
    assert [
        [[p.pay for p in paid] for paid in fli_market.simulate_payouts(m)] for m in markets
    ] == expected


def test_only_published_fli_misses_the_pearson_target():
    assert get_failed_claims(fli_fairness.run_experiment(IN_MEMORY)) == {
        format_pearson_claim("size", "published"),
        format_pearson_claim("unrelated", "published"),
    }


def test_default_fli_reaches_the_pearson_target_with_small_omega():
    table = fli_fairness.run_experiment(IN_MEMORY).tables["omega"]
    row = dict(zip(table.columns, next(row for row in table.rows if row[0] == "0.1"), strict=True))
    assert min(row["default quantity"], row["default mixed"]) >= 0.999
    assert max(row["published quantity"], row["published mixed"]) < 0.999


def test_experiment_detects_a_biased_payout_rule(monkeypatch):
    fair = fli.distribute_budget

    def allocate_with_bias(parties, *arguments, **options):
        first, *others = parties
        return fair([first._replace(cost=first.cost * 5 // 4), *others], *arguments, **options)

    monkeypatch.setattr(fli, "distribute_budget", allocate_with_bias)
    assert format_pearson_claim("blend", "default") in get_failed_claims(
        fli_fairness.run_experiment(IN_MEMORY)
    )


def test_experiment_detects_a_settlement_error_of_one_wei(monkeypatch):
    def settle_one_wei_short(markets, chain):
        credited = fli_market.settle_markets(markets, chain)
        credited[-1][-1][-1] -= 1
        return credited

    monkeypatch.setattr(fli_fairness, "settle_markets", settle_one_wei_short)
    assert "The contract in memory pays the same, to the wei" in get_failed_claims(
        fli_fairness.run_experiment(IN_MEMORY)
    )
