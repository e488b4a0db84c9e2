"""Audits a run directory: its ledger, its chain, its results, and their mutual consistency."""

from collections.abc import Collection
from contextlib import ExitStack, suppress

from bladenet.audit.attestation import check_attestation
from bladenet.audit.consistency import find_inconsistencies
from bladenet.audit.contract import audit_contract
from bladenet.audit.findings import Finding
from bladenet.audit.ledger import LedgerAudit, audit_ledger
from bladenet.audit.manifest import check_manifest
from bladenet.audit.report import AuditReport
from bladenet.audit.results import check_models, check_results
from bladenet.bootstrap.federation_setup import restore_setup
from bladenet.bootstrap.keyring import derive_contract_address, read_owner_names
from bladenet.chain.local import LocalChain, parse_chain_kind
from bladenet.chain.memory_settlement import InMemorySettlement
from bladenet.chain.versions import FederationNotFoundError
from bladenet.consensus.ledger import LedgerState
from bladenet.errors import BadInput, BladenetError, UnsupportedFormatVersionError
from bladenet.runner.settlement import RunSettlement
from bladenet.settings import Settings
from bladenet.storage.database import DamagedLedger
from bladenet.storage.run_directory import RunDirectory
from bladenet.strategies.loading import create_genesis_ledger


def audit_run(
    run_directory: RunDirectory, allowed_plugins: Collection[object] = (), url: str | None = None
) -> AuditReport:
    """Audit `run_directory`, using a copy of its chain. An interrupted run is audited up to its
    end.

    A user-defined defence is loaded only if it is in `allowed_plugins`. For a run on a remote
    chain, only the ledger is replayed unless `url` is given.
    """
    try:
        settings, finished = run_directory.read_settings(), run_directory.summary.exists()
    except BadInput as error:
        if isinstance(error, UnsupportedFormatVersionError) or not run_directory.exists():
            raise
        return AuditReport([Finding(None, None, "WrongSettings", f"run.json is invalid: {error}")])
    if url and settings.chain != "remote":
        raise BadInput(f"{run_directory.path} did not use a chain by URL, so it takes no --rpc")
    if settings.chain == "remote" and not url:
        return audit_run_ledger(run_directory, allowed_plugins)
    report = AuditReport()
    with ExitStack() as stack:
        if not finished:
            stack.enter_context(run_directory.acquire_lock())
            report.trusted.append("that the run was interrupted; --resume finishes it")
        # The attestation is written once the chain is complete, just before the summary.
        completed = finished or run_directory.attestation.exists()
        chain = _start_chain_copy(run_directory, settings, stack, report, completed)
        ledger_audit = _replay_ledger(run_directory, settings, report, allowed_plugins)
        if chain:
            _audit_local_chain(chain, settings, report, completed)
        elif url and ledger_audit:
            _audit_remote_chain(url, ledger_audit, report)
        if ledger_audit and ledger_audit.is_valid:
            _check_stored_files(run_directory, ledger_audit.state, chain, report, completed)
    if ledger_audit and report.money:
        # Nodes write a block to the contract first, in-process peers to the ledger.
        uses_nodes = settings.transport == "grpc"
        lags = {
            "ledger_lags": uses_nodes and not completed,
            "chain_lags": not (uses_nodes or completed),
        }
        report.findings += find_inconsistencies(ledger_audit, report.money, **lags)
        if completed and not report.money.closed:
            detail = "the run is finished and its contract is open"
            report.findings.append(Finding(None, None, "NotClosed", detail))
        # Rounding the refunds leaves less than 1 wei per buyer.
        elif (
            chain
            and completed
            and settings.withdraw
            and report.totals.balance > len(settings.deposits)
        ):
            detail = "the run withdrew everything, and its chain lacks some of the withdrawals"
            report.findings.append(Finding(None, None, "DamagedChain", detail))
    if ledger_audit and settings.chain == "none":
        report.trusted.append("that these blocks are the final ones: the run had no chain")
        _simulate_settlement(run_directory, settings, ledger_audit, report, completed)
    if finished and ledger_audit and ledger_audit.is_valid and report.earned:
        check_results(run_directory, ledger_audit, report)
    return report


def audit_run_ledger(
    run_directory: RunDirectory, allowed_plugins: Collection[object] = ()
) -> AuditReport:
    """Audit only the ledger of a run that may be active. It takes no lock, so it reads no chain."""
    settings, report = run_directory.read_settings(), AuditReport()
    if ledger_audit := _replay_ledger(run_directory, settings, report, allowed_plugins):
        report.height, report.model = ledger_audit.state.height, ledger_audit.state.model
        if settings.transport == "local":  # Only then do the stored blocks have endorsements.
            _simulate_settlement(run_directory, settings, ledger_audit, report, finished=False)
        if ledger_audit.is_valid and run_directory.summary.exists():
            _check_stored_files(run_directory, ledger_audit.state, None, report, completed=True)
    report.trusted.append("that these blocks are the final ones: no chain was read")
    return report


def _check_stored_files(
    run_directory: RunDirectory,
    state: LedgerState,
    chain: LocalChain | None,
    report: AuditReport,
    completed: bool,
) -> None:
    if report.money is None:
        report.height, report.model = state.height, state.model
    check_models(run_directory, state, report, finished=completed)
    # An earlier release may have started the run, and this one finished it.
    is_signed = report.requires_signed_cards or any(card["format"] > 1 for card in report.cards)
    if run_directory.attestation.exists() or (completed and is_signed):
        check_attestation(
            run_directory, state, chain.url if chain and report.money else None, report
        )


def _start_chain_copy(
    run_directory: RunDirectory,
    settings: Settings,
    stack: ExitStack,
    report: AuditReport,
    finished: bool,
) -> LocalChain | None:
    try:
        kind = parse_chain_kind(settings.chain)
        return kind and stack.enter_context(LocalChain(kind, run_directory.chain, copy=True))
    except BadInput as error:
        if finished:
            report.findings.append(Finding(None, None, "MissingChain", str(error)))
        else:
            report.trusted.append("that these blocks are the final ones: no chain was stored yet")
        return None


def _audit_local_chain(
    chain: LocalChain, settings: Settings, report: AuditReport, finished: bool
) -> None:
    try:
        report.add_money(audit_contract(chain.url, derive_contract_address(settings)))
    except BladenetError as error:
        # An interruption may have come before the contract was deployed.
        if finished or not isinstance(error, FederationNotFoundError):
            report.findings.append(Finding(None, None, "DamagedChain", str(error)))


def _audit_remote_chain(url: str, ledger_audit: LedgerAudit, report: AuditReport) -> None:
    domain = ledger_audit.state.domain
    contract_audit = audit_contract(url, domain.contract)
    if contract_audit.domain != domain:
        raise BadInput(
            f"the run is on chain {domain.chain_id}, not {contract_audit.domain.chain_id}"
        )
    report.add_money(contract_audit)


def _replay_ledger(
    run_directory: RunDirectory,
    settings: Settings,
    report: AuditReport,
    allowed_plugins: Collection[object],
) -> LedgerAudit | None:
    try:
        deployment = run_directory.store.read_genesis()
    except DamagedLedger as error:
        report.findings.append(Finding(0, None, "DamagedLedger", str(error)))
        return None
    if deployment is None:
        # The first model is written just before the genesis, and may be there without it.
        if (
            run_directory.summary.exists()
            or len(list(run_directory.path.glob("tensors/*.safetensors"))) > 1
        ):
            report.findings.append(Finding(0, None, "MissingLedger", "the run has no ledger"))
        return None
    genesis, domain = deployment
    genesis_state = create_genesis_ledger(genesis, domain, settings.attackers, allowed_plugins)
    ledger_audit = audit_ledger(
        run_directory.store, genesis_state, endorsed=settings.transport == "local"
    )
    check_manifest(run_directory, genesis, domain, report)
    with suppress(BadInput):  # `check_manifest` has reported that run.json lacks the owners.
        report.names = read_owner_names(run_directory, genesis)
    report.add_ledger(ledger_audit)
    return ledger_audit


def _simulate_settlement(
    run_directory: RunDirectory,
    settings: Settings,
    ledger_audit: LedgerAudit,
    report: AuditReport,
    finished: bool,
) -> None:
    """Compute what a contract would have paid, for a run that has no events to check."""
    state = ledger_audit.state
    report.height, report.model = state.height, state.model
    if ledger_audit.findings or any(finding.rule == "WrongSettings" for finding in report.findings):
        return
    if finished and state.height < state.genesis.terms.rounds:
        report.findings.append(Finding(state.height + 1, None, "MissingBlock", "the ledger ends"))
        return
    setup = restore_setup(
        settings, state.genesis, run_directory.store.load_tensors(state.genesis.model)
    )
    backend = InMemorySettlement(setup.to_deployment_arguments())
    settlement = RunSettlement(settings, setup)
    settlement.deploy_contract(backend)
    for final in ledger_audit.blocks:
        settlement.settle_block(final)
    if finished:
        settlement.close()
    report.totals, report.accounts = backend.contract_model.totals, backend.contract_model.accounts
    report.earned = {peer: settlement.earnings.earned[peer] for peer in state.genesis.by_address}
