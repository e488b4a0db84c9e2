"""Checks a run's files and its local chain against its `attestation.json`."""

from collections.abc import Mapping
from typing import Any

from bladenet.audit.findings import Finding
from bladenet.audit.report import AuditReport
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.chain.rpc_errors import RpcError, RpcUnavailableError
from bladenet.consensus.ledger import LedgerState
from bladenet.errors import BadInput, UnsupportedFormatVersionError
from bladenet.storage.files import read_json, read_versioned
from bladenet.storage.json_signing import recover_document_signer
from bladenet.storage.model_directory import PACKAGE_DIGEST
from bladenet.storage.run_directory import (
    ATTESTATION_FORMAT_VERSION,
    RunAttestation,
    RunDirectory,
    hash_keys,
)


def check_attestation(
    run_directory: RunDirectory, state: LedgerState, chain_url: str | None, report: AuditReport
) -> None:
    """Check every key of run.json and summary.json, the cards in `report`, and the local chain."""
    try:
        attestation = read_versioned(
            run_directory.attestation, RunAttestation, ATTESTATION_FORMAT_VERSION
        )
        signer = recover_document_signer(read_json(run_directory.attestation), state.domain)
        summary = run_directory.read_summary() if run_directory.summary.exists() else None
    except UnsupportedFormatVersionError:
        raise
    except BadInput as error:
        report.findings.append(Finding(None, None, "UnreadableResult", str(error)))
        return
    if signer not in state.genesis.by_address:
        detail = f"{run_directory.attestation} has no valid signature of a member"
        report.findings.append(Finding(None, None, "WrongAttestation", detail))
        return
    _compare_keys(
        report, "WrongSettings", "run.json", run_directory.read_manifest(), attestation.manifest
    )
    if summary is not None:
        _compare_keys(report, "WrongSummary", "summary.json", summary, attestation.summary)
    if any(card.get(PACKAGE_DIGEST) not in attestation.packages.values() for card in report.cards):
        detail = f"a model's card is not one of those in {run_directory.attestation}"
        report.findings.append(Finding(None, None, "WrongCard", detail))
    if (
        chain_url
        and (head := attestation.chain_head)
        and _get_block_hash(chain_url, head.number) != head.hash
    ):
        detail = f"{run_directory.chain} lacks block {head.number}, with which the run finished"
        report.findings.append(Finding(None, None, "DamagedChain", detail))
    report.checked.append("run.json, summary.json and the cards against the signed attestation")
    if run_directory.read_settings().chain != "remote":
        report.trusted.append(
            "that nobody has signed the results again: this run's keys follow from its seed, so "
            "whoever has run.json can sign"
        )


def _compare_keys(
    report: AuditReport,
    rule: str,
    name: str,
    document: Mapping[str, Any],
    signed: Mapping[str, str],
) -> None:
    if changed := sorted({key for key, _ in hash_keys(document).items() ^ signed.items()}):
        detail = f"{name} was changed after the run finished: {', '.join(changed)}"
        report.findings.append(Finding(None, None, rule, detail))


def _get_block_hash(chain_url: str, block_number: int) -> str | None:
    """The node may still hold a block after losing its pointer to the latest one."""
    rpc = RpcClient(chain_url)
    try:
        return (
            to_hex(rpc.get_block(block_number).hash)
            if rpc.get_block_number() >= block_number
            else None
        )
    except RpcError, RpcUnavailableError:
        return None
