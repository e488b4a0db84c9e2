"""web3's HTTP provider under bladenet's policy: wait out rate limits, and never show the URL."""

import logging
import re
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential
from web3 import BaseProvider, HTTPProvider, Web3
from web3.middleware import ExtraDataToPOAMiddleware
from web3.types import RPCEndpoint, RPCResponse

import bladenet.chain.wallet  # noqa: F401  # Undoes a side effect of importing web3.
from bladenet.chain.rpc_errors import RpcBusyError, RpcError, RpcUnavailableError
from bladenet.errors import BadInput

MAX_MESSAGE_CHARACTERS = 300
MIN_SECRET_LENGTH = 6  # Shorter parts of a URL, such as "v3", are also parts of ordinary words.
BUSY_ATTEMPTS = 11  # Their backoff adds up to over a minute, the window of most rate limits.
BUSY_BACKOFF = wait_exponential(multiplier=0.1, max=20)

_GATEWAY_STATUSES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
# Some providers answer a rate limit with status 200, and no two agree on its code.
_RATE_LIMIT = re.compile(r"rate.?limit|request (rate|limit)|too many requests|per second", re.I)
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]*")


class Provider(HTTPProvider):
    """An HTTP provider that raises `RpcError` or `RpcUnavailableError` for each failed request.

    web3 therefore never sees a revert, and cannot follow a CCIP read to another URL. `host` is the
    host and port: any other part of `url` may hold an API key.
    """

    logger = logging.Logger(__name__, logging.WARNING)  # web3's debug messages quote the URL.

    def __init__(self, url: str, timeout_seconds: float) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise BadInput("an RPC URL starts with http:// or https://, and then its host")
        login, _, self.host = parts.netloc.rpartition("@")
        rest = "/".join((login, parts.path, parts.query, parts.fragment))
        words = {word for text in (rest, unquote(rest)) for word in re.split(r"[/:?&=#]", text)}
        secrets = (word for word in words if len(word) >= MIN_SECRET_LENGTH)
        self._secrets = sorted(secrets, key=len, reverse=True)
        session = requests.Session()
        # A proxy from the environment cannot reach our loopback.
        session.trust_env = parts.hostname not in ("127.0.0.1", "localhost", "::1")
        session.hooks["response"].append(_require_status_ok)
        # web3's own retries would repeat a send whose outcome is unknown.
        super().__init__(url, {"timeout": timeout_seconds}, session, None)

    @retry(
        retry=retry_if_exception_type(RpcBusyError),
        wait=BUSY_BACKOFF,
        stop=stop_after_attempt(BUSY_ATTEMPTS),
        reraise=True,
    )
    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        """Return the response to `method`, which always has a result."""
        match self._post_request(method, params):
            case {"error": dict(error)}:
                message = self._redact_secrets(str(error.get("message")))
                if _RATE_LIMIT.search(message):
                    raise RpcBusyError(f"{self.host} is busy: {message}")
                raise RpcError(f"{method} failed: {message}", error.get("data"))
            case {"result": result} if _is_valid_result(method, result):
                return {"jsonrpc": "2.0", "id": 0, "result": result}
        raise RpcUnavailableError(f"the answer from {self.host} to {method} is not valid JSON-RPC")

    def _post_request(self, method: RPCEndpoint, params: Any) -> object:
        """No error is chained to ours, because those of `requests` quote the URL."""
        try:
            return super().make_request(method, params)
        except requests.HTTPError as error:
            response = error.response
        except (requests.RequestException, ValueError, RecursionError) as error:
            cause = type(error).__name__
            raise RpcUnavailableError(f"no RPC server answers at {self.host} ({cause})") from None
        status = response.status_code
        message = f"{self.host} answered HTTP status {status}"
        # A gateway can fail after it has delivered a transaction, so a send is not repeated here.
        is_send = method == "eth_sendRawTransaction"
        if status == HTTPStatus.TOO_MANY_REQUESTS or (status in _GATEWAY_STATUSES and not is_send):
            raise RpcBusyError(f"{message}, {HTTPStatus(status).phrase.lower()}")
        if is_send and status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise RpcUnavailableError(message)
        with suppress(ValueError, RecursionError, KeyError, TypeError):
            return {"error": {"message": message, **response.json()["error"]}}
        return {"error": {"message": message}}

    def _redact_secrets(self, message: str) -> str:
        """Providers quote the key that they refuse."""
        for secret in self._secrets:
            message = message.replace(secret, "...")
        return "".join(filter(str.isprintable, message[:MAX_MESSAGE_CHARACTERS]))


def create_client(provider: Provider) -> Web3:
    """Return a client without web3's default middleware, which would add requests to each call.

    The one that it keeps lets it read blocks of proof-of-authority chains, such as Besu's QBFT.
    """
    return Web3(provider, middleware=[(ExtraDataToPOAMiddleware, "poa")])


def create_offline_client() -> Web3:
    """Return a client that only encodes and decodes."""
    return Web3(BaseProvider(), middleware=[])


def _require_status_ok(response: requests.Response, **_: object) -> None:
    """Also stops a redirect, which could aim our requests at a service that only we can reach."""
    if response.status_code != HTTPStatus.OK:
        raise requests.HTTPError(response=response)


def _is_valid_result(method: str, result: object) -> bool:
    """web3 would take a JSON number, or text without 0x, for a quantity or for data."""
    if not method.startswith("eth_") or isinstance(result, dict | list | None):
        return True
    return isinstance(result, str) and bool(_HEXADECIMAL.fullmatch(result))
