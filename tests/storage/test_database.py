import sqlite3
from contextlib import closing

import pytest

from bladenet.errors import BadInput, BladenetError
from bladenet.storage import database
from bladenet.storage.database import DamagedLedger, open_transaction
from bladenet.storage.files import StorageWriteError


def create_database(path):
    with open_transaction(path, "rwc") as connection:
        connection.execute("CREATE TABLE rows (value)")
    return path


def insert_row(path):
    with open_transaction(path) as connection:
        connection.execute("INSERT INTO rows VALUES (1)")


@pytest.mark.parametrize("name", ["a b", "a?mode=memory", "a#b", "100%41", "Ødegård", "\udcff"])
def test_database_directory_may_have_any_name(tmp_path, name):
    (directory := tmp_path / name).mkdir()
    insert_row(create_database(directory / "ledger.sqlite"))
    assert set(tmp_path.rglob("*")) == {directory, directory / "ledger.sqlite"}


def test_locked_database_is_not_reported_as_corrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT_SECONDS", 0)
    with closing(sqlite3.connect(path := create_database(tmp_path / "ledger.sqlite"))) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(BladenetError, match="another program") as error_info:
            insert_row(path)
    assert error_info.type is not DamagedLedger
    insert_row(path)


def test_read_only_database_raises_a_write_error(tmp_path):
    path = create_database(tmp_path / "ledger.sqlite")
    with pytest.raises(StorageWriteError), open_transaction(path) as connection:
        path.rename(tmp_path / "moved")  # Gives SQLITE_READONLY_DBMOVED, even to root.
        connection.execute("INSERT INTO rows VALUES (1)")


def test_database_that_cannot_be_created_is_not_reported_as_corrupt(tmp_path):
    with pytest.raises(BadInput, match="cannot open"):
        create_database(tmp_path / "no folder" / "ledger.sqlite")


def test_non_database_file_is_reported_as_corrupt(tmp_path):
    (path := tmp_path / "ledger.sqlite").write_bytes(b"x" * 4096)
    with pytest.raises(DamagedLedger):
        insert_row(path)
