"""Brings a node to the contract's head by fetching, verifying and storing each block in order."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

from bladenet.chain.contract_state import ChainMismatchError, ContractState
from bladenet.consensus.ledger import apply_block
from bladenet.consensus.messages import Block, Message
from bladenet.node.replica.actions import Action, BlockApplied, SendFrame
from bladenet.node.replica.attempt import ReplicaResources
from bladenet.node.replica.frames import BlockRequest, encode_frame
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.types import Address, Digest
from bladenet.roles.effects import MessageRejected
from bladenet.roles.peer_state import PeerState

PEERS_PER_REQUEST = 3


class BlockSync:
    """Fetches and applies final blocks.

    `error` is set if a block that the contract accepted is invalid, which means that a majority
    colluded.
    """

    def __init__(
        self, state: PeerState, contract_state: ContractState, resources: ReplicaResources
    ) -> None:
        self.state, self._contract_state, self._resources = state, contract_state, resources
        self.proposal: Message[Block] | None = None
        self.error: ProtocolError | None = None
        self._request_at = -math.inf
        self._link_offset = 0

    @property
    def is_behind(self) -> bool:
        """Whether the contract has final blocks that are not applied yet."""
        return self.state.ledger.height < self._contract_state.height

    def check_stored_head(self) -> None:
        """Raise `ChainMismatchError` if the stored head is not the contract's block at that height.

        Also drop the records of the blocks that have been applied.
        """
        ledger, final_blocks = self.state.ledger, self._contract_state.final_blocks
        if ledger.height in final_blocks and final_blocks[ledger.height].head != ledger.head:
            raise ChainMismatchError(
                f"the contract's block {ledger.height} is not the one stored here"
            )
        for height in [height for height in final_blocks if height <= ledger.height]:
            del final_blocks[height]

    def handle_proposal(self, proposal: Message[Block]) -> None:
        """Validate and keep `proposal` if it is the next final block."""
        if self.is_behind and not self.proposal and self._is_next_final_block(proposal):
            apply_block(self.state.ledger, proposal)
            self.proposal, self._request_at = proposal, -math.inf

    def find_block(self, height: int, head: Digest) -> Message[Block] | None:
        """Return the stored or logged proposal at `height` whose header has the digest `head`."""
        storage, is_applied = self._resources.storage, height <= self.state.ledger.height
        candidates = [storage.get_block(height)] if is_applied else storage.read_wal()
        for message in filter(None, candidates):
            block = message.payload
            if isinstance(block, Block) and block.header.compute_digest() == head:
                return cast(Message[Block], message)
        return None

    def sync_blocks(self, now: float) -> Iterator[Action]:
        """Apply all final blocks that are available, and request what the next one lacks."""
        storage, fetched = self._resources.storage, self._resources.fetched
        while self.is_behind and not self.error:
            if not self.proposal:
                for logged in storage.read_wal():
                    if isinstance(logged.payload, Block):
                        self.handle_proposal(logged)  # type: ignore[arg-type]
            if not (proposal := self.proposal):
                yield from self._request_block(now)
                return
            required_digests = self.state.list_required_tensors(proposal.payload)
            for tensors in filter(
                None, (storage.get_tensors(d) for d in required_digests if d not in fetched)
            ):
                fetched[tensors.digest] = tensors
            if missing := [digest for digest in required_digests if digest not in fetched]:
                self._request_tensors(missing, now)
                return
            tensors_by_digest = {digest: fetched[digest] for digest in required_digests}
            change = self._contract_state.final_blocks[
                self.state.ledger.height + 1
            ].membership_change
            try:
                state = self.state.apply_block(proposal, tensors_by_digest, change)
            except ProtocolError as error:
                self.error = error
                yield MessageRejected(error)
                return
            # Store the client models, since a client may request its own many blocks later.
            client_models = {model.digest: model for model in state.client_models.values()}
            storage.append_block(proposal, tensors_by_digest | client_models, change)
            self.state, self.proposal, self._request_at = state, None, -math.inf
            fetched.clear()
            self.check_stored_head()
            yield BlockApplied(state)

    def _is_next_final_block(self, proposal: Message[Block]) -> bool:
        expected = self._contract_state.final_blocks[self.state.ledger.height + 1]
        return proposal.payload.header.compute_digest() == expected.head

    def _request_block(self, now: float) -> Iterator[SendFrame]:
        height = self.state.ledger.height + 1
        if links := self._select_links(now):
            frame = encode_frame(
                BlockRequest(height, self._contract_state.final_blocks[height].head)
            )
            yield from (SendFrame(peer, frame) for peer in links[:PEERS_PER_REQUEST])

    def _request_tensors(self, missing: Sequence[bytes], now: float) -> None:
        if links := self._select_links(now):
            self._resources.downloads.cancel_all_except(missing)
            for digest in missing:
                self._resources.downloads.request_tensors(digest, links)

    def _select_links(self, now: float) -> list[Address]:
        """Return the links in a new rotation, or none if they were already used in this tick."""
        links = list(self._resources.links)
        if now < self._request_at or not links:
            return []
        self._request_at = now + self._resources.tick_seconds
        self._link_offset += PEERS_PER_REQUEST if len(links) > PEERS_PER_REQUEST else 1
        start = self._link_offset % len(links)
        return links[start:] + links[:start]
