"""A report page that is rebuilt when its directory changes.

A separate process builds it, so it shares no lock, cache or interpreter with a run or a node.
"""

import ipaddress
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Self

from bladenet.errors import BladenetError
from bladenet.node.monitoring.web_server import HttpResponse, is_loopback_host_header, serve_pages
from bladenet.report.builder import PageBuilder
from bladenet.report.markup import render_template
from bladenet.report.request import ReportRequest

HTML_CONTENT_TYPE = "text/html; charset=utf-8"
WATCHED_FILES = (
    *("run.json", "ledger.sqlite", "summary.json", "evaluation.json"),
    *("model/card.json", "alarms.jsonl"),
)
# A node's chain and rows change while those files do not.
NODE_PAGE_TTL_SECONDS = 300
# The cooldown is this multiple of the build time, which limits builds to a fifth of a core.
COOLDOWN_FACTOR = 4
MIN_COOLDOWN_SECONDS = 1
BUILD_WAIT_TIMEOUT_SECONDS = 20  # After it, a request gets the previous page or a notice.


class LivePage:
    """A cached page that any thread may request. It is built only on demand."""

    def __init__(self, request: ReportRequest) -> None:
        self._builder, self._directory = PageBuilder(request), Path(request.directory)
        self._page: bytes | None = None
        self._failure: BladenetError | None = None
        self._built_version: object = None
        self._cooldown_until = -math.inf
        self._lock = threading.Lock()
        self._build_thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._builder.close()
        self._wait_for_build(None)

    def get_html(self) -> bytes:
        """Return the current page, or a notice if it is not ready or cannot be built."""
        self._refresh_page(BUILD_WAIT_TIMEOUT_SECONDS)
        return self._page or render_template("notice.html", {"live": True, "problem": None})

    def wait_until_built(self) -> None:
        """Wait for the page, and raise the error if its build failed."""
        self._refresh_page(None)
        if self._failure:
            raise self._failure

    @contextmanager
    def serve_on_loopback(self, port: int) -> Iterator[str]:
        """Serve the page on `port`, or on a free one if that is 0, and yield its URL."""
        with serve_pages(f"127.0.0.1:{port}", {"/": self.handle_request}) as bound_port:
            yield f"http://127.0.0.1:{bound_port}/"

    def handle_request(self, host: str | None, client: str) -> HttpResponse:
        """Respond only if `host` and `client` are loopback, even on a public monitor address."""
        if not (is_loopback_host_header(host) and ipaddress.ip_address(client).is_loopback):
            return HTTPStatus.FORBIDDEN, "text/plain", b"The report is served to localhost only.\n"
        return HTTPStatus.OK, HTML_CONTENT_TYPE, self.get_html()

    def _refresh_page(self, timeout_seconds: float | None) -> None:
        with self._lock:
            busy = self._build_thread and self._build_thread.is_alive()
            if not busy and time.monotonic() >= self._cooldown_until:
                version = self._get_source_version()
                if self._failure or version != self._built_version:
                    self._built_version = version
                    self._build_thread = threading.Thread(target=self._build_page, daemon=True)
                    self._build_thread.start()
        self._wait_for_build(timeout_seconds)

    def _wait_for_build(self, timeout_seconds: float | None) -> None:
        if build_thread := self._build_thread:
            build_thread.join(timeout_seconds)

    def _get_source_version(self) -> object:
        modification_times = {}
        for name in WATCHED_FILES:
            with suppress(OSError):
                modification_times[name] = (self._directory / name).stat().st_mtime_ns
        return (
            modification_times,
            None if "run.json" in modification_times else time.monotonic() // NODE_PAGE_TTL_SECONDS,
        )

    def _build_page(self) -> None:
        started = time.monotonic()
        try:
            self._builder.start()
            started = time.monotonic()  # Start-up is paid once, so the cooldown excludes it.
            self._page, self._failure = self._builder.build_html(), None
        except (BladenetError, OSError) as error:
            self._failure = error if isinstance(error, BladenetError) else BladenetError(error)
            self._page = render_template("notice.html", {"live": True, "problem": str(error)})
        elapsed_seconds = time.monotonic() - started
        self._cooldown_until = time.monotonic() + max(
            COOLDOWN_FACTOR * elapsed_seconds, MIN_COOLDOWN_SECONDS
        )
