"""The three payout rules in whole runs."""

import pytest

from bladenet.audit.run import audit_run
from bladenet.storage.run_directory import RunDirectory
from tests.support.runs import run_toy_task
from tests.support.toy import ToyTask

ETHER = 10**18
UNIFORM_CROWD_COSTS = {"accuracy_cost": 3, "freshness_cost": 2, "seconds": 2}


def calculate_pay_per_update(summary):
    return [int(m["update_pay_wei"]) / (m["aggregated"] or 1) for m in summary["members"]]


def make_per_peer_values(first, others):
    return [first] + [others] * 9


@pytest.mark.parametrize("chain", ["ganache", "anvil"])
@pytest.mark.parametrize("incentive", ["fli", "crowd", "compute"])
def test_everyone_withdraws_and_the_contract_ends_empty(tmp_path, chain, incentive):
    run_toy_task(tmp_path, ToyTask([200] * 4), chain=chain, incentive=incentive, rounds=4)
    report = audit_run(RunDirectory(tmp_path))
    totals = report.totals
    assert report.findings == []
    assert (report.money.balance, totals.in_escrow, totals.unpaid_debt) == (0, 0, 0)
    assert totals.withdrawn == totals.credited + 4 * ETHER
    assert totals.credited + totals.refunded == totals.funded
    assert all(sum(earned.values()) for earned in report.earned.values())


@pytest.mark.parametrize("incentive", ["fli", "crowd", "compute"])
@pytest.mark.parametrize("roles", [None, "random"])
def test_the_default_budget_covers_every_claim(tmp_path, incentive, roles):
    run_toy_task(tmp_path, incentive=incentive, roles=roles, rounds=7, full_reward_gain=1e-6)
    assert audit_run(RunDirectory(tmp_path)).totals.unpaid_debt == 0


def test_debts_queue_on_a_small_budget_and_a_second_buyer_clears_them(tmp_path):
    ample = run_toy_task(tmp_path / "ample")
    run_toy_task(tmp_path / "short", budget="0.01")
    short = audit_run(RunDirectory(tmp_path / "short")).totals
    assert short.unpaid_debt > 0
    assert short.funded - 10 <= short.credited <= short.funded
    rescue = [{"buyer": "second", "ether": 2, "after_round": 5}]
    assert (
        run_toy_task(tmp_path / "rescued", budget="0.01", deposits=rescue)["members"]
        == ample["members"]
    )


def test_published_fli_spends_the_whole_budget(tmp_path):
    run_toy_task(tmp_path, fli="published", budget=60)
    assert audit_run(RunDirectory(tmp_path)).totals.refunded < 100


@pytest.mark.parametrize(
    ("crowd", "label_noise"),
    [
        ({"seconds": make_per_peer_values(3, 2)}, {}),
        ({"freshness_cost": make_per_peer_values(4, 2)}, {}),
        ({}, {0: 0.4}),
    ],
    ids=["slower", "staler", "less accurate"],
)
def test_under_crowd_a_worse_peer_earns_less(tmp_path, crowd, label_noise):
    task = ToyTask(label_noise=label_noise)
    summary = run_toy_task(
        tmp_path,
        task,
        incentive="crowd",
        crowd=UNIFORM_CROWD_COSTS | crowd,
        rounds=10,
        prune_below=-1,
        proving_gain=-1,
    )
    worse, *others = calculate_pay_per_update(summary)
    assert 0 < worse < min(others)


def test_under_compute_a_slower_peer_earns_less_and_one_past_the_deadline_is_not_hired(tmp_path):
    speeds = {"max_speed": [1.8, 0.9] + [5] * 8}
    summary = run_toy_task(tmp_path, incentive="compute", compute=speeds, rounds=10)
    slow, too_slow, *others = calculate_pay_per_update(summary)
    assert too_slow == 0 < slow < min(others)
    assert summary["updates"]["honest_rejected"] == 0
    # The equilibrium payment for the default node, at 0.001 ether a unit.
    assert others == pytest.approx([0.0106438566705 * ETHER] * 8, rel=1e-4)
