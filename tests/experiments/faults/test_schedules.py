from collections import Counter
from functools import cache

from bladenet.experiments.faults.schedule import generate_schedule
from bladenet.experiments.faults.simulation import Simulation
from bladenet.incentives.parameters import MIN_MEMBERS

SEEDS = range(100)
REQUIRED_EVENTS = """
chain: attempt learnt of over 0.1 rounds late
chain: call refused with TooEarly
chain: out of a node's reach
chain: transaction dropped
crash: amid actions
crash: back with a backup
crash: back with an empty directory
crash: back with other data
crash: before a write
crash: while idle
hostile: block with a wrong model
hostile: block with wrong claims
hostile: censor votes or seals
hostile: early advance
hostile: empty block at once
hostile: false claim of a second process
hostile: flawed or second update
hostile: frame kept back in silence
hostile: frame replayed or damaged
hostile: last-moment message
hostile: liar votes or seals
hostile: own block kept from a member
hostile: second commitment or ballot
hostile: tensors or block corrupted
hostile: tensors or block withheld
hostile: transfer to a miner stalled
hostile: twins contradict each other
key: second process stopped by a probe
key: second process stopped by the chain
network: frame duplicated
network: frame lost
network: frame lost in a partition
network: frame overtaken
network: link closed by a partition
network: two members can only dial out
outcome: block judged for censorship
outcome: block on hold
outcome: closed
outcome: debt queued
outcome: member joined
outcome: member left
outcome: missed block handed over
outcome: payout
outcome: retry
outcome: slash
outcome: update aggregated
""".strip().splitlines()


@cache
def run_schedule(seed):
    return Simulation(generate_schedule(seed)).run()


def test_no_schedule_has_a_finding():
    """`python scripts/faults.py --seed N` replays one."""
    assert {seed: findings for seed in SEEDS if (findings := run_schedule(seed).findings)} == {}


def test_every_fault_and_outcome_occurs():
    event_counts = sum((run_schedule(seed).event_counts for seed in SEEDS), Counter())
    assert [name for name in REQUIRED_EVENTS if not event_counts[name]] == []


def test_simulation_is_deterministic_for_a_seed():
    for seed in SEEDS[:3]:
        assert Simulation(generate_schedule(seed)).run() == run_schedule(seed)


def test_schedules_have_a_faulty_minority_that_often_reaches_its_maximum():
    sizes = set()
    for schedule in map(generate_schedule, range(1000)):
        faulty = sum(bool(owner.fault) for owner in schedule.owners)
        assert 2 * faulty < len(schedule.founders) - bool(schedule.resigns)
        assert MIN_MEMBERS <= len(schedule.founders) <= len(schedule.owners) <= 9
        sizes.add((len(schedule.owners), faulty))
    assert sizes >= {(3, 1), (5, 2), (7, 3), (9, 4)}
