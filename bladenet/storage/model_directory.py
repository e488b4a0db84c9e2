"""The model package: the weights, and a card with every setting that affects predictions.

The card's `package_digest` covers all its other keys, including the digests of the weights and of
the owner's private data. The private data is stored beside the package, never inside it.

A node replaces its model while others read it, and may be killed at any point. New files are
therefore staged under the package digest, and replacing the card switches all of them at once.
"""

import glob
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.numpy

from bladenet.errors import BadInput
from bladenet.primitives.tensors import Tensors
from bladenet.storage.files import (
    read_json,
    read_tensors,
    read_versioned_json,
    write_atomically,
    write_json,
)
from bladenet.storage.json_signing import SIGNATURE, DocumentSigner, format_json_digest
from bladenet.tasks import get_task_spec

FORMAT_VERSION = 2
WEIGHTS_FILE = "model.safetensors"
CARD_FILE = "card.json"
PRIVATE = "private"
PRIVATE_DIGEST = "private_digest"
PACKAGE_DIGEST = "package_digest"
READ_ATTEMPTS = 100  # Each one after the first means that a whole new model has been written.
_GENERATED_KEYS = ("format", "digest", PRIVATE, PRIVATE_DIGEST, SIGNATURE, PACKAGE_DIGEST)
# Any other `source` may contain a path or a member's name.
_PUBLIC_SOURCES = ("simulated turbines with simulated icing",)
_REDACTED_SOURCE = "the members' data"


class DamagedModelError(BadInput):
    """A file of a model package is missing, or does not match its digest."""


def write_model(
    directory: Path, model: Tensors, card: Mapping[str, Any], signer: DocumentSigner | None = None
) -> None:
    """Atomically replace the package in `directory`, which must have one writer at a time.

    Any `card["private"]` is written to `get_private_path(directory)`. `signer` signs the card.
    """
    directory.mkdir(exist_ok=True)
    stored = {
        "format": FORMAT_VERSION,
        "digest": _format_digest(model),
        **get_public_settings(card),
    }
    if PRIVATE in card:
        stored[PRIVATE_DIGEST] = format_json_digest(card[PRIVATE])
    if signer:
        stored = signer.sign_document(stored)
    stored[PACKAGE_DIGEST] = format_json_digest(stored)
    write_package(directory, model, stored | ({PRIVATE: card[PRIVATE]} if PRIVATE in card else {}))


def write_package(directory: Path, model: Tensors, card: Mapping[str, Any]) -> None:
    """Write `model` and a `card` that already has its digests to the existing `directory`."""
    digest = card[PACKAGE_DIGEST]
    weights_path, private_path = directory / WEIGHTS_FILE, get_private_path(directory)
    content = safetensors.numpy.save(dict(model), {PACKAGE_DIGEST: digest})
    write_atomically(_get_staged_path(weights_path, digest), content)
    if PRIVATE in card:
        write_json(_get_staged_path(private_path, digest), card[PRIVATE])
    write_json(directory / CARD_FILE, {key: value for key, value in card.items() if key != PRIVATE})
    _get_staged_path(weights_path, digest).replace(weights_path)
    if PRIVATE in card:
        _get_staged_path(private_path, digest).replace(private_path)
    for stale_path in (
        *directory.glob(".*0x*"),
        *private_path.parent.glob(f".*0x{'?' * 64}.{glob.escape(private_path.name)}*"),
    ):
        stale_path.unlink()


def get_public_settings(card: Mapping[str, Any]) -> dict[str, Any]:
    """Return the task's own keys of `card`, without its private data, digests and signature."""
    settings = {key: value for key, value in card.items() if key not in _GENERATED_KEYS}
    if "source" in settings and settings["source"] not in _PUBLIC_SOURCES:
        settings["source"] = _REDACTED_SOURCE
    return settings


def get_private_path(directory: Path) -> Path:
    """Return the path of the private data that belongs to the package in `directory`."""
    resolved = directory.resolve()
    return resolved.with_name(f"{resolved.name}.private.json")


def find_model_directory(path: Path) -> Path:
    """Return the model directory of the run or node `path`, or `path` if it is one."""
    for directory in (path / "model", path):
        if (directory / CARD_FILE).is_file():
            return directory
    if (path / "model" / WEIGHTS_FILE).is_file():
        raise DamagedModelError(
            f"{path / 'model' / CARD_FILE} is missing, so {path} holds no model"
        )
    raise BadInput(
        f"{path} holds no model; give the directory of a finished run, of a node or of a model"
    )


def read_card(directory: Path) -> dict[str, Any]:
    """Return the card in `directory` without private data, after checking its package digest."""
    card = read_versioned_json(directory / CARD_FILE, FORMAT_VERSION)
    if card["format"] > 1 or PACKAGE_DIGEST in card:
        content = {key: value for key, value in card.items() if key != PACKAGE_DIGEST}
        if card.get(PACKAGE_DIGEST) != format_json_digest(content):
            raise DamagedModelError(
                f"{directory / CARD_FILE} was changed after training: it does not match its "
                f"'{PACKAGE_DIGEST}'; restore the original file"
            )
    return card


def read_model(directory: Path) -> tuple[Tensors, dict[str, Any]]:
    """Return the weights and the card in `directory`, after checking every digest.

    The card has the key "private" if the package has private data and that lies beside it.
    """
    card = read_card(directory)
    for _ in range(READ_ATTEMPTS):
        try:
            return _read_card_weights(directory, card), card | _read_private_data(directory, card)
        except DamagedModelError:
            previous_card, card = card, read_card(directory)
            if card == previous_card:
                raise
    raise BadInput(f"{directory} was replaced {READ_ATTEMPTS} times while it was being read")


def read_weights(path: Path) -> Tensors:
    """Read the weights of the model directory or file `path`, without verifying a card."""
    if (path / CARD_FILE).is_file():
        # Under a newer format, other weights may be the ones that count.
        read_versioned_json(path / CARD_FILE, FORMAT_VERSION)
    return read_tensors(path / WEIGHTS_FILE if path.is_dir() else path)


def _read_card_weights(directory: Path, card: Mapping[str, Any]) -> Tensors:
    """The header of the weights names their card, so a card cannot be downgraded on its own."""
    if card["format"] == 1:
        staged_path = directory / f".{card.get('digest')}"
    else:
        staged_path = _get_staged_path(directory / WEIGHTS_FILE, card[PACKAGE_DIGEST])
    for path in (staged_path, directory / WEIGHTS_FILE):
        with suppress(BadInput, OSError, ValueError, safetensors.SafetensorError):
            with safetensors.safe_open(path, "numpy") as file:
                package_digest = (file.metadata() or {}).get(PACKAGE_DIGEST)
            if package_digest == card.get(PACKAGE_DIGEST):
                weights = read_tensors(path)
                if _format_digest(weights) == card.get("digest"):
                    return weights
    raise DamagedModelError(
        f"{directory / WEIGHTS_FILE} is missing or damaged, "
        f"or {CARD_FILE} was changed: they do not match"
    )


def _read_private_data(directory: Path, card: Mapping[str, Any]) -> dict[str, Any]:
    private_path = get_private_path(directory)
    if card["format"] == 1 and private_path.exists():
        raise DamagedModelError(
            f"{directory / CARD_FILE} has format 1, so {private_path} is not its own"
        )
    if PRIVATE_DIGEST not in card:
        return {}
    for path in (_get_staged_path(private_path, str(card.get(PACKAGE_DIGEST))), private_path):
        with suppress(BadInput):
            if format_json_digest(private := read_json(path)) == card[PRIVATE_DIGEST]:
                return {PRIVATE: private}
    if private_path.exists() or _is_owners_package(directory):
        raise DamagedModelError(
            f"{private_path} is missing or was changed: it does not match '{PRIVATE_DIGEST}' in "
            f"{CARD_FILE}; restore it, or copy {directory} elsewhere to predict without it"
        )
    return {}


def _is_owners_package(directory: Path) -> bool:
    """Whether `directory` is where a run or a node wrote the package, rather than a copy."""
    resolved = directory.resolve()
    if resolved.parent.name == "parties" and (resolved.parent.parent / "run.json").exists():
        return True
    manifests = (resolved.parent / name for name in ("run.json", "node.toml"))
    return resolved.name == "model" and any(path.exists() for path in manifests)


def _format_digest(model: Tensors) -> str:
    return f"0x{model.digest.hex()}"


def _get_staged_path(path: Path, digest: str) -> Path:
    return path.parent / f".{digest}.{path.name}"


def export_package(source: Path, output_directory: Path) -> None:
    """Write the model of the run, node or model directory `source` to `output_directory`.

    A format 1 model is converted, since its card has the private data inside it.
    """
    weights, card = read_model(find_model_directory(source))
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        if any(output_directory.iterdir()):
            raise BadInput(f"{output_directory} is not empty; name a new directory")
    except OSError as error:
        raise BadInput(f"cannot create {output_directory}: {error.strerror}") from error
    if card["format"] == 1:
        write_model(output_directory, weights, get_exported_settings(card))
    else:
        public_card = {key: value for key, value in card.items() if key != PRIVATE}
        write_package(output_directory, weights, public_card)


def get_exported_settings(card: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of the format 1 `card` that are not private, in the current layout."""
    if get_task_spec(card.get("task")).has_sensor_data:
        from bladenet.models.sensor.card import upgrade_card  # Imports polars.

        card = upgrade_card(card)
    return get_public_settings(card)
