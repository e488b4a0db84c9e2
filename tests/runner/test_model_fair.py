"""Whole runs that pay in models."""

import shutil
from dataclasses import replace

import pytest

from bladenet.audit.run import audit_run
from bladenet.consensus import ledger
from bladenet.storage.block_store import BlockStore
from bladenet.storage.model_directory import find_model_directory, read_model
from bladenet.storage.run_directory import RunDirectory
from tests.roles.test_clients import ROWS, WideTask
from tests.support.runs import ZEROED_TIMINGS, run_toy_task
from tests.support.toy import calculate_accuracy

MODEL_FAIR_SETTINGS = {"incentive": "model-fair", "contribution": "size", "rounds": 4}


def list_violated_rules(run):
    return [finding.rule for finding in audit_run(RunDirectory(run)).findings]


def test_each_client_gets_its_model_and_only_aggregators_get_money(tmp_path):
    summary = run_toy_task(tmp_path, WideTask(ROWS), **MODEL_FAIR_SETTINGS, chain="ganache")
    clients, aggregators = summary["members"][:5], summary["members"][5:]
    assert [client["share"] for client in clients] == pytest.approx(
        [rows / 1500 for rows in ROWS[:5]], abs=1e-6
    )
    assert [client["received"] for client in clients] == pytest.approx(
        [0.2, 0.4, 0.6, 0.8, 1], 1e-4
    )
    for client, result in zip(clients, summary["parties"], strict=True):
        weights, _ = read_model(find_model_directory(tmp_path / result["model"]))
        assert f"0x{weights.digest.hex()}" == client["model_digest"]
        assert result["test"] == {"accuracy": calculate_accuracy(weights)}
        assert client["update_pay_wei"] == client["fees_wei"] == "0"
    assert clients[4]["model_digest"] == summary["model_digest"] != clients[3]["model_digest"]
    assert {aggregator["fees_wei"] for aggregator in aggregators} == {str(4 * 10**15)}
    report = audit_run(RunDirectory(tmp_path))
    assert (report.findings, report.totals.staked) == ([], 3 * 10**18)


@pytest.mark.parametrize("measure", ["standalone", "dynamic", "influence"])
def test_resumed_run_gives_every_client_the_same_model(tmp_path, monkeypatch, measure):
    settings, append = MODEL_FAIR_SETTINGS | {"contribution": measure}, BlockStore.append_block

    def append_and_interrupt(store, final, *rest):
        append(store, final, *rest)
        if final.block.header.height == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BlockStore, "append_block", append_and_interrupt)
        run_toy_task(tmp_path / "broken", WideTask(ROWS), **settings)
    resumed = run_toy_task(tmp_path / "broken", WideTask(ROWS), resume=True)
    whole = run_toy_task(tmp_path / "whole", WideTask(ROWS), **settings | {"processes": 2})
    assert resumed | ZEROED_TIMINGS == whole | ZEROED_TIMINGS
    assert list_violated_rules(tmp_path / "broken") == []


def test_audit_finds_a_client_with_the_wrong_model(tmp_path):
    run_toy_task(tmp_path, WideTask(ROWS), **MODEL_FAIR_SETTINGS)
    shutil.copytree(tmp_path / "model", tmp_path / "parties/p0", dirs_exist_ok=True)
    assert list_violated_rules(tmp_path) == ["WrongModel"]


def test_audit_finds_aggregators_that_all_overallocate(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ledger, "allocate_step", lambda old, new, due: [new] * len(due))
        run_toy_task(tmp_path, WideTask(ROWS), **MODEL_FAIR_SETTINGS)
    assert list_violated_rules(tmp_path) == ["WrongGrant"]


def test_client_names_cannot_escape_the_parties_directory(tmp_path):
    task, names = WideTask((200,) * 7), ["../up", "..", "x" * 300, "Nord 1"]
    task.participants[:4] = [replace(task.participants[0], name=name) for name in names]
    summary = run_toy_task(tmp_path, task, **MODEL_FAIR_SETTINGS)
    directories = {(tmp_path / client["model"]).resolve() for client in summary["parties"]}
    assert directories == set((tmp_path / "parties").iterdir())
    assert len(directories) == 4
    assert tmp_path / "parties/Nord 1" in directories
