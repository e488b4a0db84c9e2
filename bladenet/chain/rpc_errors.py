"""The errors of a JSON-RPC endpoint. Callers catch them without importing web3."""

import re

from bladenet.errors import BladenetError


class RpcUnavailableError(BladenetError):
    """The server did not answer, or not as an EVM chain does. The request may have taken effect."""


class RpcBusyError(RpcUnavailableError):
    """The server is rate-limiting or overloaded, and the request can be retried."""


class RpcError(BladenetError):
    """The server answered with an error. For a revert, `data` is what the contract returned."""

    def __init__(self, message: str, data: object = None) -> None:
        super().__init__(message)
        # Most servers give bare hexadecimal; some wrap it in words or in an object.
        hex_match = re.search(r"0x((?:[0-9a-fA-F]{2})+)", str(data))
        self.data = bytes.fromhex(hex_match[1]) if hex_match else b""
