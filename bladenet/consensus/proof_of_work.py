"""Proof of work. Under proof of stake the role assignment alone selects the proposer."""

import hashlib
from itertools import count

from msgspec.structs import replace

from bladenet.consensus.messages import Body, hash_record
from bladenet.primitives.signing import hash_words
from bladenet.primitives.types import Digest


def compute_puzzle(parent: Digest, attempt: int, body: Body) -> Digest:
    """Return the digest that the nonce of `body` must solve.

    It covers the proposer, so that no miner can reuse another's nonce. It omits the client model
    digests, which follow from the rest and are computed only once a nonce is found.
    """
    return hash_words(parent, attempt, hash_record(replace(body, nonce=0, client_model_digests=())))


def is_valid_nonce(puzzle: Digest, nonce: int, difficulty: int) -> bool:
    """Return whether the hash of `puzzle` and `nonce` starts with `difficulty` zero bits."""
    hashed = hashlib.sha256(puzzle + nonce.to_bytes(8)).digest()
    return int.from_bytes(hashed) >> (256 - difficulty) == 0


def find_nonce(puzzle: Digest, difficulty: int) -> int:
    """Return the lowest nonce that solves `puzzle` at `difficulty`."""
    return next(nonce for nonce in count() if is_valid_nonce(puzzle, nonce, difficulty))
