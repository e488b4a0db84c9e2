"""The `bladenet audit` command."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from bladenet.cli import options
from bladenet.cli.display import build_table, create_console, format_ether, sanitize_text
from bladenet.errors import BadInput

if TYPE_CHECKING:
    from bladenet.audit.contract import ContractAudit
    from bladenet.audit.report import AuditReport
    from bladenet.audit.statement import AccountStatement
    from bladenet.primitives.types import Address

WEI_DECIMALS = 18  # Decimal places that show every wei, so that a statement adds up.


class StatementFormat(StrEnum):
    """The output formats of `--statement`."""

    TABLE = "table"
    CSV = "csv"
    JSON = "json"


def audit(
    run: options.OptionalRun = None,
    rpc: options.Rpc = None,
    contract: options.Contract = None,
    model: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="A model directory or weights file to check against the last final block.",
        ),
    ] = None,
    statement: Annotated[
        StatementFormat | None,
        Option(metavar="table|csv|json", help="Print every movement of money instead."),
    ] = None,
    rounds: Annotated[
        str | None,
        Option(metavar="FIRST-LAST", help="The rounds that the statement covers. Default: all."),
    ] = None,
    defence: Annotated[
        str | None,
        Option(
            metavar="module:object",
            help="Your own defence, if the run used it. Loading it runs its code.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Replay a run or a node, or just a contract's events, and show who earned what.

    With only --rpc URL and --contract ADDRESS, it needs no key, no data and no directory. It exits
    with 1 on a finding, and with 2 if the audit could not be done.
    """
    if run and re.match(r"(https?|wss?):/|0x[0-9a-fA-F]{40}$", str(run)) and not run.exists():
        raise BadInput("to audit a contract, give --rpc URL --contract ADDRESS")
    target = run if run and not contract else options.resolve_target(run, rpc, contract)
    round_range = _parse_round_range(rounds)
    if rounds and not statement:
        statement = StatementFormat.TABLE
    report = _run_audit(target, rpc, defence)
    if model:
        from bladenet.audit.packages import check_received_model

        check_received_model(report, model)
    if statement:
        _print_statement(report, StatementFormat.JSON if as_json else statement, round_range)
    elif as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        _show_report(report)
    raise typer.Exit(1 if report.findings else 0)


def _run_audit(
    target: Path | tuple[str, bytes], rpc: str | None, defence: str | None
) -> AuditReport:
    from bladenet.api.auditing import audit_folder
    from bladenet.audit.contract import audit_contract
    from bladenet.audit.report import AuditReport

    if isinstance(target, Path):
        return audit_folder(target, rpc=rpc, defence=defence)
    report = AuditReport()
    report.add_money(audit_contract(*target))
    return report


def _parse_round_range(rounds: str | None) -> tuple[int, int | None]:
    if rounds is None:
        return 0, None
    bounds = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", rounds.strip())
    if not bounds:
        raise BadInput(f"--rounds takes a round or a range such as 3-7, not '{rounds}'")
    return int(bounds[1]), int(bounds[2] or bounds[1])


def _print_statement(
    report: AuditReport, output_format: StatementFormat, round_range: tuple[int, int | None]
) -> None:
    from bladenet.audit.statement import build_statement

    for line in _format_findings(report):
        print(line, file=sys.stderr)
    if report.money is None:
        if report.findings:
            return
        raise BadInput("a statement is drawn from contract events, and this run has none")
    account_statement = build_statement(report.money, report.names, *round_range)
    match output_format:
        case StatementFormat.TABLE:
            _show_statement(account_statement)
        case StatementFormat.CSV:
            sys.stdout.write(account_statement.to_csv())
        case StatementFormat.JSON:
            print(json.dumps(account_statement.to_json(), indent=2))


def _show_report(report: AuditReport) -> None:
    """Print the earnings, totals, checks and findings of `report`."""
    terminal = create_console()
    earnings = (
        (_format_owner(report.names, member), *map(format_ether, amounts.values()))
        for member, amounts in report.earnings()
    )
    headings = ("Earned ETH", "Updates", "Ballots", "Seals", "Total", "Not withdrawn", "Unpaid")
    terminal.print(build_table(headings, earnings))
    terminal.print()
    total_rows = (
        (_format_key(name), format_ether(wei)) for name, wei in asdict(report.totals).items()
    )
    terminal.print(build_table(("Books", "ETH"), total_rows))
    terminal.print(f"\n{_describe_contract_state(report)}", soft_wrap=True)
    for heading, items in (("Checked", report.checked), ("Taken on trust", report.trusted)):
        terminal.print(f"\n{heading}:")
        for item in items:
            terminal.print(sanitize_text(f"- {item}"), soft_wrap=True)
    terminal.print()
    for line in _format_findings(report):
        terminal.print(line, style="red", soft_wrap=True)
    if report.money and report.money.findings and not _is_local_chain(report.money):
        terminal.print("An RPC server that leaves out events causes findings too; try another.")
    count = len(report.findings)
    terminal.print(f"Audit failed: {count} finding(s)." if count else "Audit passed.", style="bold")


def _format_findings(report: AuditReport) -> Iterator[str]:
    """Yield one printable line for each finding of `report`."""
    for finding in report.findings:
        round_text = "" if finding.height is None else f" in round {finding.height}"
        peer = f", peer {_format_owner(report.names, finding.peer)}" if finding.peer else ""
        yield sanitize_text(f"{finding.rule}{round_text}{peer}: {finding.detail}")


def _show_statement(statement: AccountStatement) -> None:
    """Print the movements, opening and closing totals and fairness correlations of `statement`."""
    terminal = create_console()
    lines = (
        (
            f"{line.time:%Y-%m-%d %H:%M:%S}",
            f"0x{line.transaction.hex()[:8]}",
            _format_owner(statement.names, line.owner),
            *(line.role, line.rule, line.movement, line.round),
            *(format_ether(line.amount, WEI_DECIMALS), line.gas),
        )
        for line in statement.lines
    )
    headings = ("UTC", "Transaction", "Owner", "Role", "Rule", "Movement", "Round", "ETH", "Gas")
    terminal.print(build_table(headings, lines, text_columns=6))
    opening, closing = (
        asdict(totals) | {"balance": totals.balance}
        for totals in (statement.opening, statement.closing)
    )
    total_rows = (
        (
            _format_key(name),
            *(
                format_ether(wei, WEI_DECIMALS)
                for wei in (before, closing[name] - before, closing[name])
            ),
        )
        for name, before in opening.items()
    )
    span = f"Rounds {statement.first_round} to {statement.last_round}"
    terminal.print()
    terminal.print(build_table((span, "Opening ETH", "Change", "Closing"), total_rows))
    fairness = (
        (
            _format_key(name),
            *((f"{r:.4f}" for r in astuple(correlations)) if correlations else ["undefined"] * 3),
        )
        for name, correlations in statement.fairness.items()
    )
    terminal.print()
    terminal.print(build_table(("Earnings against", "Pearson", "Spearman", "Kendall"), fairness))


def _describe_contract_state(report: AuditReport) -> str:
    if not (contract_audit := report.money):
        return "No chain was read, so these are the amounts that a contract would pay."
    chain_id = contract_audit.domain.chain_id
    rounds = f"{report.height} of {contract_audit.terms.rounds} rounds"
    state = "has closed after" if contract_audit.closed else "is still open, after"
    is_local = _is_local_chain(contract_audit)
    local_chain_note = " That is a local chain, so its ether is play money." if is_local else ""
    address = contract_audit.domain.contract.hex()
    return f"Contract 0x{address} on chain {chain_id} {state} {rounds}.{local_chain_note}"


def _is_local_chain(money: ContractAudit) -> bool:
    from bladenet.chain.local_domain import LOCAL_CHAIN_ID

    return money.domain.chain_id == LOCAL_CHAIN_ID


def _format_owner(names: Mapping[Address, str], address: Address) -> str:
    return names.get(address) or f"0x{address.hex()}"


def _format_key(key: str) -> str:
    return key.replace("_", " ")
