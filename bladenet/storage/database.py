"""Transactions on a SQLite file.

The file keeps SQLite's rollback journal. Unlike a write-ahead log, that leaves one file to copy,
and lets a read-only directory be audited. No query may need more than SQLite 3.24.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from bladenet.errors import BadInput, BladenetError
from bladenet.storage.files import StorageWriteError, require_format

# Readers and the writer wait for each other, and a commit on a busy disk can take many seconds.
BUSY_TIMEOUT_SECONDS = 60
_WRITE_ERROR_CODES = (
    "SQLITE_FULL",
    "SQLITE_READONLY",
    "SQLITE_IOERR_WRITE",
    "SQLITE_IOERR_FSYNC",
    "SQLITE_IOERR_DIR_FSYNC",
    "SQLITE_IOERR_DELETE",
)


class DamagedLedger(BladenetError):
    """A SQLite file, or a record in it, cannot be read. The class name is an audit finding code."""


@contextmanager
def open_transaction(path: Path, mode: str = "rw") -> Iterator[sqlite3.Connection]:
    """Yield a new connection to `path` in a transaction, so that any thread may call this.

    The `mode` "rwc" may create the file.
    """
    try:
        uri = f"{path.resolve().as_uri()}?mode={mode}"
        with (
            closing(sqlite3.connect(uri, timeout=BUSY_TIMEOUT_SECONDS, uri=True)) as database,
            database,
        ):
            database.execute("PRAGMA synchronous = EXTRA")  # A power cut must not undo a commit.
            yield database
    except (sqlite3.Error, msgspec.DecodeError) as error:
        code = getattr(error, "sqlite_errorname", "")  # A primary code, often with a suffix.
        if code.startswith(_WRITE_ERROR_CODES):
            raise StorageWriteError(path, error) from error
        if code.startswith("SQLITE_BUSY"):
            raise BladenetError(f"another program keeps {path} locked; close it") from error
        if code.startswith("SQLITE_CANTOPEN") and (mode == "rwc" or path.is_file()):
            raise BadInput(
                f"cannot open {path}; check its permissions and its directory's"
            ) from error
        raise DamagedLedger(f"{path}: {error}") from error


def has_schema(database: sqlite3.Connection, path: Path, max_version: int) -> bool:
    """Return whether `database` has its tables. Raise if its format exceeds `max_version`."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version:
        require_format(path, version, max_version)
    return bool(version)
