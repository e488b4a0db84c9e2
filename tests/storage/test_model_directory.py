import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from bladenet.errors import BadInput
from bladenet.primitives.tensors import Tensors
from bladenet.storage.json_signing import format_json_digest
from bladenet.storage.model_directory import (
    CARD_FILE,
    WEIGHTS_FILE,
    DamagedModelError,
    read_model,
    write_model,
)


@pytest.fixture
def package(tmp_path):
    (tmp_path / "node.toml").touch()
    return tmp_path / "model"


def write_numbered_model(directory, number):
    card = {"number": number, "source": "/srv/north", "private": {"T07": number}}
    write_model(directory, Tensors({"w": np.float32([number])}), card)


def read_model_number(directory):
    weights, card = read_model(directory)
    assert weights["w"][0] == card["number"] == card["private"]["T07"]
    return card["number"]


def test_concurrent_reader_always_gets_matching_weights_and_card(package):
    write_numbered_model(package, 0)
    with ThreadPoolExecutor(1) as pool:
        writing, seen = (
            pool.submit(lambda: [write_numbered_model(package, n) for n in range(1, 60)]),
            [0],
        )
        while not writing.done():
            seen.append(read_model_number(package))
        writing.result()
    assert seen == sorted(seen)
    assert read_model_number(package) == 59


@pytest.mark.parametrize("kills", list(product(range(5), repeat=2)))
def test_crash_between_any_two_renames_leaves_a_complete_model(package, monkeypatch, kills):
    write_numbered_model(package, 0)
    expected, replace = 0, Path.replace
    for number, survived in enumerate(kills, start=1):
        steps = [None] * survived  # One for each rename that happens.
        with monkeypatch.context() as patch, suppress(IndexError):
            patch.setattr(
                Path, "replace", lambda *paths, steps=steps: (steps.pop(), replace(*paths))
            )
            write_numbered_model(package, number)
        expected = number if survived >= 3 else expected
        assert read_model_number(package) == expected
    write_numbered_model(package, 9)
    assert {entry.name for entry in package.iterdir()} == {CARD_FILE, WEIGHTS_FILE}
    assert {path.name for path in package.parent.iterdir()} == {
        "node.toml",
        "model",
        "model.private.json",
    }


def test_mismatched_weights_and_a_newer_format_are_rejected(tmp_path):
    write_numbered_model(tmp_path / "one", 1)
    write_numbered_model(tmp_path / "two", 2)
    (tmp_path / "two" / WEIGHTS_FILE).replace(tmp_path / "one" / WEIGHTS_FILE)
    with pytest.raises(BadInput, match="missing or damaged"):
        read_model_number(tmp_path / "one")
    (tmp_path / "two" / CARD_FILE).write_text('{"format": 3}')
    with pytest.raises(BadInput, match="format 3"):
        read_model_number(tmp_path / "two")


def test_a_copy_of_the_package_works_and_holds_no_private_data(package, tmp_path):
    write_numbered_model(package, 1)
    copy = shutil.copytree(package, tmp_path / "buyer" / "model")
    assert "private" not in read_model(copy)[1]
    content = b"".join(path.read_bytes() for path in copy.iterdir())
    assert b"T07" not in content and b"north" not in content


@pytest.mark.parametrize("content", [None, '{"T07": 2}', "{"])
def test_lost_or_changed_private_data_is_refused_in_the_owners_directory(package, content):
    write_numbered_model(package, 1)
    private_path = package.with_name("model.private.json")
    private_path.write_text(content) if content else private_path.unlink()
    with pytest.raises(DamagedModelError, match=r"model\.private\.json is missing or was changed"):
        read_model(package)


def test_every_change_to_the_card_is_refused(package):
    write_numbered_model(package, 1)
    card = json.loads((package / CARD_FILE).read_text())
    content = {key: value for key, value in card.items() if key != "package_digest"} | {"number": 2}
    changed_cards = [
        *(card | {key: 1 if key == "format" else "0x00"} for key in [*card, "new_key"]),
        *({other: card[other] for other in card if other != key} for key in card),
        content | {"package_digest": format_json_digest(content)},
        {"format": 1, "digest": card["digest"], "number": 2},
    ]
    for changed_card in changed_cards:
        (package / CARD_FILE).write_text(json.dumps(changed_card))
        with pytest.raises(BadInput, match=r"card\.json"):
            read_model(package)
    (package / CARD_FILE).write_text(json.dumps(card, sort_keys=True))
    assert read_model_number(package) == 1
