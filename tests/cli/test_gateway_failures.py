"""Each command that moves money does so once behind a gateway that delivers and then fails."""

import os

import pytest

from bladenet.audit.contract import audit_contract
from bladenet.chain import transaction_manager
from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.federation import FederationContract
from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.errors import BladenetError
from bladenet.node.contract.caller import ContractCaller
from bladenet.node.federation_directory import read_federation_file
from bladenet.node.replica.actions import Stake
from bladenet.primitives.signing import SigningKey
from bladenet.storage.files import write_versioned
from bladenet.storage.keystore import write_keystore
from scripts.support.federations import ETHER
from tests.chain.proxy import GATEWAY_TIMEOUT, create_failing_gateway, run_proxy
from tests.support.nodes import PASSWORD, TINY_SETTINGS, NodeCluster, invoke_cli
from tests.support.runs import read_summary, write_peers

TINY_OPTIONS = [f"--set={key}={value}" for key, value in TINY_SETTINGS.items()]


@pytest.fixture(scope="module")
def chain_url():
    with LocalChain("ganache", None) as chain:
        yield chain.url


@pytest.fixture
def gateway_url(chain_url):
    with run_proxy(chain_url, create_failing_gateway()) as url:
        yield url


@pytest.fixture(autouse=True)
def _configure_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("BLADENET_PASSWORD", PASSWORD)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def create_buyer(keystore, url):
    write_keystore(keystore, key := SigningKey(os.urandom(32)), PASSWORD, guessable=False)
    DevChainClient(RpcClient(url)).fund_account(key.address)
    return key


def test_create_stake_fund_close_and_withdraw_each_take_one_transaction(
    tmp_path, chain_url, gateway_url
):
    rpc = RpcClient(chain_url)
    cluster = NodeCluster(tmp_path, chain_url)
    proposal_path = tmp_path / "petition.json"
    nodes = [cluster.add_node() for _ in range(4)]
    paths, founder = [node.directory.path for node in nodes], nodes[0].key.address
    for node in nodes:
        write_versioned(node.directory.membership_request, node.membership_request)
    options = ["--rpc", gateway_url, "--out", cluster.path, "--budget", 2, *TINY_OPTIONS]
    invoke_cli("federation", "create", *paths, *options)
    contract = read_federation_file(cluster.path).domain.contract
    for node in nodes:
        invoke_cli("node", "join", node.directory.path, cluster.path, "--rpc", gateway_url)
        assert ContractCaller(RpcClient(gateway_url), contract, node.key).execute_call(Stake(ETHER))
    invoke_cli("federation", "fund", paths[0], 1)
    assert rpc.get_balance(contract) == (2 + 4 + 1) * ETHER

    invoke_cli("withdraw", paths[3], "--leave")
    for path in paths[:2]:
        invoke_cli("federation", "close", path, "--petition", proposal_path)
    payee = SigningKey(os.urandom(32)).address
    for path in paths:
        invoke_cli("withdraw", path, "--to", to_hex(payee))
    assert (rpc.get_balance(contract), rpc.get_balance(payee)) == (0, 7 * ETHER)
    # Nonces start at 1. The founder has deployed, staked, funded and withdrawn.
    assert rpc.get_nonce(founder) == 1 + 4
    assert [rpc.get_nonce(node.key.address) for node in nodes[1:]] == [1 + 3, 1 + 2, 1 + 3]


def test_a_run_by_url_deposits_and_stakes_once(tmp_path, chain_url, gateway_url):
    buyer = create_buyer(keystore := tmp_path / "buyer.json", chain_url)
    balance_before = RpcClient(chain_url).get_balance(buyer.address)
    data = ["--data", write_peers(tmp_path / "data", "abc"), "--label", "broken", *TINY_OPTIONS]
    chain = ["--chain", gateway_url, "--keystore", keystore, "--budget", 2, "--rounds", 2]
    deposit = 'deposits=[{buyer="insurer", ether="0.5", after_round=1}]'
    invoke_cli("run", *data, *chain, "--set", deposit, "--processes", 1, "--out", tmp_path / "run")
    audit = audit_contract(chain_url, bytes.fromhex(read_summary(tmp_path / "run")["contract"][2:]))
    assert (audit.findings, audit.balance) == ([], 0)
    assert (audit.totals.funded, audit.totals.staked) == (5 * ETHER // 2, 3 * ETHER)
    assert balance_before - RpcClient(chain_url).get_balance(buyer.address) < ETHER // 10


@pytest.mark.parametrize("is_delivered", [True, False])
def test_a_fund_command_that_is_repeated_after_an_outage_deposits_once(
    tmp_path, chain_url, monkeypatch, is_delivered
):
    cluster, has_failed = NodeCluster(tmp_path, chain_url), False
    for _ in range(3):
        cluster.add_node()
    cluster.create_federation()
    federation = FederationContract.from_address(
        RpcClient(chain_url), cluster.federation_file.domain.contract
    )
    buyer = create_buyer(keystore := tmp_path / "buyer.json", chain_url)

    def fail_from_first_send(method, params, forward):
        nonlocal has_failed
        if method == "eth_sendRawTransaction" and is_delivered and not has_failed:
            forward()
        has_failed |= method == "eth_sendRawTransaction"
        return GATEWAY_TIMEOUT if has_failed else forward()

    def fund_federation(url):
        invoke_cli("federation", "fund", cluster.path, 1, "--keystore", keystore, "--rpc", url)
        return federation.call_view("depositOf", buyer.address)

    with monkeypatch.context() as patch, run_proxy(chain_url, fail_from_first_send) as url:
        patch.setattr(transaction_manager, "RECEIPT_TIMEOUT_SECONDS", 0.05)
        with pytest.raises(BladenetError, match=r"may yet be mined.*Repeat this command"):
            fund_federation(url)
    assert fund_federation(chain_url) == ETHER
    assert fund_federation(chain_url) == 2 * ETHER
