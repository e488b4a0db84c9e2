"""`bladenet run` with real daemons, on a local chain and on a chain by URL."""

import json
import os
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest
import rlp
from eth_hash.auto import keccak

from bladenet.audit.run import audit_run
from bladenet.chain.federation import FederationContract
from bladenet.chain.local import LocalChain
from bladenet.chain.local_domain import LOCAL_CHAIN_ID, compute_contract_address
from bladenet.chain.rpc import RpcClient, from_hex, to_hex
from bladenet.chain.versions import FEDERATION
from bladenet.cli.live_view import LiveView
from bladenet.errors import BadInput, BladenetError
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.runner.multiprocess import daemons, launcher_settlement, memory
from bladenet.runner.multiprocess.funding import BuyerFunder
from bladenet.storage.keystore import write_keystore
from bladenet.storage.run_directory import RunDirectory
from scripts.support.federations import ETHER
from tests.chain.chains import get_shared_chain_url, make_unique_deployment
from tests.chain.proxy import run_proxy
from tests.support.nodes import PASSWORD, TINY_SETTINGS, invoke_cli, wait_until
from tests.support.runs import (
    build_command,
    read_all_files,
    read_summary,
    run_toy_task,
    write_peers,
)

API_KEY = "k3y-of-the-provider"
# From Ethereum's JSON-RPC specification.
STANDARD_CALLS = {
    *("eth_chainId", "eth_blockNumber", "eth_gasPrice", "eth_maxPriorityFeePerGas", "eth_call"),
    *("eth_getBlockByNumber", "eth_getBalance", "eth_getCode", "eth_getLogs", "eth_estimateGas"),
    *("eth_getTransactionCount", "eth_getTransactionByHash", "eth_getTransactionReceipt"),
    "eth_sendRawTransaction",
}


class SimulatedInterruptError(Exception):
    pass


def raise_interrupt(*_):
    raise SimulatedInterruptError


@pytest.fixture
def tiny_run_options(tmp_path):
    """A run's options. Its rounds are long, so that a busy machine makes nobody late."""
    sets = (
        f"--set={key}={value}" for key, value in (TINY_SETTINGS | {"round_seconds": 600}).items()
    )
    data = write_peers(tmp_path / "data", "abc")
    return ["--data", data, "--label", "broken", "--processes", 1, *sets]


@pytest.fixture
def buyer(tmp_path, monkeypatch):
    key, keystore = SigningKey(os.urandom(32)), tmp_path / "buyer.json"
    write_keystore(keystore, key, PASSWORD, guessable=False)
    monkeypatch.setenv("BLADENET_PASSWORD", PASSWORD)
    return SimpleNamespace(key=key, address=key.address, options=["--keystore", keystore])


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def list_daemons(launcher):
    """Return the descendants of `launcher` that have a node's directory open."""
    processes = []
    for process in launcher.children(recursive=True):
        with suppress(psutil.Error):
            if any("/nodes/" in file.path for file in process.open_files()):
                processes.append(process)
    return processes


def set_balance(rpc, address, wei):
    rpc.request("anvil_setBalance", to_hex(address), hex(wei))


def sum_gas_fees(rpc, first_block):
    blocks = (hex(number) for number in range(first_block, rpc.get_block_number() + 1))
    receipts = (
        receipt for block in blocks for receipt in rpc.request("eth_getBlockReceipts", block)
    )
    return sum(int(r["gasUsed"], 16) * int(r["effectiveGasPrice"], 16) for r in receipts)


def sum_unreturned_wei(rpc, run, buyer):
    directory = RunDirectory(run)
    accounts = {
        *map(from_hex, directory.read_remote_deployment().owners.values()),
        directory.store.read_genesis()[1].contract,
    }
    return sum(rpc.get_balance(account) for account in accounts - {buyer.address})


@pytest.mark.parametrize("chain", ["anvil", pytest.param("ganache", marks=pytest.mark.full)])
def test_daemons_die_with_their_launcher_and_resume_to_a_local_runs_result(
    tmp_path, tiny_run_options, chain
):
    deposits = 'deposits=[{buyer="insurer", ether="0.3", after_round=6}]'
    run, run_options = (
        tmp_path / "run",
        [*tiny_run_options, "--rounds", 6, "--chain", chain, "--set", deposits],
    )
    run_options += ["--set", "withdraw=false", "--budget", "0.01"]
    arguments = build_command("run", *run_options, "--transport", "grpc", "--out", run)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert any(line.startswith("round 2/6") for line in launcher.stdout)
            descendants = psutil.Process(launcher.pid).children(recursive=True)
            assert len(list_daemons(psutil.Process(launcher.pid))) == 3
        finally:
            launcher.kill()
    wait_until(lambda: not any(map(is_running, descendants)), 60, "the end of every process")
    assert invoke_cli("audit", run) == 0

    invoke_cli("run", "--resume", "--out", run)
    invoke_cli("run", *run_options, "--out", tmp_path / "local")
    apart = {"seconds": 0, "seconds_per_round": 0, "head": "ballots record how long the work took"}
    assert read_summary(run) | apart == read_summary(tmp_path / "local") | apart
    assert not list_daemons(psutil.Process())
    ours, local = ({entry.name for entry in path.iterdir()} for path in (run, tmp_path / "local"))
    assert ours == local | {"logs"}
    invoke_cli("withdraw", run)
    report = audit_run(RunDirectory(run))
    assert (report.findings, report.money.balance) == ([], 0)
    assert report.totals.funded == 31 * ETHER // 100


@pytest.mark.parametrize("cause", ["it was killed", "journal.sqlite"])
def test_a_daemon_that_dies_ends_the_run_with_its_cause(
    tmp_path, tiny_run_options, monkeypatch, cause
):
    run, real_running = tmp_path / "run", daemons.run_daemons

    def run_with_damaged_wal(nodes, *rest):
        (nodes[1].path / "journal.sqlite").write_text("not a database")
        return real_running(nodes, *rest)

    if cause == "it was killed":
        monkeypatch.setattr(
            LiveView, "settled", lambda *_: list_daemons(psutil.Process())[0].kill()
        )
    else:
        monkeypatch.setattr(daemons, "run_daemons", run_with_damaged_wal)
    with pytest.raises(BladenetError, match=f"the node of [abc] ended: .*{cause}.*--resume"):
        invoke_cli(
            "run", *tiny_run_options, "--chain", "anvil", "--transport", "grpc", "--out", run
        )
    assert not list_daemons(psutil.Process())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--transport grpc --attack noise --attackers 0.4", "do not support an attack"),
        ("--transport grpc --defence median", "do not support the defence 'median'"),
        ("--transport grpc --chain none", "do not support --chain none"),
        ("--transport grpc --set confirmations=2", "mines only when asked"),
        ("--transport grpc --peers 200", "200 nodes need about .* and 4.0 GB is free"),
        ("--chain remote", "give --chain URL"),
        ("--keystore buyer.json", "--keystore goes with --chain URL"),
        ("--chain URL", "needs --keystore"),
        ("--chain URL --transport local", "needs --transport grpc"),
        ("--chain URL --set withdraw=false", "would leave real money"),
        (f"--chain node.invalid/v3/{API_KEY}", "starts with http"),
        (f"--set chain=ws://127.0.0.1/{API_KEY}", "starts with http"),
    ],
)
def test_unsupported_options_are_rejected_before_any_process_starts(
    tmp_path, monkeypatch, options, cause
):
    arguments = options.replace("URL", get_shared_chain_url()).split()
    monkeypatch.setattr(LocalChain, "__enter__", raise_interrupt)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4 * 10**9))
    with pytest.raises(BadInput, match=cause) as caught:
        invoke_cli("run", *arguments, "--out", tmp_path / "run")
    assert API_KEY not in str(caught.value)
    assert not any(tmp_path.iterdir())


def test_data_too_large_for_the_daemons_memory_are_rejected(
    tmp_path, tiny_run_options, monkeypatch
):
    monkeypatch.setattr(memory, "start_memory_measurement", lambda: lambda: 10**13)
    with pytest.raises(BadInput, match="3 nodes need"):
        invoke_cli(
            "run",
            *tiny_run_options,
            "--chain",
            "anvil",
            "--transport",
            "grpc",
            "--out",
            tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()


def test_grpc_transport_is_rejected_outside_the_run_command(tmp_path):
    with pytest.raises(BadInput, match="only `bladenet run` starts"):
        run_toy_task(tmp_path / "run", transport="grpc")


def test_a_buyer_who_cannot_pay_for_the_whole_run_pays_nothing(tmp_path, tiny_run_options, buyer):
    rpc = RpcClient(get_shared_chain_url())
    set_balance(rpc, buyer.address, 5 * ETHER)
    run_options = [
        *tiny_run_options,
        *buyer.options,
        "--chain",
        get_shared_chain_url(),
        "--budget",
        2,
    ]
    with pytest.raises(BadInput, match=r"holds 5 ETH.* 2 for the escrow, 3 for 3 stakes"):
        invoke_cli("run", *run_options, "--out", tmp_path / "run")
    assert (rpc.get_balance(buyer.address), rpc.get_nonce(buyer.address)) == (5 * ETHER, 0)
    assert not (tmp_path / "run").exists()


def test_aborted_remote_run_returns_all_ether_but_gas(
    tmp_path, tiny_run_options, buyer, monkeypatch, capsys
):
    run, url, rpc = tmp_path / "run", get_shared_chain_url(), RpcClient(get_shared_chain_url())
    set_balance(rpc, buyer.address, 10 * ETHER)
    first_block = rpc.get_block_number() + 1
    with monkeypatch.context() as patch, pytest.raises(SimulatedInterruptError):
        patch.setattr(daemons, "run_daemons", raise_interrupt)
        invoke_cli("run", *tiny_run_options, *buyer.options, "--chain", url, "--out", run)
    assert sum_unreturned_wei(rpc, run, buyer) > 3 * ETHER
    assert f"may still hold your ether, so keep {run}" in capsys.readouterr().err

    write_keystore(
        other := tmp_path / "other.json", SigningKey(os.urandom(32)), PASSWORD, guessable=False
    )
    for arguments, cause in (
        (["run", "--resume", "--out", run, *buyer.options], "give --chain URL"),
        (["run", "--resume", "--out", run, "--chain", url, "--keystore", other], "run's buyer is"),
        (["audit", run], "give --rpc URL"),
        (["withdraw", run], "--rpc"),
    ):
        with pytest.raises(BadInput, match=cause):
            invoke_cli(*arguments)
    invoke_cli("withdraw", run, "--rpc", url, *buyer.options)
    assert sum_unreturned_wei(rpc, run, buyer) == 0
    assert rpc.get_balance(buyer.address) == 10 * ETHER - sum_gas_fees(rpc, first_block)
    with pytest.raises(BladenetError, match="closed after round 0"):
        invoke_cli("run", "--resume", "--out", run, "--chain", url, *buyer.options)


def create_settlement(url, deployment, confirmations):
    rpc = RpcClient(url)
    domain = Domain(LOCAL_CHAIN_ID, compute_contract_address(deployment.buyer.address, 0))
    read = {
        "first_block": RpcClient(get_shared_chain_url()).get_block_number(),
        "confirmations": confirmations,
    }
    connection = launcher_settlement.ChainConnectionConfig(
        url, domain, nonce=0, poll_seconds=0, remote=True, **read
    )
    return launcher_settlement.LauncherSettlement(
        connection, deployment, BuyerFunder(rpc, deployment), print
    ), domain.contract


def test_the_launcher_repeats_whichever_of_its_transactions_a_reorganisation_drops(monkeypatch):
    rpc, deployment, dropped = (
        RpcClient(get_shared_chain_url()),
        make_unique_deployment(members=3, budget=ETHER),
        [],
    )
    set_balance(rpc, deployment.buyer.address, 10 * ETHER)
    monkeypatch.setattr(launcher_settlement, "RECONCILE_INTERVAL_SECONDS", 0)
    first_block, last_sent = rpc.get_block_number() + 1, []

    def record_last_send(method, params, forward):
        if method == "eth_sendRawTransaction":
            last_sent[:] = [keccak(from_hex(params[0]))]
        return forward()

    def drop_last_call(_seconds):
        """The chain loses the launcher's latest call, unless it has lost that one before."""
        if last_sent and (sent := rpc.request("eth_getTransactionByHash", to_hex(last_sent.pop()))):
            call = (sent["from"], sent["to"], sent["input"][:10])
            if call not in dropped:
                dropped.append(call)
                rpc.request("anvil_reorg", 1, [])
        rpc.request("evm_mine")

    monkeypatch.setattr(
        launcher_settlement, "time", SimpleNamespace(monotonic=time.monotonic, sleep=drop_last_call)
    )

    with run_proxy(get_shared_chain_url(), record_last_send) as url:
        launcher, contract = create_settlement(url, deployment, confirmations=6)
        launcher.fund_up_to(deployment.buyer, 2 * ETHER)
        launcher.deploy_contract()
        launcher.close_early()
        launcher.withdraw_funds([*deployment.members, deployment.buyer])
    assert len(dropped) >= 3
    assert launcher.contract_state.deposits == {deployment.buyer.address: 2 * ETHER}
    assert not any(
        rpc.get_balance(address) for address in (contract, *(m.address for m in deployment.members))
    )
    assert rpc.get_balance(deployment.buyer.address) == 10 * ETHER - sum_gas_fees(rpc, first_block)


def test_launcher_times_out_on_an_unreachable_chain(monkeypatch):
    deployment = make_unique_deployment()
    monkeypatch.setattr(
        launcher_settlement, "INACTIVITY_TIMEOUT_SECONDS", 0.05 - 2 * deployment.terms.round_seconds
    )
    with (
        run_proxy(get_shared_chain_url(), lambda *_: None) as url,
        pytest.raises(BladenetError, match=r"gave up after .*no RPC server answers.*--resume"),
    ):
        create_settlement(url, deployment, confirmations=0)[0].deploy_contract()


def test_a_rollups_extra_fee_does_not_keep_ether_from_the_buyer(buyer):
    rpc, peer, sends = RpcClient(get_shared_chain_url()), SigningKey(os.urandom(32)), []
    set_balance(rpc, peer.address, ETHER)

    def reject_first_send(method, params, forward):
        if method == "eth_sendRawTransaction" and sends.append(params) is None and not sends[1:]:
            return {"error": {"code": -32000, "message": "insufficient funds for l1Fee + gas"}}
        return forward()

    with run_proxy(get_shared_chain_url(), reject_first_send) as url:
        deployment = SimpleNamespace(buyer=buyer.key, members=[peer])
        assert BuyerFunder(RpcClient(url), deployment).sweep_balance(peer)
    assert rpc.get_balance(buyer.address) > 0.999 * ETHER


class ReorganisingProxy:
    """A proxy for a chain with a block period, which records every call.

    It has the chain drop the first finalise once all have seen it mined, and fails for a while
    after the next one.
    """

    DEPTH = 2

    def __init__(self, url):
        self._rpc, self._lock = RpcClient(url), threading.Lock()
        self.calls, self.finalises = Counter(), []
        self.dropped, self.outage = False, 0
        self._polls_left = None

    def handle_request(self, method, params, forward):
        with self._lock:
            self.calls[method] += 1
            if self.outage:
                self.outage -= 1
                return [None, "<html>", {"error": {"message": f"bad {API_KEY}"}}][self.outage % 3]
            if method == "eth_sendRawTransaction" and self._is_finalise_call(params[0]):
                return self._forward_finalise(params[0], forward)
            if self._polls_left and method == "eth_getBlockByNumber" and params[0] == "latest":
                self._polls_left -= 1
                if not self._polls_left:
                    self._force_reorganisation()
            return forward()

    def _is_finalise_call(self, raw):
        selector = FEDERATION.encode_call("finalise", 1, 0, bytes(32), bytes(32), [], [])[:4]
        return raw.startswith("0x02") and rlp.decode(from_hex(raw)[1:])[7][:4] == selector

    def _forward_finalise(self, raw, forward):
        self.finalises.append(keccak(from_hex(raw)))
        if self.finalises[1:]:
            self.outage = 24 * (len(self.finalises) == 2)
            return forward()
        self._rpc.request("evm_setIntervalMining", 0)
        reply = forward()
        self._rpc.request("anvil_mine", self.DEPTH)
        assert self._rpc.get_receipt(self.finalises[0])["status"] == 1
        self._polls_left = 16
        return reply

    def _force_reorganisation(self):
        contract = from_hex(self._rpc.get_receipt(self.finalises[0])["to"])
        self._rpc.request("anvil_reorg", self.DEPTH, [])
        self.dropped = FederationContract.from_address(self._rpc, contract).call_view("height") == 0
        self._rpc.request("evm_setIntervalMining", 1)


def test_remote_run_survives_a_reorganisation_and_an_outage_with_standard_rpc_calls(
    tmp_path, tiny_run_options, buyer, monkeypatch, capsys
):
    run = tmp_path / "run"
    with ExitStack() as stack:
        chain = stack.enter_context(LocalChain("anvil", None, block_seconds=1))
        rpc, proxy = RpcClient(chain.url), ReorganisingProxy(chain.url)
        url = f"{stack.enter_context(run_proxy(chain.url, proxy.handle_request))}/v3/{API_KEY}"
        set_balance(rpc, buyer.address, 10 * ETHER)
        access = ["--chain", url, *buyer.options, "--out", run]
        deposits = 'deposits=[{buyer="insurer", ether="0.3", after_round=1}]'
        run_options = [
            "--rounds",
            2,
            "--set",
            f"confirmations={ReorganisingProxy.DEPTH + 1}",
            "--set",
            deposits,
        ]
        with monkeypatch.context() as patch, pytest.raises(SimulatedInterruptError):
            patch.setattr(BuyerFunder, "sweep_balance", raise_interrupt)
            invoke_cli("run", *tiny_run_options, *run_options, *access)
        stored = b"".join(read_all_files(run).values())
        assert sum_unreturned_wei(rpc, run, buyer) > 2 * ETHER
        invoke_cli("run", "--resume", *access)

        assert proxy.dropped
        assert len(proxy.finalises) >= 3
        assert sum_unreturned_wei(rpc, run, buyer) == 0
        assert rpc.get_balance(buyer.address) == 10 * ETHER - sum_gas_fees(rpc, 0)
        shown = capsys.readouterr().out
        assert invoke_cli("audit", run, "--rpc", url, "--json") == 0
    audit = json.loads(capsys.readouterr().out)
    assert (audit["rounds"], audit["slashed"], audit["in_escrow"]) == (2, "0", "0")
    assert [earner["name"] for earner in audit["earned"]] == ["a", "b", "c"]
    assert proxy.calls.keys() <= STANDARD_CALLS
    assert (read_summary(run)["chain"], read_summary(run)["updates"]["honest"]) == ("remote", 2)
    assert "will try again" in shown or "trying again" in shown
    for secret in (API_KEY, buyer.key.secret.hex()):
        assert (
            secret.encode() not in stored + b"".join(read_all_files(run).values()) + shown.encode()
        )
