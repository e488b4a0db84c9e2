"""The directory that holds a run. docs/formats.md describes its files."""

import platform
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, to_builtins

from bladenet.errors import BadInput
from bladenet.primitives.types import Digest
from bladenet.settings import (
    PATH_KEYS,
    Settings,
    flatten_settings,
    merge_settings,
    parse_settings,
    upgrade_run_settings,
)
from bladenet.storage.block_store import BlockStore
from bladenet.storage.files import (
    LOCK_FILE,
    StorageWriteError,
    VersionedDocument,
    lock_directory,
    read_versioned,
    read_versioned_json,
    sync_to_disk,
    write_json,
    write_versioned,
)
from bladenet.storage.json_signing import DocumentSigner, format_json_digest, hash_json
from bladenet.storage.model_directory import PACKAGE_DIGEST, read_card

FORMAT_VERSION = 2
SUMMARY_FORMAT_VERSION = 2
# The data's paths and reader settings may change, since the hashes of the parsed records are
# checked; so may this machine's choices.
CHANGEABLE_ON_RESUME = (
    *PATH_KEYS,
    *("units", "columns", "encoding", "events_until", "blank_turbine"),
    *("processes", "engine", "device"),
)
# The genesis leaves these out, so that the same run has the same blocks on every machine.
UNBOUND_SETTINGS = (
    *("data", "test", "mapping", "events", "gant.scores_from"),
    *("processes", "engine", "device", "chain", "confirmations", "transport", "withdraw"),
)
RECORDED_LIBRARIES = ("bladenet", "torch", "numpy", "polars")


_Hex = Annotated[str, Meta(pattern=r"^0x([0-9a-f]{2})+\Z")]
ATTESTATION_FORMAT_VERSION = 1


class RemoteDeployment(Struct):
    """What a run on a chain by URL needs besides the URL and the keystore. No field is secret."""

    salt: _Hex
    nonce: int  # Of the buyer's deployment.
    first_block: int
    owners: dict[str, _Hex]  # Addresses by name: peers in the order of their data, then buyers.


class RunManifest(VersionedDocument):
    """The content of run.json."""

    settings: dict[str, Any]
    versions: dict[str, str]
    data_hashes: dict[str, str] | None = None
    remote: RemoteDeployment | None = None


class RunDirectory:
    """The files of the run at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = BlockStore(path)
        self.chain = path / "chain"
        self.summary = path / "summary.json"
        self.attestation = path / "attestation.json"
        self.model = path / "model"
        self.nodes = path / "nodes"
        self.logs = path / "logs"
        self._manifest_path = path / "run.json"
        self._lock_path = path / LOCK_FILE

    def read_settings(self, raw_settings: Mapping[str, Any] | None = None) -> Settings:
        """Return the stored settings with `raw_settings` applied.

        Raise `BadInput` if those change a key outside `CHANGEABLE_ON_RESUME`.
        """
        recorded = upgrade_run_settings(self._load_manifest().settings)
        merged = merge_settings(recorded, raw_settings or {})
        settings, before = parse_settings(merged), flatten_settings(parse_settings(recorded))
        for key, value in flatten_settings(settings).items():
            if value != before[key] and key not in CHANGEABLE_ON_RESUME:
                raise BadInput(f"{self.path} was started with {key} = {before[key]}, not {value}")
        return settings

    @contextmanager
    def create_and_lock(self, settings: Settings) -> Iterator[None]:
        """Create and lock a new run. One that fails before its data are pinned leaves no files."""
        self._require_empty()
        existed = self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"cannot create {self.path}: {error.strerror}") from error
        with self.acquire_lock():
            self._require_empty()
            versions = {name: version(name) for name in RECORDED_LIBRARIES}
            versions["python"] = platform.python_version()
            try:
                self._save_manifest(
                    RunManifest(FORMAT_VERSION, settings.model_dump(mode="json"), versions)
                )
                yield
            except BaseException:
                if self._manifest_path.exists() and self._load_manifest().data_hashes is None:
                    self._remove_files(keep_directory=existed)
                raise

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Return a context manager that keeps other commands out of this directory."""
        return lock_directory(self.path)

    def pin_data(self, hashes: Mapping[str, str]) -> None:
        """Record the data `hashes` on the first call, and reject different ones later."""
        manifest = self._load_manifest()
        if manifest.data_hashes is None:
            manifest.data_hashes = dict(hashes)
            self._save_manifest(manifest)
        elif changed := manifest.data_hashes.items() ^ hashes.items():
            raise BadInput(f"'{min(changed)[0]}' is not as it was when {self.path} was started")

    def pin_remote(self, remote: RemoteDeployment) -> None:
        """Store `remote` in run.json."""
        manifest = self._load_manifest()
        manifest.remote = remote
        self._save_manifest(manifest)

    def read_remote_deployment(self) -> RemoteDeployment:
        """Return the stored deployment. Raise `BadInput` unless the run used a chain by URL."""
        if (remote := self._load_manifest().remote) is None:
            raise BadInput(f"{self._manifest_path} does not describe a run on a chain by URL")
        return remote

    def exists(self) -> bool:
        """Whether this directory has a run.json, valid or not."""
        return self._manifest_path.is_file()

    def is_remote(self) -> bool:
        """Whether run.json is readable and describes a run on a chain by URL."""
        try:
            manifest = self._load_manifest()
        except BadInput:
            return False
        return manifest.settings.get("chain") == "remote" and manifest.remote is not None

    def read_manifest(self) -> dict[str, Any]:
        """Return run.json as it is stored, without defaults or migrations."""
        return read_versioned_json(self._manifest_path, FORMAT_VERSION)

    def hash_settings(self) -> Digest:
        """Return the digest of the stored settings, except `UNBOUND_SETTINGS`, for the genesis."""
        settings = self._load_manifest().settings
        for key in UNBOUND_SETTINGS:
            table, _, name = key.rpartition(".")
            (settings.get(table, {}) if table else settings).pop(name, None)
        return hash_json(settings)

    def write_results(
        self,
        results: Mapping[str, Any],
        signer: DocumentSigner,
        chain_head: ChainHead | None = None,
    ) -> dict[str, Any]:
        """Write the attestation, then the summary of `results`, which marks the run as finished.

        The models must be written, and a local chain must have stopped at `chain_head`.
        """
        try:
            if self.chain.is_dir():  # The chain process does not guarantee an fsync.
                for path in (*self.chain.iterdir(), self.chain):
                    sync_to_disk(path)
        except OSError as error:
            raise StorageWriteError(self.chain, error.strerror) from error
        summary = {"format": SUMMARY_FORMAT_VERSION, **results}
        models = [self.model.name, *(client["model"] for client in results.get("parties", ()))]
        digests = RunAttestation(
            ATTESTATION_FORMAT_VERSION,
            manifest=hash_keys(self.read_manifest()),
            summary=hash_keys(summary),
            packages={name: read_card(self.path / name)[PACKAGE_DIGEST] for name in models},
            chain_head=chain_head,
        )
        write_json(self.attestation, signer.sign_document(to_builtins(digests)))
        write_json(self.summary, summary)
        return summary

    def read_summary(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        return read_versioned_json(self.summary, SUMMARY_FORMAT_VERSION)

    def _require_empty(self) -> None:
        if self._manifest_path.exists():
            raise BadInput(f"{self.path} already holds a run; pass --resume or another --out")
        if self.path.is_dir() and set(self.path.iterdir()) - {self._lock_path}:
            raise BadInput(f"{self.path} is not empty; choose another --out")

    def _remove_files(self, keep_directory: bool) -> None:
        shutil.rmtree(self.chain, ignore_errors=True)
        self._manifest_path.unlink()
        self._lock_path.unlink(missing_ok=True)
        if not keep_directory and not any(self.path.iterdir()):
            self.path.rmdir()

    def _save_manifest(self, manifest: RunManifest) -> None:
        write_versioned(self._manifest_path, manifest)

    def _load_manifest(self) -> RunManifest:
        if not self.exists():
            raise BadInput(f"{self.path} holds no run")
        return read_versioned(self._manifest_path, RunManifest, FORMAT_VERSION)


class ChainHead(Struct):
    """The last block of a run's local chain when the run finished."""

    number: int
    hash: str


class RunAttestation(VersionedDocument):
    """`manifest` and `summary` have a digest per key, and `packages` one per model directory."""

    manifest: dict[str, str]
    summary: dict[str, str]
    packages: dict[str, str]
    chain_head: ChainHead | None


def hash_keys(document: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest per key of `document`, and per `settings.KEY` for the table `settings`.

    Paths are left out: data may move, and `data_hashes` identifies it.
    """
    values = dict(document)
    if isinstance(values.get("settings"), dict):
        settings = values.pop("settings")
        values |= {f"settings.{key}": settings[key] for key in settings if key not in PATH_KEYS}
    # The flag tells a setting from a top-level key that is named `settings.KEY`.
    return {key: format_json_digest([key in document, value]) for key, value in values.items()}
