"""End-to-end tests of the `quote`, `audit`, `chain` and `withdraw` commands."""

import csv
import io
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from unittest import mock

import pytest

from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.rpc import RpcClient
from bladenet.chain.wallet import Account
from bladenet.primitives.signing import SigningKey
from bladenet.runner.observer import Observer
from tests.support.runs import (
    QUICK_OPTIONS,
    build_command,
    read_all_files,
    read_summary,
    run_bladenet,
    run_toy_task,
)
from tests.support.toy import ToyTask

ETHER = 10**18
TOTALS = (
    "funded",
    "staked",
    "credited",
    "withdrawn",
    "refunded",
    "slashed",
    "unpaid_debt",
    "in_escrow",
)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A closed run, with all money still in the contract."""
    path = tmp_path_factory.mktemp("finished")
    second = [{"buyer": "=second", "ether": 3, "after_round": 2}]
    run_toy_task(
        path,
        ToyTask([200] * 4),
        chain="ganache",
        rounds=4,
        budget=1,
        deposits=second,
        withdraw=False,
    )
    return path


@contextmanager
def serve_chain(run):
    with subprocess.Popen(build_command("chain", run), stdout=subprocess.PIPE, text=True) as server:
        try:
            url, contract = (server.stdout.readline().split()[1] for _ in range(2))
            yield url, ("--rpc", url, "--contract", contract)
        finally:
            server.terminate()


def run_audit(*arguments, status=0):
    return json.loads(run_bladenet("audit", *arguments, "--json", status=status).stdout)


def withdraw_as(owner, chain_options, directory, *arguments, password="secret", status=0):
    keystore = directory / "key.json"
    secret = SigningKey.from_seed(0, owner).secret
    keystore.write_text(json.dumps(Account.encrypt(secret, "secret", "pbkdf2", iterations=2)))
    with mock.patch.dict(os.environ, BLADENET_PASSWORD=password):
        return run_bladenet(
            "withdraw", *chain_options, "--keystore", keystore, *arguments, status=status
        )


def test_an_outsider_audits_checks_the_model_and_withdraws_by_url(finished_run, tmp_path):
    before, with_ledger = read_all_files(finished_run), run_audit(finished_run)
    initial = min((finished_run / "tensors").iterdir())
    with serve_chain(finished_run) as (url, chain_options):
        from_events = run_audit(*chain_options, "--model", finished_run / "model")
        assert from_events["ok"] and from_events["closed"]
        assert [
            len(endorsement["addresses"]) for endorsement in from_events["endorsements"]
        ] == 4 * [3]
        assert all(m["not_withdrawn_wei"] == m["total_wei"] != "0" for m in from_events["earned"])
        assert [from_events[key] for key in TOTALS] == [with_ledger[key] for key in TOTALS]
        assert [
            f["rule"] for f in run_audit(*chain_options, "--model", initial, status=1)["findings"]
        ] == ["WrongModel"]

        assert (
            "password is wrong"
            in withdraw_as("peer 0", chain_options, tmp_path, password="x", status=2).stderr
        )
        withdraw_as("peer 0", chain_options, tmp_path, "--to", "0x" + "ab" * 20)
        member = read_summary(finished_run)["members"][0]
        expected = ETHER + int(member["update_pay_wei"]) + int(member["fees_wei"])
        assert RpcClient(url).get_balance(b"\xab" * 20) == expected
    assert read_all_files(finished_run) == before


def test_withdrawing_empties_the_contract_and_refunds_pro_rata(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    left = int(run_audit(run)["in_escrow"])
    run_bladenet("withdraw", run, "--owner", "buyer")
    assert int(run_audit(run)["refunded"]) == -(-left // 4)
    first = read_summary(run)["members"][0]["name"]
    assert (
        "1.000000"
        in run_bladenet("withdraw", run, "--owner", first, "--to", "0x" + "ab" * 20).stdout
    )
    assert run_bladenet("withdraw", run).stdout.count(" 1.000000") == 3
    assert "nothing to withdraw" in run_bladenet("withdraw", run).stdout
    totals = run_audit(run)
    assert (totals["in_escrow"], int(totals["refunded"])) == ("0", left)
    assert int(totals["withdrawn"]) == int(totals["credited"]) + 4 * ETHER


class InterruptingObserver(Observer):
    def settled(self, report, credited):
        raise InterruptedError


def test_a_stalled_federation_refunds_stakes_and_deposits(tmp_path):
    with pytest.raises(InterruptedError):
        run_toy_task(
            tmp_path / "run", ToyTask([200] * 4), observer=InterruptingObserver(), chain="ganache"
        )
    with serve_chain(tmp_path / "run") as (url, chain_options):
        assert (
            "counts as stalled only from 20"
            in withdraw_as("buyer buyer", chain_options, tmp_path, "--close", status=1).stderr
        )
        withdraw_as("peer 0", chain_options, tmp_path, "--leave")
        assert int(run_audit(*chain_options)["withdrawn"]) < ETHER
        DevChainClient(RpcClient(url)).advance_time(8 * 86_400)
        RpcClient(url).request("evm_mine")
        withdraw_as("peer 0", chain_options, tmp_path)
        withdraw_as("buyer buyer", chain_options, tmp_path, "--close")
        totals = run_audit(*chain_options)
    assert int(totals["withdrawn"]) >= ETHER
    assert int(totals["refunded"]) == int(totals["funded"]) - int(totals["credited"]) > 0


def test_a_statement_has_the_same_amounts_in_each_format(finished_run):
    span = (finished_run, "--rounds", "1-3", "--statement")
    statement = json.loads(run_bladenet("audit", *span, "json").stdout)
    rows = list(csv.DictReader(io.StringIO(run_bladenet("audit", *span, "csv").stdout)))
    lines = [row for row in rows if row["role"] != "total"]
    assert [row["amount_wei"] for row in lines] == [
        line["amount_wei"] for line in statement["lines"]
    ]
    assert {row["round"] for row in lines} == {"1", "2", "3"}
    assert "'=second" in {row["name"] for row in lines}
    assert "3.000000000000000000" in run_bladenet("audit", *span, "table").stdout


def test_a_finding_makes_the_audit_exit_with_1(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    max((run / "tensors").iterdir()).unlink()
    assert "MissingTensors in round" in run_bladenet("audit", run, status=1).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["audit"], "either a RUN directory, or both"),
        (["audit", "nowhere"], "holds no run"),
        (["audit", "https://127.0.0.1/v3/key"], "give --rpc URL --contract ADDRESS"),
        (["audit", "run", "--rounds", "x"], "a range such as 3-7"),
        (["audit", "--rpc", "http://127.0.0.1:1", "--contract", "0x12"], "40 hexadecimal"),
        (["withdraw", "run", "--to", "0x" + "aB" * 20], "fails its checksum"),
        (
            ["withdraw", "--rpc", "http://127.0.0.1:1", "--contract", "0x" + "0" * 40],
            "needs --keystore",
        ),
        (["chain", "nowhere"], "holds no run"),
    ],
)
def test_invalid_arguments_give_a_one_line_error(tmp_path, arguments, cause):
    [line] = run_bladenet(*arguments, cwd=tmp_path, status=2).stderr.splitlines()
    assert cause in line


def test_a_secret_passed_as_an_address_is_not_echoed(tmp_path):
    secret = "0x" + "5e" * 32
    stderr = run_bladenet("withdraw", "run", "--to", secret, cwd=tmp_path, status=2).stderr
    assert "takes an address" in stderr and "5e5e" not in stderr


def test_a_quote_matches_the_pay_of_the_run(tmp_path):
    arguments = (
        *QUICK_OPTIONS,
        "--rounds",
        5,
        "--incentive",
        "compute",
        "--set",
        "compute.max_speed=2,5",
    )
    arguments += ("--set", "threshold=100", "--set", "loss_margin=99", "--set", "prune_below=-9")
    arguments += ("--set", "proving_gain=-9", "--set", "veto_margin=99")
    quoted = json.loads(run_bladenet("quote", *arguments, "--json").stdout)
    run_bladenet("run", *arguments, "--chain", "none", "--out", tmp_path)
    for peer, member in zip(quoted["members"], read_summary(tmp_path)["members"], strict=True):
        assert peer["expected_fees_wei"] == member["fees_wei"]
        assert int(peer["expected_pay_wei"]) == pytest.approx(int(member["update_pay_wei"]), 1e-3)
    credited = int(run_audit(tmp_path)["credited"])
    assert int(quoted["buyers"]["expected_cost_wei"]) == pytest.approx(credited, rel=1e-3)
    assert (
        "Equilibrium in game units"
        in run_bladenet("quote", *QUICK_OPTIONS, "--incentive", "crowd").stdout
    )
