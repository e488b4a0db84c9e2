"""Runs jobs on a Ray cluster that is already running.

A job is a pure function of its arguments, so Ray may repeat one whose process or host is lost.
"""

import logging
import os
import pickle
import signal
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from bladenet.errors import BadInput, BladenetError
from bladenet.execution.pool import BatchingPool
from bladenet.extras import require_extra
from bladenet.models.task import Task

with require_extra("ray"):
    import ray
    from ray import cloudpickle
    from ray.exceptions import RayError, RayTaskError

# Per job. After that many, the job itself is the likely cause of the host failures. Kills by Ray's
# memory monitor do not count.
MAX_RETRIES = 5
CONNECT_TIMEOUT_SECONDS = 5  # Ray itself would retry an unreachable address for minutes.
# With other versions on some hosts, a result would depend on where each job happened to run.
VERSION_MATCHED_PACKAGES = ("torch", "numpy")
LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}

_serialize: Callable[[object], bytes] = cloudpickle.dumps


class RayCluster:
    """Submits jobs to the connected cluster, each with a CPU and, if `device` selects it, a GPU."""

    def __init__(self, device: str) -> None:
        resources = ray.cluster_resources()
        gpu = device == "cuda" or (device == "auto" and "GPU" in resources)
        self._required_resources = ("CPU", "GPU") if gpu else ("CPU",)
        for resource in self._required_resources:
            if resources.get(resource, 0) < 1:
                raise BadInput(f"the Ray cluster has no {resource}, so no job would ever start")
        # Without max_calls, Ray would start a new process for each job on a GPU.
        remote = ray.remote(num_cpus=1, num_gpus=int(gpu), max_calls=0, max_retries=MAX_RETRIES)
        self._remote = remote(_run_remote_job)

    def count_slots(self) -> int:
        """Return how many jobs can run at once on the hosts that are alive now."""
        resources = ray.cluster_resources()
        return int(min(resources.get(resource, 0) for resource in self._required_resources))

    def put_object(self, value: object) -> ray.ObjectRef[Any]:
        """Put `value` in the object store, and return its reference.

        Each host fetches it once, and its processes share the numpy arrays, read-only.
        """
        try:
            return ray.put((_get_package_versions(), value))
        except (TypeError, pickle.PicklingError) as error:
            cause = error.__cause__ or error
            raise BadInput(f"the task cannot be sent to other hosts: {cause}") from error
        except RayError as error:  # Both this host's object store and its disk are full.
            raise BladenetError(f"Ray cannot store the task: {error}") from error

    def submit(
        self, shared: ray.ObjectRef[Any], function: Callable[..., object], *arguments: object
    ) -> Future[Any]:
        """Call `function(value, *arguments)` remotely, where `shared` refers to `value`.

        A process caches the value from job to job.
        """
        future: Future[Any] = Future()
        # The list stops Ray from deserializing `shared` for every job. Pickling the arguments stops
        # it from passing read-only arrays that pin its object store.
        running = self._remote.remote([shared], _serialize((function, arguments)))
        running.future().add_done_callback(partial(_forward_result, future))
        return future


def require_cluster() -> None:
    """Raise `BadInput` unless Ray is connected, or RAY_ADDRESS names a reachable head node."""
    if not ray.is_initialized():
        _get_head_address()


@contextmanager
def open_ray_pool(task: Task, device: str) -> Iterator[BatchingPool]:
    """Yield a pool that runs the jobs of `task` on the Ray cluster, on `device`."""
    with connect_cluster(device) as cluster:
        yield BatchingPool(
            task, partial(cluster.submit, cluster.put_object(task)), max(cluster.count_slots(), 1)
        )


@contextmanager
def connect_cluster(device: str) -> Iterator[RayCluster]:
    """Yield a `RayCluster`. Exiting ends its jobs, unless the program had connected itself."""
    if ray.is_initialized():
        yield RayCluster(device)
        return
    try:
        _initialize_ray(_get_head_address())
        yield RayCluster(device)
    finally:
        ray.shutdown()


def _get_head_address() -> str:
    """Return RAY_ADDRESS, after checking that it accepts connections.

    By default Ray would start a cluster, or send all data to any that it finds on this machine,
    even another user's.
    """
    address = os.environ.get("RAY_ADDRESS", "")
    advice = "set RAY_ADDRESS to the HOST:PORT of a running Ray cluster's head"
    if not address:
        raise BadInput(f"--engine ray starts no cluster; {advice}")
    try:
        head = urlsplit(f"//{address}")
        if not (head.hostname and head.port):
            raise ValueError(address)
        socket.create_connection((head.hostname, head.port), CONNECT_TIMEOUT_SECONDS).close()
    except ValueError as error:
        raise BadInput(f"RAY_ADDRESS = {address} is not a HOST:PORT; {advice}") from error
    except OSError as error:
        raise BadInput(f"no Ray cluster answers at {address} ({error}); {advice}") from error
    return address


def _initialize_ray(address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    # Without a working_dir, a host would prefer the code that it has at our current path.
    with tempfile.TemporaryDirectory() as empty:
        environment = {"py_modules": _find_local_module_paths(), "working_dir": empty}
        try:
            ray.init(address, runtime_env=environment, logging_level=logging.ERROR)
        except (ConnectionError, RayError, RuntimeError, ValueError) as error:
            cause = error.__cause__ or error
            raise BadInput(f"cannot join the Ray cluster at {address}: {cause}") from error
        finally:
            if signal.getsignal(signal.SIGTERM) != on_sigterm:
                signal.signal(signal.SIGTERM, on_sigterm)


def _forward_result(future: Future[Any], done: Future[bytes]) -> None:
    try:
        future.set_result(pickle.loads(done.result()))
    except RayTaskError as error:
        future.set_exception(error.cause if isinstance(error.cause, BladenetError) else error)
    except RayError as error:
        future.set_exception(BladenetError(f"the Ray cluster could not finish a job: {error}"))
    except Exception as error:
        future.set_exception(error)


def _run_remote_job(shared: list[ray.ObjectRef[Any]], call: bytes) -> bytes:
    function, arguments = pickle.loads(call)
    return _serialize(function(_fetch_object(*shared), *arguments))


@lru_cache(maxsize=1)
def _fetch_object(shared: ray.ObjectRef[Any]) -> object:
    host = f"the host {socket.gethostname()}"
    try:
        versions, value = ray.get(shared)
    except RayError as error:
        cause = str(error).partition("\n")[0]
        raise BladenetError(f"{host} cannot load the task: {cause}") from error
    for name, local_version in _get_package_versions().items():
        if local_version != versions[name]:
            raise BadInput(
                f"{host} has {name} {local_version} and not {versions[name]}; "
                "install the same versions on all of the cluster"
            )
    return value


def _get_package_versions() -> dict[str, str]:
    return {name: version(name).partition("+")[0] for name in VERSION_MATCHED_PACKAGES}


def _find_local_module_paths() -> list[str]:
    """Return the paths of bladenet, and of each imported module that is not installed."""
    stdlib_directory, paths = Path(sysconfig.get_path("stdlib")), set()
    for name, module in sys.modules.copy().items():
        spec = getattr(module, "__spec__", None)
        if "." in name or spec is None or spec.name != name:
            continue
        for path in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
            installed = path.is_relative_to(stdlib_directory) or LIBRARY_DIRECTORIES & {*path.parts}
            is_source = path.is_dir() if spec.submodule_search_locations else path.suffix == ".py"
            if name == "bladenet" or (is_source and not installed):
                paths.add(str(path.absolute()))
    return sorted(paths)
