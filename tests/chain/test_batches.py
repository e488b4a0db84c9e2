"""Operations of several transactions: deployment, relayed stakes and withdrawals, settlement."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec import structs

from bladenet.audit.contract import audit_contract
from bladenet.audit.transactions import group_events_by_call
from bladenet.chain import federation as bindings
from bladenet.chain import withdrawals
from bladenet.chain.contract_settlement import ContractSettlement
from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.events import extract_credits
from bladenet.chain.federation import MAX_GAS, FederationContract
from bladenet.chain.local import LocalChain
from bladenet.chain.memory_settlement import InMemorySettlement
from bladenet.chain.rpc import RpcClient
from bladenet.chain.sender import TransactionSender
from bladenet.chain.statements import (
    create_admission_statement,
    create_closing_statement,
    create_joining_statement,
    create_withdrawal_statement,
)
from bladenet.chain.versions import FederationNotFoundError
from bladenet.consensus.header import Header
from bladenet.errors import BladenetError
from bladenet.experiments.faults.contract import CallContext, SimulatedContract
from bladenet.incentives.accounts import AccountStatus
from bladenet.incentives.parameters import MAX_ACCOUNTS, Admission, Claim, PayoutRule, WorkKind
from bladenet.node.contract.caller import ContractCaller
from bladenet.node.replica.actions import Submit
from scripts.support.federations import ETHER, MILLI, settle_full_run, sign_with_keys
from scripts.support.gas import collect_gas_used
from tests.chain.chains import (
    DeployedFederation,
    assert_reverts,
    get_shared_chain_url,
    make_unique_deployment,
)
from tests.chain.fli_histories import make_worst_case_round
from tests.chain.harness import NonPostingContract
from tests.support.size import FULL_SIZE


def get_event_names(events):
    return [event.name for event in events]


@pytest.fixture
def unposted_settlement():
    """The first block is final, and its entries are not posted."""
    f = DeployedFederation(members=5, posted_at_once=4, round_cap=10 * MILLI)
    f.raw = NonPostingContract(TransactionSender(f.rpc), f.address)
    f.events = f.raw.finalise_block(f.buyer, *next(f.blocks))
    assert get_event_names(f.events) == ["Finalised", "Credited", "Deferred"]
    return f


def test_largest_federation_stays_under_the_gas_limit_in_the_worst_case():
    """Every admission is read, every member has a debt, and FLI takes all of its passes."""
    deployment = make_unique_deployment(members=MAX_ACCOUNTS, rounds=3, rule=PayoutRule.COMPUTE)
    budget, costs, shares, omega = make_worst_case_round(MAX_ACCOUNTS)
    admissions = [
        Admission(k.address, c, c) for k, c in zip(deployment.members, costs, strict=True)
    ]
    terms = structs.replace(deployment.terms, round_cap=budget, omega=omega, worker_fee=0, pool=0)
    deployment = replace(deployment, terms=terms, admissions=admissions, budget=3 * sum(costs))
    claims = tuple(
        Claim(o.member, WorkKind.UPDATE, s) for o, s in zip(admissions, shares, strict=True)
    )
    with LocalChain("anvil", None) as chain:
        settlement, memory = (
            ContractSettlement(chain.url, deployment),
            InMemorySettlement(deployment),
        )
        contract, head = settlement.federation, deployment.genesis
        settlement.deploy_contract(), memory.deploy_contract()
        for height in (1, 2):
            header = Header(height, 0, head, head, head, claims)
            block = (
                header,
                sign_with_keys(
                    deployment.members, contract.get_domain(), header.to_endorsement_statement()
                ),
            )
            assert settlement.finalise_block(*block) == memory.finalise_block(*block)
            head = header.compute_digest()
        newcomer = Admission(deployment.buyer.address)
        signatures = sign_with_keys(
            deployment.members, contract.get_domain(), create_admission_statement(newcomer)
        )
        with assert_reverts("TooManyAccounts"):
            contract.admit(deployment.buyer, newcomer, signatures)
        everyone, majority = [claim.payee for claim in claims], deployment.members[:513]
        signatures = sign_with_keys(majority, contract.get_domain(), create_closing_statement())
        closing = contract.close(deployment.buyer, everyone, signatures)
        assert extract_credits(*closing[:2]) == memory.contract_model.close(everyone) != {}
        settlement.withdraw_funds([*deployment.members, deployment.buyer])
        for member, cost in zip(deployment.members, costs, strict=True):
            assert contract.rpc.get_balance(member.address) == terms.min_stake + 2 * cost
        used = collect_gas_used(contract)
        assert used.keys() >= {"enrol", "joinFor", "endorse", "post", "close", "withdrawFor"}
        assert max(map(max, used.values())) < MAX_GAS - 200_000, used
        if FULL_SIZE:
            audit = audit_contract(chain.url, contract.address)
            assert (audit.findings, audit.balance, len(audit.endorsers[1])) == ([], 0, 513)


def test_a_run_in_many_batches_pays_as_in_memory_and_passes_the_audit(monkeypatch):
    monkeypatch.setattr(bindings, "BATCH_SIZE", 2)
    monkeypatch.setattr(bindings, "MAX_SIGNATURES_PER_CALL", 2)
    deployment = make_unique_deployment(members=5, posted_at_once=2, round_cap=10 * MILLI)
    settlement, memory = (
        ContractSettlement(get_shared_chain_url(), deployment),
        InMemorySettlement(deployment),
    )
    assert settle_full_run(settlement, deployment) == settle_full_run(memory, deployment)
    assert {call: len(gas) for call, gas in collect_gas_used(settlement.federation).items()} == {
        **{"deployment": 1, "enrol": 2, "joinFor": 3, "endorse": 3, "finalise": 3},
        **{"post": 4, "close": 1, "withdrawFor": 3},
    }
    audit = audit_contract(get_shared_chain_url(), settlement.federation.address)
    assert (audit.findings, audit.totals, audit.balance) == ([], memory.contract_model.totals, 0)
    assert (len(audit.trusted), [*map(len, audit.endorsers.values())]) == (2, [3, 3, 3])
    assert audit.founded_in_block == settlement.federation.call_view("foundedInBlock")


def test_incomplete_deployment_takes_no_money_and_only_its_deployer_can_finish_it(monkeypatch):
    deployment, rpc = make_unique_deployment(members=5), RpcClient(get_shared_chain_url())
    buyer, member, admissions = deployment.buyer, deployment.members[0], deployment.admissions
    for key in (buyer, member):
        DevChainClient(rpc).fund_account(key.address, deployment.budget)
    with monkeypatch.context() as patch:
        patch.setattr(bindings, "BATCH_SIZE", 2)
        patch.setattr(FederationContract, "_enrol_founders", lambda *_: [])
        contract = FederationContract.deploy_contract(TransactionSender(rpc), deployment)
    for call in (
        lambda: contract.fund(buyer, ETHER),
        lambda: contract.join(member, ETHER),
        lambda: contract.announce(member, b"here"),
        lambda: contract.close(buyer, []),
    ):
        with assert_reverts("NotFounded"):
            call()
    with assert_reverts("BadDeposit"):
        contract._transact(buyer, "enrol", [], False, value=1)
    with assert_reverts("NotTheFounder"):
        contract._enrol_founders(member, admissions[2:], 1)
    with pytest.raises(FederationNotFoundError, match="not complete"):
        audit_contract(get_shared_chain_url(), contract.address)
    with pytest.raises(BladenetError, match="another run"):
        ContractSettlement(
            get_shared_chain_url(), replace(deployment, genesis=bytes(32))
        ).deploy_contract()
    assert rpc.get_balance(contract.address) == 0
    ContractSettlement(get_shared_chain_url(), deployment).deploy_contract()
    assert contract.call_view("activeMembers") == 5
    with assert_reverts("NotTheFounder"):
        contract._enrol_founders(buyer, [Admission(buyer.address)], 1)


def test_a_relayed_stake_needs_the_members_signature_for_that_amount():
    f = DeployedFederation()
    first, second = newcomers = [make_unique_deployment().buyer for _ in range(2)]
    for admission in (Admission(key.address) for key in newcomers):
        f.contract.admit(
            f.buyer, admission, f.sign_statement(create_admission_statement(admission))
        )
    consents = f.sign_statement(create_joining_statement(2 * ETHER), newcomers)
    for wrong, stake, error in [
        (consents, ETHER, "NotAdmitted"),
        (consents[:1] * 2, 2 * ETHER, "NotAdmitted"),
        (f.sign_statement(create_joining_statement(1), newcomers), 1, "BadStake"),
    ]:
        with assert_reverts(error):
            f.contract.join_for(f.buyer, wrong, stake)
    with assert_reverts("BadStake"):
        halves = [(signature[:32], signature[32:]) for signature in consents]
        f.contract._transact(f.buyer, "joinFor", halves, value=4 * ETHER + 1)
    assert get_event_names(f.contract.join_for(f.buyer, consents, 2 * ETHER)) == [
        "Joined",
        "Joined",
    ]
    assert [f.contract.read_account(key.address).stake for key in (first, second)] == [
        2 * ETHER
    ] * 2
    assert f.contract.call_view("activeMembers") == 6


def test_relayed_withdrawal_pays_its_signer_and_expires_with_the_next_block():
    f = DeployedFederation()
    f.finalise_blocks()
    owner = f.members[0].address
    request = f.sign_statement(create_withdrawal_statement(1), f.members[:1])
    before, credit = f.rpc.get_balance(owner), f.contract.read_account(owner).credit
    assert get_event_names(f.contract.withdraw_for(f.create_funded_key(), 2 * request)) == [
        "Withdrawn"
    ]
    f.finalise_blocks()
    assert f.contract.withdraw_for(f.buyer, request) == []
    assert f.rpc.get_balance(owner) - before == credit > 0


def test_endorsements_submitted_ahead_are_valid_only_for_their_block_and_attempt():
    f = DeployedFederation()
    header, endorsements = next(f.blocks)
    with assert_reverts("NoMajority"):
        f.contract.endorse(f.buyer, header, endorsements[:2])
    with assert_reverts("NoMajority"):
        f.contract.finalise_block(f.buyer, header, [])
    assert get_event_names(f.contract.endorse(f.buyer, header, endorsements)) == ["Endorsed"]
    assert f.contract.endorse(f.buyer, header, endorsements) == []
    with assert_reverts("NoMajority"):
        f.contract.finalise_block(f.buyer, structs.replace(header, claims=header.claims[1:]), [])
    f.contract.finalise_block(f.create_funded_key(), header, [])
    header, endorsements = next(f.blocks)
    f.contract.endorse(f.buyer, header, endorsements)
    f.dev_chain.advance_time(f.terms.round_seconds)
    f.contract._transact(f.buyer, "advance")
    with assert_reverts("NotCurrent"):
        f.contract.finalise_block(f.buyer, header, [])
    with assert_reverts("NoMajority"):
        f.contract.finalise_block(f.buyer, structs.replace(header, attempt=1), [])


def test_only_the_deferred_entries_can_be_posted_by_anyone_and_once(unposted_settlement):
    f, words = unposted_settlement, unposted_settlement.events[-1].entries
    assert audit_contract(f.url, f.address).findings == []
    for wrong in (words[3:], (words[0], words[1] + 256, *words[2:]), ()):
        with assert_reverts("NotDeferred"):
            f.raw._transact(f.buyer, "post", wrong)
    assert get_event_names(f.contract.post(f.create_funded_key())) == ["Posted"]
    with assert_reverts("NotDeferred"):
        f.raw._transact(f.buyer, "post", words)
    assert f.contract._post_entries(f.buyer, f.events[-1]) == f.contract.post(f.buyer) == []
    assert audit_contract(f.url, f.address).findings == []


@pytest.mark.parametrize("call", ["finalise_block", "close", "withdraw_funds", "withdraw_for"])
def test_calls_that_read_accounts_post_deferred_entries_first(unposted_settlement, call):
    f = unposted_settlement
    arguments = {
        "finalise_block": next(f.blocks),
        "close": ([key.address for key in f.members], f.sign_statement(create_closing_statement())),
        "withdraw_funds": (),
        "withdraw_for": (f.sign_statement(create_withdrawal_statement(1)),),
    }[call]
    with assert_reverts("PostingAwaited"):
        getattr(f.raw, call)(f.members[0], *arguments)
    assert get_event_names(getattr(f.contract, call)(f.members[0], *arguments))[0] == "Posted"
    assert (f.contract.call_view("deferredInBlock"), audit_contract(f.url, f.address).findings) == (
        0,
        [],
    )


def test_member_who_resigns_before_posting_gets_that_blocks_pay(unposted_settlement):
    f, leaver = unposted_settlement, unposted_settlement.members[0]
    f.contract.resign(leaver)
    assert (
        withdrawals.withdraw_funds(f.contract, leaver).withdrawn.credit
        == f.events[1].amounts[0]
        > 0
    )
    assert f.contract.read_account(leaver.address).status == AccountStatus.GONE


def test_a_posting_that_a_reorganisation_drops_is_made_again():
    with LocalChain("anvil", None) as chain:
        f = DeployedFederation(url=chain.url, posted_at_once=0, round_cap=10 * MILLI, rounds=1)
        f.finalise_blocks()
        f.rpc.request("anvil_reorg", 1, [])
        assert f.contract.call_view("deferredInBlock")
        withdrawals.close_federation(f.contract, f.members[0])
        audit = audit_contract(f.url, f.address)
        assert (audit.findings, audit.closed, audit.totals.unpaid_debt) == ([], True, 0)


def test_node_posts_entries_left_by_a_crashed_sender(unposted_settlement):
    f, (header, endorsements) = unposted_settlement, next(unposted_settlement.blocks)
    final = SimpleNamespace(block=SimpleNamespace(header=header), endorsements=endorsements)
    assert ContractCaller(f.rpc, f.address, f.members[1]).execute_call(Submit(final))
    assert (f.contract.call_view("height"), f.contract.call_view("deferredInBlock")) == (2, 0)


def test_simulated_contract_defers_entries_like_the_real_one():
    f = DeployedFederation(posted_at_once=0, round_cap=10 * MILLI)
    simulated, block = SimulatedContract(f.deployment, f.domain, 0), next(f.blocks)
    for member in f.members:
        simulated.join(CallContext(member.address, 0), ETHER)
    simulated.finalise_block(CallContext(f.buyer.address, 0), *block)
    simulated.post(CallContext(f.buyer.address, 0))

    def normalise_history(history):
        return [
            (
                s.transaction.arguments,
                [
                    structs.replace(e, block=0, transaction=b"")
                    for e in (s.event, *s.following_events)
                ],
            )
            for s in history
        ]

    assert normalise_history(
        group_events_by_call(f.contract, f.contract.finalise_block(f.buyer, *block))
    ) == normalise_history(simulated.steps[-2:])
