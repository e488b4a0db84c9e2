from functools import partial

import pytest
from msgspec.structs import replace

from bladenet.chain.statements import create_admission_statement
from bladenet.consensus.messages import Ballot, Commitment, CommitmentList, Endorsement
from bladenet.experiments.faults.schedule import FaultSchedule, OwnerConfig
from bladenet.experiments.faults.simulation import Simulation
from bladenet.incentives.parameters import Admission
from bladenet.node.replica.actions import Slash
from bladenet.node.replica.frames import (
    TAG_BYTES,
    BlockRequest,
    BlockResponse,
    ChunkRequest,
    GossipMessage,
    GossipSummary,
    encode_frame,
)
from bladenet.primitives.signing import SigningKey
from bladenet.roles.attempt_context import Phase
from bladenet.settings import Settings
from tests.node.replica.replica_harness import (
    ReplicaHarness,
    announce_signer,
    create_started_environment,
)

AFTER_PROPOSE = Phase.PROPOSE + 0.01


def list_sent_frames(harness, kind):
    return [(peer, frame) for peer, frame in harness.sent if isinstance(frame, kind)]


def make_empty_ballots(harness):
    return [
        harness.sign_payload(validator, Ballot(())) for validator in harness.assignment.validators
    ]


def test_summary_is_answered_with_missing_messages_once_per_half_tick():
    harness = ReplicaHarness()
    harness.sent.clear()
    for _ in range(3):
        harness.deliver_frame(harness.assignment.miners[0], encode_frame(GossipSummary(1, 0, b"")))
    [(peer, frame)] = list_sent_frames(harness, GossipMessage)
    assert (peer, type(frame.message.payload)) == (harness.assignment.miners[0], Commitment)


def test_missed_block_is_requested_from_every_link_within_two_ticks_and_applied():
    harness = ReplicaHarness(environment=create_started_environment())
    block, environment = harness.make_block(), harness.environment
    header = block.payload.header
    votes = [
        harness.sign_payload(member, Endorsement(header.compute_digest())).signature
        for member in sorted(harness.keys)
    ]
    environment.mine_transaction(
        block.sender,
        partial(environment.contract.finalise_block, header=header, endorsements=votes),
    )
    harness.deliver_chain_events()
    harness.advance_clock_to(0.03)
    assert {peer for peer, _ in list_sent_frames(harness, BlockRequest)} == set(
        harness.replica.links
    )
    harness.deliver_frame(
        block.sender,
        encode_frame(BlockResponse(harness.make_block(ballots=make_empty_ballots(harness)))),
    )
    assert harness.storage.get_block(1) is None
    harness.deliver_frame(block.sender, encode_frame(BlockResponse(block)))
    assert harness.storage.get_block(1) == block


def test_download_adds_a_source_every_two_ticks_while_sources_are_silent():
    harness = ReplicaHarness("miners")
    update = harness.make_update(harness.assignment.workers[0])
    harness.withholding.update(harness.replica.links)
    for link in harness.replica.links:
        harness.deliver_message(update, link)
    for tick in range(1, 16):
        harness.advance_clock_to(tick * 0.026)
    assert {peer for peer, _ in list_sent_frames(harness, ChunkRequest)} == set(
        harness.replica.links
    )


def test_source_that_stalled_once_does_not_delay_other_sources():
    harness = ReplicaHarness("miners")
    staller, honest, _ = harness.assignment.workers
    first, second = harness.make_update(staller, 0.1), harness.make_update(honest, 0.2)
    harness.withholding.add(staller)
    harness.deliver_message(first, staller)
    harness.deliver_message(first, honest)
    reveals = harness.replica.attempt.context.inbox.reveals
    assert not reveals
    harness.advance_clock_to(0.06)
    harness.deliver_message(second, staller)
    harness.deliver_message(second, honest)
    assert reveals.keys() == {staller, honest}


def test_a_block_that_comes_before_the_votes_is_endorsed_only_if_none_follow():
    for ballot_follows in (False, True):
        harness = ReplicaHarness("workers", environment=create_started_environment())
        harness.replica.attempt._peer._waiting.clear()  # No update of its own is then omitted.
        harness.deliver_message(harness.make_block())
        harness.advance_clock_to(Phase.VOTE)
        assert not harness.list_sent_payloads(Endorsement)
        if ballot_follows:
            harness.deliver_message(make_empty_ballots(harness)[0])
        harness.advance_clock_to(AFTER_PROPOSE)
        assert bool(harness.list_sent_payloads(Endorsement)) != ballot_follows


def test_a_block_with_all_the_votes_is_endorsed_at_once():
    harness = ReplicaHarness()
    harness.deliver_message(harness.make_block(ballots=make_empty_ballots(harness)))
    assert len(harness.list_sent_payloads(Endorsement)) == 1


def test_a_restart_does_not_make_a_node_endorse_a_block_that_omits_a_ballot():
    harness = ReplicaHarness("validators")
    harness.advance_clock_to(Phase.VOTE + 0.01)
    other, _, own = make_empty_ballots(harness)
    harness.deliver_message(other)
    harness.deliver_message(harness.make_block(ballots=[own]))
    harness.restart()
    harness.advance_clock_to(AFTER_PROPOSE)
    assert not harness.list_sent_payloads(Endorsement)
    harness.deliver_message(harness.make_block(ballots=[own, other]))
    assert len(harness.list_sent_payloads(Endorsement)) == 1


def test_a_restarted_validator_votes_on_no_commitment_that_came_after_its_list_closed():
    harness = ReplicaHarness("validators")
    early, late = (
        harness.make_update(worker, i / 9)
        for i, worker in enumerate(harness.assignment.workers[:2], 1)
    )
    commitments = [
        harness.sign_payload(u.sender, u.payload.to_commitment(u.sender)) for u in (early, late)
    ]
    harness.deliver_message(commitments[0])
    harness.advance_clock_to(Phase.COMMIT + 0.01)
    harness.storage.append_to_wal(late, harness.tensors_by_digest)
    harness.storage.append_to_wal(
        commitments[1], {}
    )  # So that it is there when the roles start again.
    harness.restart()
    harness.deliver_message(early)
    harness.deliver_message(commitments[0])
    assert harness.list_sent_payloads(CommitmentList) == [CommitmentList((early.sender,))]
    assert [
        [vote.worker for vote in ballot.votes] for ballot in harness.list_sent_payloads(Ballot)
    ] == [[early.sender]]


def test_a_newcomer_endorses_a_block_that_it_saw_just_before_its_stake():
    environment, key = create_started_environment(), SigningKey.from_seed(0, "newcomer")
    admission, contract = Admission(key.address), environment.contract
    founders = sorted(environment.setup.keys, key=lambda founder: founder.address)
    votes = [
        founder.sign(environment.setup.domain, create_admission_statement(admission))
        for founder in founders
    ]
    environment.mine_transaction(
        key.address, partial(contract.admit, admission=admission, signatures=votes, profile=b"")
    )
    announce_signer(environment, key)
    harness = ReplicaHarness(environment=environment, key=key)
    harness.deliver_message(harness.make_block(ballots=make_empty_ballots(harness)))
    assert not harness.list_sent_payloads(Endorsement)
    environment.mine_transaction(
        key.address, partial(contract.join, stake=contract.terms.min_stake)
    )
    harness.deliver_chain_events()
    assert len(harness.list_sent_payloads(Endorsement)) == 1


def test_miner_cannot_saturate_a_link_by_swapping_updates():
    harness = ReplicaHarness("validators")
    accomplice, honest, link = harness.assignment.workers
    for number in range(harness.assignment.most_proposals):
        harness.deliver_message(
            harness.make_block([harness.make_update(accomplice, number / 100)]), link
        )
    assert len(list_sent_frames(harness, ChunkRequest)) == 1
    assert set(harness.error_names) == {"Equivocation"}
    harness.deliver_message(harness.make_update(honest, 0.5), link)
    assert honest in harness.replica.attempt.context.inbox.reveals


def test_forged_messages_are_not_listed_in_summaries():
    harness, forger = ReplicaHarness("miners"), ReplicaHarness().assignment.workers[0]
    for victim in harness.assignment.workers[1:]:
        harness.deliver_message(
            replace(harness.sign_payload(forger, Commitment(bytes(32))), sender=victim), forger
        )
    harness.advance_clock_to(0.1)
    assert harness.error_names == ["WrongSignature"] * 2
    assert {frame.tags for _, frame in list_sent_frames(harness, GossipSummary)} == {b""}


def test_a_flood_of_signed_messages_leaves_two_tags_and_the_proof_to_slash():
    harness = ReplicaHarness("miners")
    offender = harness.assignment.workers[0]
    for number in range(50):
        harness.deliver_message(harness.sign_payload(offender, Commitment(number.to_bytes(32))))
    harness.advance_clock_to(0.1)
    assert harness.error_names == ["Equivocation", *["Flood"] * 48]
    assert (
        max(len(frame.tags) for _, frame in list_sent_frames(harness, GossipSummary))
        == 2 * TAG_BYTES
    )
    [slash] = (
        call for call in harness.replica.iter_pending_calls(harness.now) if isinstance(call, Slash)
    )
    assert slash.first.sender == offender


def test_two_members_spend_no_gas_on_rounds_and_go_on_once_they_admit_a_third():
    owners, left_and_joined = (OwnerConfig(100),) * 4, {"resigns": (0, 2), "joins_at": 4}
    simulation = Simulation(
        FaultSchedule(Settings(round_seconds=120), owners, 4.1, **left_and_joined)
    )
    assert not simulation.run().findings
    names = [step.event.name for step in simulation.environment.contract.steps]
    paused = names[names.index("Left") :]
    assert paused[:4] == ["Left", "Admitted", "Announced", "Joined"]
    assert "Finalised" in paused


@pytest.mark.parametrize("members", [3, 7])
def test_silent_member_without_data_does_not_stay_the_only_miner(members):
    owners = (OwnerConfig(0, fault="SilentPeer"), *[OwnerConfig(100)] * (members - 1))
    outcome = Simulation(FaultSchedule(Settings(round_seconds=120), owners)).run()
    assert not outcome.findings
    assert (
        outcome.event_counts["outcome: retry"] >= outcome.event_counts["outcome: final block"] > 0
    )
