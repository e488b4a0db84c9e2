"""Runs jobs without a fork: in this process, or in spawned ones that get a pickled task."""

import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import cloudpickle
import psutil

from bladenet.execution.futures import wait_for_result
from bladenet.execution.pool import BatchingPool
from bladenet.execution.processes import hide_main_module, open_process_pool
from bladenet.models.task import Task
from bladenet.models.threads import use_single_thread

SPAWN_AFTER_SECONDS = 5.0  # With less work, a run ends before new processes have imported torch.
PROCESS_BYTES = 400 * 10**6
TASK_COPIES = 3  # Per process: pickled, unpickled, and loaded by the user's module.

_pickled_task = b""


@contextmanager
def open_spawned_pool(task: Task, process_count: int, lazy: bool = False) -> Iterator[BatchingPool]:
    """Yield a pool of `process_count` spawned processes; with 1, this process runs the jobs.

    With `lazy`, this process runs the first `SPAWN_AFTER_SECONDS` of work, and then spawns only as
    many processes as fit in memory.
    """
    with ExitStack() as stack:
        yield BatchingPool(
            task, _Dispatcher(task, process_count, lazy, stack).submit, process_count
        )


class _Dispatcher:
    def __init__(self, task: Task, process_count: int, lazy: bool, stack: ExitStack) -> None:
        self._task, self._process_count, self._stack = task, process_count, stack
        self._lazy = lazy
        self._seconds_until_spawn = SPAWN_AFTER_SECONDS if lazy else 0.0
        self._executor: Executor | None = None

    def submit(self, function: Callable[..., object], *arguments: object) -> Future[Any]:
        if self._process_count > 1 and self._seconds_until_spawn <= 0 and not self._executor:
            self._try_spawn_processes()
        if self._executor:
            return _submit_call(self._executor, function, *arguments)
        start_time, future = time.monotonic(), Future[Any]()
        with use_single_thread():
            future.set_result(function(self._task, *arguments))
        self._seconds_until_spawn -= time.monotonic() - start_time
        return future

    def _try_spawn_processes(self) -> None:
        try:
            pickled_task = cloudpickle.dumps(self._task)
            if self._lazy:
                bytes_per_process = PROCESS_BYTES + TASK_COPIES * len(pickled_task)
                self._process_count = min(
                    self._process_count, psutil.virtual_memory().available // bytes_per_process
                )
            if self._process_count > 1:
                self._executor = self._start_executor(pickled_task)
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            self._process_count = 1
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(f"the task cannot be sent to other processes ({cause})", stacklevel=1)

    def _start_executor(self, pickled_task: bytes) -> Executor:
        """Start the processes, and wait until they have unpickled the task, which can also fail."""
        processes = open_process_pool(
            self._process_count, "spawn", partial(_set_pickled_task, pickled_task)
        )
        with ExitStack() as stack:
            with hide_main_module():
                executor = stack.enter_context(processes)
            for ready in [
                _submit_call(executor, _confirm_task_loaded) for _ in range(self._process_count)
            ]:
                wait_for_result(ready)
            self._stack.push(stack.pop_all())
        return executor


class _CloudPickled:
    """Unpickles as the wrapped value, even if that needs a class from the user's script."""

    def __init__(self, value: object) -> None:
        self._pickled = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self._pickled,)


def _submit_call(
    executor: Executor, function: Callable[..., object], *arguments: object
) -> Future[Any]:
    call = cloudpickle.dumps((function, arguments))
    with hide_main_module():  # The executor starts a process when it needs one.
        return executor.submit(_run_call, call)


def _set_pickled_task(pickled_task: bytes) -> None:
    global _pickled_task
    _pickled_task = pickled_task


@cache
def _load_task() -> Any:
    return cloudpickle.loads(_pickled_task)


def _run_call(call: bytes) -> _CloudPickled:
    function, arguments = cloudpickle.loads(call)
    task = _load_task()  # First, since unpickling it may import torch.
    with use_single_thread():
        return _CloudPickled(function(task, *arguments))


def _confirm_task_loaded(_task: Task) -> None:
    pass
