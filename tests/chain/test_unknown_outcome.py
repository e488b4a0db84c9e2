"""A send whose outcome is unknown takes effect exactly once."""

import random

import pytest

from bladenet.chain import transaction_manager
from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.chain.sender import TransactionSender
from bladenet.chain.transaction_manager import TransactionRejectedError, TransactionUnconfirmedError
from scripts.support.federations import ETHER
from tests.chain.chains import DeployedFederation, Payer, get_shared_chain_url, on_both_chains
from tests.chain.proxy import GATEWAY_TIMEOUT, HttpReply, create_failing_gateway, run_proxy

FAILURES = {
    **{f"status {status}": HttpReply(status, b"") for status in (408, 500, 502, 503, 504, 524)},
    "status 500 with a refusal": HttpReply(500, b'{"error": {"message": "nonce too low"}}'),
    "dropped connection": None,
    "upstream timeout": {"error": {"code": -32603, "message": "upstream request timed out"}},
    "repeated by the gateway": {"error": {"code": -32000, "message": "nonce too low"}},
    "malformed result": {"result": "0x"},
}


@pytest.fixture(autouse=True)
def _shorten_resend_interval(monkeypatch):
    monkeypatch.setattr(transaction_manager, "RESEND_INTERVAL_SECONDS", 0.01)


@pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)
def test_a_deposit_that_is_delivered_before_a_failure_is_made_once(failure):
    federation = DeployedFederation(members=3)
    buyer = federation.create_funded_key(5 * ETHER)
    with run_proxy(federation.url, create_failing_gateway(failure, lagging_lookup_count=12)) as url:
        [event] = FederationContract.from_address(RpcClient(url), federation.address).fund(
            buyer, ETHER
        )
    assert event.amount == federation.contract.call_view("depositOf", buyer.address) == ETHER


def test_ganache_does_not_get_a_mined_transaction_with_nonce_zero_again():
    payer = Payer(get_shared_chain_url("ganache"))
    payer.rpc.request("evm_setAccountNonce", to_hex(payer.key.address), "0x0")
    with run_proxy(payer.url, create_failing_gateway(HttpReply(502, b""), 12)) as url:
        payer.send_payment(TransactionSender(RpcClient(url)))
    assert payer.rpc.get_balance(payer.payee) == 1


@on_both_chains
def test_payments_through_random_gateway_failures_each_arrive_once(kind):
    payer, rng = Payer(get_shared_chain_url(kind)), random.Random(0)

    def handle_request(method, params, forward):
        if method == "eth_sendRawTransaction" and rng.random() < 0.8:
            if rng.random() < 0.5:
                forward()
            return rng.choice([GATEWAY_TIMEOUT, None, FAILURES["upstream timeout"]])
        if method == "eth_getTransactionReceipt" and rng.random() < 0.7:
            return rng.choice([GATEWAY_TIMEOUT, {"result": None}])
        return forward()

    with run_proxy(payer.url, handle_request) as url:
        sender = TransactionSender(RpcClient(url))
        for exponent in range(12):
            payer.send_payment(sender, 10**exponent)
    assert payer.rpc.get_balance(payer.payee) == int(12 * "1")


def test_repeating_an_unconfirmed_payment_returns_the_first_receipt():
    payer = Payer(get_shared_chain_url())
    hides_receipts = True

    def handle_request(method, params, forward):
        is_hidden = hides_receipts and method == "eth_getTransactionReceipt"
        return GATEWAY_TIMEOUT if is_hidden else forward()

    with run_proxy(payer.url, handle_request) as url:
        sender = TransactionSender(RpcClient(url), timeout_seconds=0.05)
        with pytest.raises(TransactionUnconfirmedError, match="may yet be mined") as unconfirmed:
            payer.send_payment(sender)
        hides_receipts = False
        assert payer.send_payment(sender)["transactionHash"] in unconfirmed.value.hashes
    assert payer.rpc.get_balance(payer.payee) == 1


def test_rejection_by_the_pool_raises_without_waiting():
    payer = Payer(get_shared_chain_url())
    rejection = {"error": {"code": -32000, "message": "exceeds block gas limit"}}

    def handle_request(method, params, forward):
        return rejection if method == "eth_sendRawTransaction" else forward()

    with (
        run_proxy(payer.url, handle_request) as url,
        pytest.raises(TransactionRejectedError, match="block gas limit"),
    ):
        payer.send_payment(TransactionSender(RpcClient(url)))
