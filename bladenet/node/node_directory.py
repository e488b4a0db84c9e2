"""The directory that holds a node. docs/formats.md describes its contents."""

import tomllib
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import tomli_w
from eth_utils.address import to_canonical_address

from bladenet.errors import BadInput
from bladenet.node import membership_request
from bladenet.node.config import FORMAT, NodeConfig, parse_config, resolve_confirmations
from bladenet.node.federation_directory import FILE, FederationFile, read_federation_file
from bladenet.primitives.types import Address
from bladenet.settings import PATH_KEYS, Settings, expand_home, parse_settings
from bladenet.storage.block_store import BlockStore
from bladenet.storage.files import lock_directory, read_json, require_format, write_atomically
from bladenet.storage.keystore import OWNER_ONLY_MODE


class NodeDirectory:
    """The files of the node at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = BlockStore(path)
        self.keystore = path / "keystore.json"
        self.membership_request = path / membership_request.FILE
        self.federation = path / "federation"
        self.model = path / "model"
        self.best_model = path / "best.safetensors"
        self._config_path = path / "node.toml"

    def exists(self) -> bool:
        """Return whether the directory has a node.toml."""
        return self._config_path.is_file()

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Return a context manager that locks the directory against other processes."""
        return lock_directory(self.path)

    def read_config(self) -> NodeConfig:
        """Read and validate node.toml."""
        if not self.exists():
            raise BadInput(f"{self.path} holds no node; make one with `bladenet node init`")
        try:
            values = tomllib.loads(self._config_path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, tomllib.TOMLDecodeError, RecursionError) as error:
            raise BadInput(f"cannot read {self._config_path}: {error}") from error
        require_format(self._config_path, values.get("format", 1), FORMAT)  # Optional key.
        return parse_config(values)

    def write_config(self, config: NodeConfig) -> None:
        """Write `config` to node.toml, readable only by its owner."""
        text = tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))
        # The URL may contain an API key.
        write_atomically(self._config_path, text.encode(), OWNER_ONLY_MODE)

    def read_owner_address(self) -> Address | None:
        """Return the address in the keystore, or None for a copy of the directory without it."""
        with suppress(BadInput, KeyError, TypeError, ValueError):
            return to_canonical_address(read_json(self.keystore)["address"])
        return None

    def has_joined(self) -> bool:
        """Return whether the node has joined a federation."""
        return (self.federation / FILE).is_file()

    def read_federation_file(self) -> FederationFile:
        """Read the node's federation file. Raise `BadInput` if it has not joined one."""
        if not self.has_joined():
            self.read_config()
            raise BadInput(f"{self.path} is in no federation yet; run `bladenet node join`")
        return read_federation_file(self.federation)

    def get_rpc_url(self) -> str:
        """Return the RPC URL in node.toml. Raise `BadInput` if it is not set."""
        if (url := self.read_config().rpc) is None:
            raise BadInput(f"{self._config_path} names no 'rpc'; `bladenet node join` sets it")
        return url

    def read_settings(self, shared: dict[str, object] | None = None) -> Settings:
        """Return `shared`, by default the federation's settings, with the owner's `reading` table.

        Relative paths start from this directory.
        """
        reading = dict(self.read_config().reading)
        for key in reading.keys() & set(PATH_KEYS):
            reading[key] = self.path / expand_home(str(reading[key]))
        return parse_settings(
            (self.read_federation_file().settings if shared is None else shared) | reading
        )

    def get_confirmations(self) -> int:
        """Return the confirmation count: the node's, else the federation's, else the default."""
        overrides = (self.read_config().confirmations, self.read_settings().confirmations)
        return resolve_confirmations(self.read_federation_file().domain.chain_id, *overrides)
