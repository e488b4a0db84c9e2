"""Atomic file writes, and readers for bytes, versioned JSON and tensors."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from filelock import FileLock, Timeout

from bladenet.errors import BadInput, BladenetError, UnsupportedFormatVersionError
from bladenet.primitives.protocol_errors import MalformedMessage
from bladenet.primitives.tensors import Tensors
from bladenet.storage.output_guard import require_safe_output

LOCK_FILE = ".lock"


class StorageWriteError(BladenetError):
    """Writing `path` failed for `cause`. Its previous content is intact."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"cannot write {path}: {cause}. What was stored before is intact")


@contextmanager
def open_atomic(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` if the context exits normally."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        temporary_path.unlink(missing_ok=True)  # An old one would keep its mode.
        with os.fdopen(
            os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb"
        ) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
        sync_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    """Call fsync on the file or directory `path`, so that it survives a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replace `path` with `content`, with the permissions `mode`."""
    try:
        with open_atomic(path, mode) as file:
            file.write(content)
    except OSError as error:
        raise StorageWriteError(path, error.strerror) from error


@contextmanager
def open_user_output(path: Path) -> Iterator[BinaryIO]:
    """As `open_atomic`, for a `path` that the user chose. An existing file keeps its permissions.

    It raises `BadInput` if `path` is one of the command's inputs.
    """
    try:
        require_safe_output(path)
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is not a file; name one to write")
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = path.stat().st_mode & 0o777 if path.exists() else 0o666
        with open_atomic(path.resolve(), mode) as file:
            yield file
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror or error}") from error


def encode_json(value: object) -> bytes:
    """Return the content that `write_json` stores for `value`."""
    return json.dumps(value, indent=2, allow_nan=False, default=str).encode() + b"\n"


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_atomically(path, encode_json(value))


def read_json(path: Path) -> dict[str, Any]:
    """Read the JSON object in `path`. For bladenet's own formats, use `read_versioned_json`."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInput(f"cannot read {path}: {error}") from error


def require_format(path: Path, version: object, max_version: int) -> None:
    """Raise unless the stored `version` of `path` is an integer from 1 to `max_version`."""
    if type(version) is not int or version < 1:
        raise BadInput(f"cannot read {path}: it has no valid format number")
    if version > max_version:
        raise UnsupportedFormatVersionError(
            f"{path} has format {version}; upgrade bladenet to open it"
        )


class VersionedDocument(msgspec.Struct):
    """Base class of stored JSON documents, whose `format` is their version number."""

    format: int


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    """Read the JSON object in `path`, whose `format` must be at most `max_version`."""
    require_format(path, (values := read_json(path)).get("format"), max_version)
    return values


def read_versioned[Stored: VersionedDocument](
    path: Path, document_type: type[Stored], max_version: int
) -> Stored:
    """Read `path` as a `document_type`, whose `format` must be at most `max_version`."""
    try:
        return msgspec.convert(read_versioned_json(path, max_version), document_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise BadInput(f"cannot read {path}: {error}") from error


def write_versioned(path: Path, value: VersionedDocument) -> None:
    """Write the document `value` to `path` atomically, as JSON."""
    write_json(path, msgspec.to_builtins(value))


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the lock file of `directory`. Raise `BadInput` if another command has it."""
    lock = FileLock(directory / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise BadInput(f"another bladenet command is using {directory}") from None
    except OSError as error:
        raise BadInput(f"cannot write in {directory}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def get_tensor_path(directory: Path, digest: bytes) -> Path:
    """Return the path in `directory` of the tensors with `digest`."""
    return directory / f"{digest.hex()}.safetensors"


def write_tensors(path: Path, tensors: Tensors) -> None:
    """Write `tensors` to `path` atomically, in safetensors format."""
    write_atomically(path, tensors.to_bytes())


def read_tensors(path: Path) -> Tensors:
    """Read the safetensors file `path`. Raise `BadInput` if it is missing or malformed."""
    try:
        return Tensors.from_bytes(path.read_bytes())
    except (OSError, MalformedMessage) as error:
        raise BadInput(f"cannot read the tensors in {path}: {error}") from error
