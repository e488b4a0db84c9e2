"""Compares a resumed journal with what the other members hold from the same key.

A file system that is rolled back without a reboot keeps the journal's signer id, so only the other
members can show that the journal lacks a statement.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from bladenet.consensus.membership import MemberSet
from bladenet.consensus.messages import AnyMessage
from bladenet.node.replica.actions import SendFrame
from bladenet.node.replica.frames import StatementsRequest, StatementsResponse, encode_frame
from bladenet.primitives.protocol_errors import WrongSignature
from bladenet.primitives.signing import Domain, recover_signer
from bladenet.primitives.types import Address

TIMEOUT_TICKS = 2  # From the first request. A node that only dials out may lack a majority's links.


class JournalCheck:
    """Asks the links of `member` for its statements in `slot`, a height and an attempt."""

    def __init__(
        self, member: Address, domain: Domain, slot: tuple[int, int], tick_seconds: float
    ) -> None:
        self.slot = slot
        self._member, self._domain, self._tick_seconds = member, domain, tick_seconds
        self._responders: set[Address] = set()
        self._deadline = math.inf

    def create_requests(self, links: Iterable[Address], now: float) -> Iterator[SendFrame]:
        """Yield a request for each of `links` that has not responded, until the timeout."""
        for peer in links:
            if peer not in self._responders and now < self._deadline:
                self._deadline = min(self._deadline, now + TIMEOUT_TICKS * self._tick_seconds)
                yield SendFrame(peer, encode_frame(StatementsRequest(*self.slot)))

    def is_complete(self, electorate: MemberSet, now: float) -> bool:
        """Return whether a majority of `electorate` has responded, or the timeout has passed."""
        count = len(electorate.by_address.keys() & {self._member, *self._responders})
        return electorate.is_majority(count) or now >= self._deadline

    def find_missing_statement(
        self, peer: Address, response: StatementsResponse, journal: Sequence[AnyMessage]
    ) -> AnyMessage | None:
        """Record the `response` of `peer`, and return a statement in it that `journal` lacks."""
        recorded = {message.to_statement() for message in journal if message.sender == self._member}
        for message in response.messages:
            statement = message.to_statement()
            if (message.height, message.attempt) == self.slot and statement not in recorded:
                if recover_signer(self._domain, statement, message.signature) != self._member:
                    raise WrongSignature("the returned statement is not signed by this node's key")
                return message
        self._responders.add(peer)
        return None
