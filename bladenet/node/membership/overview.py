"""The public state of a federation, from its directory and its chain."""

from typing import Any

from bladenet.chain.contract_state import ContractState
from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.errors import BadInput
from bladenet.incentives.accounts import AccountStatus
from bladenet.node.contract.watcher import read_contract_state
from bladenet.node.federation_directory import FederationFile
from bladenet.node.links.identity import parse_contact
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.types import Address

DIALS_OUT = "dials out"


def build_overview(federation_file: FederationFile, url: str) -> dict[str, Any]:
    """Return the state of the federation and its members. Wei are decimal strings."""
    rpc = RpcClient(url)
    federation = FederationContract.from_address(rpc, federation_file.domain.contract)
    contract_state = read_contract_state(rpc, federation_file)
    members = []
    for address, member in (contract_state.admitted | contract_state.departed).items():
        account = federation.read_account(address)
        members.append(
            {
                "name": member.name,
                "address": to_hex(address),
                "status": account.status.name.lower(),
                "endpoint": _describe_endpoint(federation_file, contract_state, address),
                "samples": member.samples,
                "stake_wei": str(account.stake),
                "credit_wei": str(account.credit),
                "balance_wei": str(rpc.get_balance(address)),
            }
        )
    return {
        "contract": to_hex(federation_file.domain.contract),
        "state": "closed"
        if contract_state.closed
        else "awaiting founders"
        if contract_state.pending_founders
        else "open",
        "height": contract_state.height,
        "attempt": contract_state.attempt,
        "rounds": federation_file.genesis.terms.rounds,
        "model_digest": to_hex(federation.call_view("model")),
        "in_escrow": str(federation.call_view("inEscrow")),
        "unpaid_debt": str(federation.call_view("unpaidDebt")),
        "members": members,
        "parties": [
            {"name": client.name, "address": to_hex(client.address), "samples": client.samples}
            for client in federation_file.genesis.parties
        ],
    }


def list_next_steps(federation_file: FederationFile, url: str, owner: Address) -> list[str]:
    """Return what must happen before the first round of `owner`."""
    rpc, stake, steps = RpcClient(url), federation_file.genesis.terms.min_stake, []
    federation = FederationContract.from_address(rpc, federation_file.domain.contract)
    status = federation.read_account(owner).status
    if status == AccountStatus.ACTIVE:
        return ["This node has staked already."]
    if federation.call_view("closed"):
        raise BadInput("the federation has closed")
    if owner in federation_file.genesis.member_set.client_addresses:
        return ["As a party, this node needs no ether. `bladenet node run` dials the stewards."]
    if status == AccountStatus.GONE:
        raise BadInput("this node has left the federation; to return, apply with a new node")
    if status == AccountStatus.UNREGISTERED:
        steps.append("A majority must still admit this node, with `bladenet federation admit`.")
    if (balance := rpc.get_balance(owner)) <= stake:
        steps.append(f"{to_hex(owner)} holds {balance / 10**18:g} ETH, short of stake and gas.")
    return [*steps, "`bladenet node run` pays the stake once the node is admitted and caught up."]


def _describe_endpoint(
    federation_file: FederationFile, contract_state: ContractState, member: Address
) -> str:
    if member in contract_state.departed:
        return "none"
    if member not in contract_state.contacts:
        return "not announced"
    try:
        contact = parse_contact(contract_state.contacts[member], member, federation_file.domain)
    except ProtocolError:
        return "malformed"
    return contact.endpoint or DIALS_OUT
