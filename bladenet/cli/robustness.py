"""The `bladenet robustness` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from bladenet.cli import options
from bladenet.cli.display import SweepProgress, build_table, create_console, sanitize_text
from bladenet.errors import BadInput
from bladenet.tasks import DEFAULT_TASK, get_task_spec

AXES = ("attack", "attackers", "defence", "threshold", "imbalance", "consensus", "seed")


class MultiValueCommand(TyperCommand):
    """Reads `--attack a b` as `--attack a --attack b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Repeat an axis flag before each of its further values in `args`, then parse them."""
        expanded_args: list[str] = []
        flags = [f"--{axis}" for axis in AXES]
        for argument in args:
            if (
                not argument.startswith("--")
                and len(expanded_args) > 1
                and expanded_args[-2] in flags
            ):
                expanded_args.append(expanded_args[-2])
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)


def _build_axis_option(metavar: str, help_text: str) -> Any:
    return Option(metavar=f"{metavar} ...", help=help_text)


_Values = list[str] | None
_Attacks = Annotated[
    _Values,
    _build_axis_option(
        "NAME",
        "The attacks to try: built-in ones, module:object, or all. "
        "Default: noise label-flip edge free-rider.",
    ),
]
_AttackerFractions = Annotated[
    _Values, _build_axis_option("SHARE", "The shares of hostile peers. Default: 0 0.4 0.8.")
]
_Defences = Annotated[
    _Values,
    _build_axis_option(
        "NAME",
        "The defences to try: built-in ones, module:object, or all. "
        "Default: default published none median.",
    ),
]
_Thresholds = Annotated[
    _Values,
    _build_axis_option("POINTS", "The vote thresholds to try. Default: each defence's own."),
]
_Imbalances = Annotated[
    _Values,
    _build_axis_option(
        "RATIO", "The numbers of normal rows per iced row. Default: as in the data."
    ),
]
_Consensus = Annotated[
    _Values, _build_axis_option("pos|pow", "The ways to pick who seals. Default: pos.")
]
_Seeds = Annotated[
    _Values, _build_axis_option("N", "The seeds to run each case with. Default: 0 1 2.")
]


def robustness(
    context: typer.Context,
    out: Annotated[Path, Option(metavar="DIR", help="A new directory, or a sweep to go on with.")],
    attack: _Attacks = None,
    attackers: _AttackerFractions = None,
    defence: _Defences = None,
    threshold: _Thresholds = None,
    imbalance: _Imbalances = None,
    consensus: _Consensus = None,
    seed: _Seeds = None,
    seeds: Annotated[
        int | None, Option(metavar="N", min=1, max=1000, help="Use the first N seeds, from 0.")
    ] = None,
    sweep: Annotated[
        list[str] | None, Option(metavar="KEY=A,B", help="Any other setting, and values to try.")
    ] = None,
    config: options.Config = None,
    data: options.Data = None,
    test: options.Test = None,
    label: options.Label = None,
    ignore: options.Ignore = None,
    task: options.TaskName = None,
    peers: options.Peers = None,
    rounds: options.Rounds = None,
    roles: options.Roles = None,
    processes: options.Processes = None,
    engine: options.Engine = None,
    device: options.Device = None,
    assignments: options.Assignments = None,
) -> None:
    """Run a grid of attacks against defences, and write tables and plots."""
    from bladenet.experiments.sweeps import grid as grids

    fixed_settings = options.collect_raw_settings(context, excluded_options=AXES)
    axes = _resolve_axes(context.params, fixed_settings, sweep or (), seeds)
    if "data" not in fixed_settings and _is_sensor_task(fixed_settings):
        fixed_settings = grids.SMALL_SIMULATION | fixed_settings
    grid = grids.build_grid(fixed_settings, axes, ceilings=True)

    from bladenet.experiments.sweeps.results import aggregate_over_seeds, build_run_rows
    from bladenet.experiments.sweeps.runner import run_grid

    summaries = run_grid(grid, out, SweepProgress(create_console()))
    runs, source = build_run_rows(grid, summaries), next(iter(summaries.values()))["source"]
    cells = aggregate_over_seeds(grid, runs)

    from bladenet.experiments.sweeps.report import write_sweep_report  # Imports matplotlib.

    write_sweep_report(out, grid, source, runs, cells)
    _show_results([axis for axis in grid.axes if axis != "seed"], cells, source, out)


def _is_sensor_task(fixed_settings: dict[str, Any]) -> bool:
    return get_task_spec(fixed_settings.get("task", DEFAULT_TASK)).has_sensor_data


def _resolve_axes(
    parameters: dict[str, Any],
    fixed_settings: dict[str, Any],
    sweeps: Sequence[str],
    seed_count: int | None,
) -> dict[str, Sequence[object]]:
    """Return the sweep axes. Options and `fixed_settings` override the default axes."""
    from bladenet.experiments.attacks import ATTACKS, CEILING_ATTACK
    from bladenet.experiments.sweeps.grid import DEFAULT_AXES
    from bladenet.strategies import STRATEGIES

    axes = {key: values for key, values in DEFAULT_AXES.items() if key not in fixed_settings}
    if seed_count and parameters["seed"]:
        raise BadInput("--seed and --seeds both choose the seeds; give one of them")
    if seed_count:
        axes["seed"] = range(seed_count)
    excluded_attacks = (
        (CEILING_ATTACK,) if _is_sensor_task(fixed_settings) else (CEILING_ATTACK, "backdoor")
    )
    all_values = {
        "attack": [name for name in ATTACKS if name not in excluded_attacks],
        "defence": list(STRATEGIES),
    }
    option_axes = [f"{key}={','.join(parameters[key])}" for key in AXES if parameters[key]]
    for axis in (*option_axes, *sweeps):
        key, _, text = (part.strip() for part in axis.partition("="))
        if not text:
            raise BadInput(f"--sweep takes key=a,b, not '{axis}'")
        values = [value.strip() for value in text.split(",")]
        axes[key] = all_values[key] if values == ["all"] and key in all_values else values
    return axes


def _show_results(
    axes: list[str], cells: list[dict[str, Any]], source: str, output_directory: Path
) -> None:
    from bladenet.experiments.sweeps.results import SCORE_TITLES, select_score_key

    score = select_score_key(cells[0])
    metric_columns = {
        SCORE_TITLES[score]: score,
        "Lowest": f"{score}_lowest",
        "Below ceiling": "below_ceiling",
        "Honest rejected": "honest_rejected_share",
        "Hostile aggregated": "hostile_aggregated_share",
        "Pay ratio": "pay_ratio",
        "Backdoor": "backdoor_success",
    }
    metric_columns = {
        k: key for k, key in metric_columns.items() if any(row[key] is not None for row in cells)
    }
    rows = (
        [
            *("-" if row[axis] is None else row[axis] for axis in axes),
            *("" if row[key] is None else f"{row[key]:z.3f}" for key in metric_columns.values()),
        ]
        for row in cells
    )
    terminal = create_console()
    terminal.print(build_table([*axes, *metric_columns], rows, text_columns=len(axes)))
    terminal.print()
    terminal.print(sanitize_text(f"Data: {source}"), soft_wrap=True)
    terminal.print(sanitize_text(f"Tables and plots are in {output_directory}"), soft_wrap=True)
