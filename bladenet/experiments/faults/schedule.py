"""Generates a federation and its fault schedule from a seed. Times are in rounds."""

import math
import random
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal

from bladenet.experiments.faults.byzantine import BYZANTINE_BEHAVIOURS
from bladenet.incentives.parameters import MIN_MEMBERS
from bladenet.node.replica.frames import CHUNK_BYTES
from bladenet.settings import Settings

MAX_FOUNDERS = 9
ROUND_SECONDS = 120
TWINS = "Twins"
MAX_CLOCK_DRIFT = 0.01
CRASH_COUNTS = (0, 2, 4, 8)

CrashPoint = Literal["while idle", "before a write", "amid actions"]
CRASH_POINTS: tuple[CrashPoint, ...] = (
    "while idle",
    "before a write",
    "amid actions",
    "amid actions",
)


@dataclass(frozen=True)
class NetworkConditions:
    """Fault probabilities and maximum delays. The defaults are those of a healed network."""

    loss: float = 0
    duplication: float = 0
    delay: float = 0.002
    transaction_loss: float = 0
    mining_delay: float = 0.01
    confirmation_delay: float = 0.01
    training_duration: float = 0.1


@dataclass(frozen=True)
class OwnerConfig:
    """One simulated owner. `fault` is a key of `BYZANTINE_BEHAVIOURS`, or `TWINS`.

    With `advances_early`, a faulty owner calls `advance` before and exactly at the deadline.
    """

    samples: int
    listens: bool = True
    fault: str | None = None
    advances_early: bool = False


@dataclass(frozen=True)
class Crash:
    """From time `at`, the node crashes at `crash_point`, after skipping `skip` occurrences.

    It is then down for `downtime`, and runs without links for `isolation_time`. With `backup_age`,
    it restarts from a backup taken that long before `at`, or from an empty directory if the age is
    infinite.
    """

    at: float
    owner: int
    crash_point: CrashPoint
    skip: int
    downtime: float
    changes_data: bool
    isolation_time: float = 0
    backup_age: float | None = None


@dataclass(frozen=True)
class Duplicate:
    """At `at`, the directory of `owner` is copied, and `delay` later the copy starts beside it.

    With `loses_probes`, none of the copy's probes arrives, so only the chain can stop it.
    """

    at: float
    owner: int
    delay: float = 0
    loses_probes: bool = False


@dataclass(frozen=True)
class NetworkPartition:
    """Separates `side` from the other owners, the chain or both.

    With `closes_links` the links close; otherwise frames are lost silently.
    """

    at: float
    duration: float
    side: frozenset[int]
    from_peers: bool
    from_chain: bool
    closes_links: bool


@dataclass(frozen=True)
class FaultSchedule:
    """A federation and its faults, with times counted from the first round.

    With `joins_at`, the last owner is not a founder. A `quiet_chain` makes blocks only for
    transactions, so it cannot tell how old an event is.
    """

    settings: Settings
    owners: tuple[OwnerConfig, ...]
    heals_at: float = 0
    conditions: NetworkConditions = NetworkConditions()
    crashes: tuple[Crash, ...] = ()
    partitions: tuple[NetworkPartition, ...] = ()
    joins_at: float | None = None
    resigns: tuple[float, int] | None = None
    quiet_chain: bool = False
    chunk_bytes: int = CHUNK_BYTES
    duplicates: tuple[Duplicate, ...] = ()

    @property
    def founders(self) -> tuple[OwnerConfig, ...]:
        """The owners who are members from the start."""
        return self.owners if self.joins_at is None else self.owners[:-1]


def generate_schedule(seed: int, length: int = 1) -> FaultSchedule:
    """Generate the schedule for `seed`, with fewer than half of the members faulty at all times.

    That also holds after one has resigned. `length` multiplies the time until healing, and the
    numbers of crashes and partitions.
    """
    rng = random.Random(f"schedule/{seed}")
    founders, heals_at = rng.randint(MIN_MEMBERS, MAX_FOUNDERS), length * rng.uniform(0.7, 2.5)
    resigning = founders > MIN_MEMBERS and rng.random() < 0.3
    max_faulty = (founders - resigning - 1) // 2
    if resigning:  # The contract takes no block while too few are left.
        max_faulty = min(max_faulty, founders - 1 - MIN_MEMBERS)
    faulty = rng.choice([max_faulty, max_faulty, rng.randint(0, max_faulty)])
    joins_at = rng.uniform(0, heals_at) if founders < MAX_FOUNDERS and rng.random() < 0.3 else None
    owners = _generate_owners(rng, founders + (joins_at is not None), faulty)
    schedule = FaultSchedule(
        _generate_settings(rng, seed, length),
        owners,
        heals_at,
        _generate_conditions(rng),
        tuple(
            _generate_crash(rng, len(owners), heals_at)
            for _ in range(length * rng.choice(CRASH_COUNTS))
        ),
        tuple(
            _generate_partition(rng, len(owners), heals_at)
            for _ in range(length * rng.randint(0, 2))
        ),
        joins_at,
        (rng.uniform(0, heals_at), founders - 1) if resigning else None,
        quiet_chain=rng.random() < 0.3,
        chunk_bytes=rng.choice([CHUNK_BYTES, 48]),
    )
    return _add_key_faults(rng, schedule, length)


def _add_key_faults(rng: random.Random, schedule: FaultSchedule, length: int) -> FaultSchedule:
    """Return `schedule` with restored backups, and with copies of honest nodes."""
    age_choices: list[list[float | None]] = [[None], [None, None, 0, 0.05, 1, math.inf]]
    ages = rng.choice(age_choices)
    honest = [index for index, owner in enumerate(schedule.owners) if not owner.fault]
    duplicates = tuple(
        Duplicate(
            at=rng.choice([0, 1, 1]) * rng.uniform(0, schedule.heals_at),
            owner=rng.choice(honest),
            delay=rng.choice([0, 0.5]) * rng.random(),
            loses_probes=rng.random() < 0.5,
        )
        for _ in range(length * rng.choice([0, 0, 1, 2]))
    )
    crashes = tuple(replace(crash, backup_age=rng.choice(ages)) for crash in schedule.crashes)
    return replace(schedule, crashes=crashes, duplicates=duplicates)


def _generate_owners(rng: random.Random, count: int, faulty: int) -> tuple[OwnerConfig, ...]:
    """Return `count` owners. The first is honest and listens, so that honest ones are connected."""
    dataless, dial_out = rng.choice([0, 0, 0.3]), rng.choice([0, 0, 0.5])
    owners = [
        OwnerConfig(
            0 if rng.random() < dataless else rng.randint(50, 400), rng.random() >= dial_out
        )
        for _ in range(count)
    ]
    owners[0] = OwnerConfig(100)
    owners[2] = replace(owners[2], samples=200)  # Founding takes two owners with data.
    faults = [*BYZANTINE_BEHAVIOURS, TWINS, TWINS, "SilentPeer"]
    shared = rng.choice(faults)
    for owner_index in range(1, 1 + faulty):
        fault = rng.choice([shared, rng.choice(faults)])
        owners[owner_index] = replace(
            owners[owner_index], fault=fault, advances_early=rng.random() < 0.4
        )
    return tuple(owners)


def _generate_settings(rng: random.Random, seed: int, length: int) -> Settings:
    return Settings(
        seed=seed,
        rounds=length * rng.choice([3, 4, 100, 100]),
        round_seconds=ROUND_SECONDS,
        pause_seconds=rng.choice([0, 0, 10]),
        roles=rng.choice([None, None, "random"]),
        consensus=rng.choice(["pos", "pow"]),
        difficulty=3,
        contribution=rng.choice(["influence", "influence", "size", "dynamic"]),
        round_cap=rng.choice([None, Decimal("0.002")]),  # Too little, so that debts queue up.
        veto_margin=rng.choice([0.1, 0.1, 0]),
    )


def _generate_conditions(rng: random.Random) -> NetworkConditions:
    return NetworkConditions(
        loss=rng.choice([0, 0.05, 0.2, 0.5]),
        duplication=rng.choice([0, 0.1]),
        delay=rng.choice([0.002, 0.02, 0.1]),
        transaction_loss=rng.choice([0, 0.3]),
        mining_delay=rng.choice([0.01, 0.1]),
        confirmation_delay=rng.choice([0.01, 0.05, 0.25]),
        training_duration=rng.choice([0.1, 0.1, 0.6]),
    )


def _generate_crash(rng: random.Random, owner_count: int, before: float) -> Crash:
    at = rng.uniform(0, before)
    owner = rng.randrange(owner_count)
    crash_point = rng.choice(CRASH_POINTS)
    downtime = rng.choice([0.01, 0.01, 0.1, 1]) * rng.random()
    changes_data, isolation_time = rng.random() < 0.7, rng.choice([0, 0.6]) * rng.random()
    return Crash(at, owner, crash_point, rng.randrange(3), downtime, changes_data, isolation_time)


def _generate_partition(rng: random.Random, owner_count: int, before: float) -> NetworkPartition:
    side = frozenset(rng.sample(range(owner_count), rng.randint(1, owner_count - 1)))
    from_peers, from_chain = rng.choice([(True, False), (True, True), (False, True)])
    at, duration = rng.uniform(0, before), rng.uniform(0.1, 1.5)
    return NetworkPartition(
        at, duration, side, from_peers, from_chain, closes_links=rng.random() < 0.5
    )
