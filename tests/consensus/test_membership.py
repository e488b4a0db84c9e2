"""Members join and leave between blocks, and the contract must accept every later block."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bladenet.consensus.ledger import build_block
from bladenet.consensus.membership import Member, MemberSet, MembershipChange, RoleCounts
from bladenet.consensus.messages import MAX_GAIN, Ballot, Body, Update, Verdict, Vote, sign_message
from bladenet.consensus.reputation import WorkerReputation
from bladenet.experiments.faults.environment import SimulationEnvironment
from bladenet.experiments.faults.schedule import FaultSchedule, OwnerConfig
from bladenet.incentives.parameters import PPM, Admission, Claim
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings


def make_member(number, samples=100):
    return Member(Admission(bytes([number]) * 20), str(number), 1, samples, 2)


class DynamicFederation:
    """Gives every update the maximum gain, and settles each block on the contract model."""

    def __init__(self, samples=(100,) * 4, **overrides):
        owners = tuple(map(OwnerConfig, samples))
        environment = SimulationEnvironment(
            FaultSchedule(Settings(rounds=100, **overrides), owners), lambda step: None
        )
        self.state, self.contract_model = (
            environment.genesis_state,
            environment.contract.contract_model,
        )
        self.keys = {key.address: key for key in environment.setup.keys}
        self.stake = self.contract_model.terms.min_stake
        for address in self.keys:
            self.contract_model.join(address, self.stake)

    @property
    def ledger(self):
        return self.state.ledger

    def run_round(self, joining=(), leaving=(), attempt=0):
        """Run a round in which `joining` join and `leaving` resign, and return its claims."""
        ledger, assignment, tensors_by_digest = self.ledger, self.ledger.get_assignment(attempt), {}

        def sign_payload(sender, payload):
            return sign_message(
                self.keys[sender], ledger.domain, assignment.height, attempt, payload
            )

        update_digests = {}
        for number, worker in enumerate(assignment.workers):
            tensors = Tensors({"slopes": np.float32([assignment.height, number, 0, 0]) / 1000})
            tensors_by_digest[tensors.digest], update_digests[worker] = tensors, tensors.digest
        updates = (
            sign_payload(w, Update(update_digests[w], bytes(32), bytes(32), 0))
            for w in assignment.workers
        )
        votes = {
            w: Vote(w, update_digests[w], Verdict.YES, MAX_GAIN, PPM, 1) for w in assignment.workers
        }
        ballots = (
            sign_payload(
                validator,
                Ballot(tuple(votes[worker] for worker in assignment.assigned_to(validator))),
            )
            for validator in assignment.validators
        )
        body = Body(tuple(updates), tuple(ballots), False, assignment.miners[0])
        proposal = sign_payload(
            body.proposer,
            build_block(ledger, attempt, body, self.state.model_state, tensors_by_digest),
        )
        joined = tuple(self._add_member(samples) for samples in joining)
        for address in leaving:
            self.contract_model.resign(address, 0)
        self.contract_model.settle(proposal.payload.header.claims)
        self.state = self.state.apply_block(
            proposal, tensors_by_digest, MembershipChange(joined, tuple(leaving))
        )
        return proposal.payload.header.claims

    def _add_member(self, samples):
        key = SigningKey.from_seed(len(self.keys), "newcomer")
        self.keys[key.address], admission = key, Admission(key.address)
        self.contract_model.admit(admission)
        self.contract_model.join(key.address, self.stake)
        return Member(admission, key.address.hex(), self.stake, samples, 2)


@given(*[st.frozensets(st.integers(1, 12))] * 2)
def test_calculated_change_converts_one_member_set_into_the_other(before, after):
    first, second = (
        MemberSet(tuple(map(make_member, sorted(numbers))), None) for numbers in (before, after)
    )
    change = first.calculate_change(second)
    assert first.apply_change(change) == second
    assert bool(change) == (before != after)


def test_majority_role_counts_and_sample_cap_follow_the_member_set():
    founders = MemberSet(tuple(make_member(n, 10 * n) for n in (1, 2, 3, 20)), RoleCounts(1, 2, 1))
    grown = founders.apply_change(
        MembershipChange(joined=(make_member(5, 500), make_member(4, 400)))
    )
    assert [founders.is_majority(3), grown.is_majority(3), grown.is_majority(4)] == [1, 0, 1]
    assert (founders.role_counts, grown.role_counts) == (
        RoleCounts(1, 2, 1),
        RoleCounts.from_peer_count(6),
    )
    assert [max(member_set.capped_sample_counts.values()) for member_set in (founders, grown)] == [
        40,
        60,
    ]
    assert list(grown.by_address) == sorted(grown.by_address)


def test_membership_change_alters_roles_but_not_head_or_reputations():
    federation = DynamicFederation()
    federation.run_round()
    before = federation.ledger
    worker, newcomer = before.last_assignment.workers[0], make_member(1)
    after = before.apply_membership_change(MembershipChange((newcomer,), (worker,)))
    assert before.apply_membership_change(MembershipChange()) is before
    assert (after.head, after.height) == (before.head, before.height)
    assert after.reputations == {newcomer.address: WorkerReputation(), **before.reputations}
    assignment = after.get_assignment(0)
    assigned = {*assignment.workers, *assignment.validators, *assignment.miners}
    assert assigned == before.member_set.by_address.keys() - {worker} | {newcomer.address}


def test_exited_member_stays_in_claims_until_paid_and_earns_nothing_new():
    federation = DynamicFederation(round_cap="0.0001")
    federation.run_round()
    debtor = federation.ledger.last_assignment.miners[0]
    queues = federation.contract_model.get_account(debtor).queues
    assert queues.debt
    federation.run_round(leaving=[debtor])
    for _ in range(federation.ledger.genesis.epoch.rounds):
        assert Claim(debtor) in federation.run_round()
    account = federation.contract_model.get_account(debtor)
    assert account.queues.debt < queues.debt
    assert account.credit + account.queues.debt == federation.contract_model.terms.miner_fee


@pytest.mark.parametrize("measure", ["influence", "size", "variety", "blend", "dynamic"])
def test_shares_sum_to_at_most_one_after_membership_triples(measure):
    federation = DynamicFederation(contribution=measure)
    federation.run_round(joining=[100] * 8)
    shares = [sum(claim.share_ppm for claim in federation.run_round()) for _ in range(11)]
    assert PPM / 2 < max(shares) <= PPM


@pytest.mark.parametrize("holders", [0, 1])
def test_with_too_few_data_owners_all_mine_and_the_model_is_unchanged(holders):
    federation = DynamicFederation((100, 100, 0, 0, 0), contribution="size")
    with_data = [
        member.address for member in federation.ledger.member_set.members if member.samples
    ]
    federation.run_round(leaving=with_data[holders:])
    model = federation.state.model
    for attempt in range(6):
        assert set(federation.ledger.get_assignment(attempt).miners) == {
            *federation.ledger.member_set.by_address
        }
        federation.run_round(attempt=attempt)
    assert federation.state.model == model
    federation.run_round(joining=[50, 50])
    federation.run_round()
    assert federation.state.model != model


@settings(max_examples=25)
@given(
    st.sampled_from(["influence", "size", "blend", "dynamic"]),
    st.sampled_from([None, "random"]),
    st.lists(
        st.tuples(st.lists(st.sampled_from([0, 1, 10**9]), max_size=2), st.integers(0, 2)),
        min_size=4,
        max_size=9,
    ),
)
def test_contract_accepts_every_block_under_any_membership_changes(measure, roles, changes):
    federation = DynamicFederation(contribution=measure, roles=roles, round_cap="0.001")
    for joining, leaving in changes:
        present = list(federation.ledger.member_set.by_address)
        claims = federation.run_round(joining, present[3:][:leaving], attempt=leaving)
        assert {claim.payee for claim in claims if claim.work or claim.share_ppm} <= {*present}
    assert federation.contract_model.active_members == len(federation.ledger.member_set.members)
