import dataclasses
from contextlib import suppress
from itertools import count

import pytest
from msgspec.structs import replace

from bladenet.audit.contract import audit_contract
from bladenet.chain import federation, transaction_manager
from bladenet.chain.contract_settlement import ContractSettlement
from bladenet.chain.memory_settlement import InMemorySettlement
from bladenet.chain.rpc_errors import RpcUnavailableError
from bladenet.chain.transaction_manager import TransactionUnconfirmedError
from bladenet.errors import BladenetError
from bladenet.incentives.parameters import PayoutRule
from scripts.support.federations import ETHER, MILLI, generate_blocks, settle_full_run
from tests.chain.chains import (
    DeployedFederation,
    assert_reverts,
    get_shared_chain_url,
    make_unique_deployment,
    on_both_chains,
)
from tests.chain.proxy import run_proxy


@pytest.fixture(params=["memory", "contract"])
def settlement_factory(request):
    if request.param == "memory":
        return InMemorySettlement
    return lambda deployment: ContractSettlement(get_shared_chain_url(), deployment)


def assert_paid_as_in_memory_and_empty(url, deployment, attempts=None):
    memory, settlement = InMemorySettlement(deployment), ContractSettlement(url, deployment)
    assert settle_full_run(settlement, deployment, attempts) == settle_full_run(
        memory, deployment, attempts
    )
    audit = audit_contract(url, settlement.federation.address)
    assert (audit.findings, audit.totals, audit.balance) == ([], memory.contract_model.totals, 0)
    assert audit.totals.credited > 0


@on_both_chains
@pytest.mark.parametrize("rule", PayoutRule)
def test_a_run_ends_with_everyone_paid_and_the_contract_empty(kind, rule):
    deployment = make_unique_deployment(
        members=3, rule=rule, round_cap=60 * MILLI, min_interval_seconds=60
    )
    assert_paid_as_in_memory_and_empty(get_shared_chain_url(kind), deployment, attempts={2: 2})


@on_both_chains
def test_a_run_killed_after_every_change_resumes_and_pays_once(kind, monkeypatch):
    """Each attempt loses its connection as soon as it has made one change on the chain."""
    monkeypatch.setattr(federation, "BATCH_SIZE", 2)
    monkeypatch.setattr(federation, "MAX_SIGNATURES_PER_CALL", 1)
    deployment = make_unique_deployment(members=3, rounds=2, round_cap=10 * MILLI, posted_at_once=2)
    alive = True

    def disconnect_after_one_change(method, params, forward):
        nonlocal alive
        reply = forward() if alive else None
        if method.startswith(("eth_send", "evm_setAccountNonce", "anvil_setNonce")):
            alive = False
        return reply if alive else None

    with run_proxy(get_shared_chain_url(kind), disconnect_after_one_change) as url:
        for attempt_count in count(1):
            alive = True
            with suppress(RpcUnavailableError):
                settle_full_run(ContractSettlement(url, deployment), deployment, {1: 1})
                break
            assert attempt_count < 30
    # The buyer's account, founding, stakes, an advance, blocks, closing, withdrawals, and the last.
    assert attempt_count == 1 + 2 + 2 + 1 + 2 * 3 + 2 + 2 + 1
    assert_paid_as_in_memory_and_empty(get_shared_chain_url(kind), deployment, {1: 1})


@on_both_chains
def test_a_deposit_whose_receipt_times_out_and_is_retried_pays_once(kind, monkeypatch):
    f = DeployedFederation(kind, members=3)
    buyer = f.create_funded_key(ETHER)
    with monkeypatch.context() as patch:
        patch.setattr(transaction_manager, "RECEIPT_TIMEOUT_SECONDS", 0.05)
        pause, resume = {
            "anvil": (("evm_setAutomine", False), ("evm_setAutomine", True)),
            "ganache": (("miner_stop",), ("miner_start",)),
        }[kind]
        f.rpc.request(*pause)
        try:
            for _ in range(2):
                with pytest.raises(BladenetError):
                    f.settlement.fund_up_to(buyer, ETHER)
        finally:
            f.rpc.request(*resume)
    f.rpc.request("evm_mine")
    assert f.contract.call_view("depositOf", buyer.address) == ETHER
    f.settlement.fund_up_to(buyer, ETHER)
    assert f.contract.call_view("depositOf", buyer.address) == ETHER


@on_both_chains
def test_a_block_whose_receipt_times_out_and_is_retried_pays_once(kind, monkeypatch):
    f = DeployedFederation(kind, members=3)
    block, late = next(f.blocks), True

    def hide_receipts(method, params, forward):
        return {"result": None} if late and method == "eth_getTransactionReceipt" else forward()

    monkeypatch.setattr(transaction_manager, "RECEIPT_TIMEOUT_SECONDS", 0.05)
    with run_proxy(f.url, hide_receipts) as url:
        settlement = ContractSettlement(url, f.deployment)
        with pytest.raises(TransactionUnconfirmedError):
            settlement.finalise_block(*block)
        late = False
        credits = settlement.finalise_block(*block)
    assert (
        f.contract.call_view("inEscrow")
        == f.deployment.budget - sum(credits.values())
        < f.deployment.budget
    )


def test_deposit_succeeds_if_the_response_to_its_send_is_lost():
    f = DeployedFederation()

    def drop_send_response(method, params, forward):
        reply = forward()
        return None if method == "eth_sendRawTransaction" else reply

    with run_proxy(f.url, drop_send_response) as url:
        ContractSettlement(url, f.deployment).fund_up_to(f.buyer, 11 * ETHER)
    assert f.contract.call_view("inEscrow") == 11 * ETHER


def test_every_settlement_method_is_idempotent(settlement_factory):
    deployment, other_buyer = make_unique_deployment(budget=MILLI), make_unique_deployment().buyer
    settlement = settlement_factory(deployment)
    for _ in range(2):
        settlement.deploy_contract()
        settlement.fund_up_to(deployment.buyer, 2 * MILLI)
        settlement.fund_up_to(other_buyer, 3 * MILLI)
    first = settle_full_run(settlement, deployment)
    assert 5 * MILLI - 4 < sum(sum(credits.values()) for credits in first) <= 5 * MILLI
    settlement.fund_up_to(other_buyer, 3 * MILLI)
    assert settle_full_run(settlement, deployment) == first


def test_both_backends_revert_with_the_same_errors(settlement_factory):
    deployment = make_unique_deployment(rounds=2)
    settlement = settlement_factory(deployment)
    settlement.deploy_contract()
    (first, endorsements), second = generate_blocks(deployment)
    with assert_reverts("NotCurrent"):
        settlement.finalise_block(*second)
    with assert_reverts("NoMajority"):
        settlement.finalise_block(first, endorsements[:2])
    with assert_reverts("SignersOutOfOrder"):
        settlement.finalise_block(first, endorsements[::-1])
    settlement.finalise_block(first, endorsements)
    with assert_reverts("NotCurrent"):
        settlement.finalise_block(replace(first, body=bytes(32)), endorsements)
    with assert_reverts("TooEarly"):
        settlement.close()
    settlement.finalise_block(*second)
    with assert_reverts("AllRoundsDone"):
        settlement.finalise_block(replace(second[0], height=3), endorsements)


def test_invalid_parameters_are_rejected_before_any_transaction(settlement_factory):
    with assert_reverts("BadTerms"):
        settlement_factory(make_unique_deployment(round_cap=2**88))


def test_the_chain_of_another_run_is_refused():
    f = DeployedFederation()
    with pytest.raises(BladenetError, match="another run"):
        ContractSettlement(
            f.url, dataclasses.replace(f.deployment, genesis=bytes(32))
        ).deploy_contract()
