"""Terminal tables, amounts and progress. Names come from users' files, so markup is disabled."""

import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from decimal import Decimal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

PIPED_WIDTH = 240  # So that a log keeps each row on one line.
BAR_WIDTH = 30


def create_console() -> Console:
    """Return a console without markup, `PIPED_WIDTH` wide if it is not a terminal."""
    terminal = Console(markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = PIPED_WIDTH
    return terminal


def sanitize_text(text: str) -> str:
    """Replace control characters in `text`, which a terminal would interpret, with `?`."""
    return "".join(char if char.isprintable() else "?" for char in text)


def format_ether(wei: int | str, decimals: int = 6) -> str:
    """Format `wei` as ether with `decimals` decimal places."""
    return f"{Decimal(wei).scaleb(-18):.{decimals}f}"


def build_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> Table:
    """Build a table of `rows`, with the first `text_columns` left-aligned and the rest right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column_index, heading in enumerate(headings):
        result.add_column(
            heading, justify="left" if column_index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        result.add_row(*(Text(sanitize_text(str(cell))) for cell in row))
    return result


class SweepProgress:
    """A callback that prints the `finished` and `total` run counts and the remaining time."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._start: tuple[float, int] | None = None

    def __call__(self, finished: int, total: int) -> None:
        now = time.monotonic()
        self._start = start_time, cached_count = self._start or (now, finished)
        line = f"{finished}/{total} runs"
        if finished > cached_count:
            remaining_seconds = (now - start_time) / (finished - cached_count) * (total - finished)
            line += f", {timedelta(seconds=round(remaining_seconds))} left"
        elif cached_count:
            line += ", kept from before"
        if self._console.is_terminal:
            bar = ("█" * (BAR_WIDTH * finished // total)).ljust(BAR_WIDTH, "░")
            print(f"\r{bar} {line}\x1b[K", end="\n" * (finished == total), flush=True)
        else:
            print(line, flush=True)
