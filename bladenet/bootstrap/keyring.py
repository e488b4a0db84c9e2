"""The keys of a run's peers and buyers. Those that come from its seed are for local chains."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bladenet.chain.local_domain import compute_local_domain
from bladenet.consensus.genesis import Genesis
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.primitives.types import Address
from bladenet.settings import FIRST_BUYER, Settings
from bladenet.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class Keyring:
    """Derives keys by label. `domain` is that of the contract that the first buyer deploys."""

    derive_key: Callable[[str], SigningKey]
    domain: Domain

    @staticmethod
    def from_settings(settings: Settings) -> Keyring:
        """Return insecure keys derived from `settings.seed`, for local chains only."""
        derive_key = partial(SigningKey.from_seed, settings.seed)
        return Keyring(
            derive_key, compute_local_domain(derive_key(format_buyer_label(FIRST_BUYER)))
        )

    def derive_peer_keys(self, count: int) -> list[SigningKey]:
        """Return the keys of `count` peers, in participant order."""
        return [self.derive_key(f"peer {index}") for index in range(count)]

    def derive_buyer_keys(self, settings: Settings) -> dict[str, SigningKey]:
        """Return the keys of the first buyer and of those in `settings.deposits`, by name."""
        names = [FIRST_BUYER, *(deposit.buyer for deposit in settings.deposits)]
        return {name: self.derive_key(format_buyer_label(name)) for name in names}


def format_buyer_label(name: str) -> str:
    """Return the key-derivation label of the buyer `name`."""
    return f"buyer {name}"


def derive_peer_keys(settings: Settings, peer_count: int) -> list[SigningKey]:
    """Return the keys of `peer_count` peers, derived from `settings.seed`."""
    return Keyring.from_settings(settings).derive_peer_keys(peer_count)


def derive_contract_address(settings: Settings) -> Address:
    """Return the contract's address on a local chain, derived from `settings.seed`."""
    return Keyring.from_settings(settings).domain.contract


def derive_owner_keys(settings: Settings, genesis: Genesis) -> dict[str, SigningKey]:
    """Return the seed-derived keys by name: peers in participant order, and then buyers."""
    members, keyring = genesis.by_address, Keyring.from_settings(settings)
    keys = keyring.derive_peer_keys(len(members))
    peers = {members[key.address].name: key for key in keys if key.address in members}
    return peers | keyring.derive_buyer_keys(settings)


def read_owner_names(run_directory: RunDirectory, genesis: Genesis) -> dict[Address, str]:
    """Return the name of each peer and buyer of the run in `run_directory`, by address."""
    if (settings := run_directory.read_settings()).chain != "remote":
        return {key.address: name for name, key in derive_owner_keys(settings, genesis).items()}
    owners = {
        bytes.fromhex(hex_address[2:]): name
        for name, hex_address in run_directory.read_remote_deployment().owners.items()
    }
    return owners | {address: member.name for address, member in genesis.by_address.items()}
