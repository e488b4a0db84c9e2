"""Assigns the roles of an attempt from the genesis seed, so that no member can bias them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

from bladenet.consensus.genesis import Genesis
from bladenet.consensus.membership import MemberSet, RoleCounts
from bladenet.primitives.types import Address

_Roles = tuple[list[Address], list[Address], list[Address]]  # Workers, validators and miners.


@dataclass(frozen=True)
class RoleAssignment:
    """The roles of one attempt at one height.

    `miners` are in the order in which they may propose. `committees` maps each worker to the
    validators who vote on its update.
    """

    height: int
    attempt: int
    committees: Mapping[Address, tuple[Address, ...]]
    validators: tuple[Address, ...]
    miners: tuple[Address, ...]
    seats: int  # Worker slots, including those left empty by a suspension.

    @cached_property
    def workers(self) -> tuple[Address, ...]:
        """The workers, in address order."""
        return tuple(self.committees)

    @cached_property
    def distinct_committees(self) -> frozenset[tuple[Address, ...]]:
        """The committees, without duplicates."""
        return frozenset(self.committees.values())

    @property
    def most_proposals(self) -> int:
        """The maximum number of proposals per miner.

        An honest miner proposes again only to add a missing message, or to skip aggregation.
        """
        return len(self.committees) + len(self.validators) + 2

    def assigned_to(self, validator: Address) -> list[Address]:
        """Return the workers on whose updates `validator` votes."""
        return [worker for worker, committee in self.committees.items() if validator in committee]


def derive_random_number(seed: bytes, *purpose: str | int | bytes) -> int:
    """Return a 256-bit integer that depends only on `seed` and `purpose`."""
    label = "/".join(part.hex() if isinstance(part, bytes) else str(part) for part in purpose)
    return int.from_bytes(hashlib.sha256(seed + label.encode()).digest())


def select_by_stake(stakes: Sequence[int], ticket: int) -> int:
    """Return the first index at which the cumulative sum of `stakes` exceeds `ticket`."""
    return next(index for index, total in enumerate(accumulate(stakes)) if total > ticket)


@lru_cache(maxsize=4)
def assign_roles(
    genesis: Genesis,
    member_set: MemberSet,
    height: int,
    attempt: int,
    suspended: frozenset[Address],
) -> RoleAssignment:
    """Derive the roles for `height` and `attempt` from the genesis seed.

    The worker slot of a member in `suspended` stays empty, and no other role changes.
    """
    workers, validators, miners = (
        _assign_fixed_roles(member_set)
        if member_set.clients
        else _assign_rotating_roles(genesis.seed, member_set, height, attempt)
    )
    validator_count = len(validators)
    committee_size = min(genesis.rules.committee, validator_count)
    committees = {
        worker: tuple(
            validators[(worker_index * committee_size + position) % validator_count]
            for position in range(committee_size)
        )
        for worker_index, worker in enumerate(workers)
        if worker not in suspended
    }
    stakes = [member_set.by_address[miner].stake for miner in miners]
    first_miner_index = select_by_stake(
        stakes, derive_random_number(genesis.seed, "stake", height, attempt) % sum(stakes)
    )
    return RoleAssignment(
        height,
        attempt,
        dict(sorted(committees.items())),
        tuple(sorted(validators)),
        (*miners[first_miner_index:], *miners[:first_miner_index]),
        len(workers),
    )


def _assign_rotating_roles(seed: bytes, member_set: MemberSet, height: int, attempt: int) -> _Roles:
    ring = _build_ring(seed, member_set, height, attempt)
    role_counts = member_set.role_counts or _sample_role_counts(seed, len(ring), height, attempt)
    # A member without data can only mine.
    # In a retry the last members in the ring always mine, so such a member cannot stall it.
    candidates = ring[: -role_counts.miners] if attempt else ring
    data_owners = [address for address in candidates if member_set.by_address[address].samples]
    validator_count = min(role_counts.validators, max(len(data_owners) - 1, 0))
    worker_count = (
        min(role_counts.workers, len(data_owners) - validator_count) if validator_count else 0
    )
    workers = data_owners[:worker_count]
    validators = data_owners[worker_count : worker_count + validator_count]
    return workers, validators, sorted(set(ring) - {*workers, *validators})


def _assign_fixed_roles(member_set: MemberSet) -> _Roles:
    """Make every client a worker, every member a miner, and members with data validators."""
    validators = [member.address for member in member_set.members if member.samples]
    workers = [client.address for client in member_set.clients] if validators else []
    return workers, validators, list(member_set.by_address)


def _build_ring(seed: bytes, member_set: MemberSet, height: int, attempt: int) -> list[Address]:
    """Return the members in role order: one shuffle per epoch, rotated by equal steps.

    The rotation takes every member through every role. Retries rotate a separate shuffle, so that k
    members can block at most k of any k + 1 consecutive retries.
    """
    members, rounds = member_set.by_address, member_set.epoch.rounds
    if attempt:
        ring = _shuffle_items(members, seed, "retry", height, 1)
        offset = (
            (attempt - 1)
            * (member_set.role_counts.miners if member_set.role_counts else 1)
            % len(ring)
        )
        return ring[offset:] + ring[:offset]
    epoch, position = divmod(height - 1, rounds)
    ring = _shuffle_items(members, seed, "ring", epoch)
    step = _shuffle_items(range(rounds), seed, "steps", epoch)[position]
    offset = step * len(ring) // rounds
    return ring[offset:] + ring[:offset]


def _shuffle_items[Item: (int, bytes)](
    items: Iterable[Item], seed: bytes, *purpose: str | int
) -> list[Item]:
    return sorted(items, key=lambda item: derive_random_number(seed, *purpose, item))


def _sample_role_counts(seed: bytes, peer_count: int, height: int, attempt: int) -> RoleCounts:
    low, high = sorted(_shuffle_items(range(1, peer_count), seed, "seats", height, attempt)[:2])
    return RoleCounts(low, high - low, peer_count - high)
