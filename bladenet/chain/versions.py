"""Every released build of the contract. Federations outlive the release that deployed them.

scripts/build_contracts.py adds a version whenever the code changes. It lets the ABI only grow, so
that the latest one reads them all.
"""

from pathlib import Path

from bladenet.chain.abi import CompiledContract
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.errors import BadInput
from bladenet.primitives.types import Address

_FILES = Path(__file__).with_name("compiled").glob("Federation-*.json")
VERSIONS = [
    *map(CompiledContract, sorted(_FILES, key=lambda file: int(file.stem.partition("-")[2])))
]
FEDERATION = VERSIONS[-1]


class FederationNotFoundError(BadInput):
    """No federation is deployed at this address, or its deployment is incomplete."""


class UnknownContractCodeError(BadInput):
    """The contract at `address` is not a known version of the federation contract."""

    def __init__(self, address: Address) -> None:
        super().__init__(
            f"the contract at {to_hex(address)} is not a federation of any version that this "
            "bladenet knows; check the address, or upgrade bladenet if a newer one deployed it"
        )


def has_known_code(rpc: RpcClient, address: Address) -> bool:
    """Return whether the code at `address` is a known version. Raise if there is no code."""
    if not (code := rpc.get_code(address)):
        raise FederationNotFoundError(
            f"there is no contract at {to_hex(address)} on chain {rpc.get_chain_id()}; check that "
            "this is the federation's address, not a member's, and that the RPC URL is its chain's"
        )
    return any(version.matches_code(code) for version in VERSIONS)


def is_known_deployment(data: bytes) -> bool:
    """Return whether the transaction `data` deploy a known version."""
    return any(data.startswith(version.bytecode) for version in VERSIONS)
