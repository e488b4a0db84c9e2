import msgspec
import pytest

from bladenet.errors import BadInput
from bladenet.experiments.papers.registry import ChainChoice, ExperimentOptions
from bladenet.experiments.papers.results import write_result
from bladenet.experiments.papers.zhong_liu import revenue_fairness
from bladenet.experiments.papers.zhong_liu.detection_runs import (
    BUDGET_FRACTION,
    RULES,
    RevenueFairnessRun,
    run_revenue_fairness_cell,
)
from bladenet.experiments.sweeps.cell import load_cached_task
from bladenet.settings import parse_settings
from tests.support.scenes import TINY_SETTINGS, require_backbone, write_scene_dataset

SHORT_RUN_SETTINGS = {key: value for key, value in TINY_SETTINGS.items() if key != "task"} | {
    "steps": 2,
    "rounds": 5,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    require_backbone()
    return write_scene_dataset(tmp_path_factory.mktemp("scenes"), count=30)


@pytest.fixture(scope="module")
def federation(data):
    skewed = {"task": "detect", "data": data, "chain": "none", "images": {"partition": "quantity"}}
    cell = parse_settings(SHORT_RUN_SETTINGS | skewed)
    return msgspec.convert(
        run_revenue_fairness_cell(load_cached_task(cell), cell), RevenueFairnessRun
    )


def test_each_rule_pays_out_the_whole_budget_when_claims_exceed_it(federation):
    assert list(federation.payouts) == list(RULES)
    for payout in federation.payouts.values():
        claimed = sum(payee.claimed for payee in payout.parties)
        assert sum(payee.revenue for payee in payout.parties) == pytest.approx(
            BUDGET_FRACTION * claimed
        )
        assert payout.rounds_as_planned == SHORT_RUN_SETTINGS["rounds"]
        assert sum(payee.debts[-1] for payee in payout.parties) > 0


def test_pearson_check_fails_when_revenue_opposes_data_size(federation):
    def passes_check(payout):
        runs = {"quantity": {0: msgspec.structs.replace(federation, payouts={"capped": payout})}}
        return revenue_fairness._check_published_pearson(runs, "capped", "quantity").held

    payout = federation.payouts["capped"]
    for sign in (1, -1):
        paid = [
            msgspec.structs.replace(p, revenue=99 + sign * p.images, variety=1)
            for p in payout.parties
        ]
        assert passes_check(msgspec.structs.replace(payout, parties=paid)) == (sign > 0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({}, "--data"), ({"budget": 1}, "'budget'"), ({"images": {"partition": "even"}}, "partition")],
)
def test_revenue_fairness_experiment_rejects_unusable_settings(settings, cause, tmp_path):
    with pytest.raises(BadInput, match=cause):
        revenue_fairness.run_experiment(
            ExperimentOptions(output_directory=tmp_path, settings=settings)
        )


@pytest.mark.full
def test_full_revenue_fairness_experiment_runs_and_resumes(data, tmp_path):
    settings = {key: value for key, value in SHORT_RUN_SETTINGS.items() if key != "steps"} | {
        "data": data
    }
    options = ExperimentOptions(
        0, ChainChoice.NONE, 1, tmp_path, settings | {"processes": 1}, full=True
    )
    result = revenue_fairness.run_experiment(options)
    assert "rounds of 4 steps" in result.setup[1]  # Three passes over five images, in fours.
    assert all(check.held for check in result.checks[-2:])
    assert revenue_fairness.run_experiment(options).tables == result.tables
    write_result(result, {}, tmp_path)
