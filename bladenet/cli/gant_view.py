"""Prints GANT scores and flags for the terminal."""

from collections.abc import Mapping
from typing import Any

from bladenet.cli.display import build_table, create_console, sanitize_text

HEADINGS = {
    "gant_earlier": "Paid by the GANT scores of an earlier run",
    "gant": "GANT scores of this run",
}


def show_scores(summary: Mapping[str, Any]) -> None:
    """Print the GANT scores in `summary`, of this run and of the earlier run that set its pay."""
    terminal = create_console()
    for key, heading in HEADINGS.items():
        if not (scores := summary.get(key)):
            continue
        images = sum(scores["test_images"].values())
        terminal.print(f"\n{heading}, on {images} images generated from {scores['samples']}")
        rows = (
            (
                member["name"],
                _format_flag(member),
                f"{member['score']:.3f}",
                f"{member['share']:.1%}",
            )
            for member in scores["members"]
        )
        terminal.print(build_table(("Peer", "Flagged", "Score", "Share"), rows, text_columns=2))
        if scarce := scores["scarce_classes"]:
            warning = (
                f"These scores are unsure: the test set has few or no images of {len(scarce)} "
                f"class(es), {', '.join(scarce)[:200]}. Try more rounds, samples or gant.steps."
            )
            terminal.print(sanitize_text(warning), style="yellow", soft_wrap=True)


def _format_flag(member: dict[str, Any]) -> str:
    return (member["flaw"] or "low score") if member["flagged"] else ""
