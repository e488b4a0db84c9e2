"""The public directory that describes a federation. Every member holds a copy."""

from pathlib import Path
from typing import Any

import msgspec
from eth_hash.auto import keccak

from bladenet.consensus.genesis import Genesis
from bladenet.errors import BadInput
from bladenet.primitives.signing import Domain
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest
from bladenet.roles.attempt_context import WorkerPolicy
from bladenet.storage.files import (
    VersionedDocument,
    read_tensors,
    read_versioned,
    write_tensors,
    write_versioned,
)

FORMAT = 2
FILE = "federation.json"
INITIAL_MODEL_FILE = "model.safetensors"


class FederationFile(VersionedDocument):
    """The contents of federation.json.

    `plans` are the founders' worker policies at the posted prices, in the order of the genesis.
    """

    domain: Domain
    founded_in_block: int
    genesis: Genesis
    settings: dict[str, Any]
    plans: list[WorkerPolicy]

    def get_worker_policy(self, member: Address) -> WorkerPolicy:
        """Return the worker policy of `member`, or the default if it is not a founder."""
        return dict(zip(self.genesis.by_address, self.plans, strict=False)).get(
            member, WorkerPolicy()
        )


def hash_settings(settings: dict[str, Any]) -> Digest:
    """Return the Keccak hash of `settings` as JSON with sorted keys."""
    return keccak(msgspec.json.encode(settings, order="sorted"))


def write_federation_file(directory: Path, federation_file: FederationFile, model: Tensors) -> None:
    """Write `federation_file` and the initial `model` to `directory`."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot create {directory}: {error.strerror}") from error
    write_tensors(directory / INITIAL_MODEL_FILE, model)
    write_versioned(directory / FILE, federation_file)


def read_federation_file(directory: Path) -> FederationFile:
    """Read the federation file in `directory`, and check its settings against the genesis."""
    if not (directory / FILE).is_file():
        raise BadInput(f"{directory} holds no federation")
    federation_file = read_versioned(directory / FILE, FederationFile, FORMAT)
    if federation_file.genesis.settings not in (None, hash_settings(federation_file.settings)):
        raise BadInput(f"the settings in {directory / FILE} were changed after the founding")
    return federation_file


def read_initial_model(directory: Path, federation_file: FederationFile) -> Tensors:
    """Read the initial model in `directory`, and check it against `federation_file`."""
    model = read_tensors(directory / INITIAL_MODEL_FILE)
    if model.digest != federation_file.genesis.model:
        raise BadInput(f"{directory / INITIAL_MODEL_FILE} is not the model that the genesis names")
    return model
