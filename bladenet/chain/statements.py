"""What members sign for the contract, apart from blocks."""

from eth_hash.auto import keccak
from msgspec.structs import astuple

from bladenet.incentives.parameters import Admission
from bladenet.primitives.signing import Statement, StatementKind, hash_words
from bladenet.primitives.types import Address


def create_admission_statement(admission: Admission, profile: bytes = b"") -> Statement:
    """Return the statement that a majority signs to accept `admission` with `profile`."""
    return Statement(
        StatementKind.ADMISSION, 0, 0, hash_words(*astuple(admission), keccak(profile))
    )


def create_removal_statement(member: Address) -> Statement:
    """Return the statement that a majority signs to remove `member`."""
    return Statement(StatementKind.REMOVAL, 0, 0, hash_words(member))


def create_closing_statement() -> Statement:
    """Return the statement that a majority signs to close the federation early."""
    return Statement(StatementKind.CLOSING, 0, 0, bytes(32))


def create_joining_statement(stake: int) -> Statement:
    """Return the statement that a member signs to let a relay pay its `stake`."""
    return Statement(StatementKind.JOINING, 0, 0, stake.to_bytes(32))


def create_withdrawal_statement(height: int) -> Statement:
    """Return the statement that an owner signs to let a relay withdraw for it at `height`."""
    return Statement(StatementKind.WITHDRAWAL, height, 0, bytes(32))
