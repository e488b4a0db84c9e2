"""Checks that a run's daemons fit in this machine's memory."""

import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from bladenet.errors import BadInput

DAEMON_BYTES = 150 * 10**6  # Private memory, excluding the data and the shared code.
MODELS_PER_DAEMON = 7  # At the peak, as scripts/bench_large_model.py measures it.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def start_memory_measurement() -> Callable[[], int]:
    """Return a function that gives this process's peak memory growth since this call.

    An earlier peak may hide some of it.
    """
    process, earlier_peak = psutil.Process(), _get_peak_bytes()
    before = process.memory_info().rss

    def get_memory_growth() -> int:
        peak = _get_peak_bytes()
        return (peak if peak > earlier_peak else process.memory_info().rss) - before

    return get_memory_growth


def _get_peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def require_memory(daemon_count: int, data_bytes: int = 0) -> None:
    """Raise `BadInput` unless `daemon_count` daemons fit in memory with `data_bytes` each.

    Each daemon reads all the data, to find its partition.
    """
    free, bytes_per_daemon = psutil.virtual_memory().available, DAEMON_BYTES + data_bytes
    with suppress(OSError, ValueError):  # There is no such limit.
        free = min(free, int(_CONTAINER_LIMIT.read_text()))
    if (required_bytes := daemon_count * bytes_per_daemon) > free:
        raise BadInput(
            f"{daemon_count} nodes need about {required_bytes / 10**9:.1f} GB of memory, and "
            f"{free / 10**9:.1f} GB is free; run fewer peers, or use --transport local"
        )
