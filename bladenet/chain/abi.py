"""A compiled contract, with ABI encoding and decoding by web3, which is imported on first use."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from bladenet.chain.events import EVENT_TYPES, ContractEvent
from bladenet.chain.rpc import Json, Log, from_hex
from bladenet.chain.rpc_errors import RpcUnavailableError
from bladenet.incentives.contract_model import ContractRevertError

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{40}")
_BUILT_IN_ERRORS = [
    {"type": "error", "name": "Error", "inputs": [{"name": "reason", "type": "string"}]},
    {"type": "error", "name": "Panic", "inputs": [{"name": "code", "type": "uint256"}]},
]


class AbiDecodingError(RpcUnavailableError):
    """Data from the chain do not match this contract's ABI."""

    def __init__(self) -> None:
        super().__init__("the chain shows data that this contract would not give")


class CompiledContract:
    """The ABI and bytecode in the artifact at `path`.

    Addresses go in and come out as 20 bytes, and structs and arrays as tuples.
    """

    def __init__(self, path: Path) -> None:
        artifact = json.loads(path.read_text())
        self.abi: list[Json] = artifact["abi"]
        self.bytecode = bytes.fromhex(artifact["bytecode"])
        self.runtime = bytes.fromhex(artifact["runtime"])
        self._immutables: list[int] = artifact["immutables"]

    def encode_deployment(self, *arguments: object) -> bytes:
        """Return the creation bytecode with the constructor's `arguments`."""
        return from_hex(self._contract.constructor(*arguments).data_in_transaction)

    def encode_call(self, function: str, *arguments: object) -> bytes:
        """Return the calldata that calls `function` with `arguments`."""
        return from_hex(self._contract.encode_abi(function, arguments))

    def decode_result(self, function: str, data: bytes) -> Any:
        """Decode the return `data` of `function`. A single value is returned without a tuple."""
        values = self._decode_values(self._contract.functions[function].abi["outputs"], data)
        return values[0] if len(values) == 1 else values

    def decode_call(self, calldata: bytes) -> tuple[str, tuple[Any, ...]]:
        """Return the function name and the arguments in `calldata`."""
        with _translate_decoding_errors():
            function, arguments = self._contract.decode_function_input(calldata)
        return function.name, _normalise_value(arguments)

    def decode_event(self, log: Log) -> ContractEvent:
        """Decode `log` as an event of this contract."""
        with _translate_decoding_errors():
            decoder = self._events_by_topic[log["topics"][0]]
            arguments = decoder.process_log(log)["args"]
        values = (_normalise_value(arguments[field["name"]]) for field in decoder.abi["inputs"])
        return EVENT_TYPES[decoder.abi["name"]](
            *values, block=log["blockNumber"], transaction=log["transactionHash"]
        )

    def decode_revert(self, data: bytes) -> ContractRevertError | None:
        """Return the custom error in a revert's `data`, which web3 does not decode, or None."""
        from web3.utils import abi_to_signature, function_signature_to_4byte_selector

        errors: list[Any] = [e for e in self.abi + _BUILT_IN_ERRORS if e["type"] == "error"]
        for error in errors:
            if function_signature_to_4byte_selector(abi_to_signature(error)) == data[:4]:
                return ContractRevertError(
                    error["name"], *self._decode_values(error["inputs"], data[4:])
                )
        return None

    def matches_code(self, code: bytes) -> bool:
        """Return whether the deployed `code` is this build, ignoring its immutable values."""
        masked = bytearray(code)
        for start in self._immutables:
            masked[start : start + 32] = bytes(32)
        return masked == self.runtime

    @cached_property
    def _contract(self) -> Any:
        from bladenet.chain.provider import create_offline_client

        return create_offline_client().eth.contract(abi=self.abi, bytecode=self.bytecode)

    @cached_property
    def _events_by_topic(self) -> dict[bytes, Any]:
        return {from_hex(event.topic): event() for event in self._contract.events}

    def _decode_values(self, fields: list[Any], data: bytes) -> Any:
        from web3.utils import collapse_if_tuple

        with _translate_decoding_errors():
            values = self._contract.w3.codec.decode([*map(collapse_if_tuple, fields)], data)
        return _normalise_value(values)


@contextmanager
def _translate_decoding_errors() -> Iterator[None]:
    from eth_abi.exceptions import DecodingError
    from web3.exceptions import Web3Exception

    try:
        yield
    except (DecodingError, Web3Exception, LookupError, OverflowError) as error:
        raise AbiDecodingError from error


def _normalise_value(value: Any) -> Any:
    match value:
        case str() if _ADDRESS.fullmatch(value):
            return from_hex(value)
        case dict():
            return tuple(map(_normalise_value, value.values()))
        case list() | tuple():
            return tuple(map(_normalise_value, value))
    return value
