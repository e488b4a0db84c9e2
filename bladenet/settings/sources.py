"""Collects raw, unvalidated settings from a TOML file, command options and --set."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bladenet.errors import BadInput
from bladenet.settings.model import PATH_KEYS


def read_raw_settings(
    config: Path | None, options: Mapping[str, Any], assignments: Sequence[str]
) -> dict[str, Any]:
    """Merge the `config` file, `options` and `assignments`, in rising precedence.

    Paths in the result are absolute.
    """
    raw_settings = read_config(config) if config else {}
    raw_settings |= {key: value for key, value in options.items() if value not in (None, [], ())}
    for assignment in assignments:
        set_setting(raw_settings, *_parse_assignment(assignment))
    return _resolve_paths(raw_settings, Path())


def read_config(path: Path) -> dict[str, Any]:
    """Read the TOML file at `path`, resolving relative paths against its directory."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadInput(f"cannot read the configuration {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"cannot read the configuration {path}: {error}") from error
    return _resolve_paths(values, path.parent)


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated by `overrides`. Tables are merged key by key."""
    merged = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = base[key] | value if both_tables else value
    return merged


def set_setting(raw_settings: dict[str, Any], key: str, value: object) -> None:
    """Set `key` in `raw_settings`. A dotted key updates one entry of a table and keeps the rest."""
    table, dot, table_key = key.partition(".")
    raw_settings |= (
        merge_settings(raw_settings, {table: {table_key: value}}) if dot else {key: value}
    )


def expand_home(path: str | Path) -> Path:
    """Expand `~` in `path`. `Path.expanduser` raises on a name such as Excel's `~$book.xlsx`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _parse_assignment(assignment: str) -> tuple[str, object]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise BadInput(f"--set takes key=value, not '{assignment}'")
    try:
        return key, tomllib.loads(f"value = {text}")["value"] if text.startswith("[") else text
    except (ValueError, RecursionError) as error:
        raise BadInput(f"--set {key}: '{text[:80]}' is not a TOML list") from error


def _resolve_paths(raw_settings: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    for key in (*PATH_KEYS, "gant.scores_from"):
        table, _, name = key.rpartition(".")
        container = raw_settings.get(table) if table else raw_settings
        if isinstance(container, dict) and isinstance(path := container.get(name), str | Path):
            if "\0" in str(path):
                raise BadInput(f"the path in '{key}' holds a null character")
            # Path.resolve would raise on a loop of links.
            set_setting(
                raw_settings, key, Path(os.path.realpath(base_directory / expand_home(path)))
            )
    return raw_settings
