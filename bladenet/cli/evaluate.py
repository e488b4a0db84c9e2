"""The `bladenet evaluate` command."""

import json
import sys
from typing import Any

from bladenet.cli import options

METHOD_TITLES = {
    "federated": "Federated",
    "alone": "Alone",
    "task19": "Task 19 rule",
    "pooled_boosting": "Pooled boosting",
}


def evaluate(
    run: options.Run,
    processes: options.Processes = None,
    assignments: options.PathAssignments = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare a sensor model with training alone, the Task 19 rule and pooled boosting."""
    from bladenet.cli.model_task import require_sensor_model
    from bladenet.settings import read_raw_settings
    from bladenet.storage.run_directory import RunDirectory

    run_directory = RunDirectory(run)
    raw_settings = read_raw_settings(None, {"processes": processes}, assignments or ())
    run_directory.read_settings(raw_settings)  # Reports bad input before torch is imported.
    require_sensor_model(run, "evaluate is for sensor tasks")

    from bladenet.evaluation import comparison

    evaluation = comparison.evaluate_run(
        run_directory, raw_settings, lambda step: print(step, file=sys.stderr)
    )
    if as_json:
        print(json.dumps(evaluation, indent=2))
    else:
        _show_evaluation(evaluation)


def _show_evaluation(evaluation: dict[str, Any]) -> None:
    from bladenet.cli.display import build_table, create_console, sanitize_text

    overall = evaluation["overall"]
    methods = [name for name in METHOD_TITLES if name in overall]
    turbines = (
        (
            turbine["name"] + " (never trained)" * (not turbine["trained"]),
            *(_format_number(turbine.get(name, {}).get("mcc"), 3) for name in methods),
            *_format_event_cells(turbine["federated"]),
        )
        for turbine in evaluation["turbines"]
    )
    totals = (
        (
            METHOD_TITLES[name],
            *(_format_number(overall[name][key], 3) for key in ("mcc", "f1", "alarm_mcc")),
            *_format_event_cells(overall[name]),
        )
        for name in methods
    )
    events = ("Events caught", "Median delay, min", "False alarms a month")
    terminal = create_console()
    for result_table in (
        build_table(("MCC", *(METHOD_TITLES[name] for name in methods), *events), turbines),
        build_table(("All test rows", "MCC", "F1", "MCC of alarms", *events), totals),
    ):
        terminal.print()
        terminal.print(result_table)
    terminal.print()
    terminal.print(sanitize_text(f"Data: {evaluation['source']}"), soft_wrap=True)
    terminal.print("The first table's events and alarms are the federated model's.")
    for name, wins in evaluation["federated_beats"].items():
        terminal.print(f"Federated beats '{METHOD_TITLES[name]}' on {wins['on']} of {wins['of']}.")


def _format_event_cells(scores: dict[str, Any]) -> tuple[str, str, str]:
    return (
        f"{scores['events_caught']} of {scores['events']}",
        _format_number(scores["median_delay_minutes"], 0),
        _format_number(scores["false_alarms_per_month"], 2),
    )


def _format_number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
