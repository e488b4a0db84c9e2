"""Decides whether this process may sign with its member's key.

Safety comes from the chain. Each journal has a signer id, which a copy or a restored backup does
not inherit. An attempt belongs to the id that the member had announced last when the attempt
opened. All processes read the same events in the same order, so only one journal signs in it.

Probes decide only which of two processes stops. Before it replaces an announced id, a process sends
a challenge through the other members, and stops if a holder of the key answers it.
"""

import hmac
import math
from collections.abc import Iterable

from bladenet.chain.events import (
    OPENING_EVENTS,
    Announced,
    ContractEvent,
    decode_announcement,
    encode_announcement,
)
from bladenet.errors import BadInput
from bladenet.node.replica.actions import Announce, SendProbe
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address

# A relayed proof arrives with the second probe, so this leaves room for lost frames.
MIN_PROBE_TICKS = 4
MIN_PROBE_SECONDS = 10.0  # Time for a dial, a TLS handshake and an answer on a slow link.


class KeyInUseError(BadInput):
    """Another running process has the key of `member`, as `evidence` shows."""

    def __init__(self, member: Address, evidence: str) -> None:
        super().__init__(
            f"refusing to sign: another process is using the key of 0x{member.hex()} ({evidence}), "
            "and two signers would lose the stake. Stop that process before you start this one"
        )


class KeyGuard:
    """Tracks the announcements of `key` for a process with `signer_id` and `contact`.

    `challenge` must be new and unpredictable in each process, or a member could replay an old
    proof. `is_active` becomes true once the chain's latest announcement has `signer_id`; until then
    the process must open no link, which would replace the link of another process.
    """

    def __init__(
        self,
        key: SigningKey,
        signer_id: bytes,
        contact: bytes,
        challenge: bytes,
        tick_seconds: float,
    ) -> None:
        self._key, self._signer_id, self._challenge = key, signer_id, challenge
        self._announcement = encode_announcement(signer_id, contact)
        self._probe_seconds = max(MIN_PROBE_TICKS * tick_seconds, MIN_PROBE_SECONDS)
        self.is_active = False
        self._announced_ids: list[bytes] = []  # In the chain's order.
        self._latest_announcement: bytes | None = None
        self._attempt_signer_id: bytes | None = None
        self._has_read_history = self._is_confirmed = False
        self._probe_deadline = -math.inf

    @property
    def owns_attempt(self) -> bool:
        """Whether this process may sign in the contract's current attempt."""
        return self.is_active and self._attempt_signer_id == self._signer_id

    def read_events(self, events: Iterable[ContractEvent], now: float) -> None:
        """Apply confirmed `events`. Raises `KeyInUseError` if this process must give way."""
        announced_ids, previous_count = self._announced_ids, len(self._announced_ids)
        for event in events:
            if isinstance(event, Announced) and event.member == self._key.address:
                self._record_announcement(event.contact)
            elif isinstance(event, OPENING_EVENTS) and announced_ids:
                self._attempt_signer_id = announced_ids[-1]
        self._has_read_history = True
        if len(announced_ids) == previous_count:
            return
        if announced_ids[-1] == self._signer_id:
            self.is_active = self._is_confirmed = True
        elif not self._is_confirmed:
            self._probe_deadline = now + self._probe_seconds
        # Of two live processes, the one announced first announces again, and the other stops.
        elif announced_ids.index(announced_ids[-1]) < announced_ids.index(self._signer_id):
            raise KeyInUseError(self._key.address, "it has announced itself on the contract")

    def is_probing(self, now: float) -> bool:
        """Return whether, at time `now`, it still waits for another process to answer."""
        return not self.is_active and now < self._probe_deadline

    def create_probes(self, members: Iterable[Address], now: float) -> list[SendProbe]:
        """Return a probe for each of `members` if it is probing at time `now`."""
        if not self.is_probing(now):
            return []
        return [SendProbe(member, self._challenge) for member in members]

    def get_due_announcement(self, now: float) -> Announce | None:
        """Return the call that would make this process the signer, if one is due at time `now`."""
        if self._latest_announcement == self._announcement or self.is_probing(now):
            return None
        return Announce(self._announcement, sequence=len(self._announced_ids))

    def prove_key_use(self, challenge: bytes) -> bytes | None:
        """Return the proof for `challenge`, or None unless this process is active."""
        return self._calculate_proof(challenge) if self.is_active else None

    def check_proofs(self, proofs: Iterable[bytes], now: float) -> None:
        """Raise `KeyInUseError` if one of `proofs` answers its challenge while it is probing.

        Later it may have announced itself, and would then answer a reflected challenge itself.
        """
        expected = self._calculate_proof(self._challenge)
        if self.is_probing(now) and any(hmac.compare_digest(proof, expected) for proof in proofs):
            raise KeyInUseError(self._key.address, "it has answered this process's challenge")

    def _record_announcement(self, announcement: bytes) -> None:
        signer_id, _ = decode_announcement(announcement)
        if not self._announced_ids:  # No process signs before its member's first announcement.
            self._attempt_signer_id = signer_id
        self._announced_ids.append(signer_id)
        self._latest_announcement = announcement
        self._is_confirmed |= self._has_read_history and signer_id == self._signer_id

    def _calculate_proof(self, challenge: bytes) -> bytes:
        """Only holders of the key verify it, so a MAC suffices, and no peer gets a signature."""
        return hmac.digest(self._key.secret, b"bladenet key in use/" + challenge, "sha256")
