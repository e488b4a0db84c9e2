from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from bladenet.consensus.membership import RoleCounts
from bladenet.consensus.role_assignment import assign_roles, select_by_stake
from tests.support.federation import ToyFederation
from tests.support.toy import ToyTask

NO_SUSPENSIONS = frozenset()


def make_genesis(rows, **settings):
    return ToyFederation(ToyTask(rows), **settings).genesis


def test_default_role_counts_for_ten_and_three_peers():
    assert RoleCounts.from_peer_count(10) == RoleCounts(5, 3, 2)
    assert RoleCounts.from_peer_count(3) == RoleCounts(1, 1, 1)


@given(st.integers(3, 40), st.integers(0, 1000), st.integers(0, 3))
def test_every_member_serves_in_every_role_within_an_epoch(peers, seed, epoch):
    genesis = make_genesis([5] * peers, seed=seed)
    first = epoch * genesis.epoch.rounds + 1
    assignments = [
        assign_roles(genesis, genesis.member_set, first + i, 0, NO_SUSPENSIONS)
        for i in range(genesis.epoch.rounds)
    ]
    for assignment in assignments:
        assert sorted([*assignment.workers, *assignment.validators, *assignment.miners]) == list(
            genesis.by_address
        )
    for role in ("workers", "validators", "miners"):
        assert {
            address for assignment in assignments for address in getattr(assignment, role)
        } == set(genesis.by_address)


@given(st.lists(st.sampled_from([0, 5]), min_size=1, max_size=12), st.booleans(), st.integers(0, 3))
def test_peers_without_data_only_mine_and_no_role_is_empty(rows, random_roles, attempt):
    genesis = make_genesis([5, 5, *rows], roles="random" if random_roles else None)
    for height in range(1, 8):
        assignment = assign_roles(genesis, genesis.member_set, height, attempt, NO_SUSPENSIONS)
        assert assignment.miners and bool(assignment.workers) == bool(assignment.validators)
        assert assignment.workers or attempt  # A retry may need one of two holders as its miner.
        assert all(
            genesis.by_address[address].samples
            for address in assignment.workers + assignment.validators
        )
        assert len(assignment.workers) * genesis.epoch.rounds <= genesis.epoch.updates


@given(st.lists(st.sampled_from([0, 5]), min_size=1, max_size=12), st.booleans(), st.integers(1, 9))
def test_k_members_fill_all_miner_slots_in_at_most_k_consecutive_retries(rows, random_roles, first):
    genesis = make_genesis([5, 5, *rows], roles="random" if random_roles else None)
    miners = set()
    for failed_retries in range(len(genesis.members)):
        miners.update(
            assign_roles(
                genesis, genesis.member_set, 1, first + failed_retries, NO_SUSPENSIONS
            ).miners
        )
        assert len(miners) > failed_retries


def test_roles_change_with_the_round_the_attempt_and_the_seed():
    genesis = make_genesis([5] * 10)
    other = replace(genesis, seed=bytes(31) + b"\1")
    cases = ((genesis, 1, 0), (genesis, 2, 0), (genesis, 1, 1), (other, 1, 0))
    assert (
        len({assign_roles(g, g.member_set, *when, NO_SUSPENSIONS).workers for g, *when in cases})
        == 4
    )


def test_committees_are_bounded_and_share_the_work():
    genesis = make_genesis([5] * 100)
    assignment = assign_roles(genesis, genesis.member_set, 1, 0, NO_SUSPENSIONS)
    assert {len(set(committee)) for committee in assignment.committees.values()} == {5}
    assert {len(assignment.assigned_to(validator)) for validator in assignment.validators} == {8, 9}


def test_suspension_empties_one_worker_slot_and_changes_no_other_role():
    genesis = make_genesis([5] * 10)
    baseline = assign_roles(genesis, genesis.member_set, 1, 0, NO_SUSPENSIONS)
    with_suspensions = assign_roles(
        genesis,
        genesis.member_set,
        1,
        0,
        frozenset({baseline.workers[0], baseline.validators[0], baseline.miners[0]}),
    )
    assert with_suspensions.workers == baseline.workers[1:]
    assert (with_suspensions.validators, with_suspensions.miners) == (
        baseline.validators,
        baseline.miners,
    )


def test_select_by_stake_matches_reference_values():
    winners = [select_by_stake([5, 0, 3, 2], ticket) for ticket in range(10)]
    assert winners == [0, 0, 0, 0, 0, 2, 2, 2, 3, 3]


def test_larger_stake_is_first_miner_more_often():
    genesis = make_genesis([5] * 10)
    rich = replace(genesis.members[0], stake=4 * genesis.members[0].stake)
    genesis = replace(genesis, members=(rich, *genesis.members[1:]))
    assignments = [
        assign_roles(genesis, genesis.member_set, height, 0, NO_SUSPENSIONS)
        for height in range(1, 2001)
    ]
    first = Counter(
        assignment.miners[0] == rich.address
        for assignment in assignments
        if rich.address in assignment.miners
    )
    assert first[True] / first.total() == pytest.approx(0.8, abs=0.06)
