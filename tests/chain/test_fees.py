"""What transactions pay, and what becomes of those that the chain does not mine."""

import threading
from contextlib import suppress

import pytest

from bladenet.chain import transaction_manager
from bladenet.chain.fees import GWEI, MAX_GWEI_VARIABLE, GasPriceTooHighError
from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient
from bladenet.chain.rpc_errors import RpcError
from bladenet.chain.sender import TransactionSender
from bladenet.chain.transaction_manager import (
    InsufficientFundsError,
    TransactionRejectedError,
    TransactionUnconfirmedError,
)
from bladenet.errors import BadInput
from tests.chain.chains import Payer, get_shared_chain_url, make_unique_deployment, on_both_chains
from tests.chain.proxy import run_proxy


@pytest.fixture(scope="module")
def private_chain_url():
    with LocalChain("anvil", None) as chain:
        yield chain.url


@pytest.fixture
def paused_payer(private_chain_url):
    """A payer on a chain that mines only when the test says so."""
    payer = Payer(private_chain_url)
    payer.rpc.request("evm_setAutomine", False)
    set_base_fee(payer.rpc, GWEI)
    yield payer
    payer.rpc.request("anvil_dropAllTransactions")
    set_base_fee(payer.rpc, GWEI)
    payer.rpc.request("evm_setAutomine", True)


def set_base_fee(rpc, wei):
    rpc.request("anvil_setNextBlockBaseFeePerGas", hex(wei))
    rpc.request("evm_mine")


def create_recording_handler(sent, mines_after=None, rpc=None):
    """Return a handler that adds each new transaction to `sent`, and mines at `mines_after`."""

    def handle_request(method, params, forward):
        reply = forward()
        if method == "eth_sendRawTransaction" and "result" in reply and params[0] not in sent:
            sent.append(params[0])
            if len(sent) == mines_after:
                rpc.request("evm_mine")
        return reply

    return handle_request


def test_a_long_series_pays_no_more_per_gas_than_its_first_transaction(private_chain_url):
    payer = Payer(private_chain_url)
    prices = payer.collect_gas_prices(TransactionSender(payer.rpc, simulate_first=False), 200)
    assert max(prices) == prices[0]


@on_both_chains
@pytest.mark.parametrize("lacks", ["nothing", "a base fee", "a suggested tip"])
def test_transaction_pays_at_most_the_suggested_gas_price(kind, lacks):
    payer = Payer(get_shared_chain_url(kind))

    def handle_request(method, params, forward):
        reply = forward()
        if lacks == "a base fee" and method == "eth_getBlockByNumber":
            del reply["result"]["baseFeePerGas"]
        if lacks == "a suggested tip" and method == "eth_maxPriorityFeePerGas":
            return {"error": {"code": -32601, "message": "no such method"}}
        return reply

    with run_proxy(payer.url, handle_request) as url:
        suggested_price, receipt = (
            payer.rpc.get_gas_price(),
            payer.send_payment(TransactionSender(RpcClient(url))),
        )
    assert receipt["effectiveGasPrice"] <= suggested_price
    assert receipt["type"] == (0 if lacks == "a base fee" else 2)


def test_timeout_alone_never_raises_the_fee(paused_payer):
    sent = []
    with run_proxy(paused_payer.url, create_recording_handler(sent)) as url:
        sender = TransactionSender(RpcClient(url), timeout_seconds=0.01)
        for wei in (1, 1, 2, 3, 1):
            with pytest.raises((TransactionUnconfirmedError, RpcError)):
                paused_payer.send_payment(sender, wei)
    paused_payer.rpc.request("evm_mine")
    assert (len(sent), paused_payer.rpc.get_balance(paused_payer.payee)) == (1, 1)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_transaction_stuck_under_a_risen_base_fee_is_replaced(paused_payer, restarted):
    rpc, sent = paused_payer.rpc, []
    with run_proxy(paused_payer.url, create_recording_handler(sent, 2, rpc)) as url:
        sender = TransactionSender(RpcClient(url), timeout_seconds=0.05)
        with pytest.raises(TransactionUnconfirmedError):
            paused_payer.send_payment(sender)
        set_base_fee(rpc, 40 * GWEI)
        assert rpc.get_balance(paused_payer.payee) == 0
        receipt = paused_payer.send_payment(
            TransactionSender(RpcClient(url), timeout_seconds=0.05) if restarted else sender
        )
    set_base_fee(rpc, GWEI)
    assert 30 * GWEI < receipt["effectiveGasPrice"] < 42 * GWEI
    assert rpc.get_balance(paused_payer.payee) == 1


def test_send_rebroadcasts_a_transaction_that_the_pool_dropped(paused_payer, monkeypatch):
    monkeypatch.setattr(transaction_manager, "RESEND_INTERVAL_SECONDS", 0.02)
    sends = []

    def handle_request(method, params, forward):
        reply = forward()
        if method == "eth_sendRawTransaction":
            sends.append(params[0])
            paused_payer.rpc.request("evm_mine" if sends[1:] else "anvil_dropAllTransactions")
        return reply

    with run_proxy(paused_payer.url, handle_request) as url:
        paused_payer.send_payment(TransactionSender(RpcClient(url), timeout_seconds=30))
    assert (len(sends), len(set(sends)), paused_payer.rpc.get_balance(paused_payer.payee)) == (
        2,
        1,
        1,
    )


@pytest.mark.parametrize("is_stuck", [False, True])
def test_second_sender_with_the_same_key_waits_unless_the_first_is_stuck(paused_payer, is_stuck):
    with suppress(TransactionUnconfirmedError):
        paused_payer.send_payment(TransactionSender(paused_payer.rpc, timeout_seconds=0.01), wei=1)
    mining = threading.Event()

    def handle_request(method, params, forward):
        reply = forward()
        if not is_stuck and params[1:] == ["pending"]:
            mining.set()
        if mining.is_set() or (method == "eth_sendRawTransaction" and "result" in reply):
            paused_payer.rpc.request("evm_mine")
        return reply

    with run_proxy(paused_payer.url, handle_request) as url:
        paused_payer.send_payment(
            TransactionSender(RpcClient(url), timeout_seconds=0.05 if is_stuck else 30), wei=10
        )
    assert paused_payer.rpc.get_balance(paused_payer.payee) == (10 if is_stuck else 11)


def test_ganache_refuses_the_second_of_two_pending_senders_and_loses_neither():
    with LocalChain("ganache", None, block_seconds=3600) as chain:
        payer = Payer(chain.url)
        with suppress(TransactionUnconfirmedError):
            payer.send_payment(TransactionSender(payer.rpc, timeout_seconds=0.01), wei=1)
        with pytest.raises(TransactionRejectedError, match="underpriced"):
            payer.send_payment(TransactionSender(payer.rpc, timeout_seconds=0.01), wei=10)
        payer.rpc.request("evm_mine")
        with suppress(TransactionUnconfirmedError):
            payer.send_payment(TransactionSender(payer.rpc, timeout_seconds=0.01), wei=10)
        payer.rpc.request("evm_mine")
        assert payer.rpc.get_balance(payer.payee) == 11


def test_gas_price_above_the_configured_maximum_raises(paused_payer, monkeypatch):
    set_base_fee(paused_payer.rpc, 900 * GWEI)
    sender = TransactionSender(paused_payer.rpc, timeout_seconds=0.01)
    with pytest.raises(
        GasPriceTooHighError, match=f"at most 500; wait, or raise {MAX_GWEI_VARIABLE}"
    ):
        paused_payer.send_payment(sender)
    for invalid_value in ("dear", "0", "nan", "inf"):
        monkeypatch.setenv(MAX_GWEI_VARIABLE, invalid_value)
        with pytest.raises(BadInput, match="positive number"):
            paused_payer.send_payment(sender)
    monkeypatch.setenv(MAX_GWEI_VARIABLE, "1000")
    with pytest.raises(TransactionUnconfirmedError):
        paused_payer.send_payment(sender)
    paused_payer.rpc.request("evm_mine")
    assert paused_payer.rpc.get_balance(paused_payer.payee) == 1


@on_both_chains
@pytest.mark.parametrize("wei", [0, 10**18])
def test_insufficient_funds_error_names_the_account(kind, wei):
    payer = Payer(get_shared_chain_url(kind))
    payer.key = make_unique_deployment().buyer
    with pytest.raises(
        InsufficientFundsError, match=f"{payer.key.address.hex()} holds 0 ETH and needs"
    ):
        payer.send_payment(TransactionSender(payer.rpc), wei)
