"""Digests and signatures of JSON documents, independent of whitespace and key order."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bladenet.primitives.protocol_errors import WrongSignature
from bladenet.primitives.signing import Attestation, Domain, SigningKey, recover_signer
from bladenet.primitives.types import Address, Digest
from bladenet.storage.files import encode_json

SIGNATURE = "signature"
SIGNATURE_BYTES = 64


def hash_json(value: object) -> Digest:
    """Return the SHA-256 of `value` as `write_json` stores it, with sorted keys and no spaces."""
    stored = json.loads(encode_json(value))
    return hashlib.sha256(
        json.dumps(stored, sort_keys=True, separators=(",", ":")).encode()
    ).digest()


def format_json_digest(value: object) -> str:
    """Return `hash_json(value)` in hexadecimal with the prefix 0x."""
    return f"0x{hash_json(value).hex()}"


@dataclass(frozen=True)
class DocumentSigner:
    """Signs JSON documents with `key`, for the contract and chain in `domain`."""

    key: SigningKey
    domain: Domain

    def sign_document(self, document: Mapping[str, Any]) -> dict[str, Any]:
        """Return `document` with a `signature` key that covers all its other keys."""
        signature = self.key.sign(self.domain, Attestation(hash_json(document)))
        return {**document, SIGNATURE: f"0x{signature.hex()}"}


def recover_document_signer(document: Mapping[str, Any], domain: Domain) -> Address | None:
    """Return the address that signed `document` for `domain`, or None without a valid signature.

    A document that changed after signing yields an unrelated address.
    """
    content = {key: value for key, value in document.items() if key != SIGNATURE}
    try:
        signature = bytes.fromhex(str(document.get(SIGNATURE)).removeprefix("0x"))
        if len(signature) != SIGNATURE_BYTES:
            return None
        return recover_signer(domain, Attestation(hash_json(content)), signature)
    except ValueError, WrongSignature:
        return None
