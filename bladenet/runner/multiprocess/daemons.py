"""A run's daemons: processes that serve as `bladenet node run` does, and end with this one.

They are forked from a server that has only imported the code, which spares each of them seconds
of CPU and most of its memory. Keys, the chain's URL and a user's task reach them through a pipe,
never the disk.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec
import structlog

from bladenet.errors import BladenetError
from bladenet.execution.processes import exit_with_parent, hide_main_module
from bladenet.node.learning.task_loading import ManagedNodeDirectory
from bladenet.node.monitoring.status import configure_json_logging
from bladenet.primitives.signing import SigningKey

STOP_TIMEOUT_SECONDS = 0.5  # A daemon may be killed at any point, so its work is not awaited.

_PRELOADED = [__name__, "bladenet.node.service"]
_LOG_KEYS = ("event", "level", "timestamp")


class DaemonSpec(NamedTuple):
    """The name, directory and key of one daemon to start."""

    name: str
    path: Path
    key: SigningKey
    is_seeded_run: bool  # As in `service.run_node`.


def start_fork_server() -> None:
    """Start the fork server and return at once, so that it imports while the caller loads data."""
    forkserver.set_forkserver_preload(_PRELOADED)
    resource_tracker.ensure_running()  # First, since starting it resets the signal mask.
    previous_safe_path = os.environ.get("PYTHONSAFEPATH", "")
    os.environ["PYTHONSAFEPATH"] = "1"  # Prevents imports from the working directory.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Inherited by the server.
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.environ["PYTHONSAFEPATH"] = previous_safe_path


class Daemon:
    """A running node process and its log."""

    def __init__(self, name: str, process: BaseProcess, log: TextIO) -> None:
        self.name, self.process, self._log = name, process, log
        self._unfinished_line = ""
        self._error = self._last_plain_line = ""

    def read_warnings(self) -> list[str]:
        """Return the new warnings in the log. Raise `BladenetError` if the daemon has exited."""
        status = self.process.exitcode  # Read first: after an exit, the log is complete.
        *lines, self._unfinished_line = (self._unfinished_line + self._log.read()).split("\n")
        warnings = []
        for line in filter(None, lines):
            try:
                entry = msgspec.json.decode(line, type=dict[str, Any])
            except msgspec.DecodeError:
                self._last_plain_line = line  # Such as the end of a traceback.
                continue
            if entry.get("level") == "error":
                self._error = str(entry.get("cause"))
            elif entry.get("level") == "warning":
                details = (f"{k}: {v}" for k, v in entry.items() if v and k not in _LOG_KEYS)
                warnings.append(f"{entry['event']} ({'; '.join(details)})")
        if status is not None:
            raise BladenetError(
                f"the node of {self.name} ended: {self._describe_exit(status)}. "
                f"Its log is {self._log.name}; continue with --resume"
            )
        return warnings

    def _describe_exit(self, status: int) -> str:
        if status == -signal.SIGKILL:
            return "it was killed, perhaps out of memory"
        if status < 0:
            return f"it received the signal '{signal.strsignal(-status)}'"
        return (self._error or self._last_plain_line) if status else "it was told to stop"


@contextmanager
def run_daemons(
    nodes: Sequence[DaemonSpec], url: str, logs: Path, pickled_plugins: bytes
) -> Iterator[list[Daemon]]:
    """Run a daemon for each of `nodes` on the chain at `url`, and stop them all on exit.

    Each appends to the file in `logs` that is named after its directory.
    """
    context, daemons = multiprocessing.get_context("forkserver"), list[Daemon]()
    logs.mkdir(exist_ok=True)
    with ExitStack() as stack:
        stack.callback(_stop_daemons, daemons)
        for name, path, key, is_seeded_run in nodes:
            log_file = logs / f"{path.name}.log"
            log = stack.enter_context(log_file.open("a+", encoding="utf-8", errors="replace"))
            arguments = (path, key.secret, url, log_file, pickled_plugins, is_seeded_run)
            process = context.Process(target=_run_daemon, args=arguments)
            with hide_main_module():
                process.start()
            daemons.append(Daemon(name, process, log))
        yield daemons


def _stop_daemons(daemons: list[Daemon]) -> None:
    try:
        for daemon in daemons:
            daemon.process.terminate()
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        for daemon in daemons:
            daemon.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for daemon in daemons:
            daemon.process.kill()
            daemon.process.join()


def _run_daemon(
    path: Path, secret: bytes, url: str, log_file: Path, pickled_plugins: bytes, is_seeded_run: bool
) -> None:
    from bladenet.node.service import run_node  # The launcher does not need gRPC.

    gc.freeze()  # A garbage collection would copy the pages that all daemons share.
    os.setsid()  # The launcher handles Ctrl-C.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with log_file.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    configure_json_logging()
    try:
        run_node(
            ManagedNodeDirectory(path, url, pickle.loads(pickled_plugins)),
            SigningKey(secret),
            is_seeded_run=is_seeded_run,
        )
    except BladenetError as error:
        structlog.get_logger().error("stopped", cause=str(error))
        sys.exit(1)
