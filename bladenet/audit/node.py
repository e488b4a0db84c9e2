"""Audits a node's directory against its chain. The node may be running."""

from bladenet.audit.consistency import find_inconsistencies, matches_contract
from bladenet.audit.contract import audit_contract
from bladenet.audit.findings import Finding
from bladenet.audit.ledger import LedgerAudit, audit_ledger
from bladenet.audit.packages import Card, check_signature, has_package, read_package
from bladenet.audit.report import AuditReport
from bladenet.chain.rpc import RpcClient
from bladenet.errors import BadInput
from bladenet.node.contract.watcher import read_contract_state
from bladenet.node.federation_directory import FederationFile
from bladenet.node.node_directory import NodeDirectory
from bladenet.storage.database import DamagedLedger
from bladenet.strategies.loading import create_genesis_ledger


def require_matching_contract(federation_file: FederationFile, url: str) -> None:
    """Raise `BadInput` unless the contract at `url` matches `federation_file` and passes its audit.

    An owner needs this check before staking.
    """
    contract_audit = audit_contract(url, federation_file.domain.contract)
    if not matches_contract(federation_file.genesis, federation_file.domain, contract_audit):
        raise BadInput(
            f"contract 0x{federation_file.domain.contract.hex()} on this chain "
            "does not match the federation directory"
        )
    for finding in contract_audit.findings:
        raise BadInput(f"the contract fails its audit: {finding.rule}, {finding.detail}")
    if contract_audit.founded_in_block < federation_file.founded_in_block:
        raise BadInput(
            f"the federation directory gives deployment block {federation_file.founded_in_block}, "
            f"but the chain has block {contract_audit.founded_in_block}"
        )


def audit_node(node_directory: NodeDirectory) -> AuditReport:
    """Audit the ledger and published model in `node_directory`, and its federation's contract."""
    federation_file, url = node_directory.read_federation_file(), node_directory.get_rpc_url()
    report = AuditReport()
    genesis_state = create_genesis_ledger(federation_file.genesis, federation_file.domain)
    ledger_audit = None
    # The model first: a running node stores a block before it publishes that block's model.
    card = read_package(report, node_directory.model) if has_package(node_directory.model) else None
    try:
        if node_directory.store.read_genesis():
            # The ledger first: the chain only grows, so it then has every block that was read.
            ledger_audit = audit_ledger(
                node_directory.store,
                genesis_state,
                endorsed=False,
                owner=node_directory.read_owner_address(),
            )
    except DamagedLedger as error:
        report.findings.append(Finding(0, None, "DamagedLedger", str(error)))
    report.add_money(contract_audit := audit_contract(url, federation_file.domain.contract))
    contract_state = read_contract_state(RpcClient(url), federation_file)
    members = federation_file.genesis.by_address | contract_state.admitted | contract_state.departed
    report.names = {address: member.name for address, member in members.items()}
    if ledger_audit:
        report.add_ledger(ledger_audit)
        report.findings += find_inconsistencies(
            ledger_audit, contract_audit, ledger_lags=True, chain_lags=False
        )
        for height, final in contract_state.final_blocks.items():
            if (
                height <= len(ledger_audit.blocks)
                and ledger_audit.membership_changes[height] != final.membership_change
            ):
                detail = "the ledger's members are not those that the contract's events give"
                report.findings.append(Finding(height, None, "WrongMembers", detail))
    if (stored_count := len(ledger_audit.blocks) if ledger_audit else 0) < report.height:
        report.trusted.append(
            f"blocks {stored_count + 1} to {report.height}, which this node lacks"
        )
    report.requires_signed_cards = federation_file.genesis.signed_cards is True
    if card:
        _check_published_model(node_directory, card, ledger_audit, report)
    return report


def _check_published_model(
    node_directory: NodeDirectory, card: Card, ledger_audit: LedgerAudit | None, report: AuditReport
) -> None:
    """A node keeps an earlier model if it vetoed the later ones, so any final model is valid."""
    report.cards.append(card)
    owner = node_directory.read_owner_address()
    check_signature(report, node_directory.model, card, [owner] if owner else report.names)
    headers = report.money.headers if report.money else []
    blocks = ledger_audit.blocks if ledger_audit else []
    digests = {header.model for header in headers}
    digests |= {
        client_model.model
        for final in blocks
        for client_model in final.block.body.client_model_digests
    }
    if card["digest"] in {f"0x{digest.hex()}" for digest in digests}:
        report.checked.append(f"that {node_directory.model} is the model of a final block")
    else:
        detail = f"{node_directory.model} has digest {card['digest']}, which no final block names"
        report.findings.append(Finding(None, owner, "WrongModel", detail))
