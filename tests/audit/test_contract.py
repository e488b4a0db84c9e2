import socket
from collections import Counter

import pytest
from eth_utils import event_abi_to_log_topic

from bladenet.audit.contract import audit_contract
from bladenet.chain import rpc as rpc_module
from bladenet.chain.rpc import from_hex, to_hex
from bladenet.chain.versions import FEDERATION
from bladenet.errors import BadInput
from bladenet.primitives.signing import hash_words
from scripts.support.federations import ETHER
from tests.chain.chains import DeployedFederation, get_shared_chain_url, on_both_chains
from tests.chain.full_lifecycle import run_full_lifecycle
from tests.chain.harness import HostilePayee
from tests.chain.proxy import run_proxy


def get_rules(audit):
    return {finding.rule for finding in audit.findings}


def audit_through_proxy(handler):
    deployment = run_full_lifecycle()
    with run_proxy(deployment.url, handler) as url:
        return audit_contract(url, deployment.address)


def increment_word(data, word):
    """Add one to the 32-byte `word` of `data`, counted from the end if negative."""
    raw = bytearray(from_hex(data))
    start = 32 * word % len(raw)
    raw[start : start + 32] = (int.from_bytes(raw[start : start + 32]) + 1).to_bytes(32)
    return to_hex(raw)


def filter_logs(logs, name):
    [event] = (e for e in FEDERATION.abi if e["type"] == "event" and e["name"] == name)
    return [log for log in logs if from_hex(log["topics"][0]) == event_abi_to_log_topic(event)]


def audit_with_modified_logs(modify_logs):
    def handle_request(method, params, forward):
        reply = forward()
        if method == "eth_getLogs" and reply["result"]:
            modify_logs(reply["result"])
        return reply

    return audit_through_proxy(handle_request)


@on_both_chains
def test_an_honest_contract_history_has_no_findings(kind):
    deployment = run_full_lifecycle(kind)
    audit = audit_contract(deployment.url, deployment.address)
    assert audit.findings == []
    assert (audit.domain, audit.terms, audit.headers) == (
        deployment.domain,
        deployment.terms,
        deployment.headers,
    )
    assert (audit.genesis, audit.initial_model) == (
        deployment.deployment.genesis,
        deployment.deployment.model,
    )
    assert audit.admissions[:-1] == deployment.deployment.admissions
    assert audit.endorsers[1] == [member.address for member in deployment.members[:4]]
    assert (audit.totals.funded, audit.totals.staked, audit.totals.slashed) == (
        11 * ETHER,
        7 * ETHER,
        ETHER,
    )
    left = sum(
        sum(deployment.contract.read_withdrawable(member.address))
        for member in deployment.members[4:]
    )
    assert audit.balance == audit.totals.balance == left
    assert len(audit.trusted) == 2


def test_a_payout_finding_names_the_block_and_the_peer():
    def increment_last_credit(logs):
        log = filter_logs(logs, "Credited")[1]
        log["data"] = increment_word(log["data"], -1)

    [finding] = audit_with_modified_logs(increment_last_credit).findings
    assert (finding.height, finding.peer, finding.rule) == (
        2,
        run_full_lifecycle().members[-1].address,
        "WrongPayout",
    )


@pytest.mark.parametrize(
    ("event", "which", "word", "rule"),
    [
        ("Founded", 0, 0, "WrongHead"),  # The genesis.
        ("Founded", 0, 9, "WrongPayout"),  # The worker's fee.
        ("Funded", 1, 0, "WrongWithdrawal"),
        ("Admitted", -1, 0, "NoMajority"),  # The offer.
        ("Joined", 0, 0, "WrongWithdrawal"),
        ("Finalised", 0, 0, "NotCurrent"),  # The attempt.
        ("Finalised", 0, 1, "WrongHead"),
        ("Finalised", 1, 2, "NoMajority"),  # The body.
        ("Finalised", 2, 3, "WrongState"),  # The model.
        ("Finalised", 1, -1, "WrongHead"),  # A claim.
        ("Credited", -1, -1, "WrongPayout"),  # At the closing.
        ("Slashed", 0, 0, "WrongSlash"),
        ("Withdrawn", 0, 1, "WrongWithdrawal"),
        ("Refunded", 0, 1, "WrongWithdrawal"),
    ],
)
def test_a_modified_event_is_a_finding(event, which, word, rule):
    def modify_event(logs):
        log = filter_logs(logs, event)[which]
        log["data"] = increment_word(log["data"], word)

    audit = audit_with_modified_logs(modify_event)
    assert rule in get_rules(audit)


@pytest.mark.parametrize(
    ("event", "rule"),
    [
        ("Joined", "FoundersAwaited"),
        ("Finalised", "StrayEvent"),
        ("Credited", "WrongPayout"),
        ("Advanced", "NotCurrent"),
        ("Left", "WrongState"),
        ("Slashed", "WrongWithdrawal"),
        ("Closed", "NothingOwed"),
        ("Refunded", "MissingFunds"),
    ],
)
def test_an_omitted_event_is_a_finding(event, rule):
    assert rule in get_rules(
        audit_with_modified_logs(lambda logs: logs.remove(filter_logs(logs, event)[0]))
    )


def test_swapped_blocks_are_a_finding():
    def swap_blocks(logs):
        a, b = (logs.index(log) for log in filter_logs(logs, "Finalised")[:2])
        for one, other in zip(logs[a : a + 2], logs[b : b + 2], strict=True):
            for key in ("topics", "data"):
                one[key], other[key] = other[key], one[key]

    assert {"NotCurrent", "WrongHead"} <= get_rules(audit_with_modified_logs(swap_blocks))


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        ("finalise", "NoMajority"),
        ("slash", "NotAnOffence"),
        ("close", "NoMajority"),
        ("remove", "NoMajority"),
        ("joinFor", "NoConsent"),
    ],
)
def test_forged_signatures_are_a_finding(function, rule):
    def handle_request(method, params, forward):
        reply = forward()
        if method == "eth_getTransactionByHash" and reply["result"]["to"]:
            name, arguments = FEDERATION.decode_call(from_hex(reply["result"]["input"]))
            if name == function:
                *others, signatures = arguments
                forged = signatures[::-1] if name == "slash" else signatures[:2]
                reply["result"]["input"] = to_hex(FEDERATION.encode_call(name, *others, forged))
        return reply

    assert get_rules(audit_through_proxy(handle_request)) == {rule}


def test_forged_early_endorsements_and_modified_deferred_entries_are_findings():
    deployment = DeployedFederation(posted_at_once=0)
    header, endorsements = next(deployment.blocks)
    deployment.contract.endorse(deployment.buyer, header, endorsements)
    deployment.contract.finalise_block(deployment.buyer, header, [])

    def handle_request(method, params, forward):
        reply = forward()
        if method == "eth_getLogs":
            for log in filter_logs(reply["result"], event):
                log["data"] = increment_word(log["data"], -1)
        return reply

    with run_proxy(deployment.url, handle_request) as url:
        for event, rule in (("Endorsed", "NoMajority"), ("Deferred", "WrongEntries")):
            assert get_rules(audit_contract(url, deployment.address)) == {rule}, event


def test_timestamps_before_the_interval_or_deadline_are_findings():
    def handle_request(method, params, forward):
        reply = forward()
        if method == "eth_getBlockByNumber":
            reply["result"]["timestamp"] = "0x1"
        return reply

    early = [
        finding.height
        for finding in audit_through_proxy(handle_request).findings
        if finding.rule == "TooEarly"
    ]
    assert early == [1, 2, 2, 3]  # Three blocks and one advance.


def test_an_unknown_constructor_is_a_finding():
    def handle_request(method, params, forward):
        reply = forward()
        if method == "eth_getTransactionByHash" and not reply["result"]["to"]:
            reply["result"]["input"] = "0x5b" + reply["result"]["input"][2:]
        return reply

    assert get_rules(audit_through_proxy(handle_request)) == {"WrongBytecode"}


def test_modified_bytecode_is_a_finding():
    deployment = DeployedFederation()
    deployment.rpc.request(
        "anvil_setCode",
        to_hex(deployment.address),
        to_hex(deployment.rpc.get_code(deployment.address) + b"\0"),
    )
    assert get_rules(audit_contract(deployment.url, deployment.address)) == {"WrongBytecode"}


def test_a_credit_written_into_storage_is_a_finding():
    deployment = DeployedFederation()
    member, contract = deployment.members[2].address, to_hex(deployment.address)
    slots = [to_hex(hash_words(member, mapping)) for mapping in range(20)]
    [slot] = [
        s
        for s in slots
        if int(deployment.rpc.request("eth_getStorageAt", contract, s, "latest"), 16)
    ]
    deployment.rpc.request(
        "anvil_setStorageAt", contract, slot, to_hex((ETHER << 8 | 2).to_bytes(32))
    )
    [finding] = audit_contract(deployment.url, deployment.address).findings
    assert (finding.peer, finding.rule) == (member, "WrongState")
    assert f"credit is {ETHER}" in finding.detail


@pytest.mark.parametrize(("wei", "found"), [(-1, {"MissingFunds"}), (1, set())])
def test_missing_ether_is_a_finding_and_forced_ether_is_not(wei, found):
    deployment = DeployedFederation()
    deployment.rpc.request(
        "anvil_setBalance", to_hex(deployment.address), hex(deployment.get_balance() + wei)
    )
    assert get_rules(audit_contract(deployment.url, deployment.address)) == found


def test_a_block_relayed_by_a_contract_passes_and_is_listed_as_trusted():
    deployment = DeployedFederation()
    HostilePayee(deployment.rpc, deployment.buyer, refuses=False).bind_federation(
        deployment.address
    ).finalise_block(deployment.buyer, *next(deployment.blocks))
    audit = audit_contract(deployment.url, deployment.address)
    assert (audit.findings, len(audit.headers), audit.endorsers) == ([], 1, {})
    assert "1 call" in audit.trusted[-1]


def test_a_block_made_final_during_the_audit_is_included():
    deployment = DeployedFederation()

    def handle_request(method, params, forward):
        if method == "eth_getLogs" and not deployment.contract.call_view("height"):
            deployment.finalise_blocks()
        return forward()

    with run_proxy(deployment.url, handle_request) as url:
        audit = audit_contract(url, deployment.address)
    assert (audit.findings, len(audit.headers)) == ([], 1)


def make_rpc_error(message):
    return {"error": {"code": -32005, "message": message}}


def limit_block_ranges(method, params, forward):
    if (
        method == "eth_getLogs"
        and int(params[0]["toBlock"], 16) > int(params[0]["fromBlock"], 16) + 2
    ):
        return make_rpc_error("range too wide")
    return forward()


def limit_result_count(method, params, forward):
    reply = forward()
    return (
        make_rpc_error("too many logs")
        if method == "eth_getLogs" and reply["result"][10:]
        else reply
    )


def truncate_results(method, params, forward):
    reply = forward()
    return {"result": reply["result"][:10]} if method == "eth_getLogs" else reply


def drop_transaction_index(method, params, forward):
    by_hash = method in ("eth_getTransactionByHash", "eth_getTransactionReceipt")
    return {"result": None} if by_hash else forward()


def reject_historical_state(method, params, forward):
    if method in ("eth_call", "eth_getBalance", "eth_getCode") and params[-1] not in (
        "latest",
        hex(run_full_lifecycle().rpc.get_block_number()),
    ):
        return make_rpc_error("missing trie node")
    return forward()


@pytest.mark.parametrize(
    "provider",
    [
        limit_block_ranges,
        limit_result_count,
        truncate_results,
        drop_transaction_index,
        reject_historical_state,
    ],
)
def test_a_limited_provider_gives_the_same_audit(provider, monkeypatch):
    monkeypatch.setattr(rpc_module, "FULL_PAGE_LOGS", 10)
    assert audit_through_proxy(provider) == audit_contract(
        run_full_lifecycle().url, run_full_lifecycle().address
    )


@pytest.mark.parametrize(
    "lost",
    [
        {"eth_getLogs": {"result": []}},
        {"eth_getLogs": make_rpc_error("pruned history unavailable")},
        {"eth_getTransactionByHash": {"result": None}, "eth_getBlockReceipts": {"result": None}},
    ],
)
def test_a_server_without_the_history_gives_no_finding_and_says_what_is_needed(lost):
    with pytest.raises(BadInput, match="RPC server that keeps the chain's whole history"):
        audit_through_proxy(lambda method, _, forward: lost.get(method) or forward())


@pytest.mark.parametrize("just_before", ["eth_getTransactionByHash", "eth_getBalance"])
def test_a_reorg_during_the_audit_is_not_a_finding(just_before):
    deployment = DeployedFederation()
    deployment.finalise_blocks()
    snapshots = [deployment.rpc.request("evm_snapshot")]
    deployment.finalise_blocks()

    def handle_request(method, params, forward):
        if method == just_before and snapshots:
            deployment.rpc.request("evm_revert", snapshots.pop())
            deployment.rpc.request("anvil_mine", 2)
        return forward()

    with run_proxy(deployment.url, handle_request) as url:
        audit = audit_contract(url, deployment.address)
    assert (audit.findings, len(audit.headers), audit.closed) == ([], 1, False)


def test_a_real_finding_persists_across_retries_on_a_growing_chain():
    deployment = DeployedFederation()
    deployment.rpc.request("anvil_setBalance", to_hex(deployment.address), "0x1")

    def handle_request(method, params, forward):
        if method == "eth_getBalance":
            deployment.rpc.request("evm_mine")
        return forward()

    with run_proxy(deployment.url, handle_request) as url:
        assert get_rules(audit_contract(url, deployment.address)) == {"MissingFunds"}


def test_rpc_request_count_is_linear_in_the_rounds(monkeypatch):
    monkeypatch.setattr(rpc_module, "LOG_PAGE_BLOCKS", 5)
    deployment, requests = DeployedFederation(rounds=15), Counter()

    def handle_request(method, params, forward):
        requests[step] += 1
        return forward()

    with run_proxy(deployment.url, handle_request) as url:
        for step in range(3):
            deployment.finalise_blocks(5)
            assert len(audit_contract(url, deployment.address).headers) == 5 * (step + 1)
    assert requests[2] - requests[1] == requests[1] - requests[0] == 5 * 3 + 1


def test_an_address_without_a_federation_contract_is_bad_input():
    deployment = run_full_lifecycle()
    with pytest.raises(BadInput, match=r"no contract .* on chain 1337; .* not a member's"):
        audit_contract(deployment.url, deployment.buyer.address)
    with pytest.raises(BadInput, match="not a federation"):
        audit_contract(
            deployment.url, HostilePayee(deployment.rpc, deployment.buyer, refuses=True).address
        )


@pytest.mark.parametrize("reply", [["a list"], {"result": 7}, {"error": "no"}, {"result": "0xzz"}])
def test_a_server_with_invalid_rpc_replies_is_bad_input(reply):
    with run_proxy(get_shared_chain_url(), lambda *_: reply) as url, pytest.raises(BadInput):
        audit_contract(url, bytes(20))


def test_an_unreachable_url_is_bad_input():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        port = bound_socket.getsockname()[1]
        for url in (
            f"http://127.0.0.1:{port}",
            f"ws://127.0.0.1:{port}",
            "not a url",
            "http://[",
            "",
        ):
            with pytest.raises(BadInput):
                audit_contract(url, bytes(20))
