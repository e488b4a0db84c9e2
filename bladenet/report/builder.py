"""A subprocess that builds the live page.

Imports take longer than most builds, so it stays alive between them.
"""

import gc
import math
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import msgspec

from bladenet.errors import BadInput, BladenetError
from bladenet.report.request import ReportRequest

IDLE_TIMEOUT_SECONDS = 60
BUILD_TIMEOUT_SECONDS = 1800


class _BuildReply(msgspec.Struct):
    html: bytes = b""
    problem: str = ""
    bad_input: bool = False


class PageBuilder:
    """A handle on the build process. One thread at a time may start and build; any may close."""

    def __init__(self, request: ReportRequest) -> None:
        self._request = request
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._reusable_until = -math.inf
        self._closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Start the build process and send it the request, unless the last one is still usable."""
        if time.monotonic() < self._reusable_until:
            return
        with self._lock:
            self._kill_process()
            if self._closed:
                raise BladenetError("the page is no longer served")
            parent_end, child_end = Pipe()
            with child_end:
                # -P keeps the working directory from shadowing an installed package.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(child_end.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # A node's stderr is its JSON log.
                    pass_fds=[child_end.fileno()],
                    env=os.environ | {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"},
                )
            self._worker = process, parent_end
        self._exchange_message(msgspec.msgpack.encode(self._request))

    def build_html(self) -> bytes:
        """Return the page, or raise the error that the build process reported."""
        reply = msgspec.msgpack.decode(self._exchange_message(b""), type=_BuildReply)
        if reply.problem:
            raise (BadInput if reply.bad_input else BladenetError)(reply.problem)
        return reply.html

    def close(self) -> None:
        """Kill the build process, and reject any later `start`."""
        with self._lock:
            self._closed = True
            self._kill_process()

    def _exchange_message(self, message: bytes) -> bytes:
        assert self._worker
        _, connection = self._worker
        self._reusable_until = -math.inf
        with suppress(EOFError, OSError):
            connection.send_bytes(message)
            if connection.poll(BUILD_TIMEOUT_SECONDS):
                reply = connection.recv_bytes()
                # Well before the process exits on its idle timeout.
                self._reusable_until = time.monotonic() + IDLE_TIMEOUT_SECONDS / 2
                return reply
        raise BladenetError(
            f"the page's build process died, or exceeded its timeout of {BUILD_TIMEOUT_SECONDS} s"
        )

    def _kill_process(self) -> None:
        if self._worker:
            process, _ = self._worker
            process.kill()
            process.wait()


def _serve_builds(connection: Connection) -> None:
    gc.set_threshold(100_000)  # The same threshold as the command line.
    from bladenet.report.page import build_page

    request = msgspec.msgpack.decode(connection.recv_bytes(), type=ReportRequest)
    connection.send_bytes(b"")
    while connection.poll(IDLE_TIMEOUT_SECONDS):
        connection.recv_bytes()
        try:
            reply = _BuildReply(build_page(request, live=True).html)
        except BladenetError as error:
            reply = _BuildReply(problem=str(error), bad_input=isinstance(error, BadInput))
        except Exception as error:  # No terminal would show its traceback.
            reply = _BuildReply(problem=repr(error))
        connection.send_bytes(msgspec.msgpack.encode(reply))


if __name__ == "__main__":
    _serve_builds(Connection(int(sys.argv[1])))
