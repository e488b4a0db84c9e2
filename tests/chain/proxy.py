"""An RPC server that misbehaves, or is slow or limited, in front of a real one."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import requests


class HttpReply(NamedTuple):
    status: int
    body: bytes
    location: str = ""


GATEWAY_TIMEOUT = HttpReply(504, b"<html>Gateway Timeout</html>")


def create_failing_gateway(failure=GATEWAY_TIMEOUT, lagging_lookup_count=2):
    """Return an `handle_request` that delivers each transaction and then replies with `failure`.

    The next `lagging_lookup_count` lookups by hash find nothing, as on a server that is behind.
    """
    remaining_count = 0

    def handle_request(method, params, forward):
        nonlocal remaining_count
        if remaining_count and method in ("eth_getTransactionByHash", "eth_getTransactionReceipt"):
            remaining_count -= 1
            return {"result": None}
        reply = forward()
        if method != "eth_sendRawTransaction":
            return reply
        remaining_count = lagging_lookup_count
        return failure

    return handle_request


@contextmanager
def run_proxy(url, answer):
    """`answer(method, params, forward)` returns the reply, or None to drop the connection."""
    session = requests.Session()
    session.trust_env = False

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))

            def forward_request():
                return session.post(url, json=request, timeout=30).json()

            reply = answer(request["method"], request["params"], forward_request)
            if reply is not None:
                is_raw = isinstance(reply, HttpReply)
                status, body, to = reply if is_raw else HttpReply(200, json.dumps(reply).encode())
                self.send_response(status)
                if to:
                    self.send_header("Location", to)
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
