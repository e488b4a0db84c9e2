"""The part of a block that the contract sees, and that members endorse."""

from functools import lru_cache

from eth_hash.auto import keccak
from msgspec import Struct

from bladenet.incentives.parameters import Claim
from bladenet.primitives.signing import Statement, StatementKind, hash_words
from bladenet.primitives.types import Digest, Uint32


class Header(Struct, frozen=True, array_like=True, cache_hash=True, forbid_unknown_fields=True):
    """A block header: its position, the digests of parent, body and model, and its claims."""

    height: Uint32
    attempt: Uint32
    parent: Digest
    body: Digest
    model: Digest
    claims: tuple[Claim, ...]

    @lru_cache(maxsize=4)  # noqa: B019 (headers are small, and every endorser calls this)
    def compute_digest(self) -> Digest:
        """Return the header's hash, as the contract computes it."""
        claims = keccak(b"".join(claim.to_word().to_bytes(32) for claim in self.claims))
        return hash_words(self.height, self.attempt, self.parent, self.body, self.model, claims)

    def to_endorsement_statement(self) -> Statement:
        """Return the statement that a member signs to endorse this header."""
        return Statement(
            StatementKind.ENDORSEMENT, self.height, self.attempt, self.compute_digest()
        )
