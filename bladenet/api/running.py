"""`bladenet.run`, which the command of that name wraps."""

import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from bladenet.api.plugin_names import extract_plugins
from bladenet.errors import BadInput, BladenetError
from bladenet.execution.selection import open_pool
from bladenet.experiments.components import resolve_components
from bladenet.models.custom.torch_task import TorchTask
from bladenet.models.task import Task
from bladenet.primitives.signing import SigningKey
from bladenet.runner.backend import RunBackend, RunContext
from bladenet.runner.diagnosis import ModelProblem
from bladenet.runner.in_process import open_in_process_backend
from bladenet.runner.launcher import finish_run, open_run, train_federation
from bladenet.runner.observer import Observer
from bladenet.settings import merge_settings, read_raw_settings
from bladenet.storage.run_directory import RunDirectory

type AnyPath = str | PathLike[str]
type AnyTask = str | TorchTask | Task | Callable[..., TorchTask | Task]


class Summary(TypedDict):
    """The content of `summary.json`, as in docs/formats.md. Amounts of wei are decimal strings."""

    format: int
    source: str
    chain: str
    contract: str | None
    seconds: float
    seconds_per_round: float | None
    peers: int
    rounds: int
    head: str
    model_digest: str
    test: dict[str, float | None]
    model_problem: NotRequired[ModelProblem]
    updates: dict[str, int]
    pay: dict[str, str]
    members: list[dict[str, Any]]
    parties: NotRequired[list[dict[str, Any]]]
    gant: NotRequired[dict[str, Any]]
    gant_earlier: NotRequired[dict[str, Any]]


def run(
    task: AnyTask | None = None,
    *,
    out: AnyPath,
    data: AnyPath | None = None,
    peers: int | None = None,
    rounds: int | None = None,
    seed: int | None = None,
    chain: str | None = None,
    config: AnyPath | None = None,
    resume: bool = False,
    keystore: AnyPath | None = None,
    password: str | None = None,
    observer: Observer | None = None,
    **settings: object,
) -> Summary:
    """Train with N peers on this machine, pay them, and write the run to the directory `out`.

    `settings` are any others of docs/reference.md, with a dict for a table. They override the TOML
    file `config`. `keystore` and `password` pay for a `chain` that is a URL.

    It raises `BadInput` for invalid input, and `BladenetError` if the run fails or its model is not
    finite. A model at chance level gives a `RuntimeWarning`.
    """
    common_settings = {"task": task, "data": data, "peers": peers, "rounds": rounds, "seed": seed}
    raw_settings = read_raw_settings(Path(config) if config else None, {}, ())
    overrides = {
        k: v for k, v in (common_settings | {"chain": chain} | settings).items() if v is not None
    }
    raw_settings, allowed_plugins = extract_plugins(merge_settings(raw_settings, overrides))
    load_buyer_key = partial(_unlock_keystore, Path(keystore), password) if keystore else None
    raw_settings = read_raw_settings(None, raw_settings, ())
    summary = run_from_settings(
        raw_settings,
        allowed_plugins,
        Path(out),
        resume=resume,
        load_buyer_key=load_buyer_key,
        observer=observer,
    )
    if warning := check_final_model(summary, Path(out)):
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return summary


def check_final_model(summary: Summary, output_directory: Path) -> str | None:
    """Return a warning if `summary` reports a chance-level model. Raise for a non-finite one."""
    if (problem := summary.get("model_problem")) is None:
        return None
    message = f"{output_directory}: {problem['message']}"
    if problem["kind"] == "non_finite":
        raise BladenetError(message)
    return message


def run_from_settings(
    raw_settings: Mapping[str, Any],
    allowed_plugins: Collection[object],
    output_directory: Path,
    *,
    resume: bool,
    load_buyer_key: Callable[[], SigningKey] | None,
    observer: Observer | None,
) -> Summary:
    """Launch the run that `raw_settings` describe in `output_directory`, and return its summary.

    Only `allowed_plugins` may be imported. `load_buyer_key` unlocks the key that pays on a remote
    chain.
    """
    raw_settings, url = dict(raw_settings), get_chain_url(raw_settings)
    if url:
        if raw_settings.setdefault("transport", "grpc") != "grpc":
            raise BadInput("a chain by URL needs --transport grpc, which is then the default")
        raw_settings["chain"] = "remote"
    may_fork = "torch" not in sys.modules
    with open_run(raw_settings, RunDirectory(output_directory), observer, resume=resume) as context:
        if context.directory.summary.exists():
            return cast(Summary, context.directory.read_summary())
        with _open_backend(context, url, load_buyer_key, allowed_plugins) as backend:
            # The chain starts in the background while torch and the data load.
            components = resolve_components(context.settings, allowed_plugins)
            with open_pool(components.task, context.settings, may_fork=may_fork) as pool:
                result = train_federation(context, backend, components, pool)
        return cast(Summary, finish_run(context, result))


def get_chain_url(raw_settings: Mapping[str, Any]) -> str | None:
    """Return the `chain` of `raw_settings` if it is a URL.

    A URL may hold an API key, so it must reach neither the settings nor a message about them.
    """
    chain = raw_settings.get("chain")
    return chain if isinstance(chain, str) and not chain.isalpha() else None


def _open_backend(
    context: RunContext,
    url: str | None,
    load_buyer_key: Callable[[], SigningKey] | None,
    allowed_plugins: Collection[object],
) -> AbstractContextManager[RunBackend]:
    settings = context.settings
    if settings.chain == "remote" and url is None:
        raise BadInput("chain = remote stands for a URL, which is never stored; give --chain URL")
    if url is None and load_buyer_key:
        raise BadInput("--keystore goes with --chain URL; a local chain's keys come from the seed")
    if settings.transport == "local":
        return open_in_process_backend(context)
    from bladenet.runner.multiprocess import backend, remote_chain  # Imports web3, which is slow.

    backend.validate_daemon_settings(settings)
    if url is None:
        return backend.open_multiprocess_backend(context, allowed_plugins)
    endpoint = remote_chain.probe_endpoint(url, settings)
    if load_buyer_key is None:
        raise BadInput("--chain URL needs --keystore; keys from a seed are for local chains only")
    chain = remote_chain.RemoteChain(settings, context.directory, endpoint, load_buyer_key())
    return backend.open_multiprocess_backend(context, allowed_plugins, chain)


def _unlock_keystore(keystore: Path, password: str | None) -> SigningKey:
    from bladenet.storage.keystore import read_keystore

    if password is None:
        raise BadInput(f"{keystore} needs its password")
    return read_keystore(keystore, password)
