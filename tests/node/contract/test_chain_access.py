"""A node's reads and calls, against chains and providers that behave as real ones do."""

import json
import random
import traceback
from types import SimpleNamespace

import pytest

from bladenet.bootstrap.payout_plan import create_payout_plan
from bladenet.chain import confirmed_events
from bladenet.chain.confirmed_events import estimate_confirmation_seconds
from bladenet.chain.contract_state import ChainMismatchError
from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.federation import FederationContract
from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.chain.rpc_errors import RpcError, RpcUnavailableError
from bladenet.chain.transaction_manager import TransactionUnconfirmedError
from bladenet.consensus.membership import Member
from bladenet.errors import BadInput, BladenetError
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.node.contract.caller import ContractCaller
from bladenet.node.contract.sync import RPC_ERRORS
from bladenet.node.contract.watcher import ContractWatcher
from bladenet.node.replica.actions import Advance, Announce, Close, Stake, Submit
from bladenet.primitives.signing import Domain
from bladenet.settings import Settings
from bladenet.storage.database import open_transaction
from tests.chain.chains import DeployedFederation, make_unique_deployment
from tests.chain.proxy import HttpReply, run_proxy
from tests.support.nodes import NodeCluster, wait_until

API_KEY = "k3y-of-the-provider"
GARBAGE = (
    *(None, "<html>", [], {}, {"error": "no"}, {"error": {"data": "0x1"}}),
    *({"result": junk} for junk in (None, 7, "", "0x", "0xzz", {}, [None], [{"topics": 1}], True)),
    HttpReply(200, b"[" * 100_000),
    HttpReply(200, b"\xff\xfe"),
    HttpReply(429, b""),
    HttpReply(502, b"<html>Bad gateway</html>"),
)


@pytest.fixture(scope="module")
def url():
    """A chain of its own, since these tests rewrite it."""
    with LocalChain("anvil", None) as chain:
        yield chain.url


@pytest.fixture
def f(url):
    return DeployedFederation(url=url, members=3)


def create_watcher(f, url=None, confirmations=0):
    federation_file = SimpleNamespace(
        domain=f.domain, founded_in_block=f.contract.call_view("foundedInBlock")
    )
    return ContractWatcher(RpcClient(url or f.url), federation_file, confirmations)


def read_event_names(watcher):
    return [event.name for event in watcher.read().events]


def mine_blocks(f, blocks=1):
    f.rpc.request("anvil_mine", blocks)


def make_submit_call(f):
    header, endorsements = next(f.blocks)
    return Submit(SimpleNamespace(block=SimpleNamespace(header=header), endorsements=endorsements))


def test_finalise_dropped_by_a_shallow_reorganisation_is_never_confirmed_and_is_resent(f):
    watcher, caller = (
        create_watcher(f, confirmations=3),
        ContractCaller(f.rpc, f.address, f.members[0]),
    )
    mine_blocks(f, 3)
    assert read_event_names(watcher)[-1] == "Begun"
    assert caller.execute_call(call := make_submit_call(f))
    mine_blocks(f)
    assert (read_event_names(watcher), caller.execute_call(call)) == ([], False)
    f.rpc.request("anvil_reorg", 2, [])
    mine_blocks(f, 3)
    assert (read_event_names(watcher), f.contract.call_view("height")) == ([], 0)
    assert caller.execute_call(call)
    mine_blocks(f, 3)
    assert read_event_names(watcher) == ["Finalised", "Credited"]


@pytest.mark.parametrize("confirmations", [0, 2])
def test_reorganisation_deeper_than_the_confirmations_raises_at_once(f, confirmations):
    watcher = create_watcher(f, confirmations=confirmations)
    f.finalise_blocks()
    mine_blocks(f, 2)
    assert "Finalised" in read_event_names(watcher)
    f.rpc.request("anvil_reorg", 3, [])
    with pytest.raises(
        ChainMismatchError, match=f"after {confirmations} confirmations; raise 'confirm"
    ):
        watcher.read()


def test_watcher_rejects_a_different_chain_id(f):
    f.domain = Domain(1, f.address)
    with pytest.raises(ChainMismatchError, match="that of chain 1337, not 1"):
        create_watcher(f).read()


def test_logs_that_a_lagging_node_leaves_out_come_later_and_once(f):
    def truncate_log_range(method, params, forward):
        if method == "eth_getLogs":
            params[0]["toBlock"] = hex(min(int(params[0]["toBlock"], 16), logs_until))
            return forward() if int(params[0]["fromBlock"], 16) <= logs_until else {"result": []}
        return forward()

    with run_proxy(f.url, truncate_log_range) as url:
        watcher, logs_until = create_watcher(f, url), f.rpc.get_block_number() + 1
        f.finalise_blocks(3)
        mine_blocks(f, confirmed_events.REREAD_BLOCKS - 2)
        events = watcher.read().events
        logs_until = 2**32
        for _ in range(2):
            mine_blocks(f)
            events += watcher.read().events
    assert events == create_watcher(f).read().events


def test_lagging_rpc_server_is_a_transient_error(f):
    def serve_old_block(method, params, forward):
        if behind and params[:1] == ["latest"]:
            params[0] = hex(f.rpc.get_block_number() - behind)
        return forward()

    with run_proxy(f.url, serve_old_block) as url:
        watcher, behind = create_watcher(f, url), 0
        watcher.read()
        f.finalise_blocks()
        behind = 3
        with pytest.raises(RpcUnavailableError, match=r"is at block \d+, and has shown block"):
            watcher.read()
        behind = 0
        assert read_event_names(watcher) == ["Finalised", "Credited"]


def test_a_long_history_is_read_through_outages_garbage_and_shuffled_logs(f, monkeypatch):
    """So many requests fail that a read which started afresh each time would never end."""
    f.finalise_blocks(3)
    mine_blocks(f, 60)
    expected, rng, events = create_watcher(f).read(), random.Random(0), None
    monkeypatch.setattr(confirmed_events, "LOG_PAGE_BLOCKS", 2)
    monkeypatch.setattr(confirmed_events, "REREAD_BLOCKS", 0)

    def fail_randomly(method, params, forward):
        if rng.random() < 0.3:
            return rng.choice(GARBAGE)
        reply = forward()
        return {"result": 2 * reply["result"][::-1]} if method == "eth_getLogs" else reply

    with run_proxy(f.url, fail_randomly) as url:
        watcher, faults = create_watcher(f, url), 0
        while events is None:
            try:
                events = watcher.read()
            except RpcUnavailableError, RpcError:
                faults += 1
                assert faults < 500
    assert (events, faults > len(GARBAGE)) == (expected, True)


def test_calls_get_through_outages_and_garbage_and_are_paid_for_once(f):
    rng, member = random.Random(1), f.members[0]

    def fail_randomly(method, params, forward):
        if rng.random() < 0.1:
            return rng.choice(GARBAGE)
        reply = forward()
        return None if rng.random() < 0.05 else reply  # The node has acted, and we never hear.

    def retry_call(call):
        for _ in range(200):
            try:
                return caller.execute_call(call)
            except RPC_ERRORS:
                continue
        pytest.fail(f"{call} never got through")

    nonce = f.rpc.get_nonce(member.address)
    with run_proxy(f.url, fail_randomly) as url:
        caller = ContractCaller(RpcClient(url), f.address, member, timeout_seconds=0.1)
        for call in (
            Stake(f.terms.min_stake),
            make_submit_call(f),
            make_submit_call(f),
            make_submit_call(f),
            Close(),
        ):
            retry_call(call)
    assert (f.contract.call_view("closed"), f.rpc.get_nonce(member.address)) == (True, nonce + 4)


def test_an_announcement_that_is_mined_late_is_not_repeated(f):
    caller = ContractCaller(f.rpc, f.address, f.members[0], timeout_seconds=0.01)
    f.rpc.request("evm_setAutomine", False)
    try:
        with pytest.raises(TransactionUnconfirmedError):
            caller.execute_call(Announce(b"here"))
        mine_blocks(f)
    finally:
        f.rpc.request("evm_setAutomine", True)
    assert not caller.execute_call(Announce(b"here"))
    assert read_event_names(create_watcher(f)).count("Announced") == 1


def test_an_advance_works_on_a_quiet_chain_and_losing_the_race_for_it_costs_one_call(f):
    def advance_before_forwarding(method, params, forward):
        if method == "eth_sendRawTransaction":
            assert ContractCaller(f.rpc, f.address, f.members[1]).execute_call(Advance(1, 0))
        return forward()

    f.dev_chain.advance_time(f.terms.round_seconds)
    nonce = f.rpc.get_nonce(f.members[0].address)
    with run_proxy(f.url, advance_before_forwarding) as url:
        caller = ContractCaller(RpcClient(url), f.address, f.members[0])
        assert (caller.execute_call(Advance(1, 0)), caller.execute_call(Advance(1, 0))) == (
            True,
            False,
        )
    assert (f.contract.call_view("attempt"), f.rpc.get_nonce(f.members[0].address)) == (
        1,
        nonce + 1,
    )


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda error: {"error": error | {"data": f"Reverted {error['data']}"}},
        lambda error: {"error": error | {"data": {"message": "", "data": error["data"]}}},
        lambda error: HttpReply(400, json.dumps({"error": error}).encode()),
    ],
    ids=["in words", "in an object", "with an HTTP error"],
)
def test_revert_is_decoded_from_every_error_format(f, wrapped):
    def wrap_error(method, params, forward):
        reply = forward()
        return wrapped(reply["error"]) if "error" in reply else reply

    with (
        run_proxy(f.url, wrap_error) as url,
        pytest.raises(ContractRevertError, match="NothingOwed"),
    ):
        FederationContract.from_address(RpcClient(url), f.address).withdraw_funds(f.buyer)


@pytest.mark.parametrize(
    "shape",
    ["{}/v3/KEY", "{}/?apikey=KEY&x=1", "http://me:KEY@{host}", "{host}/KEY", "http://[KEY"],
)
def test_no_error_shows_the_secret_part_of_a_url(url, shape):
    quoting = {"error": {"message": f"invalid project id {API_KEY}"}}
    replies = [None, "<html>", quoting, HttpReply(401, json.dumps(quoting).encode())]
    replies += [HttpReply(403, API_KEY.encode()), {"result": API_KEY}]
    with run_proxy(url, lambda *_: replies.pop()) as proxy:
        secret_url = shape.format(proxy, host=proxy.removeprefix("http://"))
        for _ in list(replies):
            with pytest.raises(BladenetError) as caught:
                RpcClient(secret_url.replace("KEY", API_KEY)).get_block_number()
            assert API_KEY not in "".join(traceback.format_exception(caught.value, limit=0))


def test_round_seconds_account_for_confirmation_time(f):
    f.rpc.request("anvil_mine", confirmed_events.BLOCK_TIME_SAMPLE_SIZE + 1, 12)
    # Anvil adds the seconds that pass while it mines.
    assert 144 <= estimate_confirmation_seconds(f.rpc, 12) < 12 * 13
    members = [
        Member(admission, "", 1, 100, 2) for admission in make_unique_deployment().admissions
    ]
    assert (
        create_payout_plan(Settings(), None, members, 144).parameters.round_seconds == 120 + 3 * 144
    )
    with pytest.raises(BadInput, match="set round_seconds to 432 or more"):
        create_payout_plan(Settings(round_seconds=120), None, members, 144)


def test_daemon_reports_missing_gas_and_an_unreachable_chain_and_recovers(url, tmp_path):
    rpc, away = RpcClient(url), False

    def fail_during_outage(method, params, forward):
        return {"error": {"message": f"{API_KEY} has expired"}} if away else forward()

    with run_proxy(url, fail_during_outage) as proxy, NodeCluster(tmp_path, url) as hosts:
        node, *_ = (hosts.add_node() for _ in range(3))
        hosts.create_federation(round_seconds=4)
        node.directory.write_config(
            node.directory.read_config().model_copy(update={"rpc": f"{proxy}/{API_KEY}"})
        )
        rpc.request("anvil_setBalance", to_hex(node.key.address), "0x0")
        node.start()
        transaction_error = wait_until(
            lambda: node.get_health().get("troubles", {}).get("transaction")
        )
        assert f"{to_hex(node.key.address)} holds 0 ETH and needs" in transaction_error
        assert node.read_log("failed, and will try again")[0]["cause"] == transaction_error

        away = True
        wait_until(lambda: not node.get_health()["chain_reachable"])
        health = node.get_health()
        assert (health["ok"], health["waiting_for"]) == (False, "the RPC server to answer")
        DevChainClient(rpc).fund_account(node.key.address, 10**19)
        away = False
        wait_until(lambda: node.get_health()["members"] == 1 and not node.get_health()["troubles"])
        assert "has expired" in health["troubles"]["chain"]
        assert API_KEY not in json.dumps(health) + node.log_file.read_text()


@pytest.mark.full
def test_daemons_stop_at_a_deep_reorganisation_and_sign_nothing_for_the_lost_round(url, tmp_path):
    def dump_wal(node):
        with open_transaction(node.directory.path / "journal.sqlite") as database:
            return list(database.iterdump())

    rpc = RpcClient(url)
    with NodeCluster(tmp_path, url) as hosts:
        nodes = [hosts.add_node() for _ in range(3)]
        hosts.create_federation(rounds=1, round_seconds=600)
        hosts.start_nodes()
        wait_until(lambda: all(node.get_health()["closed"] for node in nodes))
        contract, signed = (
            FederationContract.from_address(rpc, hosts.federation_file.domain.contract),
            [*map(dump_wal, nodes)],
        )
        [block] = (event.block for event in contract.read_events() if event.name == "Finalised")
        rpc.request("anvil_reorg", rpc.get_block_number() - block + 1, [])
        for node in nodes:
            assert node.process.wait(60) == 1
            assert "the chain replaced block" in node.read_log("stopped")[-1]["cause"]

        hosts.start_nodes()
        waiting = "the chain to confirm block 1 of the federation"
        wait_until(lambda: all(n.get_health().get("links") == 2 for n in nodes))
        assert [node.get_health()["waiting_for"] for node in nodes] == 3 * [waiting]
        assert (contract.call_view("height"), [*map(dump_wal, nodes)]) == (0, signed)
