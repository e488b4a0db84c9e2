"""EIP-712 statements, signed and recovered exactly as contracts/Members.sol does."""

from enum import IntEnum
from functools import lru_cache

from btclib_secp256k1 import keys, recovery
from eth_hash.auto import keccak
from msgspec import Struct

from bladenet.primitives.protocol_errors import WrongSignature
from bladenet.primitives.types import Address, Digest, Signature

_CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
_DOMAIN_TYPE = b"EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
_STATEMENT_TYPE = keccak(b"Statement(uint8 kind,uint32 height,uint32 attempt,bytes32 content)")
_ATTESTATION_TYPE = keccak(b"Attestation(bytes32 content)")


class StatementKind(IntEnum):
    """The `kind` field of a signed statement."""

    COMMITMENT = 0
    ROSTER = 1
    UPDATE = 2
    BALLOT = 3
    PROPOSAL = 4
    ENDORSEMENT = 5
    ADMISSION = 6
    REMOVAL = 7
    CLOSING = 8
    JOINING = 9
    WITHDRAWAL = 10


class Domain(Struct, frozen=True):
    """Binds a signature to one contract on one chain."""

    chain_id: int
    contract: Address


class Statement(Struct, frozen=True):
    """The EIP-712 struct that a peer signs: a content digest at one height and attempt."""

    kind: StatementKind
    height: int
    attempt: int
    content: Digest


class Attestation(Struct, frozen=True):
    """The digest of a stored result, such as a model package.

    It has its own EIP-712 type, so the contract never accepts one as evidence for slashing.
    """

    content: Digest


def hash_words(*fields: int | bytes) -> Digest:
    """Solidity's keccak256(abi.encode(...)) of unsigned integers, addresses and bytes32."""
    words = (f.to_bytes(32) if isinstance(f, int) else f.rjust(32, b"\0") for f in fields)
    return keccak(b"".join(words))


class SigningKey:
    """A secp256k1 private key and its Ethereum address."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.address = _derive_address(keys.pubkey_from_prvkey(secret, compressed=False))

    @staticmethod
    def from_seed(seed: int, owner: str) -> SigningKey:
        """Derive the key of `owner` from `seed`.

        Anyone who knows `seed` has this key, so it is for local chains only.
        """
        return SigningKey(keccak(f"bladenet throwaway key/{seed}/{owner}".encode()))

    def sign(self, domain: Domain, statement: Statement | Attestation) -> Signature:
        """Return the EIP-2098 signature of `statement` for `domain`."""
        compact, parity = recovery.sign(
            _hash_typed_data(domain, statement), self.secret, verify=False
        )
        return compact[:32] + (parity << 255 | int.from_bytes(compact[32:])).to_bytes(32)


def recover_signer(
    domain: Domain, statement: Statement | Attestation, signature: Signature
) -> Address:
    """Return the address that made `signature` over `statement` for `domain`.

    Raise `WrongSignature` if it is not canonical or matches no key.
    """
    parity, s = divmod(int.from_bytes(signature[32:]), 1 << 255)
    if s > _CURVE_ORDER // 2:
        raise WrongSignature("the signature is not in canonical form")
    compact = signature[:32] + s.to_bytes(32)
    try:
        public_key = recovery.recover(
            _hash_typed_data(domain, statement), compact, parity, compressed=False
        )
    except ValueError as error:
        raise WrongSignature("the signature matches no key") from error
    return _derive_address(public_key)


def _derive_address(public_key: bytes) -> Address:
    """Return the Ethereum address of `public_key`, in the 65-byte uncompressed encoding."""
    return keccak(public_key[1:])[12:]


@lru_cache(maxsize=8)
def _compute_domain_separator(domain: Domain) -> Digest:
    name, version = keccak(b"bladenet"), keccak(b"1")
    return hash_words(keccak(_DOMAIN_TYPE), name, version, domain.chain_id, domain.contract)


def _hash_typed_data(domain: Domain, statement: Statement | Attestation) -> Digest:
    if isinstance(statement, Attestation):
        fields = hash_words(_ATTESTATION_TYPE, statement.content)
    else:
        fields = hash_words(
            _STATEMENT_TYPE, statement.kind, statement.height, statement.attempt, statement.content
        )
    return keccak(b"\x19\x01" + _compute_domain_separator(domain) + fields)
