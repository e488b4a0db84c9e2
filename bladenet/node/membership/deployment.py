"""`bladenet federation create`: one founder drafts the genesis and deploys the contract."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from bladenet.bootstrap.federation_setup import create_genesis
from bladenet.chain.confirmed_events import MAX_REORGANISATION_DEPTH, estimate_confirmation_seconds
from bladenet.chain.federation import FederationContract
from bladenet.chain.local_domain import compute_contract_address
from bladenet.chain.rpc import RpcClient
from bladenet.chain.sender import TransactionSender
from bladenet.chain.settlement import DeploymentArguments
from bladenet.chain.transaction_manager import InsufficientFundsError, TransactionRejectedError
from bladenet.errors import BadInput, BladenetError
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.incentives.parameters import MAX_ACCOUNTS, MIN_MEMBERS, Admission
from bladenet.node.config import resolve_confirmations
from bladenet.node.federation_directory import (
    FORMAT,
    FederationFile,
    hash_settings,
    write_federation_file,
)
from bladenet.node.learning.task_loading import load_owner_task
from bladenet.node.membership.clients import add_client_contacts, validate_clients_and_aggregators
from bladenet.node.membership_request import COUNTING_KEYS, MembershipRequest
from bladenet.node.node_directory import NodeDirectory
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.roles.attempt_context import WorkerPolicy
from bladenet.settings import (
    READER_KEYS,
    Settings,
    merge_settings,
    parse_settings,
    set_setting,
    to_wei,
)

# These settings apply only where one command runs every peer.
LOCAL_KEYS = (
    *("peers", "chain", "transport", "deposits", "withdraw", "simulated_days"),
    *("processes", "engine", "device"),
    *("defence", "attack", "attackers", "imbalance", "ice_free"),
)


def build_shared_settings(
    raw_settings: Mapping[str, Any], founders: Sequence[MembershipRequest]
) -> Settings:
    """Return the federation's settings from `raw_settings`, checked against all `founders`."""
    if unsupported_keys := raw_settings.keys() & {*READER_KEYS, *LOCAL_KEYS}:
        raise BadInput(f"'{min(unsupported_keys)}' is not a setting of a federation across hosts")
    _check_founders(founders)
    counting_settings: dict[str, Any] = {}
    for key in founders[0].counted_with.keys() & {*COUNTING_KEYS}:
        set_setting(counting_settings, key, founders[0].counted_with[key])
    channels = tuple(dict.fromkeys(name for founder in founders for name in founder.channels))
    defaults = {"channels": channels or None, "contribution": "influence", **counting_settings}
    settings = parse_settings(merge_settings(defaults, raw_settings))
    for founder in founders:
        # Checks the task first, since a founder with another task has no channels.
        founder.require_compatible(settings, founder.channels)
    for founder in founders:
        others = {name for other in founders if other is not founder for name in other.channels}
        founder.require_compatible(settings, others & {*(settings.channels or ())})
    if settings.contribution == "standalone":
        raise BadInput("contribution = standalone is measured before a local run only")
    validate_clients_and_aggregators(settings, founders)
    if settings.budget is None:
        raise BadInput("say with --budget how much ether goes into the escrow")
    return settings


def create_federation(
    node: NodeDirectory,
    key: SigningKey,
    founders: Sequence[MembershipRequest],
    settings: Settings,
    *,
    url: str,
    out: Path,
) -> FederationFile:
    """Write the federation directory `out`, and deploy the contract from `key` at `url`.

    The directory is written before any money moves, since the contract is unusable without it.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"{out} is not empty; choose another --out")
    rpc = RpcClient(url)
    delay_seconds = estimate_confirmation_seconds(
        rpc, resolve_confirmations(rpc.get_chain_id(), settings.confirmations)
    )
    shared = settings.model_dump(mode="json", exclude={*READER_KEYS, *LOCAL_KEYS})
    task = load_owner_task(node.read_config(), node.read_settings(shared))
    model = Tensors(task.initial_weights(settings.seed))
    node.read_config().require_model_fits(model.layout.byte_count)
    members = [
        founder.profile.to_member(Admission(founder.member_address), to_wei(settings.stake))
        for founder in founders
    ]
    genesis, payout_plan = create_genesis(settings, task, members, model, delay_seconds)
    genesis = add_client_contacts(
        genesis, {founder.member_address: founder.contact for founder in founders}.__getitem__
    )
    genesis = replace(genesis, settings=hash_settings(shared))
    efforts = {
        estimate.admission.member: estimate.policy.effort for estimate in payout_plan.estimates
    }
    policies = [WorkerPolicy(efforts[member]) for member in genesis.by_address]

    if (balance := rpc.get_balance(key.address)) <= payout_plan.budget:
        raise BadInput(
            f"0x{key.address.hex()} holds {balance / 10**18:g} ETH, "
            f"and needs the budget of {settings.budget} ETH and gas"
        )
    nonce = rpc.get_nonce(key.address)
    domain = Domain(rpc.get_chain_id(), compute_contract_address(key.address, nonce))
    earliest = max(rpc.get_block_number() - MAX_REORGANISATION_DEPTH, 0)
    federation_file = FederationFile(FORMAT, domain, earliest, genesis, shared, policies)
    write_federation_file(out, federation_file, model)
    admissions = [member.offer for member in genesis.members]
    arguments = (genesis.digest, genesis.model, genesis.terms, admissions)
    deployment = DeploymentArguments(*arguments, members=(), buyer=key, budget=payout_plan.budget)
    try:
        FederationContract.deploy_contract(TransactionSender(rpc), deployment, nonce)
    except ContractRevertError, TransactionRejectedError, InsufficientFundsError:
        shutil.rmtree(out)
        raise
    except BladenetError as error:
        raise BladenetError(
            f"{error}. The contract may exist all the same: keep {out} until "
            f"`bladenet federation status {out} --rpc URL` shows that it does not"
        ) from error
    return federation_file


def _check_founders(founders: Sequence[MembershipRequest]) -> None:
    if not MIN_MEMBERS <= len(founders) <= MAX_ACCOUNTS:
        raise BadInput(
            f"a federation needs {MIN_MEMBERS} to {MAX_ACCOUNTS} founders, not {len(founders)}"
        )
    if sum(bool(founder.profile.samples) for founder in founders) < 2:
        raise BadInput("two founders need labelled rows: one to work and one to validate")
    labels = Counter(
        x for founder in founders for x in (founder.address.lower(), founder.profile.name)
    )
    if shared := [label for label, count in labels.items() if count > 1]:
        raise BadInput(f"two applications are from '{shared[0]}'")
