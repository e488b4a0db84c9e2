"""Rejects an output path that would overwrite an input.

`protect_inputs` declares a command's inputs, and `open_user_output` calls `require_safe_output` for
every file that it writes. A result directory (of a run, node, model, federation or sweep) stands
for its files and for the data that its settings name. Files are compared by device and inode, which
covers relative paths, symbolic links and hard links.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from bladenet.errors import BadInput
from bladenet.settings import PATH_KEYS, expand_home
from bladenet.settings.sources import read_config

# A directory that has all the entries of one tuple is a result directory.
_RESULT_MARKERS = (
    ("run.json",),
    ("node.toml",),
    ("federation.json",),
    ("card.json", "model.safetensors"),
    ("results.json", "cells"),
    ("result.json", "cells"),
)
_HEADER_BYTES = 2048
# The first bytes of bladenet's outputs, which may be overwritten in an input directory.
_OUTPUT_HEADER = re.compile(
    rb"(turbine,)?time,probability(,(alarm|state|reason|turbine))+\r?\n"  # Predictions.
    rb"|file,class,(probability,\"?p_|confidence,x0,)"  # Predictions for images.
    rb"|<!doctype html>.*content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:;"
    rb"|\x08.\x12\x07pytorch"  # ONNX.
    rb"|\{\s*\"format\": \d+,\s*\"contract\": \"\w+\",\s*\"motion\":",  # A multisig proposal.
    re.DOTALL,
)
_ALARM_EVENTS_HEADER = re.compile(rb"turbine,start,end,(hours,)?peak_probability,")
_DRAWING_SUFFIX = ".boxes.jpg"

type FileId = tuple[int, int]


@dataclass(frozen=True)
class InputPath:
    """A file or directory that must not change. `description` names it in an error."""

    path: Path
    description: str = "the input"
    is_event_list: bool = False


class OutputGuard:
    """Checks output paths against `inputs`. It lists each input directory at most once."""

    def __init__(self, inputs: Iterable[InputPath]) -> None:
        self._inputs = list(inputs)
        self._result_inputs: dict[Path, list[InputPath]] = {}
        self._file_ids: dict[Path, set[FileId]] = {}

    def check_file(self, output_path: Path) -> None:
        """Raise `BadInput` if writing `output_path` would replace an input or a stored file."""
        owners = [*(item.path for item in self._inputs), output_path.parent, output_path.resolve()]
        directories = dict.fromkeys(
            result_directory for path in owners for result_directory in _find_results(path)
        )
        inputs = list(self._inputs)
        for directory in directories:
            if directory not in self._result_inputs:
                self._result_inputs[directory] = [*_read_data_inputs(directory)]
            inputs += [*self._result_inputs[directory], InputPath(directory)]
        self._require_distinct(output_path, inputs)

    def check_directory(self, output_directory: Path) -> None:
        """Raise `BadInput` if a file that a command may write in `output_directory` is an input.

        Commands take only a new or empty directory, or one of their own that they continue.
        """
        inputs = [
            item
            for item in self._inputs
            if not (_is_result(item.path) and item.path.resolve() == output_directory.resolve())
        ]
        for path in output_directory.glob("*"):
            if path.is_file() and path.suffix != ".toml":  # No command continues a TOML file.
                self._require_distinct(path, inputs)

    def _require_distinct(self, output_path: Path, inputs: Iterable[InputPath]) -> None:
        output_id = _get_file_id(output_path) if output_path.is_file() else None
        for item in inputs:
            if item.path.is_dir():
                if output_id is None or _is_earlier_output(output_path, item):
                    continue
                if item.path not in self._file_ids:
                    self._file_ids[item.path] = _list_file_ids(item.path)
                is_input = output_id in self._file_ids[item.path]
            else:
                is_input = output_path.resolve() == item.path.resolve() or (
                    output_id is not None and output_id == _get_file_id(item.path)
                )
            if is_input:
                raise BadInput(
                    f"{output_path} is part of {item.description}, {item.path}; write elsewhere"
                )


_active_guard = ContextVar[OutputGuard | None]("output_guard", default=None)


@contextmanager
def protect_inputs(inputs: Iterable[InputPath]) -> Iterator[OutputGuard]:
    """Within the block, `require_safe_output` also protects `inputs`."""
    guard = OutputGuard(inputs)
    with _active_guard.set(guard):
        yield guard


def require_safe_output(output_path: Path) -> None:
    """Raise `BadInput` if `output_path` is a declared input, or belongs to a result directory."""
    (_active_guard.get() or OutputGuard(())).check_file(output_path)


def find_data_inputs(
    settings: Mapping[str, Any], base_directory: Path, description: str = "the input"
) -> Iterator[InputPath]:
    """Yield the paths that the unvalidated `settings` name, relative to `base_directory`."""
    for key in PATH_KEYS:
        if isinstance(value := settings.get(key), str | Path):
            path = base_directory / expand_home(value)
            yield InputPath(path, description, is_event_list=key == "events")
            if key == "mapping":
                with suppress(BadInput):
                    mapped = {"events": read_config(path).get("events")}
                    yield from find_data_inputs(mapped, Path(), description)


def _read_data_inputs(directory: Path) -> Iterator[InputPath]:
    """A manifest that cannot be read names nothing; the command that needs it reports that."""
    for name, decode, table, description in (
        ("run.json", msgspec.json.decode, "settings", "the run's data"),
        ("node.toml", _decode_toml, "reading", "the node's data"),
    ):
        with suppress(OSError, ValueError, msgspec.DecodeError, KeyError, TypeError):
            settings = {**decode((directory / name).read_bytes())[table]}
            yield from find_data_inputs(settings, directory, description)


def _decode_toml(content: bytes) -> Any:
    return msgspec.toml.decode(content.decode("utf-8-sig"))


def _find_results(path: Path) -> Iterator[Path]:
    """Yield the result directories at or above `path`."""
    resolved = path.resolve()
    return filter(_is_result, (resolved, *resolved.parents))


def _is_result(directory: Path) -> bool:
    return any(all((directory / name).exists() for name in names) for names in _RESULT_MARKERS)


def _is_earlier_output(path: Path, parent: InputPath) -> bool:
    if path.resolve().name.endswith(_DRAWING_SUFFIX):
        return True
    with suppress(OSError), path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
        if _ALARM_EVENTS_HEADER.match(header):  # An owner may review these and train on them.
            return not parent.is_event_list
        return bool(_OUTPUT_HEADER.match(header))
    return False


def _list_file_ids(root: Path) -> set[FileId]:
    """Follows symbolic links. Result directories inside a data directory are not data."""
    file_ids, visited = set[FileId | None](), set[FileId | None]()
    for directory, subdirectories, names in root.walk(follow_symlinks=True):
        directory_id = _get_file_id(directory)
        if directory_id in visited or (visited and not _is_result(root) and _is_result(directory)):
            subdirectories.clear()
        else:
            visited.add(directory_id)
            file_ids.update(_get_file_id(directory / name) for name in names)
    return set(filter(None, file_ids))


def _get_file_id(path: Path) -> FileId | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
