"""Spreads one attempt's messages to every node, also through relays and after a loss."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from bladenet.consensus.messages import AnyMessage, encode_record
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.node.replica.access_policy import AccessPolicy
from bladenet.node.replica.actions import SendFrame
from bladenet.node.replica.frames import TAG_BYTES, GossipMessage, GossipSummary, encode_frame
from bladenet.primitives.protocol_errors import Flood
from bladenet.primitives.signing import StatementKind
from bladenet.primitives.types import Address

Tag = bytes


def compute_tag(message: AnyMessage) -> Tag:
    """Return the short hash that identifies `message` in a summary."""
    return hashlib.sha256(encode_record(message)).digest()[:TAG_BYTES]


@dataclass
class _LinkState:
    received_tags: set[Tag] = field(default_factory=set)
    counts: defaultdict[tuple[Address, StatementKind], int] = field(
        default_factory=lambda: defaultdict(int)
    )
    summary: SendFrame | None = None  # Cached until it changes.
    answer_at: float = -math.inf


class Gossip:
    """Sends a node's own messages to all links, and others' to a link whose summary lacks them.

    Quotas are per link. If they were per signer, a hostile signer could exhaust its quota at the
    miners, and so keep from them a message that the endorsers require.
    """

    def __init__(
        self, assignment: RoleAssignment, access_policy: AccessPolicy, reply_interval_seconds: float
    ) -> None:
        self._assignment = assignment
        self._access_policy = access_policy
        self._reply_interval_seconds = reply_interval_seconds
        self._messages: dict[Tag, tuple[StatementKind, bytes]] = {}
        self._links: defaultdict[Address, _LinkState] = defaultdict(_LinkState)

    def has_message(self, tag: Tag) -> bool:
        """Return whether the message with `tag` is stored."""
        return tag in self._messages

    def add_message(self, message: AnyMessage, to: Iterable[Address]) -> list[SendFrame]:
        """Store `message`, and return sends to those peers in `to` that may receive it."""
        kind, frame = message.payload.KIND, encode_frame(GossipMessage(message))
        self._messages[compute_tag(message)] = (kind, frame)
        for link in self._links.values():
            link.summary = None
        return [
            SendFrame(peer, frame) for peer in to if self._access_policy.may_receive(peer, kind)
        ]

    def is_new(self, source: Address, tag: Tag) -> bool:
        """Return whether the message with `tag` is neither stored nor already received from
        `source`.
        """
        return tag not in self._messages and tag not in self._links[source].received_tags

    def charge_quota(self, source: Address, tag: Tag, message: AnyMessage) -> None:
        """Count `message` against the quota of the link `source`, and raise `Flood` above it.

        Call it only after verifying the signature, or one link could fill every quota.
        """
        link, kind = self._links[source], message.payload.KIND
        if link.counts[message.sender, kind] >= self._get_quota(kind):
            raise Flood(f"more than {self._get_quota(kind)} of one member's {kind.name.lower()}s")
        link.counts[message.sender, kind] += 1
        link.received_tags.add(tag)
        link.summary = None

    def build_summary(self, peer: Address) -> SendFrame:
        """Return the send of a summary of the messages that `peer` need not send again."""
        link = self._links[peer]
        if link.summary is None:
            tags = b"".join(sorted(self._messages.keys() | link.received_tags))
            link.summary = SendFrame(
                peer,
                encode_frame(
                    GossipSummary(self._assignment.height, self._assignment.attempt, tags)
                ),
            )
        return link.summary

    def handle_summary(
        self, peer: Address, summary: GossipSummary, now: float
    ) -> Iterator[SendFrame]:
        """Yield sends of the messages that `summary` from `peer` lacks, at a limited rate."""
        link, tags = self._links[peer], summary.tags
        current = (summary.height, summary.attempt) == (
            self._assignment.height,
            self._assignment.attempt,
        )
        if current and now >= link.answer_at:
            link.answer_at = now + self._reply_interval_seconds
            peer_tags = {
                tags[start : start + TAG_BYTES] for start in range(0, len(tags), TAG_BYTES)
            }
            for tag, (kind, frame) in self._messages.items():
                if tag not in peer_tags and self._access_policy.may_receive(peer, kind):
                    yield SendFrame(peer, frame)

    def _get_quota(self, kind: StatementKind) -> int:
        """Return how many messages of `kind` a link may carry from one sender.

        That is an honest sender's maximum, and one more as evidence against it.
        """
        match kind:
            case StatementKind.PROPOSAL:
                return self._assignment.most_proposals + 1
            case StatementKind.ENDORSEMENT:
                return self._assignment.most_proposals * len(self._assignment.miners) + 1
        return 2
