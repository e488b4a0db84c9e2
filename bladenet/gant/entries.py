"""Before deployment, each peer trains alone and commits to the result.

The genesis holds the digest of the entries, and the contract that of the genesis. So they are fixed
before any aggregate exists that a peer could copy.
"""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from eth_hash.auto import keccak
from msgspec import Struct

from bladenet.bootstrap.federation_setup import FederationSetup
from bladenet.bootstrap.gant_requirements import select_consenting_indices
from bladenet.bootstrap.standalone import train_standalone_models
from bladenet.consensus.aggregation import calculate_update, check_update, combine_updates
from bladenet.consensus.messages import Commitment, Message, Update, sign_message
from bladenet.consensus.role_assignment import derive_random_number
from bladenet.errors import BadInput
from bladenet.models.classification.card import ClassifierCard
from bladenet.models.classification.task import ClassificationTask, Pixels
from bladenet.models.gant.evaluator import resize_images
from bladenet.models.task import TaskMapper
from bladenet.primitives.protocol_errors import MisshapenUpdate, NonFiniteUpdate, WrongSignature
from bladenet.primitives.signing import Domain, SigningKey, recover_signer
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest
from bladenet.settings import Settings
from bladenet.storage.files import (
    VersionedDocument,
    get_tensor_path,
    read_tensors,
    read_versioned,
    write_tensors,
    write_versioned,
)
from bladenet.storage.scoresheet import GANT_DIRECTORY

FORMAT_VERSION = 1
NO_REVEAL = "it revealed no model"
BROKEN_COMMITMENT = "it revealed another model than it had committed to"
INVALID_MODEL = "its model is misshapen or not finite"


class GantEntry(Struct, frozen=True):
    """A peer's signed `commitment` to its model, and the digest of its `data`.

    `declared` holds its label counts, which only the published formula uses.
    """

    commitment: Message[Commitment]
    data: Digest
    declared: tuple[int, ...] = ()

    @staticmethod
    def from_update(
        key: SigningKey,
        domain: Domain,
        update: Tensors,
        data: Digest,
        declared: tuple[int, ...] = (),
    ) -> GantEntry:
        """Return an entry that commits to `update`, signed with `key`."""
        commitment = sign_reveal(key, domain, update, data).payload.to_commitment(key.address)
        return GantEntry(sign_message(key, domain, 0, 0, commitment), data, declared)

    @property
    def peer(self) -> Address:
        """The address of the committing peer."""
        return self.commitment.sender

    def verify_reveal(
        self, domain: Domain, reveal: Message[Update], update: Tensors, initial: Tensors
    ) -> Tensors | str:
        """Return the committed model, or the reason why `reveal` and `update` are invalid."""
        if (
            not all(
                _is_signed_by(self.peer, domain, message) for message in (self.commitment, reveal)
            )
            or reveal.payload.tensors != update.digest
            or reveal.payload.to_commitment(self.peer) != self.commitment.payload
        ):
            return BROKEN_COMMITMENT
        try:
            check_update(update, initial, self.peer)
        except MisshapenUpdate, NonFiniteUpdate:
            return INVALID_MODEL
        return combine_updates(initial, ((1.0, update),))


class GantEntrySet(VersionedDocument):
    """All entries of a run. Together with the last block, they determine every score."""

    card: ClassifierCard
    settings: dict[str, Any]
    samples: Digest
    entries: tuple[GantEntry, ...]

    @property
    def digest(self) -> Digest:
        """The Keccak digest of the JSON encoding, which the genesis stores."""
        return keccak(msgspec.json.encode(self))


class GantDirectory:
    """The GANT files in the run directory `run_path`."""

    def __init__(self, run_path: Path) -> None:
        self.path = run_path / GANT_DIRECTORY
        self.test_set_path = self.path / "test_set.safetensors"
        self._entries_path = self.path / "entries.json"
        self._samples_path = self.path / "samples.safetensors"
        self._models_directory = self.path / "models"

    def write_entries(
        self, entries: GantEntrySet, samples: Tensors, updates: dict[Address, Tensors]
    ) -> None:
        """Write `entries`, the owners' `samples`, and each peer's update in `updates`."""
        self._models_directory.mkdir(parents=True, exist_ok=True)
        for peer, update in updates.items():
            write_tensors(self.get_model_path(peer), update)
        write_tensors(self._samples_path, samples)
        write_versioned(self._entries_path, entries)

    def read_entries(self, expected_digest: Digest | None) -> GantEntrySet:
        """Read the entries. Raise `BadInput` unless their digest is `expected_digest`."""
        entries = read_versioned(self._entries_path, GantEntrySet, FORMAT_VERSION)
        if entries.digest != expected_digest:
            raise BadInput(f"{self._entries_path} is not what the genesis names")
        return entries

    def read_samples(self, entries: GantEntrySet) -> Pixels:
        """Read the owners' images. Raise `BadInput` unless `entries` holds their digest."""
        samples = read_tensors(self._samples_path)
        if samples.digest != entries.samples:
            raise BadInput(f"{self._samples_path} does not hold the samples that were entered")
        return np.concatenate(list(samples.values()))

    def read_update(self, peer: Address) -> Tensors | None:
        """Return the model of `peer` minus the initial weights, or None if it cannot be read."""
        try:
            return read_tensors(self.get_model_path(peer))
        except BadInput:
            return None

    def get_model_path(self, peer: Address) -> Path:
        """Return the path of the update of `peer`."""
        return get_tensor_path(self._models_directory, peer)


def create_entries(
    settings: Settings,
    task: ClassificationTask,
    run_all: TaskMapper,
    setup: FederationSetup,
    gant_directory: GantDirectory,
) -> GantEntrySet:
    """Train and commit each peer's model, and write the entries to `gant_directory`."""
    gant, keys, owners = settings.gant, setup.keys, task.participants
    data_owners = [peer_index for peer_index, owner in enumerate(owners) if owner.samples]
    for models in train_standalone_models(
        settings.seed, data_owners, gant.turns, setup.model, run_all
    ):
        trained = dict(zip(data_owners, models, strict=True))
    digests = run_all("data_digest", [(peer_index, 1.0) for peer_index in data_owners])
    updates, entries = {}, []
    for (peer_index, model), data in zip(trained.items(), digests, strict=True):
        key = keys[peer_index]
        updates[key.address] = update = calculate_update(model, setup.model)
        declared = count_labels(task, peer_index) if gant.formula == "published" else ()
        entries.append(GantEntry.from_update(key, setup.domain, update, data, declared))
    samples = Tensors(
        {
            f"0x{keys[peer_index].address.hex()}": extract_shared_samples(
                task, peer_index, keys[peer_index], gant.samples
            )
            for peer_index in select_consenting_indices(settings, owners)
            if owners[peer_index].samples
        }
    )
    stored_settings = gant.model_dump(mode="json", exclude={"scores_from", "same_data"})
    entry_set = GantEntrySet(
        FORMAT_VERSION, task.card, stored_settings, samples.digest, tuple(entries)
    )
    gant_directory.write_entries(entry_set, samples, updates)
    return entry_set


def sign_reveal(key: SigningKey, domain: Domain, update: Tensors, data: Digest) -> Message[Update]:
    """Return the signed reveal of `update`, at height 0, where no round can accept it."""
    salt = derive_random_number(key.secret, "entry salt", domain.contract).to_bytes(32)
    return sign_message(key, domain, 0, 0, Update(update.digest, salt, data, 0))


def extract_shared_samples(
    task: ClassificationTask, peer_index: int, key: SigningKey, count: int
) -> Pixels:
    """Return `count` downscaled images of the owner at `peer_index`, without their labels."""
    return resize_images(task.get_images(peer_index, sample_rows(task, peer_index, key, count)))


def sample_rows(
    task: ClassificationTask, peer_index: int, key: SigningKey, count: int
) -> list[int]:
    """Return `count` row indices of the owner at `peer_index`, seeded by its secret `key`."""
    rng = np.random.default_rng(derive_random_number(key.secret, "samples"))
    rows: list[int] = rng.permutation(task.participants[peer_index].samples)[:count].tolist()
    return rows


def count_labels(task: ClassificationTask, peer_index: int) -> tuple[int, ...]:
    """Return the number of training images per class of the owner at `peer_index`."""
    return tuple(
        np.bincount(task.training[peer_index].labels, minlength=len(task.classes)).tolist()
    )


def _is_signed_by(peer: Address, domain: Domain, message: Message[Commitment | Update]) -> bool:
    try:
        return recover_signer(domain, message.to_statement(), message.signature) == peer
    except WrongSignature:
        return False
