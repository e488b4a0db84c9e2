"""The contract's guarantees one at a time, each revert beside its success."""

import pytest
from msgspec.structs import replace

from bladenet.audit.contract import audit_contract
from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.events import extract_credits
from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import RpcClient
from bladenet.chain.sender import TransactionSender
from bladenet.chain.statements import (
    create_admission_statement,
    create_closing_statement,
    create_removal_statement,
)
from bladenet.consensus.header import Header
from bladenet.incentives.accounts import AccountStatus
from bladenet.incentives.contract_model import ContractModel
from bladenet.incentives.parameters import (
    MAX_AMOUNT,
    MAX_RATES,
    MAX_ROUNDS,
    Admission,
    Claim,
    PayoutRule,
    WorkKind,
)
from bladenet.primitives.signing import Domain, Statement, StatementKind, hash_words
from scripts.support.federations import ETHER, MILLI, generate_blocks, sign_with_keys
from tests.chain.chains import (
    DeployedFederation,
    assert_reverts,
    get_shared_chain_url,
    make_unique_deployment,
    on_both_chains,
)
from tests.chain.harness import HostilePayee


def deploy_federation(deployment):
    rpc = RpcClient(get_shared_chain_url())
    DevChainClient(rpc).fund_account(deployment.buyer.address, deployment.budget)
    return FederationContract.deploy_contract(TransactionSender(rpc), deployment)


def make_equivocation_proof(f, key, kind=StatementKind.BALLOT):
    statements = [Statement(kind, 1, 0, hash_words(n)) for n in (1, 2)]
    return [(statement, key.sign(f.domain, statement)) for statement in statements]


def admit_member(f, admission):
    f.contract.admit(f.buyer, admission, f.sign_statement(create_admission_statement(admission)))


def add_hostile_member(f, *, refuses):
    payee = HostilePayee(f.rpc, f.buyer, refuses=refuses)
    admit_member(f, Admission(payee.address))
    payee.bind_federation(f.address).join(f.buyer, ETHER)
    header = make_first_header(
        f, [Claim(payee.address, WorkKind.PROPOSAL), Claim(f.members[0].address, WorkKind.PROPOSAL)]
    )
    f.contract.finalise_block(f.buyer, header, f.sign_statement(header.to_endorsement_statement()))
    return payee


def make_first_header(f, claims):
    ordered = tuple(sorted(claims, key=lambda claim: claim.payee))
    return Header(1, 0, f.deployment.genesis, hash_words(3), hash_words(4), ordered)


@pytest.mark.parametrize(
    "terms",
    [
        {"rounds": 0},
        {"rounds": MAX_ROUNDS + 1},
        {"pool": MAX_RATES},
        {"min_work_ms": 0},
        {"min_stake": 0},
        {"posted_at_once": 513},
        {"round_seconds": 0},
        {"stall_seconds": 700, "min_interval_seconds": 100},
    ],
    ids=str,
)
def test_contract_and_model_reject_the_same_parameters(terms):
    deployment = make_unique_deployment(**terms)
    with assert_reverts("BadTerms"):
        deploy_federation(deployment)
    with assert_reverts("BadTerms"):
        ContractModel(deployment.terms, deployment.admissions)


def test_deployment_needs_three_distinct_members_and_a_deposit():
    with assert_reverts("TooFewMembers"):
        deploy_federation(make_unique_deployment(members=2))
    with assert_reverts("BadDeposit"):
        deploy_federation(make_unique_deployment(budget=0))
    with assert_reverts("BadDeposit"):
        deploy_federation(make_unique_deployment(budget=MAX_AMOUNT + 1))
    deployment = make_unique_deployment()
    deployment.admissions.append(deployment.admissions[0])
    with assert_reverts("AlreadyKnown"):
        deploy_federation(deployment)
    deployment.admissions.pop()
    assert deploy_federation(deployment).read_parameters() == deployment.terms


def test_early_joiners_cannot_decide_alone_and_get_their_stakes_back_after_a_stall():
    deployment = make_unique_deployment(members=7)
    contract = deploy_federation(deployment)
    dev_chain = DevChainClient(contract.rpc)
    for member in deployment.members[:3]:
        dev_chain.fund_account(member.address, ETHER)
        contract.join(member, ETHER)
    header, _ = next(generate_blocks(deployment))
    with assert_reverts("FoundersAwaited"):
        contract.finalise_block(
            deployment.buyer,
            header,
            sign_with_keys(
                deployment.members[:3], contract.get_domain(), header.to_endorsement_statement()
            ),
        )
    dev_chain.advance_time(deployment.terms.stall_seconds)
    contract.rpc.request("evm_mine")
    contract.close(deployment.buyer, [])
    for owner in (*deployment.members[:3], deployment.buyer):
        contract.withdraw_funds(owner)
    assert contract.rpc.get_balance(contract.address) == 0


@on_both_chains
def test_a_block_needs_distinct_signatures_of_a_majority_for_this_very_block(kind):
    f = DeployedFederation(kind)
    header, all_four = next(f.blocks)
    statement = header.to_endorsement_statement()
    for signatures, error in [
        (all_four[:2], "NoMajority"),
        ([*all_four[:2], all_four[1]], "SignersOutOfOrder"),
        (f.sign_statement(statement, [*f.members[:2], f.buyer]), "NoMajority"),
        (sign_with_keys(f.members, Domain(1, f.address), statement), "NoMajority"),
        (
            sign_with_keys(f.members, Domain(f.domain.chain_id, f.buyer.address), statement),
            "NoMajority",
        ),
        (f.sign_statement(replace(statement, height=2)), "NoMajority"),
        (f.sign_statement(replace(statement, kind=StatementKind.PROPOSAL)), "NoMajority"),
        (
            f.sign_statement(replace(header, claims=header.claims[1:]).to_endorsement_statement()),
            "NoMajority",
        ),
        ([bytes(64)], "ECDSAInvalidSignature"),
    ]:
        with assert_reverts(error):
            f.contract.finalise_block(f.buyer, header, signatures)
    f.contract.finalise_block(f.buyer, header, all_four[:3])
    assert (f.contract.call_view("head"), f.contract.call_view("model")) == (
        header.compute_digest(),
        header.model,
    )
    with assert_reverts("NotCurrent"):
        f.contract.finalise_block(f.buyer, header, all_four)


def test_minimum_block_interval_is_enforced_and_an_old_attempt_is_rejected():
    f = DeployedFederation(min_interval_seconds=100)
    block = next(f.blocks)
    with assert_reverts("TooEarly"):
        f.contract.finalise_block(f.buyer, *block)
    f.dev_chain.advance_time(650)
    with assert_reverts("TooEarly"):
        f.contract.advance(f.buyer)
    f.dev_chain.advance_time(50)
    f.contract.advance(f.create_funded_key())
    with assert_reverts("NotCurrent"):
        f.contract.finalise_block(f.buyer, *block)
    f.contract.finalise_block(f.buyer, *next(generate_blocks(f.deployment, {1: 1})))


def test_simulated_call_that_would_revert_costs_no_gas():
    f = DeployedFederation()
    before = f.rpc.get_balance(f.buyer.address)
    with assert_reverts("NothingOwed"):
        FederationContract(TransactionSender(f.rpc), f.address).withdraw_funds(f.buyer)
    assert f.rpc.get_balance(f.buyer.address) == before


@on_both_chains
def test_a_reentering_payee_is_paid_once(kind):
    f = DeployedFederation(kind)
    payee = add_hostile_member(f, refuses=False)
    payee.bind_federation(f.address).withdraw_funds(f.buyer, payee.address)
    assert (f.rpc.get_balance(payee.address), payee.count_reentrant_withdrawals()) == (5 * MILLI, 0)


@on_both_chains
def test_a_reverting_payee_blocks_nobody_and_can_name_another_address(kind):
    f = DeployedFederation(kind)
    payee, elsewhere = add_hostile_member(f, refuses=True), make_unique_deployment().buyer.address
    with assert_reverts("TransferFailed"):
        payee.bind_federation(f.address).withdraw_funds(f.buyer, payee.address)
    with assert_reverts("TransferFailed"):
        payee.bind_federation(f.address).withdraw_funds(f.buyer, bytes(20))
    f.contract.withdraw_funds(f.members[0], elsewhere)
    payee.bind_federation(f.address).withdraw_funds(f.buyer, elsewhere)
    assert f.rpc.get_balance(elsewhere) == 10 * MILLI


def test_a_stake_unbonds_and_can_be_slashed_until_it_is_withdrawn():
    f = DeployedFederation(members=5)
    honest, offender = f.members[:2]
    f.contract.resign(honest)
    f.contract.resign(offender)
    with assert_reverts("NothingOwed"):
        f.contract.withdraw_funds(honest)
    f.contract.slash(f.buyer, *make_equivocation_proof(f, offender))
    f.dev_chain.advance_time(f.terms.unbond_seconds)
    assert f.contract.withdraw_funds(honest)[0].stake == ETHER
    with assert_reverts("NothingOwed"):
        f.contract.withdraw_funds(offender)
    assert f.contract.call_view("inEscrow") == f.deployment.budget + ETHER


@pytest.mark.parametrize("kind", StatementKind)
def test_only_two_commitments_or_two_ballots_are_an_offence(kind):
    f = DeployedFederation()
    proof = make_equivocation_proof(f, f.members[0], kind)
    if kind in (StatementKind.COMMITMENT, StatementKind.BALLOT):
        assert [e.name for e in f.contract.slash(f.buyer, *proof)] == ["Left", "Slashed"]
    else:
        with assert_reverts("NotAnOffence"):
            f.contract.slash(f.buyer, *proof)


def test_an_offender_cannot_buy_its_stake_back_as_a_refund():
    f = DeployedFederation(rounds=30, worker_fee=ETHER // 2, budget=ETHER)
    offender = f.members[0]
    f.contract.slash(f.buyer, *make_equivocation_proof(f, offender))
    with assert_reverts("EscrowInSurplus"):
        f.contract.fund(offender, 1000 * ETHER)
    f.finalise_blocks(2)  # Spends the surplus.
    f.contract.fund(f.buyer, ETHER)


def test_a_majority_cannot_drain_the_escrow_through_a_new_members_debts():
    f = DeployedFederation(rule=PayoutRule.COMPUTE, budget=1000 * ETHER, round_cap=ETHER)
    accomplice = f.create_funded_key(ETHER)
    admit_member(f, Admission(accomplice.address, 1000 * ETHER, 1000 * ETHER))
    f.contract.join(accomplice, ETHER)
    header = make_first_header(f, [Claim(accomplice.address, WorkKind.UPDATE)])
    f.contract.finalise_block(f.buyer, header, f.sign_statement(header.to_endorsement_statement()))
    f.contract.close(accomplice, [accomplice.address], f.sign_statement(create_closing_statement()))
    assert f.contract.read_withdrawable(f.buyer.address).refund == 999 * ETHER


def test_a_majority_can_cancel_an_admission_and_cannot_replay_one():
    f = DeployedFederation()
    admitted_key = f.create_funded_key(ETHER)
    admit_member(f, Admission(admitted_key.address))
    f.contract.remove(
        f.buyer,
        admitted_key.address,
        f.sign_statement(create_removal_statement(admitted_key.address)),
    )
    assert (
        f.contract.read_account(admitted_key.address).status,
        f.contract.call_view("activeMembers"),
    ) == (
        AccountStatus.GONE,
        4,
    )
    with assert_reverts("NotAdmitted"):
        f.contract.join(admitted_key, ETHER)
    with assert_reverts("AlreadyKnown"):
        admit_member(f, Admission(admitted_key.address))


def test_a_buyer_cannot_close_early_or_skip_a_debt_and_refunds_follow_deposits():
    f = DeployedFederation(budget=3 * ETHER, round_cap=10 * MILLI)
    second_buyer, everyone = f.create_funded_key(ETHER), [member.address for member in f.members]
    f.contract.fund(second_buyer, ETHER)
    f.finalise_blocks()
    debt = f.contract.call_view("unpaidDebt")
    with assert_reverts("TooEarly"):
        f.contract.close(f.buyer, everyone)
    f.dev_chain.advance_time(f.terms.stall_seconds)
    with assert_reverts("DebtorOmitted"):
        f.contract.close(f.buyer, everyone[1:])
    assert sum(extract_credits(*f.contract.close(f.buyer, everyone)).values()) == debt > 0
    left = f.contract.call_view("inEscrow")
    refunds = [f.contract.withdraw_funds(b)[0].amount for b in (second_buyer, f.buyer)]
    assert refunds == [-(-left // 4), left * 3 // 4]


def test_the_first_deadline_starts_when_the_last_founder_stakes():
    deployment = make_unique_deployment(members=3, min_interval_seconds=50)
    contract = deploy_federation(deployment)
    rpc, dev_chain, (*early, last) = contract.rpc, DevChainClient(contract.rpc), deployment.members
    unsimulated = FederationContract(TransactionSender(rpc, simulate_first=False), contract.address)
    for member in deployment.members:
        dev_chain.fund_account(member.address, ETHER)
    assert [event.name for key in early for event in contract.join(key, ETHER)] == 2 * ["Joined"]
    dev_chain.advance_time(10 * deployment.terms.round_seconds)
    with assert_reverts("FoundersAwaited"):
        unsimulated.advance(deployment.buyer)
    joined, begun = contract.join(last, ETHER)
    assert (joined.name, begun.name) == ("Joined", "Begun")
    assert contract.call_view("deadline") == rpc.get_timestamp(begun.block) + 50 + 600
    with assert_reverts("TooEarly"):
        unsimulated.advance(deployment.buyer)
    dev_chain.advance_time(650)
    [advanced] = unsimulated.advance(deployment.buyer)
    assert (advanced.height, advanced.attempt) == (1, 1)


def test_a_later_members_stake_leaves_the_attempt_and_its_deadline_alone():
    f = DeployedFederation()
    newcomer, deadline = f.create_funded_key(ETHER), f.contract.call_view("deadline")
    admit_member(f, Admission(newcomer.address))
    f.dev_chain.advance_time(100)
    assert [event.name for event in f.contract.join(newcomer, ETHER)] == ["Joined"]
    assert f.contract.call_view("deadline") == deadline


@on_both_chains
def test_an_admission_binds_the_profile_that_the_majority_signed(kind):
    f, profile = DeployedFederation(kind), b'{"name":"hill","samples":100,"classes":2}'
    admission = Admission(make_unique_deployment().buyer.address)
    signatures = f.sign_statement(create_admission_statement(admission, profile))
    for other in (b"", profile.replace(b"100", b"900")):
        with assert_reverts("NoMajority"):
            f.contract.admit(f.buyer, admission, signatures, other)
    [admitted] = f.contract.admit(f.buyer, admission, signatures, profile)
    assert (admitted.member, admitted.profile) == (admission.member, profile)


def test_only_admitted_or_active_members_announce_a_contact_of_up_to_a_kilobyte():
    f = DeployedFederation()
    newcomer, (member, leaver, *_) = f.create_funded_key(), f.members
    f.contract.resign(leaver)
    for outsider in (newcomer, leaver):
        with assert_reverts("NotAMember"):
            f.contract.announce(outsider, b"here")
    with assert_reverts("ContactTooLong"):
        f.contract.announce(member, b"x" * 1025)
    admit_member(f, Admission(newcomer.address))
    for key, contact in ((newcomer, b"before staking"), (member, b"x" * 1024), (member, b"")):
        [event] = f.contract.announce(key, contact)
        assert (event.member, event.contact) == (key.address, contact)


def test_a_member_announces_after_the_closing_so_that_others_can_still_fetch_its_blocks():
    f = DeployedFederation()
    f.contract.close(f.buyer, [], f.sign_statement(create_closing_statement()))
    assert f.contract.announce(f.members[0], b"here")[0].name == "Announced"


def test_closing_signatures_are_valid_at_any_height_and_for_one_contract_only():
    f, other = DeployedFederation(), DeployedFederation()
    signatures = f.sign_statement(create_closing_statement())
    f.finalise_blocks(2)
    for wrong in (
        signatures[:2],
        f.sign_statement(replace(create_closing_statement(), height=2)),
        sign_with_keys(f.members, other.domain, create_closing_statement()),
    ):
        with assert_reverts("NoMajority"):
            f.contract.close(f.buyer, [], wrong)
    assert f.contract.close(f.buyer, [], signatures[:3])[0].height == 2
    with assert_reverts("AlreadyClosed"):
        f.contract.close(f.buyer, [], signatures)


def test_two_members_can_govern_but_make_no_block_and_one_can_do_neither():
    f = DeployedFederation(members=3)
    f.contract.resign(f.members[2])
    with assert_reverts("TooFewMembers"):
        f.finalise_blocks()
    with assert_reverts("NoMajority"):
        f.contract.close(f.buyer, [], f.sign_statement(create_closing_statement(), f.members[:1]))
    admit_member(f, Admission(f.create_funded_key().address))
    assert audit_contract(f.url, f.address).findings == []
    f.contract.resign(f.members[1])
    with assert_reverts("TooFewMembers"):
        f.contract.close(f.buyer, [], f.sign_statement(create_closing_statement()))
