"""The member set at one height, and changes to it."""

import math
from functools import cached_property
from itertools import chain
from statistics import median_low

from msgspec import Struct
from msgspec.structs import astuple

from bladenet.incentives.parameters import Admission
from bladenet.primitives.types import Address

SAMPLE_CAP_MEDIANS = 2  # No member counts for more than this many times the median sample count.


class RoleCounts(Struct, frozen=True):
    """The number of workers, validators and miners in a round."""

    workers: int
    validators: int
    miners: int

    @staticmethod
    def from_peer_count(peer_count: int) -> RoleCounts:
        """Return the default counts for `peer_count` peers.

        Ten split 5/3/2, and there are three validators as soon as that leaves two workers.
        """
        validators = max(1, min(3, peer_count - 3), 3 * peer_count // 10)
        miners = max(1, peer_count // 5)
        return RoleCounts(peer_count - validators - miners, validators, miners)


class Member(Struct, frozen=True):
    """A member's data, fixed at admission so that it cannot inflate them later."""

    offer: Admission
    name: str
    stake: int
    samples: int
    classes: int
    assessed_ppm: int = 0  # The contribution share, if measured before the first round.
    contact: bytes = b""  # Of a client's node. Members announce theirs on the contract.

    @property
    def address(self) -> Address:
        """The member's account address."""
        return self.offer.member


class MembershipChange(Struct, frozen=True):
    """The members who joined and left on the contract between two final blocks."""

    joined: tuple[Member, ...] = ()
    left: tuple[Address, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.joined or self.left)


class Epoch(Struct, frozen=True):
    """The rounds in which every member has every role, and their maximum update count."""

    rounds: int
    updates: int

    @staticmethod
    def from_role_counts(peer_count: int, role_counts: RoleCounts | None) -> Epoch:
        """Return the epoch of `peer_count` peers. `role_counts` is None if they are random."""
        rounds = math.ceil(
            peer_count / min(astuple(role_counts or RoleCounts.from_peer_count(peer_count)))
        )
        return Epoch(rounds, rounds * (role_counts.workers if role_counts else peer_count - 2))


class MemberSet(Struct, frozen=True, dict=True, cache_hash=True):
    """The members and clients at one height.

    `configured_role_counts` are the founders' choice; if None, the counts are sampled in each
    round. If there are `clients`, they are the only workers and have no other role. The contract
    does not know them, they receive no tensors but their own, and they are paid in models.
    """

    members: tuple[Member, ...]  # In address order.
    configured_role_counts: RoleCounts | None
    clients: tuple[Member, ...] = ()  # In address order.

    @cached_property
    def by_address(self) -> dict[Address, Member]:
        """The members, by address."""
        return {member.address: member for member in self.members}

    @cached_property
    def client_addresses(self) -> frozenset[Address]:
        """The addresses of the clients."""
        return frozenset(client.address for client in self.clients)

    @cached_property
    def peers_by_address(self) -> dict[Address, Member]:
        """The members and then the clients, by address."""
        return self.by_address | {client.address: client for client in self.clients}

    @cached_property
    def capped_sample_counts(self) -> dict[Address, int]:
        """Each peer's sample count, capped separately among members and among clients."""
        counts = (
            cap_sample_counts([m.samples for m in group]) for group in (self.members, self.clients)
        )
        return dict(zip(self.peers_by_address, chain(*counts), strict=True))

    @property
    def role_counts(self) -> RoleCounts | None:
        """The configured role counts, or the default ones if the member count has changed."""
        configured, peer_count = self.configured_role_counts, len(self.members)
        return (
            RoleCounts.from_peer_count(peer_count)
            if configured and sum(astuple(configured)) != peer_count
            else configured
        )

    @property
    def epoch(self) -> Epoch:
        """The epoch of this member set."""
        if self.clients:  # No role rotates.
            return Epoch(1, len(self.clients))
        return Epoch.from_role_counts(len(self.members), self.role_counts)

    def is_majority(self, member_count: int) -> bool:
        """Return whether `member_count` is more than half of the members."""
        return 2 * member_count > len(self.members)

    def apply_change(self, change: MembershipChange) -> MemberSet:
        """Return the member set after `change`."""
        members = self.by_address | {member.address: member for member in change.joined}
        remaining = sorted(members.keys() - set(change.left))
        return MemberSet(
            tuple(members[address] for address in remaining),
            self.configured_role_counts,
            self.clients,
        )

    def calculate_change(self, later: MemberSet) -> MembershipChange:
        """Return the change that leads from this member set to `later`."""
        return MembershipChange(
            tuple(member for member in later.members if member.address not in self.by_address),
            tuple(address for address in self.by_address if address not in later.by_address),
        )


def cap_sample_counts(samples: list[int]) -> list[int]:
    """Cap each count in `samples` at `SAMPLE_CAP_MEDIANS` times the median non-zero count."""
    cap = SAMPLE_CAP_MEDIANS * median_low([count for count in samples if count] or [0])
    return [min(count, cap) for count in samples]
