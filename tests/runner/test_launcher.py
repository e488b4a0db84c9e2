import json
import os

import psutil
import pytest

from bladenet.audit.run import audit_run
from bladenet.chain.contract_settlement import ContractSettlement
from bladenet.errors import BadInput, BladenetError
from bladenet.roles.peer import RoleHandlers
from bladenet.runner.observer import Observer
from bladenet.storage.block_store import BlockStore
from bladenet.storage.model_directory import read_weights
from bladenet.storage.run_directory import RunDirectory
from tests.support.federation import SILENT, make_scaling_worker
from tests.support.runs import ZEROED_TIMINGS, read_all_files, run_toy_task
from tests.support.toy import ToyTask


class SimulatedInterruptError(Exception):
    pass


def list_child_processes():
    return set(psutil.Process().children(recursive=True))


def are_equal_ignoring_timings(first, second):
    return first | ZEROED_TIMINGS == second | ZEROED_TIMINGS


def test_run_writes_its_summary_and_model(tmp_path):
    summary = run_toy_task(
        tmp_path / "run", hostile_handlers={0: RoleHandlers(make_scaling_worker(-30))}
    )
    assert json.loads((tmp_path / "run/summary.json").read_text()) == summary
    assert f"0x{read_weights(tmp_path / 'run/model').digest.hex()}" == summary["model_digest"]
    updates = summary["updates"]
    assert updates["honest"] + updates["hostile"] == 30
    assert (updates["honest_rejected"], updates["hostile_accepted"]) == (0, 0)
    assert int(summary["pay"]["honest_mean_wei"]) > int(summary["pay"]["hostile_mean_wei"]) == 0
    assert int(summary["members"][0]["fees_wei"]) > 0


def test_model_digest_depends_only_on_the_seed(tmp_path):
    variants = [{}, {"processes": 3}, {"consensus": "pow", "difficulty": 6}, {"seed": 1}]
    digests = [run_toy_task(tmp_path / str(i), **v)["model_digest"] for i, v in enumerate(variants)]
    assert digests[0] == digests[1] == digests[2] != digests[3]


@pytest.mark.parametrize(
    ("target", "method", "call", "after_it"),
    [
        (ContractSettlement, "deploy_contract", 1, False),
        (BlockStore, "append_block", 3, True),
        (ContractSettlement, "finalise_block", 3, True),
        (ContractSettlement, "fund_up_to", 1, True),
        (ContractSettlement, "close", 1, True),
    ],
)
def test_resuming_from_any_step_pays_each_round_once(
    tmp_path, monkeypatch, target, method, call, after_it
):
    settings = {
        "rounds": 4,
        "budget": "0.01",
        "deposits": [{"buyer": "b", "ether": "0.3", "after_round": 2}],
    }
    task, real, calls = ToyTask([200] * 4), getattr(target, method), []

    def call_and_interrupt(*arguments):
        calls.append(arguments)
        if len(calls) == call and not after_it:
            raise SimulatedInterruptError
        result = real(*arguments)
        if len(calls) == call:
            raise SimulatedInterruptError
        return result

    others = list_child_processes()
    with monkeypatch.context() as patch, pytest.raises(SimulatedInterruptError):
        patch.setattr(target, method, call_and_interrupt)
        run_toy_task(tmp_path / "run", task, chain="ganache", **settings)
    assert list_child_processes() <= others
    assert audit_run(RunDirectory(tmp_path / "run")).findings == []

    resumed = run_toy_task(tmp_path / "run", task, resume=True)
    uninterrupted = run_toy_task(tmp_path / "straight", task, **settings)
    assert are_equal_ignoring_timings(
        resumed, uninterrupted | {"chain": "ganache", "contract": resumed["contract"]}
    )
    report = audit_run(RunDirectory(tmp_path / "run"))
    assert report.findings == []
    assert report.totals == audit_run(RunDirectory(tmp_path / "straight")).totals
    assert (report.totals.funded, report.money.balance) == (31 * 10**16, 0)


def test_later_attempts_reach_the_contract(tmp_path):
    silent = dict.fromkeys(range(2), SILENT)
    run_toy_task(tmp_path, ToyTask([200] * 5), hostile_handlers=silent, chain="ganache", rounds=5)
    report = audit_run(RunDirectory(tmp_path))
    assert report.findings == []
    assert any(header.attempt for header in report.money.headers)


class InterruptAfterRoundTwo(Observer):
    def settled(self, report, credited):
        if report.deal.height == 2:
            raise SimulatedInterruptError


@pytest.fixture
def interrupted_run(tmp_path):
    with pytest.raises(SimulatedInterruptError):
        run_toy_task(tmp_path / "run", observer=InterruptAfterRoundTwo(), crowd={"seconds": 3})
    return tmp_path / "run"


def test_best_scores_for_the_veto_are_stored(interrupted_run):
    assert len(BlockStore(interrupted_run).read_best_scores()) == 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rounds": 7}, "started with rounds = 6, not 7"),
        ({"crowd": {"accuracy_value": 1}}, "crowd.accuracy_value"),
        ({"task": ToyTask([200] * 9 + [201])}, "'p9' is not as it was"),
    ],
)
def test_resume_rejects_changed_settings_or_data(interrupted_run, change, cause):
    before = read_all_files(interrupted_run)
    with pytest.raises(BadInput, match=cause):
        run_toy_task(interrupted_run, resume=True, **change)
    assert read_all_files(interrupted_run) == before
    assert run_toy_task(interrupted_run, resume=True, rounds=6, processes=2)["rounds"] == 6


def test_finished_run_is_not_modified(tmp_path):
    summary, before = run_toy_task(tmp_path), read_all_files(tmp_path)
    with pytest.raises(BadInput, match="already holds a run"):
        run_toy_task(tmp_path)
    assert run_toy_task(tmp_path, resume=True) == summary
    assert read_all_files(tmp_path) == before


def test_locked_run_cannot_be_resumed(interrupted_run):
    with (
        RunDirectory(interrupted_run).acquire_lock(),
        pytest.raises(BadInput, match="another bladenet"),
    ):
        run_toy_task(interrupted_run, resume=True)


def test_non_empty_directory_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for resume, cause in ((False, "is not empty"), (True, "holds no run")):
        with pytest.raises(BadInput, match=cause):
            run_toy_task(tmp_path, resume=resume)
    assert list(tmp_path.iterdir()) == [tmp_path / "notes.txt"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"roles": "5/5/5"}, "must add up to 10"),
        ({"roles": "9/1/0"}, "each must be 1 or more"),
        ({"roles": "many"}, "as in 5/3/2"),
        ({"task": ToyTask([200, 0, 0])}, "two peers need training rows"),
        ({"deposits": [{"ether": 1, "after_round": 7}]}, "round 7, and there are 6"),
        ({"deposits": [{"ether": 1, "buyer": "p3"}]}, "named 'p3'"),
        ({"incentive": "crowd", "budget": "0.001"}, "does not cover"),
        ({"incentive": "compute", "budget": "0.001"}, "no peer can be hired"),
        ({"reward": 10**6}, "more than the contract can hold"),
    ],
)
def test_infeasible_settings_leave_no_run_directory(tmp_path, options, cause):
    with pytest.raises(BadInput, match=cause):
        run_toy_task(tmp_path / "run", **options)
    assert not any(tmp_path.iterdir())


def test_resume_rejects_a_newer_format_and_reports_its_number(interrupted_run):
    manifest = interrupted_run / "run.json"
    manifest.write_text('{"format": 1000}')
    with pytest.raises(BadInput, match="format 1000; upgrade"):
        run_toy_task(interrupted_run, resume=True)


class CrashingTask(ToyTask):
    def train(self, *_):
        os._exit(1)


def test_a_dead_worker_process_ends_the_run_with_a_cause(tmp_path):
    others = list_child_processes()
    with pytest.raises(BladenetError, match="a training process died"):
        run_toy_task(tmp_path, CrashingTask(), processes=2)
    assert list_child_processes() <= others
