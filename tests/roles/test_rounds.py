"""Whole rounds between peers, some of which misbehave."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.messages import Ballot, Commitment, Update, Verdict
from bladenet.consensus.reputation import SUSPENSION_STRIKES
from bladenet.consensus.voting import UpdateStatus
from bladenet.errors import BladenetError
from bladenet.primitives.tensors import Tensors
from bladenet.roles import miner, validator, worker
from bladenet.roles.attempt_context import Phase
from bladenet.roles.effects import SendMessage
from bladenet.roles.peer import RoleHandlers
from tests.support.federation import (
    APPROVES_ALL,
    SILENT,
    ToyFederation,
    assign_handlers,
    do_nothing,
    make_biased_validator,
    make_scaling_worker,
    make_tampering_worker,
)
from tests.support.toy import ToyTask, calculate_accuracy

POISONER = RoleHandlers(make_scaling_worker(-30))


def collect_statuses(decisions):
    return {decision.fate for decision in decisions}


def collect_verdicts(decisions):
    return {vote.verdict for decision in decisions for vote in decision.votes.values()}


@pytest.mark.parametrize("consensus", ["pos", "pow"])
@pytest.mark.parametrize(("peers", "roles"), [(3, None), (4, None), (10, None), (10, "random")])
def test_honest_peers_converge_and_reject_no_message(consensus, peers, roles):
    federation = ToyFederation(
        ToyTask([200] * peers), consensus=consensus, difficulty=6, roles=roles
    )
    federation.run_rounds(6)
    assert calculate_accuracy(federation.model) > 0.95
    assert collect_statuses(federation.decisions) == {UpdateStatus.AGGREGATED}
    assert federation.rejections == []
    assert 20 <= federation.model["steps"] <= 60  # Ten a round, less in the damped opening.
    assert federation.model["trained"]


def test_peers_without_data_still_propose_and_endorse():
    federation = ToyFederation(ToyTask([200, 200, 0, 0, 0]))
    federation.run_rounds(10)
    assert calculate_accuracy(federation.model) > 0.95
    assert {block.body.proposer for block in federation.blocks} <= set(federation.addresses[2:])


@pytest.mark.parametrize(
    ("change", "refusal", "verdict"),
    [
        (lambda u: u | {"slopes": u["slopes"] * np.nan}, "NonFiniteUpdate", Verdict.NON_FINITE),
        (lambda u: u | {"slopes": u["slopes"][1:]}, "MisshapenUpdate", Verdict.MISSHAPEN),
    ],
)
def test_invalid_update_is_rejected_with_the_matching_error_and_verdict(change, refusal, verdict):
    federation = ToyFederation(
        handlers_for=assign_handlers({0}, RoleHandlers(make_tampering_worker(change)))
    )
    federation.run_rounds(5)
    decisions = federation.get_decisions_for(0)
    assert (federation.get_rejection_names(), collect_verdicts(decisions)) == ({refusal}, {verdict})
    assert all(decision.struck and not decision.update for decision in decisions)
    assert calculate_accuracy(federation.model) > 0.95


def test_an_update_from_an_earlier_block_is_rejected_as_replayed():
    sent = []

    def replay_first_update(update):
        sent.append(update)
        return sent[0]

    federation = ToyFederation(
        handlers_for=assign_handlers({0}, RoleHandlers(make_tampering_worker(replay_first_update)))
    )
    federation.run_rounds(5)
    first, *later = federation.get_decisions_for(0)
    assert first.fate is UpdateStatus.AGGREGATED
    assert (collect_statuses(later), collect_verdicts(later)) == (
        {UpdateStatus.REJECTED},
        {Verdict.REPLAYED},
    )
    assert federation.get_rejection_names() == {"ReplayedUpdate"}


@pytest.mark.parametrize(
    ("tamper", "refusal"),
    [
        (
            lambda send: SendMessage(
                replace(send.message, signature=bytes(64)), None, send.tensors
            ),
            "WrongSignature",
        ),
        (
            lambda send: SendMessage(send.message, None, dict.fromkeys(send.tensors, Tensors({}))),
            "MissingTensors",
        ),
    ],
)
def test_tampered_update_is_rejected_without_a_strike(tamper, refusal):
    def send_tampered_update(context):
        for step in worker.run_worker(context):
            yield tamper(step) if isinstance(step, SendMessage) and step.tensors else step

    federation = ToyFederation(
        handlers_for=assign_handlers({0}, RoleHandlers(send_tampered_update))
    )
    federation.run_rounds(5)
    assert federation.get_rejection_names() == {refusal}
    assert all(
        r.fate is UpdateStatus.REJECTED and not r.struck for r in federation.get_decisions_for(0)
    )


def test_model_is_unchanged_if_every_update_is_rejected():
    federation = ToyFederation(handlers_for=lambda _: POISONER)
    initial = federation.model
    federation.run_rounds(3)
    assert collect_statuses(federation.decisions) == {UpdateStatus.REJECTED}
    assert (federation.model, federation.ledger.height) == (initial, 3)


def test_eight_poisoners_in_ten_are_rejected_and_temporarily_suspended():
    federation = ToyFederation(handlers_for=assign_handlers(set(range(8)), POISONER), rounds=40)
    suspended = []
    for _ in range(30):
        federation.run_rounds()
        suspended.append(federation.ledger.suspended)
    assert frozenset().union(*suspended) == set(federation.addresses[:8])
    assert any(before - after for before, after in pairwise(suspended))
    assert all(len(federation.get_decisions_for(index)) > SUSPENSION_STRIKES for index in range(8))
    assert collect_statuses(federation.get_decisions_for(8) + federation.get_decisions_for(9)) <= {
        UpdateStatus.AGGREGATED,
        UpdateStatus.PRUNED,
    }
    assert calculate_accuracy(federation.model) > 0.95


def test_four_dishonest_validators_in_ten_cannot_suspend_a_member():
    liar = RoleHandlers(validate=make_biased_validator(verdict=Verdict.RAISES_LOSS))
    federation = ToyFederation(handlers_for=assign_handlers({0, 1, 2, 3}, liar), rounds=100)
    strikes = 0
    for _ in range(100):
        federation.run_rounds()
        assert not federation.ledger.suspended
        strikes = max(
            strikes, *(reputation.strikes for reputation in federation.ledger.reputations.values())
        )
    assert strikes >= SUSPENSION_STRIKES


def make_copier_handlers(commit_first):
    def send_copied_update(context):
        if commit_first:
            yield context.send(Commitment(bytes(32)))
        yield lambda: bool(context.inbox.tensors_by_digest)
        stolen = next(iter(context.inbox.tensors_by_digest.values()))
        update = Update(stolen.digest, bytes(32), bytes(32), 0)
        if not commit_first:
            yield context.send(update.to_commitment(context.me))
        yield context.send(update, tensors={stolen.digest: stolen})

    return RoleHandlers(send_copied_update)


@pytest.mark.parametrize(
    ("commit_first", "seen"), [(True, {Verdict.BROKEN_COMMITMENT}), (False, set())]
)
def test_update_copied_within_a_round_is_rejected(commit_first, seen):
    federation = ToyFederation(
        handlers_for=assign_handlers({0}, make_copier_handlers(commit_first))
    )
    federation.run_rounds(5)
    decisions = federation.get_decisions_for(0)
    assert all(decision.update for decision in decisions)
    assert (collect_statuses(decisions), collect_verdicts(decisions)) == (
        {UpdateStatus.REJECTED},
        seen,
    )


def test_second_ballot_is_an_equivocation_and_only_the_first_counts():
    def send_two_ballots(context):
        yield from validator.run_validator(context)
        yield context.send(Ballot(()))

    federation = ToyFederation(
        handlers_for=assign_handlers({0}, RoleHandlers(validate=send_two_ballots))
    )
    federation.run_rounds(5)
    assert federation.get_rejection_names() == {"Equivocation"}
    assert {len(decision.votes) for decision in federation.decisions} == {3}


def test_block_that_omits_an_update_does_not_become_final():
    def propose_censored_block(context):
        yield lambda: len(context.inbox.ballots) == 3
        body = context.inbox.build_body(context.me, skip_aggregation=False)
        yield from miner.propose_block(context, replace(body, updates=body.updates[1:]))

    federation = ToyFederation(
        handlers_for=assign_handlers({0}, RoleHandlers(mine=propose_censored_block))
    )
    first_miners = set()
    for _ in range(15):
        first_miners.add(federation.ledger.get_assignment(0).miners[0])
        assert len(federation.run_rounds().final.block.body.updates) == 5
    assert federation.addresses[0] in first_miners


def test_ballot_that_the_miners_missed_is_forwarded_and_included():
    def avoid_miners(context):
        for step in validator.run_validator(context):
            yield (
                SendMessage(step.message, context.deal.workers)
                if isinstance(step, SendMessage)
                else step
            )

    federation = ToyFederation(
        handlers_for=lambda _: RoleHandlers(validate=avoid_miners), roles="6/3/1"
    )
    federation.run_rounds(3)
    assert {(len(b.body.ballots), b.header.attempt) for b in federation.blocks} == {(3, 0)}


def test_early_proposal_by_the_second_miner_is_not_endorsed():
    def propose_early(context):
        if context.me != context.deal.miners[0]:
            yield from miner.propose_block(
                context, context.inbox.build_body(context.me, skip_aggregation=False)
            )
        yield from miner.run_miner(context)

    federation = ToyFederation(handlers_for=lambda _: RoleHandlers(mine=propose_early))
    first = federation.ledger.get_assignment(0).miners[0]
    assert federation.run_rounds().final.block.body.proposer == first


def test_proposals_beyond_the_limit_per_miner_are_rejected():
    def send_many_proposals(context):
        for nonce in range(1, 30):
            yield from miner.propose_block(
                context, replace(context.inbox.build_body(context.me, True), nonce=nonce)
            )

    federation = ToyFederation(
        handlers_for=assign_handlers({0}, RoleHandlers(mine=send_many_proposals))
    )
    federation.run_rounds(5)
    assert federation.get_rejection_names() == {"TooManyProposals"}
    assert not any(block.body.skip_aggregation for block in federation.blocks)


def test_majority_vetoes_poisoned_model_that_a_captured_committee_accepted():
    def send_poisoned_update(context):
        trained = yield from worker.train_model(context)
        update = dict(calculate_update(trained.model, context.model))
        if context.deal.height > 2:
            update["slopes"] = update["slopes"] - 3 * context.model["slopes"]
        yield from worker.submit_update(context, Tensors(update), trained.data)

    federation = ToyFederation(
        handlers_for=lambda _: RoleHandlers(send_poisoned_update, APPROVES_ALL), rounds=4
    )
    federation.run_rounds(2)
    good = federation.model
    federation.run_rounds(2)
    assert federation.get_rejection_names() == {"WorseModel"}
    assert [block.body.skip_aggregation for block in federation.blocks] == [
        False,
        False,
        True,
        True,
    ]
    assert federation.model == good


def test_rounds_continue_while_four_peers_in_ten_are_silent():
    federation = ToyFederation(handlers_for=assign_handlers({0, 1, 2, 3}, SILENT), rounds=30)
    federation.run_rounds(30)
    assert calculate_accuracy(federation.model) > 0.95
    assert any(block.header.attempt for block in federation.blocks)
    assert not any(decision.struck for decision in federation.decisions)


def test_half_the_members_cannot_finalise():
    federation = ToyFederation(
        handlers_for=assign_handlers(set(range(5)), RoleHandlers(endorse=do_nothing))
    )
    with pytest.raises(BladenetError, match="no majority endorsed block 1"):
        federation.run_rounds()


def run_late_worker(context):
    yield from context.wait(Phase.PROPOSE)
    yield from worker.run_worker(context)


FAULTS = [
    SILENT,
    POISONER,
    RoleHandlers(run_late_worker),
    RoleHandlers(make_scaling_worker(-30), APPROVES_ALL),
    make_copier_handlers(True),
]


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(FAULTS), max_size=3),
    st.sampled_from(["pos", "pow"]),
    st.integers(0, 10**6),
)
def test_a_faulty_minority_never_stops_or_splits_the_network(faults, consensus, seed):
    handlers_by_index = dict(enumerate(faults))
    federation = ToyFederation(
        ToyTask([200] * 7), handlers_by_index.get, consensus=consensus, difficulty=4, seed=seed
    )
    for _ in range(6):
        federation.run_rounds()  # It compares all peers' heads and models.
        assert not federation.ledger.suspended & set(federation.addresses[len(faults) :])
    assert federation.ledger.height == 6
