"""Opens the job pool that the settings select: forked processes, spawned ones or Ray."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from bladenet.errors import BadInput
from bladenet.execution.pool import BatchingPool
from bladenet.execution.processes import count_usable_cores, open_process_pool, uses_gpu
from bladenet.execution.spawned import open_spawned_pool
from bladenet.models.task import Task
from bladenet.models.threads import use_single_thread
from bladenet.settings import Settings
from bladenet.tasks import TASKS

_inherited_task: Task


def require_engine(settings: Settings) -> None:
    """Raise `BadInput` if `settings.engine` is unusable, before any data are read."""
    if settings.engine == "ray":
        if settings.transport != "local":
            raise BadInput("nodes train on their own host; --engine ray needs --transport local")
        from bladenet.execution.ray_cluster import require_cluster

        require_cluster()


def open_pool(
    task: Task, settings: Settings, *, may_fork: bool = True
) -> AbstractContextManager[BatchingPool]:
    """Return a context manager for the job pool of `task` that `settings` select.

    `may_fork` must be False if the program may have used torch's threads.
    """
    if settings.engine == "ray":
        from bladenet.execution.ray_cluster import open_ray_pool

        return open_ray_pool(task, settings.device)
    if uses_gpu(settings.device):  # One process saturates the GPU.
        return open_spawned_pool(task, 1)
    process_count = settings.processes or min(count_usable_cores(), len(task.participants))
    if may_fork and _is_fork_safe(settings):
        return _open_forked_pool(task, process_count)
    return open_spawned_pool(task, process_count, lazy=not settings.processes)


def _is_fork_safe(settings: Settings) -> bool:
    """Return whether forking is safe: it copies locks without their threads, and can deadlock.

    A user's task or attack may call a threaded library, and on macOS the system libraries are
    threaded.
    """
    has_custom_attack = ":" in (settings.attack or "")
    return sys.platform == "linux" and settings.task in TASKS and not has_custom_attack


@contextmanager
def _open_forked_pool(task: Task, process_count: int) -> Iterator[BatchingPool]:
    """Yield a pool of `process_count` forked processes, which share the memory of `task`."""
    global _inherited_task
    _inherited_task = task
    gc.freeze()  # The collector writes to each object that it visits, which unshares its page.
    try:
        with open_process_pool(process_count, "fork") as executor:
            yield BatchingPool(task, lambda *call: executor.submit(_run_job, *call), process_count)
    finally:
        gc.unfreeze()


@use_single_thread()
def _run_job(function: Callable[..., object], *arguments: object) -> object:
    return function(_inherited_task, *arguments)
