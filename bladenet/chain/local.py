"""Starts and stops a Ganache or Anvil subprocess, by default on loopback."""

import fcntl
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Literal, Self

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from bladenet.chain.install import NPM_PACKAGES_DIRECTORY, ensure_node_modules, find_node_program
from bladenet.chain.local_domain import LOCAL_CHAIN_ID
from bladenet.chain.rpc_errors import RpcUnavailableError
from bladenet.errors import BadInput, BladenetError

ChainKind = Literal["ganache", "anvil"]

LOOPBACK = IPv4Address("127.0.0.1")
START_TIMEOUT_SECONDS = 120  # Generous, since the chain starts while the cores are busy.
STOP_TIMEOUT_SECONDS = 20  # Anvil writes its whole state as it stops.
EXIT_TIMEOUT_SECONDS = 2  # Between a killed chain's closed socket and its exit status.

NODE_FLAGS = (
    "--max-semi-space-size=64",  # Fewer collections save a tenth of Ganache's work.
    "--no-validate-asm",  # Half of its start would go to compiling a pairing library.
    "--single-threaded-gc",  # Training has the other cores.
)
_STORED_FILES: dict[ChainKind, tuple[str, ...]] = {
    "ganache": ("CURRENT",),
    "anvil": ("state.json", "dump.json"),
}


class LocalChain:
    """A context manager that starts a chain on entry, without waiting for it; `url` waits.

    The state is stored in `directory`; with None it is discarded. With `copy`, the chain runs on a
    temporary copy of that state. Port 0 takes any free port. Whoever can reach `host` can rewrite
    the state. With `block_seconds` 0, each transaction is mined at once.
    """

    def __init__(
        self,
        kind: ChainKind,
        directory: Path | None,
        *,
        copy: bool = False,
        host: IPv4Address = LOOPBACK,
        port: int = 0,
        block_seconds: float = 0,
    ) -> None:
        self.kind, self.block_seconds = kind, block_seconds
        self._directory = directory
        self._copy = copy
        self._connect_host = LOOPBACK if host.is_unspecified else host
        self._arguments = [str(value) for value in (host, port, LOCAL_CHAIN_ID, block_seconds)]
        self._url: str | None = None
        self._url_lock = threading.Lock()

    def __enter__(self) -> Self:
        node, script = find_node_program("node"), NPM_PACKAGES_DIRECTORY / self.kind / "host.cjs"
        modules = ensure_node_modules(self.kind)
        self._url = None
        with ExitStack() as stack:
            if self._directory and not self._copy:
                directory, state_mode = self._directory.resolve(), "keep"
                try:
                    directory.mkdir(parents=True, exist_ok=True)
                except OSError as error:
                    raise BadInput(f"cannot create {directory}: {error.strerror}") from error
            else:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="bladenet-chain-"))
                directory, state_mode = Path(scratch), "discard"
                if self._directory:
                    _copy_state(self.kind, self._directory, directory)
            self._stderr_file = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            with _lock_directory(directory, fcntl.LOCK_EX) as lock:
                self._process = subprocess.Popen(
                    [node, *NODE_FLAGS, script, modules, directory, *self._arguments, state_mode],
                    env=_build_node_environment(),
                    stdin=subprocess.PIPE,  # The chain stops when this pipe closes.
                    stdout=subprocess.PIPE,
                    stderr=self._stderr_file,
                    pass_fds=[lock],  # The directory stays locked until the chain itself has ended.
                    start_new_session=True,  # This process handles Ctrl-C.
                )
            stack.enter_context(self._process)
            stack.callback(self._stop_process)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self._cleanup:
            if isinstance(error, RpcUnavailableError):
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(EXIT_TIMEOUT_SECONDS)
                    raise BladenetError(
                        f"{self.kind} has stopped: {self._describe_exit()}"
                    ) from error

    def close(self) -> None:
        """Stop the chain, and wait until it has written its state."""
        self._cleanup.close()

    @property
    def pid(self) -> int:
        """The ID of the chain's process, and of its process group."""
        return self._process.pid

    @property
    def url(self) -> str:
        """The chain's RPC URL. The first access waits until the chain listens."""
        with self._url_lock:
            if self._url is None:
                self._url = f"http://{self._connect_host}:{self._read_port()}"
            return self._url

    def monitor_process(self, seconds: float | None) -> None:
        """Wait for `seconds`, or forever if None, and raise if the chain exits meanwhile."""
        assert self.url and self._process.stdout  # It prints nothing more, so the pipe only closes.
        if select.select([self._process.stdout], [], [], seconds)[0]:
            raise BladenetError(f"{self.kind} has stopped: {self._describe_exit()}")

    def _describe_exit(self) -> str:
        """Return why the chain's process, which has closed its output, exited."""
        if (status := self._process.wait()) < 0:
            return f"it was killed by {signal.Signals(-status).name}"
        output = os.pread(self._stderr_file.fileno(), 1000, 0).decode(errors="replace")
        return " ".join(output.split()) or f"it exited with status {status}"

    def _read_port(self) -> int:
        output = self._process.stdout
        assert output is not None
        if output.closed:
            raise BladenetError(f"{self.kind} was stopped before it had started")
        if not select.select([output], [], [], START_TIMEOUT_SECONDS)[0]:
            raise BladenetError(f"{self.kind} did not start within {START_TIMEOUT_SECONDS} s")
        if line := output.readline():
            return int(line)
        raise BladenetError(f"{self.kind} did not start: {self._describe_exit()}")

    def _stop_process(self) -> None:
        # A signal rather than closing the pipe, which a forked process of ours may hold open.
        self._process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_TIMEOUT_SECONDS)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)


def parse_chain_kind(chain: str) -> ChainKind | None:
    """Return the kind that the setting `chain` names, or None if it is not a local chain."""
    return next((kind for kind in _STORED_FILES if kind == chain), None)


def detect_chain_kind(directory: Path) -> ChainKind | None:
    """Return the kind of chain stored in `directory`, or None if it is missing or empty.

    Raise `BadInput` if it holds other files.
    """
    for kind in _STORED_FILES:
        if _has_chain_state(kind, directory):
            return kind
    if directory.is_dir() and any(entry.name != "lost+found" for entry in directory.iterdir()):
        raise BadInput(f"{directory} is not empty, and holds no chain")
    return None


def _build_node_environment() -> dict[str, str]:
    """Return an environment without extra certificates and with one I/O thread.

    Node would otherwise read certificates that no chain needs, and pass Ganache's reads among
    threads.
    """
    environment = {
        name: value for name, value in os.environ.items() if name != "NODE_EXTRA_CA_CERTS"
    }
    return environment | {"UV_THREADPOOL_SIZE": "1"}


def _has_chain_state(kind: ChainKind, directory: Path) -> bool:
    return any((directory / name).is_file() for name in _STORED_FILES[kind])


def _copy_state(kind: ChainKind, stored: Path, copy: Path) -> None:
    if stored.is_dir():
        with _lock_directory(stored, fcntl.LOCK_SH):
            for file in filter(Path.is_file, stored.iterdir()):
                shutil.copyfile(file, copy / file.name)
    if not _has_chain_state(kind, copy):
        raise BadInput(f"{stored} holds no {kind} chain")


@contextmanager
def _lock_directory(directory: Path, mode: int) -> Iterator[int]:
    """Lock `directory`, waiting for the chain of a killed run to write its state and stop."""
    retrying = Retrying(
        retry=retry_if_exception_type(BlockingIOError),
        stop=stop_after_delay(STOP_TIMEOUT_SECONDS),
        wait=wait_fixed(0.05),
        reraise=True,
    )
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            retrying(fcntl.flock, descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"another run is using the chain in {directory}") from None
        yield descriptor
    finally:
        os.close(descriptor)
