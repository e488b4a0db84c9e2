"""The TLS contacts of clients, which the genesis holds because the contract does not know them."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from bladenet.bootstrap.aggregators import select_client_indices
from bladenet.consensus.genesis import Genesis
from bladenet.errors import BadInput
from bladenet.node.links.identity import TlsIdentity, parse_contact
from bladenet.node.membership_request import MembershipRequest
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.primitives.types import Address
from bladenet.settings import Settings

_NO_CONTRACT = Domain(0, bytes(20))  # A client's certificate predates the deployment.


def create_client_contact(key: SigningKey) -> bytes:
    """Return the encoded contact for `key`. It has no endpoint, since a client only dials out."""
    return TlsIdentity.from_key(key, _NO_CONTRACT).encode_contact()


def get_certificate_domain(owner: Address, genesis: Genesis, domain: Domain) -> Domain:
    """Return the domain in the certificate of `owner`: `domain`, or a placeholder for a client."""
    return _NO_CONTRACT if owner in genesis.member_set.client_addresses else domain


def add_client_contacts(genesis: Genesis, get_contact: Callable[[Address], bytes]) -> Genesis:
    """Return `genesis` with each client's contact from `get_contact`."""
    clients = (replace(client, contact=get_contact(client.address)) for client in genesis.parties)
    return replace(genesis, parties=tuple(clients))


def validate_clients_and_aggregators(
    settings: Settings, founders: Sequence[MembershipRequest]
) -> None:
    """Require aggregators chosen by name, and a valid certificate from each client.

    Aggregators see every model, so the order of `founders` must not select them.
    """
    if settings.payout_rule.has_clients and isinstance(settings.fair.stewards, int):
        raise BadInput("name the stewards, as in --set fair.stewards=north,south,west")
    for founder_index in select_client_indices(settings, [founder.profile for founder in founders]):
        client = founders[founder_index]
        try:
            parse_contact(client.contact, client.member_address, _NO_CONTRACT)
        except ProtocolError as error:
            detail = f"the application of {client.profile.name} has no sound certificate"
            raise BadInput(f"{detail}: {error.detail}") from error
