import pytest

from bladenet.errors import BadInput, UnsupportedFormatVersionError
from bladenet.storage.files import (
    VersionedDocument,
    open_user_output,
    read_versioned,
    write_versioned,
)


class SampleDocument(VersionedDocument):
    wei: int
    shares: dict[bytes, tuple[float, ...]]


@pytest.mark.parametrize("written", [1, 2])
def test_current_and_earlier_formats_are_readable(tmp_path, written):
    write_versioned(
        path := tmp_path / "deed.json",
        document := SampleDocument(written, 10**30 + 1, {b"\xff": (0.1,)}),
    )
    assert read_versioned(path, SampleDocument, max_version=2) == document


def test_newer_format_is_reported_despite_schema_changes(tmp_path):
    (path := tmp_path / "deed.json").write_text('{"format": 3, "wei": "many"}')
    with pytest.raises(
        UnsupportedFormatVersionError, match=r"deed\.json has format 3; upgrade bladenet"
    ):
        read_versioned(path, SampleDocument, max_version=2)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"{}",
        b'{"format": 0}',
        b'{"format": "3"}',
        b'{"format": true}',
        b'{"format": 1}',
        b'{"a": "\xff"}',
        b'{"a": ' + b"[" * 10**5,
    ],
    ids=lambda content: repr(content[:20]),
)
def test_corrupt_file_is_not_reported_as_a_newer_format(tmp_path, content):
    (path := tmp_path / "deed.json").write_bytes(content)
    with pytest.raises(BadInput, match="cannot read"):
        read_versioned(path, SampleDocument, max_version=2)


def test_a_private_file_stays_private_when_it_is_written_again(tmp_path):
    (path := tmp_path / "alarms.csv").touch(0o600)
    with open_user_output(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
