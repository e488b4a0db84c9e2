"""Checks a finished run's models, summary and GANT scores against its ledger and its payouts."""

from itertools import zip_longest

from bladenet.audit.findings import Finding
from bladenet.audit.ledger import LedgerAudit
from bladenet.audit.packages import check_signature, check_weights, has_package, read_package
from bladenet.audit.report import AuditReport
from bladenet.consensus.ledger import LedgerState
from bladenet.errors import BadInput, UnsupportedFormatVersionError
from bladenet.incentives.parameters import WorkKind
from bladenet.primitives.protocol_errors import MissingTensors
from bladenet.runner.update_statistics import UpdateStatistics
from bladenet.storage.client_models import get_client_directory
from bladenet.storage.model_directory import CARD_FILE, read_weights
from bladenet.storage.run_directory import RunDirectory
from bladenet.storage.scoresheet import (
    EARLIER_SCORES_FILE,
    GANT_DIRECTORY,
    SUMMARY_KEYS,
    read_scores,
    summarize_gant_scores,
)
from bladenet.tasks import get_task_spec

# What a sensor model's card copies from the run's settings.
_SENSOR_CARD_SETTINGS = ("task", "head", "attention", "window")


def check_results(
    run_directory: RunDirectory, ledger_audit: LedgerAudit, report: AuditReport
) -> None:
    """Check the summary and GANT scores in `run_directory` against `ledger_audit` and `report`."""
    _check_summary(run_directory, ledger_audit, report)
    _check_gant(run_directory, ledger_audit.state, report)


def check_models(
    run_directory: RunDirectory, state: LedgerState, report: AuditReport, *, finished: bool
) -> None:
    """Check the final model and each client's. They may be absent unless `finished`."""
    settings, report.has_all_cards = run_directory.read_settings(), True
    client_directories = {
        client.address: run_directory.path / get_client_directory(client)
        for client in state.member_set.clients
    }
    for peer, directory in [(None, run_directory.model), *client_directories.items()]:
        if not finished and not has_package(directory):
            continue
        card = read_package(report, directory, peer)
        expected = state.get_model_digest(peer) if peer else state.model
        if state.height < state.genesis.terms.rounds:  # Blocks are stored in the background.
            report.trusted.append(f"that {directory} is final: the ledger lacks its block")
        # After an interrupted write, the weights that a valid card names may still be staged.
        elif finished or card is None or card["digest"] != f"0x{expected.hex()}":
            check_weights(report, directory, expected, peer)
        if card is None:
            continue
        report.cards.append(card)
        check_signature(report, directory, card, state.genesis.by_address)
        for key in _SENSOR_CARD_SETTINGS if get_task_spec(card.get("task")).has_sensor_data else ():
            if card.get(key, getattr(settings, key)) != getattr(settings, key):
                detail = f"'{key}' in {directory / CARD_FILE} is not what run.json has"
                report.findings.append(Finding(None, peer, "WrongCard", detail))


def _check_summary(
    run_directory: RunDirectory, ledger_audit: LedgerAudit, report: AuditReport
) -> None:
    try:
        summary = run_directory.read_summary()
    except UnsupportedFormatVersionError:
        raise
    except BadInput as error:
        report.findings.append(Finding(None, None, "UnreadableResult", str(error)))
        return
    state, members = ledger_audit.state, summary.get("members")
    recorded_members = members if isinstance(members, list) else []
    flagged = {
        flag: {
            peer
            for peer, row in zip(report.names, recorded_members, strict=False)
            if _has_flag(row, flag)
        }
        for flag in ("hostile", "idle")
    }
    statistics = UpdateStatistics(flagged["hostile"], flagged["idle"])
    statistics.record_decisions(ledger_audit.decisions)
    earned = {peer: report.earned.get(peer, dict.fromkeys(WorkKind, 0)) for peer in report.names}
    names = {peer: name for peer, name in report.names.items() if peer in state.reputations}
    expected = statistics.build_summary(state, names, earned)
    chain = run_directory.read_settings().chain
    contract = None if chain == "none" else f"0x{state.domain.contract.hex()}"
    expected |= {"chain": chain, "contract": contract}
    unverified = [key for key in summary if key not in (*expected, *SUMMARY_KEYS)]
    report.trusted.append(
        "the test scores and the other values in summary.json that only the data or the operator "
        f"could confirm: {', '.join(unverified)}, and which members were hostile or idle"
    )
    for key, value in expected.items():
        if key not in summary or summary[key] != value:
            rows = (
                zip_longest(names, expected["members"], recorded_members)
                if key == "members"
                else ()
            )
            peer = next(
                (peer for peer, expected_row, recorded_row in rows if expected_row != recorded_row),
                None,
            )
            detail = f"'{key}' in summary.json does not follow from the ledger and the payouts"
            report.findings.append(Finding(None, peer, "WrongSummary", detail))


def _check_gant(run_directory: RunDirectory, state: LedgerState, report: AuditReport) -> None:
    genesis = state.genesis
    try:
        if genesis.rules.measure == "gant":
            _check_earlier_scores(run_directory, state, report)
        if (
            genesis.entries
            and (global_model := read_weights(run_directory.model)).digest == state.model
        ):
            from bladenet.audit.gant import audit_scoring  # Imports torch.

            audit_scoring(
                run_directory.path,
                state,
                run_directory.store.load_tensors(genesis.model),
                global_model,
                report,
            )
        summary = run_directory.read_summary()
        expected = summarize_gant_scores(run_directory.path, genesis)
    except UnsupportedFormatVersionError:
        raise
    except (BadInput, MissingTensors) as error:
        report.findings.append(Finding(None, None, "DamagedScores", str(error)))
        return
    for key in SUMMARY_KEYS:
        if summary.get(key) != expected.get(key):
            detail = f"'{key}' in summary.json does not follow from the endorsed scores"
            report.findings.append(Finding(None, None, "WrongSummary", detail))


def _check_earlier_scores(
    run_directory: RunDirectory, state: LedgerState, report: AuditReport
) -> None:
    sheet = read_scores(run_directory.path / GANT_DIRECTORY / EARLIER_SCORES_FILE).sheet
    scores = {member_score.name: member_score.score_ppm for member_score in sheet.marks}
    for peer, member in state.genesis.by_address.items():
        if member.assessed_ppm != (scores.get(member.name) if member.samples else 0):
            detail = "the genesis gives it another score than the earlier run did"
            report.findings.append(Finding(0, peer, "WrongScore", detail))
    report.checked.append("that the genesis holds the GANT scores that an earlier run endorsed")
    report.trusted.append(f"those scores; audit the run whose head is 0x{sheet.head.hex()}")


def _has_flag(row: object, flag: str) -> bool:
    return isinstance(row, dict) and row.get(flag) is True
