"""Serves a few pages over HTTP, with no authentication."""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from bladenet.errors import BadInput
from bladenet.node.config import is_loopback, split_address

HttpResponse = tuple[HTTPStatus, str, bytes]  # Status, content type and body.
PageHandler = Callable[[str | None, str], HttpResponse]  # Takes Host header and client address.

REQUEST_TIMEOUT_SECONDS = 10


@contextmanager
def serve_pages(address: str, pages: Mapping[str, PageHandler]) -> Iterator[int]:
    """Serve `pages`, which are keyed by path, on `address`, and yield the bound port."""
    host, port = split_address(address)

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), _create_handler_class(pages, local=is_loopback(host)))
    except OSError as error:
        raise BadInput(f"cannot serve on {address}: {error.strerror}") from error
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def is_loopback_host_header(host_header: str | None) -> bool:
    """Return whether `host_header` names loopback. This prevents DNS rebinding.

    A web site can point its own name at loopback, and have the owner's browser read from it.
    """
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host_header or ''}").hostname or "")
    return False


def _create_handler_class(
    pages: Mapping[str, PageHandler], local: bool
) -> type[BaseHTTPRequestHandler]:
    def route_request(path: str, host: str | None, client: str) -> HttpResponse:
        if local and not is_loopback_host_header(host):
            return HTTPStatus.FORBIDDEN, "text/plain", b"This is served to localhost only.\n"
        if handler := pages.get(path.partition("?")[0]):
            return handler(host, client)
        return HTTPStatus.NOT_FOUND, "text/plain", f"Try {' or '.join(pages)}\n".encode()

    class Handler(BaseHTTPRequestHandler):
        timeout = REQUEST_TIMEOUT_SECONDS

        def handle(self) -> None:
            with suppress(ConnectionError):  # The client disconnected before the response.
                super().handle()

        def do_GET(self) -> None:
            status, kind, body = route_request(
                self.path, self.headers["Host"], self.client_address[0]
            )
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    return Handler
