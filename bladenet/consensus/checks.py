"""Validation of messages and endorsements, whether they arrive alone or inside a block."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise

from bladenet.consensus.header import Header
from bladenet.consensus.membership import MemberSet
from bladenet.consensus.messages import (
    AnyMessage,
    Ballot,
    Message,
    Payload,
    decode_record,
    encode_record,
)
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.primitives.protocol_errors import (
    MalformedMessage,
    NoMajority,
    ReplayedMessage,
    WrongRole,
    WrongSignature,
)
from bladenet.primitives.signing import Domain, StatementKind, recover_signer
from bladenet.primitives.types import Address, Signature


def check_message(
    member_set: MemberSet, domain: Domain, assignment: RoleAssignment, message: Message[Payload]
) -> None:
    """Raise a `ProtocolError` unless `message` is valid under `assignment`.

    Checks its signature for `domain`, its height and attempt, and the role of its sender.
    """
    sender, payload = message.sender, message.payload
    kind = payload.KIND.name.lower()
    _check_authenticity(domain, message)
    if (message.height, message.attempt) != (assignment.height, assignment.attempt):
        signed_for = f"height {message.height}, attempt {message.attempt}"
        raise ReplayedMessage(f"the {kind} was signed for {signed_for}", sender)
    if sender not in _get_allowed_senders(member_set, assignment, payload.KIND):
        raise WrongRole(f"the sender has no assigned role that sends a {kind}", sender)
    if isinstance(payload, Ballot):
        require_ascending([vote.worker for vote in payload.votes], "votes", sender)
        if any(sender not in assignment.committees.get(vote.worker, ()) for vote in payload.votes):
            raise WrongRole("the ballot has a vote on another committee's worker", sender)


def require_ascending(addresses: Sequence[Address], list_name: str, author: Address | None) -> None:
    """Raise `MalformedMessage` unless `addresses` are strictly ascending.

    The order gives each list one encoding, and rules out counting a member twice.
    """
    if any(first >= second for first, second in pairwise(addresses)):
        raise MalformedMessage(f"the {list_name} are repeated or out of order", author)


@lru_cache(maxsize=2)
def check_majority(
    member_set: MemberSet, domain: Domain, header: Header, endorsements: tuple[Signature, ...]
) -> None:
    """Raise unless `endorsements` are signatures of `header` by a majority of `member_set`."""
    statement = header.to_endorsement_statement()
    signers = [recover_signer(domain, statement, signature) for signature in endorsements]
    if not member_set.by_address.keys() >= set(signers):
        raise WrongSignature("an endorsement is not a member's signature of this header")
    require_ascending(signers, "endorsements", None)
    if not member_set.is_majority(len(signers)):
        raise NoMajority(f"{len(signers)} of {len(member_set.members)} members endorsed the block")


def _get_allowed_senders(
    member_set: MemberSet, assignment: RoleAssignment, kind: StatementKind
) -> Collection[Address]:
    match kind:
        case StatementKind.COMMITMENT | StatementKind.UPDATE:
            return assignment.committees
        case StatementKind.ROSTER | StatementKind.BALLOT:
            return assignment.validators
        case StatementKind.PROPOSAL:
            return assignment.miners
    return member_set.by_address


@lru_cache(maxsize=4096)  # Fits a round's messages, so one process checks each only once.
def _check_authenticity(domain: Domain, message: Message[Payload]) -> None:
    # Only decoding enforces the fields' ranges, and a message from this process has skipped it.
    decode_record(encode_record(message), AnyMessage)
    if recover_signer(domain, message.to_statement(), message.signature) != message.sender:
        kind = message.payload.KIND.name.lower()
        raise WrongSignature(f"the {kind} is not signed by its sender", message.sender)
