"""Keeps a journal's signer id only while the journal is provably the one that was last written.

`signer.json` has the id and the journal's position. `signer.stamp` has what copying or restoring
that file changes: its device, inode and ctime, and the host's boot time, which also differs when a
virtual machine starts from a disk image. Any doubt gives a new id, which costs one attempt.
"""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from bladenet.chain.events import NO_SIGNER_ID, SIGNER_ID_BYTES
from bladenet.storage.files import StorageWriteError

BOOT_TIME_TOLERANCE_SECONDS = 2  # For small corrections of the clock. A reboot takes longer.

JournalPosition = tuple[int, int, int]  # Height, attempt and message count. It only increases.
EMPTY_JOURNAL: JournalPosition = (0, 0, 0)


class _SignerState(msgspec.Struct, frozen=True):
    signer_id: bytes
    position: JournalPosition


class _FileStamp(msgspec.Struct, frozen=True):
    file_identity: tuple[int, int, int]
    boot_time: float


class SignerIdentity:
    """The `signer_id` of the journal in `directory`, which is at `position`.

    With `allow_copy`, a copied directory keeps its id. That is only for worthless keys.
    """

    def __init__(self, directory: Path, position: JournalPosition, allow_copy: bool) -> None:
        self._state_path, self._stamp_path = directory / "signer.json", directory / "signer.stamp"
        self.signer_id = secrets.token_bytes(SIGNER_ID_BYTES)
        if allow_copy and position != EMPTY_JOURNAL:
            self.signer_id = NO_SIGNER_ID  # Unless it has a state, it is in format version 1.
        with suppress(FileNotFoundError, msgspec.DecodeError):
            state = msgspec.json.decode(self._state_path.read_bytes(), type=_SignerState)
            # The journal is ahead after a crash between its commit and `record_position`.
            if position >= state.position and (allow_copy or self._has_valid_stamp()):
                self.signer_id = state.signer_id
        self.record_position(position)

    def record_position(self, position: JournalPosition) -> None:
        """Store `position`. Call it after the journal's commit, and before anything is sent.

        One write overwrites the state file in place, so a kill leaves valid JSON, and a full disk
        does not stop a restart. It needs no fsync, since a power cut changes the boot time.
        """
        content = msgspec.json.encode(_SignerState(self.signer_id, position))
        try:
            descriptor = os.open(self._state_path, os.O_WRONLY | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "wb") as file:
                file.write(content.ljust(os.fstat(descriptor).st_size))
                file.truncate(len(content))
            self._stamp_path.write_bytes(msgspec.json.encode(self._create_stamp()))
        except OSError as error:
            raise StorageWriteError(self._state_path, error) from error

    def _create_stamp(self) -> _FileStamp:
        status = self._state_path.stat()
        file_identity = (status.st_dev, status.st_ino, status.st_ctime_ns)
        return _FileStamp(file_identity, boot_time=time.time() - time.monotonic())

    def _has_valid_stamp(self) -> bool:
        stored = msgspec.json.decode(self._stamp_path.read_bytes(), type=_FileStamp)
        current = self._create_stamp()
        return (
            stored.file_identity == current.file_identity
            and abs(stored.boot_time - current.boot_time) <= BOOT_TIME_TOLERANCE_SECONDS
        )
