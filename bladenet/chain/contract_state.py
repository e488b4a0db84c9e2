"""Contract state derived from confirmed events: the only clock and member set that nodes share."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from bladenet.chain import events
from bladenet.chain.settlement import DeploymentArguments
from bladenet.consensus.genesis import Genesis
from bladenet.consensus.header import Header
from bladenet.consensus.membership import Member, MemberSet, MembershipChange
from bladenet.errors import BladenetError
from bladenet.incentives.parameters import MIN_MEMBERS, FederationParameters
from bladenet.primitives.types import Address, Digest


class ChainMismatchError(BladenetError):
    """The chain contradicts the local state, and retrying cannot resolve it."""


@dataclass(frozen=True)
class FinalBlockRecord:
    """The head of a final block, the membership change that follows it, and the wei credited."""

    head: Digest
    membership_change: MembershipChange
    credits: dict[Address, int]


class ContractState:
    """The state of the contract with the `genesis` digest, `terms` and `founders`, from its events.

    Attributes:
        final_blocks: By height. The reader removes those that it has processed.
        admitted: The members who have not left.
        electorate: The founders and the later members who have staked, less those who have left.
        pending_founders: The founders who have not staked.
        joined: The members who have ever staked.
        staked: Those of `joined` whose stake is neither withdrawn nor slashed.
        paid_out: The owners who have withdrawn since the closing, and so are owed nothing more.
    """

    def __init__(self, genesis: Digest, terms: FederationParameters, founders: MemberSet) -> None:
        self.head, self.terms, self._founders = genesis, terms, founders
        self.is_deployed = self.closed = False
        self.height = self.attempt = 0
        self.final_blocks: dict[int, FinalBlockRecord] = {}
        self.admitted: dict[Address, Member] = {}
        self.electorate = self._last_block_member_set = founders
        self.pending_founders = set(founders.by_address)
        self.joined, self.staked = set[Address](), set[Address]()
        self.slashed, self.paid_out = set[Address](), set[Address]()
        self.departed: dict[Address, Member] = {}
        self.contacts: dict[Address, bytes] = {}
        self.deposits = Counter[Address]()
        self.closing_credits: dict[Address, int] = {}
        self._settlement: tuple[events.Finalised | events.Closed, dict[Address, int]] | None = None

    @staticmethod
    def from_genesis(genesis: Genesis) -> ContractState:
        """Return the state before any event of the contract for `genesis`."""
        return ContractState(genesis.digest, genesis.terms, genesis.member_set)

    @staticmethod
    def from_deployment(deployment: DeploymentArguments) -> ContractState:
        """Return the state before any event of `deployment`, whose founders have no profiles."""
        founders = (Member(admission, "", 0, 0, 0) for admission in deployment.admissions)
        member_set = MemberSet(tuple(sorted(founders, key=lambda member: member.address)), None)
        return ContractState(deployment.genesis, deployment.terms, member_set)

    def apply_events(self, new_events: Iterable[events.ContractEvent]) -> None:
        """Update the state from `new_events`, which are in chain order."""
        for event in new_events:
            self._apply_event(event)

    def find_credits(self, header: Header) -> dict[Address, int] | None:
        """Return the wei credited for `header`, or None if it is not in `final_blocks`."""
        record = self.final_blocks.get(header.height)
        return record.credits if record and record.head == header.compute_digest() else None

    def is_participant(self, peer: Address) -> bool:
        """Return whether `peer` is an admitted member or a client."""
        return peer in self.admitted or peer in self.electorate.client_addresses

    def get_allowed_contacts(self, peer: Address) -> dict[Address, bytes]:
        """Return the contacts that `peer` may link with. Clients do not link with each other."""
        contacts = dict(self.contacts) if self.is_participant(peer) else {}
        if peer in self.admitted:
            contacts |= {client.address: client.contact for client in self.electorate.clients}
        contacts.pop(peer, None)
        return contacts

    @property
    def is_finished(self) -> bool:
        """Whether the federation is closed or has made its last block."""
        return self.closed or self.height == self.terms.rounds

    @property
    def accepts_blocks(self) -> bool:
        """Whether the contract would accept another block now."""
        return (
            not (self.is_finished or self.pending_founders)
            and len(self.electorate.members) >= MIN_MEMBERS
        )

    def _apply_event(self, event: events.ContractEvent) -> None:
        match event:
            case events.Founded(genesis):
                if genesis != self.head:
                    raise ChainMismatchError(
                        "the contract belongs to another run or federation: its genesis is "
                        f"0x{genesis.hex()}, not 0x{self.head.hex()}"
                    )
                self.is_deployed = True
            case events.Admitted(member):
                founder = self._founders.peers_by_address.get(member)
                self.admitted[member] = founder or _parse_admitted_member(event)
            case events.Announced(member, announcement):
                self.contacts[member] = events.decode_announcement(announcement)[1]
            case events.Joined(member, stake):
                self._apply_joined(member, stake)
            case events.Left(member):
                self.departed[member] = self.admitted.pop(member)
                self.contacts.pop(member, None)
                self.electorate = self.electorate.apply_change(MembershipChange(left=(member,)))
            case events.Slashed(member):
                self.slashed.add(member)
                self.staked.discard(member)
            case events.Funded(buyer, amount):
                self.deposits[buyer] += amount
            case events.Withdrawn(owner) | events.Refunded(owner):
                if isinstance(event, events.Withdrawn) and event.stake:
                    self.staked.discard(owner)
                if self.closed:
                    self.paid_out.add(owner)
            case events.Advanced(attempt=attempt):
                self.attempt = attempt
            case events.Finalised():
                self._apply_finalised(event)
            case events.Closed():
                self.closed, self._settlement = True, (event, self.closing_credits)
            case events.Credited() if self._settlement:
                settled, credits = self._settlement
                credits.update(events.extract_credits(settled, event))

    def _apply_joined(self, member: Address, stake: int) -> None:
        self.joined.add(member)
        self.staked.add(member)
        if member in self.pending_founders:
            self.pending_founders.remove(member)
        else:
            joined = replace(self.admitted[member], stake=stake)
            self.electorate = self.electorate.apply_change(MembershipChange(joined=(joined,)))

    def _apply_finalised(self, event: events.Finalised) -> None:
        if event.height != self.height + 1:
            raise ChainMismatchError(
                f"the RPC server left out the events of block {self.height + 1}"
            )
        change = self._last_block_member_set.calculate_change(self.electorate)
        record = self.final_blocks[event.height] = FinalBlockRecord(event.head, change, {})
        self.head, self.height, self.attempt = event.head, event.height, 0
        self._last_block_member_set, self._settlement = self.electorate, (event, record.credits)


def _parse_admitted_member(event: events.Admitted) -> Member:
    """Return the member that `event` admits.

    The contract cannot validate a profile. With an unreadable one, the member only mines.
    """
    try:
        profile = msgspec.json.decode(event.profile, type=events.MemberProfile)
    except msgspec.DecodeError, UnicodeError:
        profile = events.MemberProfile(f"0x{event.member.hex()}", 0, 0)
    return profile.to_member(event.admission, stake=0)
