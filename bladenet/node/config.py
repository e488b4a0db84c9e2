"""An owner's configuration of a node, in node.toml."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError

from bladenet.errors import BadInput
from bladenet.settings import READER_KEYS
from bladenet.settings.fields import SettingsTable

FORMAT = 1
LOCAL_CHAIN_IDS = (1337, 31337)  # Ganache's and Anvil's. They mine only on a transaction.
DEFAULT_CONFIRMATIONS = 12
MIN_KEEP_ROUNDS = 8  # Copy detection needs four blocks, and peers may lag by a few.

_HOST_AND_PORT = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\]):(\d{1,5})")


def resolve_confirmations(chain_id: int, *overrides: int | None) -> int:
    """Return the first of `overrides` that is not None, or the default for `chain_id`."""
    default = 0 if chain_id in LOCAL_CHAIN_IDS else DEFAULT_CONFIRMATIONS
    return next((count for count in overrides if count is not None), default)


def split_address(address: str) -> tuple[str, int]:
    """Split `address`, given as `HOST:PORT`, into host and port. Raise `ValueError` if invalid."""
    parts = _HOST_AND_PORT.fullmatch(address)
    if not parts or not address.isascii() or int(parts[2]) >= 2**16:
        raise ValueError("give a host and a port, as in farm.example:7445 or [::1]:7445")
    return parts[1].strip("[]"), int(parts[2])


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    return (ip := _parse_ip(host)) is not None and ip.is_loopback


def _parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return None


def _validate_address(address: str) -> str:
    split_address(address)
    return address


HostAndPort = Annotated[str, AfterValidator(_validate_address)]


class NodeConfig(SettingsTable):
    """The contents of node.toml."""

    format: int = FORMAT
    """The file's version."""
    name: str = Field(min_length=1, max_length=64)
    """What the other members call this node, as in its application."""
    listen: HostAndPort | None = None
    """The `HOST:PORT` to bind for other members. Without it, the node only dials out."""
    advertise: HostAndPort | None = None
    """The `HOST:PORT` that they dial, which anyone can read on the chain. By default, `listen`."""
    monitor: HostAndPort = "127.0.0.1:7446"
    """The `HOST:PORT` of the health page, metrics and report, which need no login."""
    rpc: str | None = None
    """The chain's RPC URL. `node join` sets it."""
    confirmations: int | None = Field(default=None, ge=0, le=1000)
    """Chain blocks to let pass before an event is believed. By default, the federation's."""
    poll_seconds: float = Field(default=1, ge=0.01, le=600)
    """The pause between reads of the chain."""
    keep_rounds: int | None = Field(default=None, ge=MIN_KEEP_ROUNDS)
    """Deletes updates older than this many rounds, at least 8. By default, all are kept."""
    max_model_mb: float = Field(default=256, gt=0)
    """A larger model is refused at the start."""
    participant: int | None = Field(default=None, ge=0)
    """Only for the nodes of `run --transport grpc`: their place in the run's data."""
    task: str | None = None
    """Your own task, as `module:object`. `node init` sets it, and the node imports no other."""
    task_folder: Path | None = None
    """Where that module lies, if it is not installed. `node init` sets it."""
    reading: dict[str, Any] = Field(default_factory=dict)
    """A table of the settings that say how to read your files, such as `data` and `label`.
    Relative paths start from the node's directory."""

    def require_model_fits(self, model_bytes: int) -> None:
        """Raise `BadInput` if `model_bytes` exceeds `max_model_mb`."""
        if (size_mb := model_bytes / 10**6) > self.max_model_mb:
            raise BadInput(
                f"the model has {size_mb:.3g} MB, and 'max_model_mb' is {self.max_model_mb:g}"
            )


def parse_config(values: dict[str, Any]) -> NodeConfig:
    """Validate `values` as a `NodeConfig`. Raise `BadInput` for the first invalid key."""
    try:
        config = NodeConfig.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key, cause = problem["loc"][0], problem["msg"].removeprefix("Value error, ").lower()
        if problem["type"] == "extra_forbidden":
            cause = f"there is no such key, only {', '.join(NodeConfig.model_fields)}"
        raise BadInput(f"the node's '{key}': {cause}") from error
    if not config.name.isprintable():
        raise BadInput(f"the node's name {config.name!r} contains a control character")
    if unexpected_keys := config.reading.keys() - set(READER_KEYS):
        key = min(unexpected_keys)
        if key in NodeConfig.model_fields:
            raise BadInput(f"'{key}' belongs above the line [reading] in node.toml")
        raise BadInput(f"[reading] takes no '{key}', only {', '.join(READER_KEYS)}")
    if config.task_folder and not config.task_folder.is_absolute():
        raise BadInput(f"'task_folder' must be an absolute path, not {config.task_folder}")
    if config.advertise and not config.listen:
        raise BadInput("'advertise' needs 'listen', the address that the node itself binds")
    public_address = config.advertise or config.listen
    if public_address and (ip := _parse_ip(split_address(public_address)[0])) and ip.is_unspecified:
        raise BadInput(
            f"nobody can dial {public_address}; set 'advertise' to this host's public address"
        )
    return config
