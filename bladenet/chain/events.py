"""The contract's events as typed values, and the encodings of the opaque bytes in them.

Each event class has the name of its Solidity event, and its fields in the same order.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from bladenet.consensus.membership import Member
from bladenet.incentives.parameters import Admission, Claim
from bladenet.primitives.types import Address, Digest

SIGNER_ID_BYTES = 16
NO_SIGNER_ID = b""  # Of an announcement in format version 1, which holds only a contact.
_ANNOUNCEMENT_PREFIX = b"\xc1"  # Unused by MessagePack, so no contact starts with it.


class ContractEvent(Struct, frozen=True, kw_only=True):
    """An event, with the number of its `block` and the hash of its `transaction`."""

    block: int = 0
    transaction: bytes = b""

    @property
    def name(self) -> str:
        """The name of the Solidity event."""
        return type(self).__name__


class Founded(ContractEvent, frozen=True):
    """The deployment is complete. `terms` are the fields of `FederationParameters`."""

    genesis: Digest
    model: Digest
    terms: tuple[Any, ...]


class Admitted(ContractEvent, frozen=True):
    """`member` may join. `profile` is an encoded `MemberProfile`, or empty for a founder."""

    member: Address
    price_per_second: int
    turn_budget: int
    profile: bytes

    @property
    def admission(self) -> Admission:
        """The member with its prices."""
        return Admission(self.member, self.price_per_second, self.turn_budget)


class Announced(ContractEvent, frozen=True):
    """`member` published `contact`; see `decode_announcement`."""

    member: Address
    contact: bytes


class Joined(ContractEvent, frozen=True):
    """`member` staked `stake` wei and is active."""

    member: Address
    stake: int


class Left(ContractEvent, frozen=True):
    """`member` resigned, was removed or was slashed. Its stake is free from `unbonds_at`."""

    member: Address
    unbonds_at: int


class Slashed(ContractEvent, frozen=True):
    """`member` lost its stake of `amount` wei to the escrow."""

    member: Address
    amount: int


class Begun(ContractEvent, frozen=True):
    """The last founder staked, which opens the first attempt."""


class Advanced(ContractEvent, frozen=True):
    """A deadline passed, which opens `attempt` at `height`."""

    height: int
    attempt: int


class Endorsed(ContractEvent, frozen=True):
    """A majority's endorsements of the digest `header` were counted ahead of its block."""

    height: int
    attempt: int
    header: Digest


class Finalised(ContractEvent, frozen=True):
    """The block with the header digest `head` is final. `claims` are packed 256-bit words."""

    height: int
    attempt: int
    head: Digest
    body: Digest
    model: Digest
    claims: tuple[int, ...]


class Closed(ContractEvent, frozen=True):
    """The federation closed after block `height`, and pays `debtors`."""

    height: int
    debtors: tuple[Address, ...]


class Credited(ContractEvent, frozen=True):
    """The wei credited to each payee of the preceding `Finalised` or `Closed` event."""

    amounts: tuple[int, ...]


class Deferred(ContractEvent, frozen=True):
    """A settlement's packed `entries` must be posted in a second transaction."""

    entries: tuple[int, ...]


class Posted(ContractEvent, frozen=True):
    """The deferred entries were written to the accounts."""


class Funded(ContractEvent, frozen=True):
    """`buyer` deposited `amount` wei."""

    buyer: Address
    amount: int


class Withdrawn(ContractEvent, frozen=True):
    """`member` withdrew `credit` and `stake` wei to the address `to`."""

    member: Address
    to: Address
    credit: int
    stake: int


class Refunded(ContractEvent, frozen=True):
    """`buyer` withdrew `amount` wei of the unspent escrow to the address `to`."""

    buyer: Address
    to: Address
    amount: int


class EIP712DomainChanged(ContractEvent, frozen=True):
    """Declared by OpenZeppelin's EIP712. The contract never emits it."""


EVENT_TYPES = {event_type.__name__: event_type for event_type in ContractEvent.__subclasses__()}
OPENING_EVENTS = (Begun, Finalised, Advanced)  # Each opens an attempt.


def extract_credits(settled: Finalised | Closed, credited: Credited) -> dict[Address, int]:
    """Pair the non-zero amounts of `credited` with the payees of the preceding event `settled`."""
    payees = (
        settled.debtors
        if isinstance(settled, Closed)
        else [Claim.from_word(word).payee for word in settled.claims]
    )
    return {payee: wei for payee, wei in zip(payees, credited.amounts, strict=False) if wei}


class MemberProfile(Struct, frozen=True, forbid_unknown_fields=True):
    """The name and data counts that a majority signs when it admits a member."""

    name: Annotated[str, Meta(min_length=1, max_length=64)]
    samples: Annotated[int, Meta(ge=0, lt=2**40)]
    classes: Annotated[int, Meta(ge=0, lt=2**20)]

    def to_bytes(self) -> bytes:
        """Return the JSON encoding."""
        return msgspec.json.encode(self)

    def to_member(self, admission: Admission, stake: int) -> Member:
        """Return the member with this profile, `admission` and `stake`."""
        return Member(admission, self.name, stake, self.samples, self.classes)


def encode_announcement(signer_id: bytes, contact: bytes) -> bytes:
    """Return the announcement of `contact` by the journal that `signer_id` identifies."""
    return contact if signer_id == NO_SIGNER_ID else _ANNOUNCEMENT_PREFIX + signer_id + contact


def decode_announcement(announcement: bytes) -> tuple[bytes, bytes]:
    """Return the signer id and the contact of `announcement`, without validating either."""
    if not announcement.startswith(_ANNOUNCEMENT_PREFIX):
        return NO_SIGNER_ID, announcement
    body = announcement.removeprefix(_ANNOUNCEMENT_PREFIX)
    return body[:SIGNER_ID_BYTES], body[SIGNER_ID_BYTES:]
