"""A copy or a restored backup of a node never signs in an attempt that another journal owns."""

import pytest
from msgspec.structs import replace

from bladenet.consensus.messages import Commitment
from bladenet.experiments.faults.memory_storage import MemoryStorage
from bladenet.node.replica.actions import Announce
from bladenet.node.replica.frames import (
    KeyChallenge,
    KeyProof,
    StatementsRequest,
    decode_frame,
    encode_frame,
)
from bladenet.node.replica.key_guard import KeyInUseError
from bladenet.node.replica.waiting import get_wait_reason
from tests.node.replica.replica_harness import (
    ROUND_SECONDS,
    ReplicaHarness,
    announce_signer,
    create_started_environment,
)

COPY_ID = b"c" * 16
AFTER_PROBING = 0.15  # As a fraction of the round.


def start_copy(original):
    copy = ReplicaHarness(environment=original.environment, key=original.key)
    copy.storage, copy.sent = original.storage.create_copy(COPY_ID, lambda: None), []
    copy.restart()
    return copy


def list_due_announcements(node):
    return [
        call for call in node.replica.iter_pending_calls(node.now) if isinstance(call, Announce)
    ]


def relay_probe(copy, relay, original):
    """Return the replies of `relay` to two probes, with the answer of `original` in between."""
    member, challenge = copy.key.address, copy.probes[-1].challenge
    first_reply, [tell] = relay.replica.answer_probe(member, challenge)
    original.deliver_frame(relay.key.address, tell.frame)
    relay.deliver_frame(member, encode_frame(original.sent[-1][1]))
    return first_reply, relay.replica.answer_probe(member, challenge)[0]


def test_a_copy_stops_at_a_relayed_proof_before_it_links_or_pays_gas():
    original, relay = ReplicaHarness(), ReplicaHarness("miners")
    copy = start_copy(original)
    assert not (
        copy.replica.may_link or copy.sent or list(copy.replica.iter_pending_calls(copy.now))
    )
    first_reply, second_reply = relay_probe(copy, relay, original)
    copy.replica.check_probe_reply(first_reply, copy.now)
    with pytest.raises(KeyInUseError, match=f"another process .* 0x{copy.key.address.hex()}"):
        copy.replica.check_probe_reply(second_reply, copy.now)


def test_a_copy_stops_at_the_originals_direct_proof():
    original = ReplicaHarness()
    copy = start_copy(original)
    [probe] = {sent_probe for sent_probe in copy.probes if sent_probe.member == copy.key.address}
    reply, _ = original.replica.answer_probe(probe.member, probe.challenge)
    with pytest.raises(KeyInUseError):
        copy.replica.check_probe_reply(reply, copy.now)


def test_no_member_can_forge_replay_or_reflect_a_proof():
    original, hostile = ReplicaHarness(), ReplicaHarness("miners")
    _, old_proof = relay_probe(start_copy(original), hostile, original)
    moved = start_copy(original)
    challenge = moved.probes[-1].challenge
    moved.deliver_frame(hostile.key.address, encode_frame(KeyChallenge(challenge)))
    assert not any(isinstance(frame, KeyProof) for _, frame in moved.sent)
    other_keys_proof = hostile.replica.key_guard.prove_key_use(challenge)
    for reply in (old_proof, other_keys_proof, challenge, b"", bytes(10**6)):
        moved.replica.check_probe_reply(reply, moved.now)
    moved.advance_clock_to(AFTER_PROBING)
    assert list_due_announcements(moved)


def test_without_probes_the_chain_stops_the_copy_and_the_original_goes_on():
    original = ReplicaHarness(environment=create_started_environment())
    copy, environment = start_copy(original), original.environment
    copy.advance_clock_to(AFTER_PROBING)
    announce_signer(environment, copy.key, COPY_ID)
    for node in (copy, original):
        node.deliver_chain_events()
    assert (copy.replica.attempt, original.replica.may_sign) == (None, True)
    assert list_due_announcements(original) and not list_due_announcements(copy)
    announce_signer(environment, original.key)
    original.deliver_chain_events()
    assert not list_due_announcements(original)
    with pytest.raises(KeyInUseError, match="on the contract"):
        copy.deliver_chain_events()


@pytest.mark.parametrize("is_journal_deleted", [False, True])
def test_a_restored_node_signs_nothing_until_the_next_attempt(is_journal_deleted):
    lone = ReplicaHarness(environment=create_started_environment())
    assert lone.list_sent_payloads(Commitment)
    source = MemoryStorage(lone.model) if is_journal_deleted else lone.storage
    lone.storage, lone.sent = source.create_copy(COPY_ID, lambda: None), []
    lone.restart()
    lone.advance_clock_to(AFTER_PROBING)
    announce_signer(lone.environment, lone.key, COPY_ID)
    for _ in range(2):  # A further restart, with an intact journal, changes nothing.
        lone.deliver_chain_events()
        assert (lone.replica.may_link, lone.replica.attempt, lone.sent) == (True, None, [])
        assert "another journal" in get_wait_reason(lone.replica, lone.now).description
        lone.restart()
    lone.environment.run(ROUND_SECONDS)
    lone.environment.mine_transaction(lone.key.address, lone.environment.contract.advance)
    lone.deliver_chain_events()
    assert lone.replica.attempt.assignment.attempt == 1


def test_an_intact_journal_resumes_at_once_and_pays_no_gas():
    lone = ReplicaHarness()
    [commitment] = lone.list_sent_payloads(Commitment)
    lone.sent, lone.held_statements = [], (lone.sign_payload(lone.key.address, commitment),)
    lone.restart()
    assert (lone.list_sent_payloads(Commitment), lone.probes) == ([commitment], [])
    assert not list_due_announcements(lone)


def test_silent_members_delay_a_restart_by_two_ticks_only():
    lone = ReplicaHarness()
    lone.withholding.update(lone.keys)
    lone.restart()
    assert lone.replica.attempt is None
    lone.advance_clock_to(2.01 * lone.replica.tick_seconds / ROUND_SECONDS)
    assert lone.replica.attempt


def test_a_rollback_that_keeps_the_signer_id_is_found_by_the_other_members():
    lone, witness = ReplicaHarness(), ReplicaHarness("validators")
    witness.deliver_message(
        lone.sign_payload(lone.key.address, *lone.list_sent_payloads(Commitment))
    )
    [tell] = witness.replica.handle_frame(
        lone.key.address, encode_frame(StatementsRequest(1, 0)), witness.now
    )
    lone.storage, lone.sent = MemoryStorage(lone.model), []
    lone.held_statements = decode_frame(tell.frame).messages
    for _ in range(2):
        lone.restart()
        lone.advance_clock_to(AFTER_PROBING)
        assert (lone.replica.attempt, lone.sent) == (None, [])
        lone.held_statements = ()  # The journal has recorded the decision.


def test_a_forged_or_replayed_statement_does_not_cost_a_restarted_node_its_attempt():
    lone = ReplicaHarness()
    commitment, member = Commitment(bytes(32)), lone.key.address
    forged = replace(lone.sign_payload(lone.assignment.miners[0], commitment), sender=member)
    lone.held_statements = (lone.sign_payload(member, commitment, attempt=1), forged)
    lone.restart()
    lone.advance_clock_to(AFTER_PROBING)
    assert lone.replica.attempt and set(lone.error_names) == {"WrongSignature"}
