"""The address of the contract on a local chain, computed before deployment."""

from eth_hash.auto import keccak

from bladenet.primitives.signing import Domain, SigningKey
from bladenet.primitives.types import Address

LOCAL_CHAIN_ID = 1337
FIRST_NONCE = 1  # Ganache executes a transaction with nonce 0 again each time it is sent.


def compute_local_domain(buyer: SigningKey) -> Domain:
    """Return the domain of the contract that `buyer` deploys in its first transaction."""
    return Domain(LOCAL_CHAIN_ID, compute_contract_address(buyer.address, FIRST_NONCE))


def compute_contract_address(sender: Address, nonce: int) -> Address:
    """Return the address of the contract that `sender` creates with `nonce`."""
    import rlp  # Only here, so that a chain can start before this slow import.

    return keccak(rlp.encode([sender, nonce]))[12:]
