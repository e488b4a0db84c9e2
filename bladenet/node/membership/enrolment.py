"""How an owner creates a node, and joins it to a federation."""

import secrets
from collections.abc import Callable
from pathlib import Path

from bladenet.chain.events import MemberProfile
from bladenet.data.local import load_local_dataset
from bladenet.errors import BadInput
from bladenet.node.config import NodeConfig
from bladenet.node.federation_directory import (
    read_federation_file,
    read_initial_model,
    write_federation_file,
)
from bladenet.node.learning.task_loading import load_owner_task, require_same_model
from bladenet.node.membership.clients import create_client_contact
from bladenet.node.membership_request import FORMAT, MembershipRequest, get_counting_settings
from bladenet.node.node_directory import NodeDirectory
from bladenet.primitives.signing import SigningKey
from bladenet.settings import READER_KEYS, Settings
from bladenet.storage.files import write_versioned
from bladenet.storage.keystore import write_keystore


def create_node(
    directory: NodeDirectory, config: NodeConfig, settings: Settings, password: Callable[[], str]
) -> MembershipRequest:
    """Create a node with a new key in `directory`, and return its membership request.

    The data are read first, so that an error in them leaves no files behind.
    """
    if directory.path.exists() and (not directory.path.is_dir() or any(directory.path.iterdir())):
        raise BadInput(f"{directory.path} is not empty; a node needs a folder of its own")
    profile, channels = _build_profile(config, settings)
    key = SigningKey(secrets.token_bytes(32))
    address = f"0x{key.address.hex()}"
    request = MembershipRequest(
        FORMAT,
        address,
        profile,
        channels,
        get_counting_settings(settings),
        create_client_contact(key),
    )
    keystore_password = password()
    try:
        directory.path.mkdir(parents=True, exist_ok=True)
        directory.path.chmod(0o700)  # It will hold the members' updates and the owner's alarms.
    except OSError as error:
        raise BadInput(
            f"cannot create a private folder at {directory.path}: {error.strerror}"
        ) from error
    with directory.acquire_lock():
        if directory.keystore.exists():
            raise BadInput(f"{directory.path} already holds a key")
        write_keystore(directory.keystore, key, keystore_password)
        write_versioned(directory.membership_request, request)
        directory.write_config(config)
    return request


def join_federation(directory: NodeDirectory, federation: Path, url: str) -> None:
    """Copy the federation in `federation` to the node in `directory`, and store the RPC `url`.

    From then on, `node run` stakes as soon as the node is admitted and has caught up.
    """
    federation_file, config = read_federation_file(federation), directory.read_config()
    if owner_keys := federation_file.settings.keys() & {*READER_KEYS}:
        raise BadInput(
            f"{federation} sets '{min(owner_keys)}', but only you may say how to read your files"
        )
    with directory.acquire_lock():
        if directory.has_joined() and directory.read_federation_file() != federation_file:
            raise BadInput(
                f"{directory.path} is in another federation; make a new node for this one"
            )
        model = read_initial_model(federation, federation_file)
        settings = directory.read_settings(federation_file.settings)
        if settings.task_spec.has_sensor_data and not config.task:
            load_local_dataset(settings)  # This path does not import torch.
        else:
            require_same_model(load_owner_task(config, settings), settings.seed, model)
        directory.write_config(config.model_copy(update={"rpc": url}))
        write_federation_file(directory.federation, federation_file, model)


def _build_profile(config: NodeConfig, settings: Settings) -> tuple[MemberProfile, tuple[str, ...]]:
    """Return the owner's profile, and its channels if the task has any."""
    if not settings.task_spec.has_sensor_data:
        [owner] = load_owner_task(config, settings).participants
        return MemberProfile(config.name, owner.samples, owner.classes), ()
    _, dataset = load_local_dataset(settings)
    counts = [len(rows) for rows in dataset.training[0].group_rows_by_class()]
    return MemberProfile(config.name, sum(counts), sum(map(bool, counts))), dataset.channels
