"""A journal keeps its signer id across restarts, and loses it in every copy and restore."""

import shutil
import time

import pytest

from bladenet.chain.events import NO_SIGNER_ID, decode_announcement, encode_announcement
from bladenet.node import signer_identity
from bladenet.node.disk_storage import DiskStorage
from bladenet.node.signer_identity import SignerIdentity

CTIME_RESOLUTION_SECONDS = 0.02


@pytest.fixture
def directory(tmp_path):
    """A journal at attempt 1, beside a backup from attempt 0."""
    (path := tmp_path / "node").mkdir()
    DiskStorage(path).enter_attempt(1, 0)
    shutil.copytree(path, tmp_path / "backup")
    time.sleep(CTIME_RESOLUTION_SECONDS)
    DiskStorage(path).enter_attempt(1, 1)
    return path


def read_signer_id(directory, **options):
    return DiskStorage(directory, **options).signer_id


def test_a_restart_keeps_the_id_and_a_copy_gets_its_own(directory):
    signer_id = read_signer_id(directory)
    copies = [shutil.copytree(directory, directory.with_name(name)) for name in "ab"]
    assert read_signer_id(directory) == signer_id
    assert len({signer_id, *map(read_signer_id, copies)}) == 3


@pytest.mark.parametrize("pattern", ["journal.sqlite", "signer.*", "signer.json", "*.*"])
@pytest.mark.parametrize("copy_file", [shutil.copy2, shutil.copyfile])
def test_files_restored_in_place_change_the_id(directory, pattern, copy_file):
    signer_id = read_signer_id(directory)
    for path in directory.with_name("backup").glob(pattern):
        copy_file(path, directory / path.name)
    assert read_signer_id(directory) != signer_id


@pytest.mark.parametrize("name", ["journal.sqlite", "signer.json", "signer.stamp"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_deleted_or_truncated_file_changes_the_id(directory, name, is_deleted):
    signer_id = read_signer_id(directory)
    (directory / name).unlink() if is_deleted else (directory / name).write_bytes(b"")
    assert read_signer_id(directory) != signer_id


def test_a_reboot_changes_the_id(directory, monkeypatch):
    signer_id = read_signer_id(directory)
    monkeypatch.setattr(signer_identity.time, "monotonic", lambda: 1.0)
    assert read_signer_id(directory) != signer_id


def test_a_crash_right_after_the_journals_commit_keeps_the_id(directory, monkeypatch):
    storage = DiskStorage(directory)
    with monkeypatch.context() as patch:
        patch.setattr(SignerIdentity, "record_position", lambda *_: None)
        storage.enter_attempt(2, 0)
    assert read_signer_id(directory) == storage.signer_id


def test_a_kill_during_record_position_keeps_the_id_in_a_seeded_run(directory, monkeypatch):
    def truncate_and_exit(path, content):
        path.open("wb").close()
        raise SystemExit

    storage = DiskStorage(directory, allow_copy=True)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(type(directory), "write_bytes", truncate_and_exit)
        storage.enter_attempt(2, 0)
    assert read_signer_id(directory, allow_copy=True) == storage.signer_id


def test_a_journal_in_format_1_opens_with_its_attempt(directory):
    for path in directory.glob("signer.*"):
        path.unlink()
    seeded_run = shutil.copytree(directory, directory.with_name("seeded"))
    storage = DiskStorage(directory)
    assert (
        storage.signer_id != NO_SIGNER_ID
        and not storage.enter_attempt(1, 0)
        and storage.enter_attempt(1, 1)
    )
    assert read_signer_id(seeded_run, allow_copy=True) == NO_SIGNER_ID


def test_announcements_decode_with_and_without_a_signer_id():
    for signer_id in (NO_SIGNER_ID, b"\xc1" * 16):
        announcement = encode_announcement(signer_id, b"\x92contact")
        assert decode_announcement(announcement) == (signer_id, b"\x92contact")
