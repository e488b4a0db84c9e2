"""Prints the summary of a finished run."""

from collections.abc import Iterator
from pathlib import Path

from rich.table import Table

from bladenet.api.running import Summary
from bladenet.cli.display import build_table, create_console, format_ether, sanitize_text
from bladenet.cli.gant_view import show_scores
from bladenet.experiments.sweeps.results import SCORE_TITLES


def show_summary(summary: Summary, output_directory: Path) -> None:
    """Print the pay, test scores and update counts of `summary`, and name `output_directory`."""
    terminal = create_console()
    client_tables = [_build_client_table(summary)] if "parties" in summary else []
    for result_table in (_build_peer_table(summary), _build_test_table(summary), *client_tables):
        terminal.print()
        terminal.print(result_table)
    show_scores(summary)
    terminal.print()
    for line in _format_footer(summary, output_directory):
        terminal.print(sanitize_text(line), soft_wrap=True)


def _build_peer_table(summary: Summary) -> Table:
    rows = (
        (
            member["name"] + " (hostile)" * member["hostile"],
            member["updates"],
            member["aggregated"],
            format_ether(member["update_pay_wei"]),
            format_ether(member["fees_wei"]),
        )
        for member in summary["members"]
    )
    return build_table(("Peer", "Updates", "Aggregated", "Pay ETH", "Fees ETH"), rows)


def _build_test_table(summary: Summary) -> Table:
    return build_table(
        ("Test", ""),
        ((_format_score_title(key), _format_number(x)) for key, x in summary["test"].items()),
    )


def _build_client_table(summary: Summary) -> Table:
    """Tabulate what each client of a model-fair run earned, with the task's main score."""
    members, test = {member["name"]: member for member in summary["members"]}, summary["test"]
    score_keys = [key for key in (*SCORE_TITLES, *test) if isinstance(test.get(key), float)][:1]
    rows = (
        (
            client["name"],
            *(f"{members[client['name']][key]:.1%}" for key in ("share", "received")),
            *(_format_number(client["test"].get(key)) for key in score_keys),
        )
        for client in summary["parties"]
    )
    return build_table(
        (
            "Party",
            "Share",
            "Entries received",
            *(f"Test {_format_score_title(k)}" for k in score_keys),
        ),
        rows,
    )


def _format_footer(summary: Summary, output_directory: Path) -> Iterator[str]:
    updates = summary["updates"]
    yield f"Data: {summary['source']}"
    yield (
        f"{updates['honest_rejected']} of {updates['honest']} honest updates were rejected and "
        f"{updates['honest_pruned']} pruned; {summary['seconds']:.0f} s."
    )
    if hostile := updates["hostile"]:
        yield f"{updates['hostile_accepted']} of {hostile} hostile updates passed the vote."
    yield f"Model {summary['model_digest']}"
    yield f"The model and summary.json are in {output_directory}"
    if "parties" in summary:
        yield f"Each party's own model is in {output_directory / 'parties'}"
    yield f"`bladenet report {output_directory}` makes a page of it."


def _format_score_title(score: str) -> str:
    return (SCORE_TITLES | {"f1": "F1"}).get(score, score.replace("_", " "))


def _format_number(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.3f}" if isinstance(value, float) else str(value)
