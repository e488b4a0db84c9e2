"""Prevents a command's output from overwriting a result, a model or the user's data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from bladenet.errors import BadInput

if TYPE_CHECKING:
    from bladenet.storage.output_guard import InputPath


def is_output_parameter(name: str) -> bool:
    """Whether the command parameter `name` is a path to write. All other paths are inputs."""
    return name in ("out", "petition", "practice") or name.endswith("_out")


def guard_commands(app: typer.Typer) -> None:
    """Make every command of `app`, including nested ones, protect its inputs from its outputs."""
    for command in app.registered_commands:
        assert command.callback
        command.callback = _guard_command(command.callback)
    for group in app.registered_groups:
        assert group.typer_instance
        guard_commands(group.typer_instance)


def _guard_command(callback: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(callback)
    def run_command(**arguments: Any) -> Any:
        from bladenet.storage.output_guard import protect_inputs

        with protect_inputs(_find_inputs(arguments)) as guard:
            for name, path in arguments.items():
                if is_output_parameter(name) and path:
                    (guard.check_directory if path.is_dir() else guard.check_file)(path)
            return callback(**arguments)

    return run_command


def _find_inputs(arguments: Mapping[str, Any]) -> Iterator[InputPath]:
    from bladenet.settings import read_raw_settings
    from bladenet.storage.output_guard import InputPath, find_data_inputs

    yield from find_data_inputs(arguments, Path())
    for name, value in arguments.items():
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, Path) and not is_output_parameter(name):
                yield InputPath(path)
    with suppress(BadInput):  # The command reports an invalid --config or --set itself.
        assignments = arguments.get("assignments") or ()
        yield from find_data_inputs(
            read_raw_settings(arguments.get("config"), {}, assignments), Path()
        )


def require_suffix(option: str, output_path: Path, *suffixes: str) -> None:
    """Raise `BadInput` unless `output_path`, the value of `option`, ends in one of `suffixes`."""
    if output_path.suffix.lower() not in suffixes:
        raise BadInput(f"{option} takes a name that ends in {suffixes[0]}, not {output_path}")


def require_outside_inputs(
    output_path: Path, inputs: Iterable[Path | None], description: str
) -> None:
    """Raise `BadInput` if `output_path` is inside one of `inputs`, which `description` names."""
    for path in filter(None, inputs):
        if output_path.resolve().is_relative_to(path.resolve()):
            raise BadInput(f"{output_path} is part of {description}, {path}; write somewhere else")
