"""Byzantine behaviours. Each runs a real replica, and changes its role handlers or its frames."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
from msgspec.structs import replace as changed

from bladenet.consensus.messages import (
    AnyMessage,
    Ballot,
    Block,
    Body,
    Commitment,
    Payload,
    Update,
    sign_message,
)
from bladenet.experiments.attacks import ATTACKS
from bladenet.experiments.attacks.base import Coalition
from bladenet.experiments.attacks.protocol import RoleHandler
from bladenet.incentives.parameters import WorkKind
from bladenet.node.replica.frames import (
    BlockResponse,
    ChunkResponse,
    Frame,
    GossipMessage,
    decode_frame,
    encode_frame,
)
from bladenet.node.replica.replica import Replica
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.roles import miner
from bladenet.roles.attempt_context import AttemptContext, Phase, RoleCoroutine
from bladenet.roles.effects import SendMessage
from bladenet.roles.peer import RoleHandlers

# Cached, since peers request a rejected message again after every gossip summary.
_sign_cached = lru_cache(maxsize=16)(sign_message)


@dataclass
class ByzantineBehaviour:
    """The base behaviour, which is honest. `event_counts` counts each fault when it occurs."""

    key: SigningKey
    coalition: Coalition
    rng: random.Random
    event_counts: Counter[str]

    def create_handlers(self) -> RoleHandlers:
        """Return the role handlers of the replica."""
        return RoleHandlers()

    def intercept_frame(self, replica: Replica, peer: Address, raw: bytes) -> Iterator[bytes]:
        """Yield the frames that go to `peer` instead of `raw`."""
        yield raw

    def forge_probe_reply(self, challenge: bytes, reply: bytes) -> bytes:
        """Return a claim that the prober has a twin: `challenge`, noise, and `reply`'s proofs."""
        self.event_counts["hostile: false claim of a second process"] += 1
        return challenge + self.rng.randbytes(len(challenge)) + reply


class AttackAdapter(ByzantineBehaviour):
    """Validates and mines as the built-in attack named `attack` does."""

    attack: str

    def create_handlers(self) -> RoleHandlers:
        """Return the attack's handlers, wrapped to count their use."""
        handlers = ATTACKS[self.attack].conduct(RoleHandlers(), self.coalition)

        def run_and_count(role: RoleHandler, context: AttemptContext) -> RoleCoroutine:
            self.event_counts[f"hostile: {self.attack} votes or seals"] += 1
            return role(context)

        validate = partial(run_and_count, handlers.validate)
        mine = partial(run_and_count, handlers.mine)
        return replace(handlers, validate=validate, mine=mine)


class LyingValidator(AttackAdapter):
    """Casts dishonest votes."""

    attack = "liar"


class CensoringMiner(AttackAdapter):
    """Omits honest messages from its blocks."""

    attack = "censor"


class EmptyBlockProposer(ByzantineBehaviour):
    """Proposes an empty block before any peer has a message that it omits."""

    def create_handlers(self) -> RoleHandlers:
        """Return handlers whose miner proposes an empty block at once."""

        def propose_empty_block(context: AttemptContext) -> RoleCoroutine:
            self.event_counts["hostile: empty block at once"] += 1
            yield from miner.propose_block(context, Body((), (), False, context.me))

        return RoleHandlers(mine=propose_empty_block)


class LateSender(ByzantineBehaviour):
    """Delays its update or ballot until a block is being endorsed, to force another proposal."""

    def create_handlers(self) -> RoleHandlers:
        """Return handlers that delay updates and ballots."""

        def choose_send_time() -> float:
            self.event_counts["hostile: last-moment message"] += 1
            return self.rng.choice([Phase.PROPOSE, Phase.SKIP_AGGREGATION]) + self.rng.uniform(
                -0.01, 0.02
            )

        honest = RoleHandlers()
        return RoleHandlers(
            partial(_delay_messages, honest.work, choose_send_time),
            partial(_delay_messages, honest.validate, choose_send_time),
        )


def _delay_messages(
    role: RoleHandler, get_send_fraction: Callable[[], float], context: AttemptContext
) -> RoleCoroutine:
    for step in role(context):
        if isinstance(step, SendMessage) and isinstance(step.message.payload, Update | Ballot):
            yield from context.wait(get_send_fraction())
        yield step


class SilentPeer(ByzantineBehaviour):
    """Sends no frames."""

    def intercept_frame(self, replica: Replica, peer: Address, raw: bytes) -> Iterator[bytes]:
        """Drop the frame."""
        self.event_counts["hostile: frame kept back in silence"] += 1
        yield from ()


class FrameCorrupter(ByzantineBehaviour):
    """Replays its first frames, and truncates or corrupts others."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._first_frames: list[bytes] = []

    def intercept_frame(self, replica: Replica, peer: Address, raw: bytes) -> Iterator[bytes]:
        """Yield `raw`, sometimes after a replayed or corrupted frame."""
        if raw not in self._first_frames and len(self._first_frames) < 20:
            self._first_frames.append(raw)
        if self.rng.random() < 0.2:
            self.event_counts["hostile: frame replayed or damaged"] += 1
            cut = self.rng.randrange(len(raw))
            damaged = raw[:cut] + self.rng.randbytes(1) + raw[cut + 1 :]
            yield self.rng.choice([raw[:cut], damaged, self.rng.choice(self._first_frames)])
        yield raw


class FrameRewriter(ByzantineBehaviour):
    """Base of the behaviours that rewrite outgoing frames.

    A replica validates its own messages, so faults must be injected after it has sent them.
    """

    def intercept_frame(self, replica: Replica, peer: Address, raw: bytes) -> Iterator[bytes]:
        """Apply `rewrite_payload` to own messages, and `rewrite_response` to chunks and blocks."""
        frame: Frame | None = decode_frame(raw)
        if (
            isinstance(frame, GossipMessage)
            and (message := frame.message).sender == self.key.address
        ):
            payload = self.rewrite_payload(replica, peer, message.payload)
            domain = replica.state.ledger.domain
            if payload is not message.payload:
                signed = payload and _sign_cached(
                    self.key, domain, message.height, message.attempt, payload
                )
                frame = GossipMessage(cast(AnyMessage, signed)) if signed else None
        elif isinstance(frame, ChunkResponse | BlockResponse):
            frame = self.rewrite_response(replica, frame)
        if frame:
            yield encode_frame(frame)

    def rewrite_payload(self, replica: Replica, peer: Address, payload: Payload) -> Payload | None:
        """Return the payload to sign for `peer` instead of `payload`, or None to drop it."""
        return payload

    def rewrite_response(
        self, replica: Replica, frame: ChunkResponse | BlockResponse
    ) -> Frame | None:
        """Return the frame to send instead of `frame`, or None to drop it."""
        return frame


class DataWithholder(FrameRewriter):
    """Answers no request for tensors or blocks."""

    def rewrite_response(
        self, replica: Replica, frame: ChunkResponse | BlockResponse
    ) -> Frame | None:
        """Drop the response."""
        self.event_counts["hostile: tensors or block withheld"] += 1
        return None


class TransferStaller(ByzantineBehaviour):
    """Reveals just before blocks are proposed, and sends miners only one byte of its tensors."""

    def create_handlers(self) -> RoleHandlers:
        """Return handlers whose worker reveals late."""
        return RoleHandlers(
            work=partial(_delay_messages, RoleHandlers().work, lambda: Phase.PROPOSE - 0.02)
        )

    def intercept_frame(self, replica: Replica, peer: Address, raw: bytes) -> Iterator[bytes]:
        """Truncate or drop the chunks that go to miners."""
        frame, attempt = decode_frame(raw), replica.attempt
        if not (isinstance(frame, ChunkResponse) and attempt and peer in attempt.assignment.miners):
            yield raw
        elif not frame.offset:
            self.event_counts["hostile: transfer to a miner stalled"] += 1
            yield encode_frame(changed(frame, data=frame.data[:1]))


class ResponseCorrupter(FrameRewriter):
    """Corrupts the tensors and blocks that it serves."""

    def rewrite_response(
        self, replica: Replica, frame: ChunkResponse | BlockResponse
    ) -> Frame | None:
        """Return `frame` with altered content."""
        self.event_counts["hostile: tensors or block corrupted"] += 1
        if isinstance(frame, ChunkResponse):
            return changed(frame, data=frame.data[:-2] + self.rng.randbytes(2))
        block = frame.proposal.payload
        other = changed(
            block, body=changed(block.body, skip_aggregation=not block.body.skip_aggregation)
        )
        return BlockResponse(changed(frame.proposal, payload=other))


class BlockWithholder(FrameRewriter):
    """Sends its block to a bare majority only, and to nobody once it is final."""

    def rewrite_payload(self, replica: Replica, peer: Address, payload: Payload) -> Payload | None:
        """Drop a block for peers outside the bare majority."""
        members = sorted(replica.links, key=lambda member: member not in self.coalition.members)
        if isinstance(payload, Block) and peer not in members[: (len(members) + 1) // 2]:
            self.event_counts["hostile: own block kept from a member"] += 1
            return None
        return payload

    def rewrite_response(
        self, replica: Replica, frame: ChunkResponse | BlockResponse
    ) -> Frame | None:
        """Serve only chunks, and only during an attempt."""
        return frame if isinstance(frame, ChunkResponse) and replica.attempt else None


class UpdateEquivocator(FrameRewriter):
    """Sends half of the members an invalid update, or a different valid one."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._files: dict[bytes, bytes] = {}

    def rewrite_payload(self, replica: Replica, peer: Address, payload: Payload) -> Payload | None:
        """Replace the tensors digest of an update for half of the peers."""
        if not isinstance(payload, Update) or (peer[0] + payload.salt[0]) % 2:
            return payload
        self.event_counts["hostile: flawed or second update"] += 1
        value = np.nan if payload.salt[1] % 3 else payload.salt[2] / 1000
        other = Tensors({name: np.full_like(a, value) for name, a in replica.state.model.items()})
        self._files[other.digest] = other.to_bytes()
        return changed(payload, tensors=other.digest)

    def rewrite_response(
        self, replica: Replica, frame: ChunkResponse | BlockResponse
    ) -> Frame | None:
        """Serve the tensors of the substituted updates."""
        if isinstance(frame, ChunkResponse) and (raw := self._files.get(frame.tensors)):
            return changed(frame, size=len(raw), data=raw[frame.offset :])
        return frame


class Equivocator(FrameRewriter):
    """Sends half of the members a conflicting commitment or ballot."""

    def rewrite_payload(self, replica: Replica, peer: Address, payload: Payload) -> Payload | None:
        """Replace a commitment or ballot for half of the peers."""
        if peer[0] % 2 or not isinstance(payload, Commitment | Ballot):
            return payload
        self.event_counts["hostile: second commitment or ballot"] += 1
        return Ballot(()) if isinstance(payload, Ballot) else Commitment(payload.update_hash[::-1])


class ClaimForger(FrameRewriter):
    """Proposes blocks that claim pay for an update of its own."""

    def rewrite_payload(self, replica: Replica, peer: Address, payload: Payload) -> Payload | None:
        """Alter its own claim in a block."""
        if not isinstance(payload, Block):
            return payload
        self.event_counts["hostile: block with wrong claims"] += 1
        claims = (
            changed(claim, work=WorkKind.UPDATE) if claim.payee == self.key.address else claim
            for claim in payload.header.claims
        )
        return changed(payload, header=changed(payload.header, claims=tuple(claims)))


class ModelForger(FrameRewriter):
    """Proposes blocks with a wrong model digest."""

    def rewrite_payload(self, replica: Replica, peer: Address, payload: Payload) -> Payload | None:
        """Alter the model digest of a block."""
        if not isinstance(payload, Block):
            return payload
        self.event_counts["hostile: block with a wrong model"] += 1
        return changed(payload, header=changed(payload.header, model=payload.header.body))


BYZANTINE_BEHAVIOURS: dict[str, type[ByzantineBehaviour]] = {
    behaviour.__name__: behaviour
    for behaviour in (
        *(
            LyingValidator,
            CensoringMiner,
            EmptyBlockProposer,
            LateSender,
            SilentPeer,
            FrameCorrupter,
            DataWithholder,
            TransferStaller,
            ResponseCorrupter,
        ),
        *(BlockWithholder, UpdateEquivocator, Equivocator, ClaimForger, ModelForger),
    )
}
