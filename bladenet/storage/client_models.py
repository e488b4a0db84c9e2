"""Writes each client's own model of a model-fair run, in a directory that `predict` accepts."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bladenet.consensus.membership import Member
from bladenet.models.task import Task, TaskMapper
from bladenet.primitives.types import Address
from bladenet.roles.peer_state import PeerState
from bladenet.storage.json_signing import DocumentSigner
from bladenet.storage.model_directory import write_model

_SAFE_DIRECTORY_NAME = re.compile(r"\w[\w.\- ]{0,59}")


def get_client_directory(client: Member) -> Path:
    """Return the model directory of `client`, relative to the run's.

    Names come from users' data, so an unsafe one is replaced by the address.
    """
    is_safe = _SAFE_DIRECTORY_NAME.fullmatch(client.name)
    return Path("parties", client.name if is_safe else f"0x{client.address.hex()}")


def write_client_models(
    run_path: Path,
    peer_state: PeerState,
    order: Iterable[Address],
    task: Task,
    run_all: TaskMapper,
    signer: DocumentSigner,
) -> list[dict[str, Any]]:
    """Write and test each client's model in `order`, and return the summary's `parties`."""
    member_set, rows = peer_state.ledger.member_set, []
    for client in (
        member_set.peers_by_address[peer] for peer in order if peer in member_set.client_addresses
    ):
        model, directory = peer_state.get_model(client.address), get_client_directory(client)
        outcome = task.finish(model, run_all)
        (run_path / directory).parent.mkdir(exist_ok=True)
        write_model(run_path / directory, model, {"source": task.source, **outcome.card}, signer)
        rows.append({"name": client.name, "model": directory.as_posix(), "test": outcome.test})
    return rows
