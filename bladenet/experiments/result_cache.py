"""On-disk cache of finished runs, keyed by a digest of all their inputs."""

import hashlib
import json
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

from bladenet.errors import BadInput
from bladenet.plugins import is_user_file
from bladenet.storage.files import lock_directory, read_versioned_json

FORMAT_VERSION = 1
CELLS_DIRECTORY = "cells"
RESULTS_FILE = "results.json"

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


@contextmanager
def lock_sweep_directory(path: Path) -> Iterator[None]:
    """Create and lock `path`, which must be new, empty or the output of an earlier sweep."""
    try:
        if path.exists() and not (path / CELLS_DIRECTORY).is_dir() and any(path.iterdir()):
            raise BadInput(f"{path} is not empty and holds no sweep; choose another --out")
        if (path / RESULTS_FILE).exists():
            read_versioned_json(path / RESULTS_FILE, FORMAT_VERSION)
        (path / CELLS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot use {path} as a directory: {error.strerror}") from error
    with lock_directory(path):
        yield


def calculate_cache_key(*inputs: object) -> str:
    """Return a digest of `inputs`, bladenet's source, and the torch and numpy versions."""
    text = json.dumps([FORMAT_VERSION, _get_code_fingerprint(), *inputs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def hash_plugin_code(plugins: Collection[str]) -> str:
    """Return a digest of the packages of the loaded `plugins`, and of other loaded user code."""
    packages = {name.partition(":")[0].partition(".")[0] for name in plugins}
    files = set()
    for name, module in list(sys.modules.items()):
        # Not `getattr`, which would make a lazy module import things.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and (name.partition(".")[0] in packages or is_user_file(file)):
            files.add(Path(file))
    return _hash_files(file for file in files if file.is_file())


@cache
def _get_code_fingerprint() -> list[str]:
    return [_hash_files(_PACKAGE_DIRECTORY.rglob("*.py")), version("torch"), version("numpy")]


def _hash_files(files: Iterable[Path]) -> str:
    parts = (hashlib.sha256(file.read_bytes()).digest() for file in sorted(files))
    return hashlib.sha256(b"".join(parts)).hexdigest()
