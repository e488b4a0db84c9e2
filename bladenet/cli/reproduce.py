"""`bladenet reproduce`: runs one of the papers' experiments."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from bladenet.cli import display, options
from bladenet.errors import BadInput
from bladenet.experiments.papers.registry import (
    EXPERIMENTS,
    ChainChoice,
    ExperimentOptions,
    find_experiment,
)

if TYPE_CHECKING:
    from bladenet.experiments.papers import results


def reproduce(
    context: typer.Context,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="The experiment. Leave it out to list them."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new or empty directory for the tables and plots."),
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="The first seed; it fixes every draw.")
    ] = ExperimentOptions.seed,
    chain: Annotated[
        ChainChoice,
        typer.Option(
            metavar="ganache|none", help="Where experiments that pay settle; none is in memory."
        ),
    ] = ExperimentOptions.chain,
    seeds: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=1000, help="The runs per case, in experiments that train."
        ),
    ] = ExperimentOptions.seed_count,
    full: Annotated[
        bool, typer.Option("--full", help="Run an experiment on images at the paper's size.")
    ] = False,
    reuse: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="An earlier --out, whose finished runs need not be repeated."
        ),
    ] = None,
    config: options.Config = None,
    data: options.Data = None,
    assignments: options.Assignments = None,
) -> None:
    """Rerun a paper's experiment, and test each of its claims."""
    console = display.create_console()
    if name is None:
        listing = Table(Column(no_wrap=True), Column(), box=None, show_header=False)
        for experiment_name, experiment in EXPERIMENTS.items():
            listing.add_row(experiment_name, experiment.summary)
        console.print(listing)
        return
    experiment = find_experiment(name)
    if out is None:
        raise BadInput("give --out, a new or empty directory for the results")
    settings = options.collect_raw_settings(context, excluded_options=("seed", "chain"))
    if settings and not experiment.trains:
        raise BadInput(f"the {name} experiment trains no model, so it takes no data or settings")
    if full and not experiment.scaled_down:
        raise BadInput(f"the {name} experiment has one size, so it takes no --full")
    if reuse and not (experiment.trains and (reuse / "cells").is_dir()):
        raise BadInput(f"{reuse} holds no runs that the {name} experiment could reuse")
    _prepare_output_directory(out, resumable=experiment.trains)

    from bladenet.experiments.papers.results import write_result

    progress = display.SweepProgress(console)
    result = experiment.run(
        ExperimentOptions(seed, chain, seeds, reuse or out, settings, progress, full)
    )
    console.print(experiment.summary, style="bold")
    _show_result(console, result)
    write_result(result, {"experiment": name, "seed": seed, "full": full}, out)
    console.print(f"\nTables, plots and result.json are in {out}", soft_wrap=True)


def _prepare_output_directory(output_directory: Path, resumable: bool) -> None:
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        entry_names = {entry.name for entry in output_directory.iterdir()}
        if entry_names and not (resumable and entry_names <= {"cells", ".lock"}):
            raise BadInput(f"{output_directory} is not empty; give --out a new or empty directory")
    except OSError as error:
        raise BadInput(f"cannot use {output_directory} as a directory: {error.strerror}") from error


def _show_result(console: Console, result: results.ExperimentResult) -> None:
    console.print(_build_bullet_list(result.setup))
    for table in result.tables.values():
        rows = ([_format_cell(cell, table.decimals) for cell in row] for row in table.rows)
        text_column_count = sum(
            1 for _ in takewhile(lambda cell: isinstance(cell, str), table.rows[0])
        )
        console.print(f"\n{table.title}", style="bold")
        console.print(display.build_table(table.columns, rows, text_column_count))

    claims = [(c.claim, c.published, c.ours, "yes" if c.held else "NO") for c in result.checks]
    checks = display.build_table(("claim", "published", "ours", "held"), claims, text_columns=4)
    checks.leading = 1  # Claims run over several lines.
    console.print("\nClaims", style="bold")
    console.print(checks)
    console.print("\nDifferences from the paper", style="bold")
    console.print(_build_bullet_list(result.differences))


def _build_bullet_list(lines: Sequence[str]) -> Table:
    bullets = Table.grid(padding=(0, 1))
    for line in lines:
        bullets.add_row("-", line)
    return bullets


def _format_cell(cell: results.TableCell, decimals: int) -> str:
    return f"{cell:z.{decimals}f}" if isinstance(cell, float) else str(cell)
