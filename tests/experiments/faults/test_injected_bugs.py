"""Each test injects a bug, which the invariant checker must report within 400 schedules."""

from dataclasses import replace

import pytest

from bladenet.chain.federation_model import FederationModel
from bladenet.consensus import ledger
from bladenet.consensus.membership import MemberSet, MembershipChange
from bladenet.experiments.faults.contract import SimulatedContract
from bladenet.experiments.faults.memory_storage import MemoryStorage
from bladenet.experiments.faults.schedule import generate_schedule
from bladenet.experiments.faults.simulation import Simulation
from bladenet.node.replica import attempt, block_sync, key_guard
from bladenet.node.replica.journal_check import JournalCheck
from bladenet.node.replica.key_guard import KeyGuard
from bladenet.node.replica.replica import Replica
from bladenet.roles import endorser, message_pool, peer_state


def assert_violation_detected(rule, schedule_filter=lambda schedule: True):
    """Assert that some schedule violates `rule`. `schedule_filter` only saves time."""
    for schedule in filter(schedule_filter, map(generate_schedule, range(400))):
        if rule in {finding.rule for finding in Simulation(schedule).run().findings}:
            return
    pytest.fail(f"no schedule showed {rule}")


def make_fault_filter(fault):
    return lambda schedule: any(owner.fault == fault for owner in schedule.owners)


def has_many_crashes(schedule):
    return len(schedule.crashes) >= 8


def test_sending_before_logging_is_detected_as_equivocation(monkeypatch):
    append_to_wal, tick, unwritten = MemoryStorage.append_to_wal, Replica.handle_tick, {}

    def defer_wal_write(storage, *arguments):
        unwritten.setdefault(storage, []).append((storage._attempt, arguments))

    def write_on_the_next_tick(replica, now):
        storage = replica._resources.storage
        for entered, arguments in unwritten.pop(storage, []):
            if replica.attempt and entered == storage._attempt:  # Otherwise a crash lost it.
                append_to_wal(storage, *arguments)
        return tick(replica, now)

    monkeypatch.setattr(MemoryStorage, "append_to_wal", defer_wal_write)
    monkeypatch.setattr(JournalCheck, "find_missing_statement", lambda *_: None)
    monkeypatch.setattr(Replica, "handle_tick", write_on_the_next_tick)
    assert_violation_detected("HonestContradiction", has_many_crashes)


def test_ignoring_the_wal_after_restart_is_detected_as_slashing(monkeypatch):
    monkeypatch.setattr(
        attempt, "AttemptOpened", lambda number, _, fresh=attempt.AttemptOpened: fresh(number)
    )
    assert_violation_detected("HonestSlashed", has_many_crashes)


def test_restored_backup_that_keeps_its_signer_id_is_detected(monkeypatch):
    create_copy = MemoryStorage.create_copy

    def copy_with_signer_id(storage, _, before_write):
        return create_copy(storage, storage.signer_id, before_write)

    monkeypatch.setattr(MemoryStorage, "create_copy", copy_with_signer_id)
    monkeypatch.setattr(JournalCheck, "find_missing_statement", lambda *_: None)
    assert_violation_detected(
        "HonestContradiction",
        lambda schedule: has_many_crashes(schedule) and not schedule.duplicates,
    )


def test_copy_that_signs_in_the_attempt_of_its_announcement_is_detected(monkeypatch):
    monkeypatch.setattr(KeyGuard, "owns_attempt", property(lambda guard: guard.is_active))
    assert_violation_detected("HonestContradiction", lambda schedule: schedule.duplicates)


def test_trusting_any_claim_of_a_second_process_is_detected(monkeypatch):
    monkeypatch.setattr(key_guard.hmac, "compare_digest", lambda proof, _: bool(proof))
    assert_violation_detected(
        "WrongKeyRefusal", lambda schedule: has_many_crashes(schedule) and not schedule.duplicates
    )


def test_quorum_of_half_is_detected_as_no_majority(monkeypatch):
    def require_half(contract_model, statement, signatures):
        assert 2 * len(signatures) >= contract_model.active_members - 1

    monkeypatch.setattr(
        MemberSet, "is_majority", lambda member_set, count: 2 * count >= len(member_set.members)
    )
    monkeypatch.setattr(FederationModel, "require_signatures", require_half)
    assert_violation_detected("NoMajority", lambda schedule: len(schedule.owners) % 2 == 0)


def test_accepting_wrong_claims_is_detected(monkeypatch):
    def apply_without_checking_claims(before, proposal):
        claims = proposal.payload.header.claims
        with monkeypatch.context() as inner:
            inner.setattr(ledger, "calculate_claims", lambda *_: claims)
            return ledger.apply_block.__wrapped__(before, proposal)

    for module in (attempt, block_sync, message_pool, peer_state):
        monkeypatch.setattr(module, "apply_block", apply_without_checking_claims)
    assert_violation_detected("WrongClaims", make_fault_filter("ClaimForger"))


def test_skipping_aggregate_verification_is_detected(monkeypatch):
    def aggregate_without_checking(next_ledger, *tensors):
        return ledger._calculate_models(
            next_ledger, next_ledger.last_assignment, next_ledger.decisions, *tensors
        )

    for module in (message_pool, peer_state):
        monkeypatch.setattr(module, "verify_models", aggregate_without_checking)
    assert_violation_detected("WrongAggregate", make_fault_filter("ModelForger"))


def test_never_requesting_a_missed_block_is_detected_as_lag(monkeypatch):
    monkeypatch.setattr(block_sync.BlockSync, "_request_block", lambda *_: ())
    assert_violation_detected("LeftBehind", lambda schedule: schedule.partitions)


def test_never_relaying_missing_messages_is_detected_as_no_progress(monkeypatch):
    monkeypatch.setattr(attempt.Gossip, "handle_summary", lambda *_: ())
    assert_violation_detected(
        "NoProgress", lambda schedule: sum(not o.listens for o in schedule.owners) > 2
    )


def test_endorsing_before_the_votes_is_detected_as_censorship(monkeypatch):
    monkeypatch.setattr(endorser, "is_voting_complete", lambda *_: True)
    assert_violation_detected("ShutOut", make_fault_filter("EmptyBlockProposer"))


def test_dropping_membership_changes_is_detected(monkeypatch):
    append = MemoryStorage.append_block
    monkeypatch.setattr(
        MemoryStorage,
        "append_block",
        lambda *arguments: append(*arguments[:-1], MembershipChange()),
    )
    assert_violation_detected(
        "WrongMembers", lambda schedule: schedule.resigns and not schedule.crashes
    )


def test_applying_the_first_proposal_seen_is_detected_as_wrong_block(monkeypatch):
    """Only the contract says which of several proposals is final."""
    follow = block_sync.BlockSync.sync_blocks

    def apply_first_proposal(self, now):
        due = self._contract_state.final_blocks[height := self.state.ledger.height + 1]
        for noted in self._resources.storage.read_wal():
            if noted.height == height and hasattr(noted.payload, "body"):
                self._contract_state.final_blocks[height] = replace(
                    due, head=noted.payload.header.compute_digest()
                )
                break
        return follow(self, now)

    monkeypatch.setattr(block_sync.BlockSync, "sync_blocks", apply_first_proposal)
    assert_violation_detected(
        "WrongBlock", lambda schedule: schedule.settings.roles and not schedule.crashes
    )


def test_crediting_wrong_amounts_is_detected(monkeypatch):
    emit = SimulatedContract._emit_settlement
    monkeypatch.setattr(
        SimulatedContract,
        "_emit_settlement",
        lambda contract, event, wei: emit(contract, event, wei[::-1]),
    )
    assert_violation_detected("WrongPayout")
