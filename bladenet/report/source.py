"""Loads and audits the run or node directory that a report shows."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bladenet.audit.findings import Finding
from bladenet.audit.ledger import audit_ledger
from bladenet.audit.node import audit_node
from bladenet.audit.report import AuditReport
from bladenet.audit.run import audit_run, audit_run_ledger
from bladenet.chain.contract_state import ChainMismatchError
from bladenet.chain.rpc import RpcClient
from bladenet.consensus.ledger import LedgerState
from bladenet.errors import BadInput
from bladenet.node.config import LOCAL_CHAIN_IDS
from bladenet.node.contract.sync import RPC_ERRORS
from bladenet.node.contract.watcher import read_contract_state
from bladenet.node.node_directory import NodeDirectory
from bladenet.primitives.types import Address
from bladenet.report.request import ReportRequest
from bladenet.report.rounds import RoundRecord, read_rounds
from bladenet.settings import Settings, parse_settings
from bladenet.storage.block_store import BlockStore
from bladenet.storage.database import DamagedLedger
from bladenet.storage.run_directory import RunDirectory
from bladenet.strategies.loading import create_genesis_ledger

SourceState = Literal["finished", "interrupted", "unfinished", "node"]


@dataclass(frozen=True)
class ReportSource:
    """A loaded and audited run or node.

    `names` includes former members. `chain_skip_reason` says why a chain was not audited.
    """

    path: Path
    state: SourceState
    settings: Settings
    names: dict[Address, str]
    rounds: list[RoundRecord]
    audit: AuditReport
    chain_skip_reason: str | None = None
    is_test_chain: bool = True
    node_name: str | None = None  # None for a run.
    node_address: Address | None = None
    departed: set[Address] = field(default_factory=set)


def load_report_source(request: ReportRequest, *, live: bool) -> ReportSource:
    """Load and audit the directory of `request`.

    A `live` page never takes a run's lock, so it cannot distinguish running from interrupted.
    """
    path = Path(request.directory)
    return _load_node(request) if NodeDirectory(path).exists() else _load_run(request, live)


def _load_run(request: ReportRequest, live: bool) -> ReportSource:
    run_directory, allowed_plugins = RunDirectory(Path(request.directory)), [request.defence]
    settings = run_directory.read_settings(request.path_overrides)
    state = _detect_run_state(run_directory, live)
    if request.path_overrides and run_directory.read_settings().data is None:
        raise BadInput(
            f"{run_directory.path} was simulated; `bladenet predict` scores your own files"
        )
    if state == "unfinished":
        audit = audit_run_ledger(run_directory, allowed_plugins)
    else:
        audit = audit_run(run_directory, allowed_plugins, request.rpc)
    names, rounds, chain_skip_reason, is_test_chain = {}, [], None, settings.chain != "remote"
    with suppress(DamagedLedger):
        if deployment := run_directory.store.read_genesis():
            genesis, domain = deployment
            is_test_chain = domain.chain_id in LOCAL_CHAIN_IDS
            ledger = create_genesis_ledger(genesis, domain, settings.attackers, allowed_plugins)
            rounds = read_rounds(run_directory.store, ledger)
            names = {
                address: name
                for address, name in audit.names.items()
                if address in genesis.by_address
            }
    if state == "unfinished":
        rounds = rounds[: audit.height]  # Drop rounds that were added during the audit.
        if settings.chain != "none":
            chain_skip_reason = "that waits until the run has ended"
    elif settings.chain == "remote" and not audit.money:
        chain_skip_reason = "the run does not store its chain's URL; give it with --rpc"
    return ReportSource(
        run_directory.path, state, settings, names, rounds, audit, chain_skip_reason, is_test_chain
    )


def _detect_run_state(run_directory: RunDirectory, live: bool) -> SourceState:
    if run_directory.summary.exists():
        return "finished"
    if not live:
        with suppress(BadInput), run_directory.acquire_lock():
            return "finished" if run_directory.summary.exists() else "interrupted"
    return "unfinished"


def _load_node(request: ReportRequest) -> ReportSource:
    node_directory = NodeDirectory(Path(request.directory))
    if request.rpc:
        raise BadInput("a node's chain is the one in its node.toml, so it takes no --rpc")
    federation_file = node_directory.read_federation_file()
    node_address = node_directory.read_owner_address()
    chain_skip_reason = None
    settings = parse_settings(node_directory.read_settings().model_dump() | request.path_overrides)
    genesis_state = create_genesis_ledger(federation_file.genesis, federation_file.domain)
    # Before the audit, which then covers every round that is shown.
    rounds = read_rounds(node_directory.store, genesis_state)
    member_sets = [
        federation_file.genesis.by_address,
        *(round_record.members for round_record in rounds),
    ]
    names = {
        address: member.name for member_set in member_sets for address, member in member_set.items()
    }
    departed = names.keys() - member_sets[-1].keys()
    try:
        audit = audit_node(node_directory)
        departed = set(
            read_contract_state(RpcClient(node_directory.get_rpc_url()), federation_file).departed
        )
    except RPC_ERRORS as error:
        audit = _audit_ledger_only(node_directory.store, genesis_state, node_address)
        chain_skip_reason = str(error)
        if isinstance(error, ChainMismatchError):
            audit.findings.append(Finding(None, None, "WrongChain", str(error)))
    names |= audit.names
    return ReportSource(
        node_directory.path,
        "node",
        settings,
        dict(sorted(names.items(), key=lambda member: (member[0] != node_address, member[1]))),
        rounds,
        audit,
        chain_skip_reason,
        is_test_chain=federation_file.domain.chain_id in LOCAL_CHAIN_IDS,
        node_name=node_directory.read_config().name,
        node_address=node_address,
        departed=departed,
    )


def _audit_ledger_only(
    store: BlockStore, genesis_state: LedgerState, owner: Address | None
) -> AuditReport:
    audit = AuditReport(trusted=["that these blocks are the final ones: no chain was read"])
    try:
        if store.read_genesis():
            audit.add_ledger(audit_ledger(store, genesis_state, endorsed=False, owner=owner))
    except DamagedLedger as error:
        audit.findings.append(Finding(0, None, "DamagedLedger", str(error)))
    return audit
