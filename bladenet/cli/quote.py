"""The `bladenet quote` command."""

import json
from typing import Any

import typer

from bladenet.cli import options
from bladenet.cli.display import build_table, create_console, format_ether, sanitize_text

ETHER_DECIMALS = 5


def quote(
    context: typer.Context,
    config: options.Config = None,
    data: options.Data = None,
    test: options.Test = None,
    label: options.Label = None,
    ignore: options.Ignore = None,
    events: options.Events = None,
    mapping: options.Mapping = None,
    task: options.TaskName = None,
    peers: options.Peers = None,
    rounds: options.Rounds = None,
    seed: options.Seed = None,
    roles: options.Roles = None,
    incentive: options.Incentive = None,
    budget: options.Budget = None,
    assignments: options.Assignments = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the rates, and what each side can expect, before any money moves."""
    from bladenet.settings import parse_settings

    settings = parse_settings(options.collect_raw_settings(context))

    from bladenet.bootstrap import quote as quoting
    from bladenet.models.loading import load_task

    estimate = quoting.calculate_quote(settings, load_task(settings, [settings.task]))
    if as_json:
        print(json.dumps(estimate, indent=2))
    else:
        _show_quote(estimate)


def _show_quote(estimate: dict[str, Any]) -> None:
    """Print the contract parameters and the members' and buyers' amounts in `estimate`."""
    terminal, buyers = create_console(), estimate["buyers"]
    terminal.print(sanitize_text(f"Data: {estimate['source']}"), soft_wrap=True)
    if rates := ", ".join(f"{name} {rate:.4g}" for name, rate in estimate["rates"].items()):
        terminal.print(f"Equilibrium in game units: {rates}")
    headings = ("Peer", "Basis", "Stake", "Turns", "Pay a turn", "Utility", "Pay in all", "Fees")
    nonzero_parameters = {key: wei for key, wei in estimate["terms"].items() if int(wei)}
    for result_table in (
        build_table(
            (f"Posted terms ({estimate['incentive']})", "ETH"),
            _format_amount_rows(nonzero_parameters),
        ),
        build_table(headings, map(_format_member_row, estimate["members"]), text_columns=2),
        build_table(("Buyers", "ETH"), _format_amount_rows(buyers)),
    ):
        terminal.print()
        terminal.print(result_table)
    terminal.print("\nIn ETH, if every update is accepted. '-' depends on what the run measures.")
    if int(buyers["escrow_wei"]) < int(buyers["expected_claims_wei"] or buyers["most_claims_wei"]):
        terminal.print("The escrow may not cover all claims; FLI then shares out what there is.")


def _format_member_row(member: dict[str, Any]) -> tuple[str, ...]:
    return (
        member["name"],
        member["response"],
        _format_amount(member["stake_wei"]),
        f"{member['expected_updates']:g}",
        _format_amount(member["pay_per_update_wei"], member["most_pay_per_update_wei"]),
        _format_amount(member["utility_per_update_wei"]),
        _format_amount(member["expected_pay_wei"], member["most_pay_wei"]),
        _format_amount(member["expected_fees_wei"]),
    )


def _format_amount_rows(amounts: dict[str, str]) -> list[tuple[str, str]]:
    return [
        (k.removesuffix("_wei").replace("_", " "), _format_amount(v)) for k, v in amounts.items()
    ]


def _format_amount(wei: str | None, max_wei: str | None = None) -> str:
    if wei is not None:
        return format_ether(wei, ETHER_DECIMALS)
    return "-" if max_wei is None else f"up to {format_ether(max_wei, ETHER_DECIMALS)}"
