"""Starts worker processes that never outlive this one."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from types import ModuleType
from typing import Literal

from bladenet.errors import BladenetError


def count_usable_cores() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def uses_gpu(device: str) -> bool:
    """Return whether `device` resolves to CUDA.

    After False it is still safe to fork: `device_count` does not initialise CUDA.
    """
    if device == "cpu" or (device == "auto" and "torch" not in sys.modules):
        return False
    import torch

    from bladenet.models.training import select_device

    if device == "auto" and not torch.cuda.device_count():
        return False
    return select_device(device).type == "cuda"


@contextmanager
def open_process_pool(
    process_count: int,
    start_method: Literal["fork", "spawn"],
    initializer: Callable[[], None] | None = None,
) -> Iterator[ProcessPoolExecutor]:
    """Yield an executor of `process_count` processes, each of which first calls `initializer`.

    A fork shares memory, but copies locks without their threads. So use the `start_method` "fork"
    only before any thread starts, and "spawn" for work that reads files: polars has threads.
    """
    executor = ProcessPoolExecutor(
        process_count,
        multiprocessing.get_context(start_method),
        _initialize_worker,
        (initializer, gc.get_threshold()),
    )
    try:
        executor.submit(os.getpid)  # The first job forks them all.
        yield executor
    except BaseException as error:
        workers = list((executor._processes or {}).values())
        executor.kill_workers()  # It does not wait, and neither does a later `shutdown`.
        for worker in workers:
            worker.join()
        if isinstance(error, BrokenProcessPool):
            raise BladenetError("a training process died, perhaps out of memory") from error
        raise
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def hide_main_module() -> Iterator[None]:
    """Replace `__main__` within the context, so that a spawned process does not re-run it."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _initialize_worker(
    initializer: Callable[[], None] | None, gc_threshold: tuple[int, ...]
) -> None:
    gc.set_threshold(*gc_threshold)  # A spawned process does not inherit it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    if initializer:
        initializer()


def exit_with_parent() -> None:
    """Block until the parent process ends, and then exit this one."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
