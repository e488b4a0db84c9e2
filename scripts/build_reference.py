"""Writes docs/reference.md from the commands' help and the docstrings of the settings."""

import ast
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from typer.main import get_command

from bladenet.cli.main import app
from bladenet.experiments.attacks import ATTACKS
from bladenet.experiments.papers.registry import EXPERIMENTS
from bladenet.node.config import NodeConfig
from bladenet.settings import Settings
from bladenet.settings.fields import SettingsTable
from bladenet.strategies import STRATEGIES
from bladenet.tasks import CUSTOM_TASK, TASKS

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "reference.md"

# Keyed by the first setting of each.
SECTIONS = {
    "task": (
        "Data",
        "[Your data](data.md) describes the files. The settings from `data` to `weak_labels` are "
        "each owner's own, and a federation shares the others.",
    ),
    "head": (
        "Training",
        "[Architecture](architecture.md#the-sensor-model) describes the sensor model.",
    ),
    "peers": ("Rounds and the vote", "[Architecture](architecture.md#a-round) describes a round."),
    "chain": ("Money", "Amounts are in ether. [Rewards and audits](rewards.md) explains them."),
    "attack": ("Experiments", "[Robustness](robustness.md) describes attacks and defences."),
    "processes": (
        "This machine",
        "`run --resume` takes every other setting from the run's directory. Only these may differ, "
        "and a path may point to a new place if its content is the same.",
    ),
}
VARIABLES = {
    "BLADENET_PASSWORD": "A keystore's password. Without it or the next, the command asks.",
    "BLADENET_PASSWORD_FILE": "A file that holds the password.",
    "BLADENET_MAX_GWEI": "The highest price of gas at which a transaction is sent. Default: 500.",
    "BLADENET_BACKBONE": "A copy of the object detector's pretrained weights, for an offline host.",
    "BLADENET_FEATURES": "A directory that caches the object detector's features between runs.",
    "RAY_ADDRESS": "The `HOST:PORT` of the Ray cluster that `--engine ray` joins.",
}

INTRODUCTION = """\
<!-- Written by scripts/build_reference.py. Edit the help or the docstrings, and rerun it. -->

# Reference

This page lists the [commands](#commands), the [settings](#settings), the keys of
[`node.toml`](#nodetoml) and the [environment variables](#environment-variables).

## Commands

Every command takes `--help`. It exits with 0 on success, 1 after a failed run or an audit's
finding, and 2 on bad input."""

SETTINGS_INTRODUCTION = """\
## Settings

Settings come from a TOML file given with `--config`, then from the options of the same name, and
last from `--set key=value`. Each overrides the one before. Paths in a file start from that file's
directory. A run records all its settings in `run.json`.

```toml title="settings.toml"
data = "exports"
events = "icing.csv"
incentive = "crowd"
budget = 2.5

[crowd]
seconds = [2, 2, 3]

[[deposits]]
buyer = "insurer"
ether = 1
after_round = 2
```

```sh
bladenet quote --config settings.toml --set crowd.seconds=2,2,4 --set stake=0.5
```"""


def build_reference() -> str:
    """Return the Markdown text of docs/reference.md."""
    commands_by_name = dict(iter_commands(get_command(app)))
    parts = [
        INTRODUCTION,
        _render_table(
            ("Command", "Purpose"),
            (_format_contents_row(*entry) for entry in commands_by_name.items()),
        ),
        *(part for entry in commands_by_name.items() for part in _render_command(*entry)),
        SETTINGS_INTRODUCTION,
        *_render_settings(),
        *_render_task_defaults(),
        *_render_names(),
        "## `node.toml`",
        "`bladenet node init` writes this file in the [node's](hosts.md) directory.",
        _render_keys(NodeConfig, NodeConfig.model_fields),
        "## Environment variables",
        _render_table(("Variable", "Meaning"), ((f"`{k}`", v) for k, v in VARIABLES.items())),
    ]
    return "\n\n".join(parts) + "\n"


def iter_commands(command: Any, *words: str) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of `command` with the words that invoke it, as in "data check"."""
    if not hasattr(command, "commands"):
        yield " ".join(words), command
        return
    for name, inner in command.commands.items():
        yield from iter_commands(inner, *words, name)


def read_field_docstrings(table: type[SettingsTable]) -> dict[str, str]:
    """Return the docstring of each field of `table`. pydantic would parse them at every start."""
    (definition,) = ast.parse(inspect.getsource(table)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _format_contents_row(name: str, command: Any) -> tuple[str, str]:
    purpose = " ".join(command.help.partition("\n\n")[0].split())
    return f"[`{name}`](#bladenet-{name.replace(' ', '-')})", _to_markdown(purpose)


def _render_command(name: str, command: Any) -> Iterator[str]:
    usage_arguments = [
        _format_parameter(parameter) if parameter.required else f"[{_format_parameter(parameter)}]"
        for parameter in command.params
        if parameter.required or parameter.param_type_name == "argument"
    ]
    yield f"### `bladenet {name}`"
    yield f"```text\n{' '.join(['bladenet', name, *usage_arguments])}\n```"
    yield _to_markdown(" ".join(filter(None, [command.help, command.epilog])))
    rows = (
        (f"`{_format_parameter(parameter)}`", _to_markdown(parameter.help or ""))
        for parameter in command.params
    )
    yield _render_table(("Argument or option", "Meaning"), rows)


def _format_parameter(parameter: Any) -> str:
    value = str(parameter.metavar or parameter.name.upper()).strip("[]")
    if parameter.param_type_name == "argument":
        return value
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {value}"


def _to_markdown(help_text: str) -> str:
    """Marks options, variables and patterns as code, where the help has not."""
    code = r"`[^`]*`|(--[a-z][a-z-]*(?: [A-Z]{3,})?|\$[A-Z_]+|\*[\w.]*\w)"
    return re.sub(code, lambda match: f"`{match[0]}`" if match[1] else match[0], help_text)


def _render_settings() -> Iterator[str]:
    sections: dict[str, list[str]] = {}
    tables: dict[str, type[SettingsTable]] = {}
    for key, value in Settings():
        if key in SECTIONS:
            keys = sections[key] = []
        if isinstance(value, SettingsTable):
            tables[key] = type(value)
        else:
            keys.append(key)
    for first, keys in sections.items():
        title, introduction = SECTIONS[first]
        yield from (f"### {title}", introduction, _render_keys(Settings, keys))
    for key, table in tables.items():
        yield f"### `{key}`"
        yield inspect.getdoc(table) or ""
        yield _render_keys(table, table.model_fields, f"{key}.")


def _render_keys(table: type[SettingsTable], keys: Iterable[str], prefix: str = "") -> str:
    described, rows = read_field_docstrings(table), []
    for key in keys:
        field = table.model_fields[key]
        choices = _get_choices(field.annotation)
        choices_text = f" One of {_format_names(choices)}." if len(choices) > 1 else ""
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        rows.append(
            (f"`{prefix}{key}`", _format_value(default), described.get(key, "") + choices_text)
        )
    return _render_table(("Setting", "Default", "Meaning"), rows)


def _get_choices(annotation: object) -> list[object]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _get_choices(inner)]


def _render_task_defaults() -> Iterator[str]:
    tasks = {f"`{name}`": spec.defaults for name, spec in TASKS.items() if spec.defaults}
    tasks["Your own task"] = CUSTOM_TASK.defaults
    keys = (
        key
        for key in Settings.model_fields
        if any(key in task_defaults for task_defaults in tasks.values())
    )
    rows = (
        (f"`{key}`", *(_format_value(task_defaults.get(key)) for task_defaults in tasks.values()))
        for key in keys
    )
    yield "### Defaults by task"
    yield "The defaults above are those of `icing` and `series`. Other tasks change these."
    yield _render_table(("Setting", *tasks), rows)


def _render_names() -> Iterator[str]:
    yield "### Names of attacks, defences and experiments"
    rows = (
        ("`--attack`", _format_names(ATTACKS)),
        ("`--defence`", _format_names(STRATEGIES)),
        ("`bladenet reproduce`", _format_names(EXPERIMENTS)),
    )
    yield _render_table(("For", "Names"), rows)


def _format_value(value: object) -> str:
    if value in (None, (), {}):
        return ""
    return f"`{json.dumps(value) if isinstance(value, bool | tuple) else value}`"


def _format_names(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _render_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_reference(), encoding="utf-8")
