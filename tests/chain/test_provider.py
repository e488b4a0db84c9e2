import logging

import pytest
from eth_abi import encode

from bladenet.chain.provider import BUSY_ATTEMPTS, Provider
from bladenet.chain.rpc import ChainBlock, RpcClient, Transaction, from_hex
from bladenet.chain.rpc_errors import RpcBusyError, RpcError, RpcUnavailableError
from tests.chain.proxy import HttpReply, run_proxy

RATE_LIMIT_REPLIES = [
    *(HttpReply(status, b"") for status in (429, 502, 503)),
    {"error": {"code": -32005, "message": "project ID request rate exceeded"}},
    {"error": {"code": -32016, "message": "over rate limit"}},
]


@pytest.fixture
def sleep_durations(monkeypatch):
    monkeypatch.setattr(Provider.make_request.retry, "sleep", (slept := []).append)
    return slept


def test_every_form_of_rate_limit_is_retried_with_backoff(sleep_durations):
    replies = [{"result": "0x7"}, *RATE_LIMIT_REPLIES]
    with run_proxy("", lambda *_: replies.pop()) as url:
        assert RpcClient(url).get_chain_id() == 7
    assert sleep_durations == sorted(set(sleep_durations)) and len(sleep_durations) == len(
        RATE_LIMIT_REPLIES
    )


def test_retries_of_a_busy_server_stop_after_a_minute(sleep_durations):
    with (
        run_proxy("", lambda *_: RATE_LIMIT_REPLIES[0]) as url,
        pytest.raises(RpcBusyError, match="too many requests"),
    ):
        RpcClient(url).get_chain_id()
    assert len(sleep_durations) == BUSY_ATTEMPTS - 1 and 60 < sum(sleep_durations) < 120


def test_error_that_is_not_a_rate_limit_is_not_retried(sleep_durations):
    error_reply = {"error": {"code": -32005, "message": "query returned more than 10000 results"}}
    with run_proxy("", lambda *_: error_reply) as url, pytest.raises(RpcError):
        RpcClient(url).request("eth_getLogs")
    assert not sleep_durations


def test_a_redirect_is_not_followed():
    with (
        run_proxy("", lambda *_: {"result": "0x7"}) as other,
        run_proxy("", lambda *_: HttpReply(307, b"", other)) as url,
        pytest.raises(RpcError, match="307"),
    ):
        RpcClient(url).get_chain_id()


def test_an_api_key_in_the_url_stays_out_of_errors():
    with run_proxy("", lambda *_: None) as url, pytest.raises(RpcUnavailableError) as caught:
        RpcClient(f"{url}/v3/secret").get_chain_id()
    assert "secret" not in str(caught.value)


def test_an_api_key_in_the_url_stays_out_of_web3s_log(caplog):
    caplog.set_level(logging.DEBUG, "web3")
    with run_proxy("", lambda *_: {"result": "0x7"}) as url:
        RpcClient(f"{url}/v3/secret").get_chain_id()
    assert "eth_chainId" in caplog.text and "secret" not in caplog.text


def test_a_revert_that_asks_for_a_ccip_read_is_an_ordinary_error():
    lookup = (
        "0x556f1830"
        + encode(
            ["address", "string[]", "bytes", "bytes4", "bytes"],
            [bytes(20), ["http://127.0.0.1:1/{sender}/{data}"], b"", bytes(4), b""],
        ).hex()
    )
    revert = {"error": {"code": 3, "message": "execution reverted", "data": lookup}}
    with run_proxy("", lambda *_: revert) as url, pytest.raises(RpcError) as caught:
        RpcClient(url).call(Transaction(bytes(20), b"", 21_000))
    assert caught.value.data == from_hex(lookup)


def test_a_proof_of_authority_block_with_long_extra_data_is_read():
    block = {"number": "0x5", "hash": "0x" + 32 * "11", "timestamp": "0x9"}
    with run_proxy("", lambda *_: {"result": block | {"extraData": "0x" + 200 * "ab"}}) as url:
        assert RpcClient(url).get_block(5) == ChainBlock(5, 32 * b"\x11", 9, None)


@pytest.mark.parametrize("result", [7, True, "7", "0x", "0xzz", "-0x7", [], {}, None])
def test_a_malformed_quantity_is_never_taken_for_a_number(result):
    with run_proxy("", lambda *_: {"result": result}) as url, pytest.raises(RpcUnavailableError):
        RpcClient(url).get_block_number()
