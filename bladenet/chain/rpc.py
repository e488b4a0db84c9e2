"""Reads a chain through web3, validates each result, and pages through logs.

web3 takes about a second to import, so it is imported only once a client is created.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, TypedDict, cast

import msgspec

from bladenet.chain.rpc_errors import RpcError, RpcUnavailableError
from bladenet.primitives.types import Address, Digest

if TYPE_CHECKING:
    from web3.types import BlockIdentifier, RPCEndpoint

type Json = dict[str, Any]
type BlockId = int | None  # None is the latest block.

REQUEST_TIMEOUT_SECONDS = 120  # Ganache answers a send only once it has mined, which can be slow.
LOG_PAGE_BLOCKS = 10_000  # The widest range that providers commonly allow.
FULL_PAGE_LOGS = 100  # An answer of so many may have been cut short without an error.

_Quantity = Annotated[int, msgspec.Meta(ge=0)]


class _Block(TypedDict):
    number: _Quantity
    hash: Digest
    timestamp: _Quantity
    baseFeePerGas: NotRequired[_Quantity | None]


class Log(TypedDict):
    """The fields of web3's `LogReceipt` that are validated."""

    address: str
    topics: list[Digest]
    data: bytes
    blockHash: Digest
    blockNumber: _Quantity
    transactionHash: Digest
    transactionIndex: _Quantity
    logIndex: _Quantity


class Receipt(TypedDict):
    """The fields of web3's `TxReceipt` that are validated."""

    status: _Quantity
    transactionHash: Digest
    transactionIndex: _Quantity
    to: NotRequired[str | None]
    contractAddress: NotRequired[str | None]
    gasUsed: _Quantity
    effectiveGasPrice: NotRequired[_Quantity | None]
    type: NotRequired[_Quantity | None]
    logs: list[Log]


TransactionData = TypedDict(
    "TransactionData",
    {
        "hash": Digest,
        "from": str,
        "nonce": _Quantity,
        "input": bytes,
        "gasPrice": NotRequired[_Quantity | None],
    },
)


class _FullBlock(TypedDict):
    transactions: list[TransactionData]


@dataclass(frozen=True)
class Transaction:
    """An unsigned transaction. With `to` of None, it deploys a contract.

    The `gas` limit is explicit because Ganache's estimates can hang.
    """

    to: Address | None
    data: bytes
    gas: int
    value: int = 0


@dataclass(frozen=True)
class ChainBlock:
    """The header fields of a chain's block. `base_fee` is None without EIP-1559."""

    number: int
    hash: Digest
    timestamp: int
    base_fee: int | None


def to_hex(value: bytes) -> str:
    """Return `value` as hexadecimal with a 0x prefix."""
    return f"0x{value.hex()}"


def from_hex(text: str) -> bytes:
    """Return the bytes of the 0x-prefixed hexadecimal `text`."""
    return bytes.fromhex(text[2:])


class RpcClient:
    """A client of the chain at `url`. `name` is the URL's host and port, for messages."""

    def __init__(self, url: str, timeout_seconds: float = REQUEST_TIMEOUT_SECONDS) -> None:
        from bladenet.chain.provider import Provider, create_client

        provider = Provider(url, timeout_seconds)
        self.name, self._web3 = provider.host, create_client(provider)
        self._eth: Any = self._web3.eth  # It takes addresses and hashes as bytes too.

    def request(self, method: str, *params: object) -> Any:
        """Return the raw result of a `method` that web3 lacks, such as `evm_mine`."""
        return self._web3.provider.make_request(cast("RPCEndpoint", method), params)["result"]

    @cached_property
    def _chain_id(self) -> int:
        return self._query_quantity(lambda: self._eth.chain_id)

    def get_chain_id(self) -> int:
        """Return the chain ID, which is cached."""
        return self._chain_id

    def get_block_number(self) -> int:
        """Return the number of the latest block."""
        return self._query_quantity(self._eth.get_block_number)

    def get_gas_price(self) -> int:
        """Return the server's suggested gas price, in wei."""
        return self._query_quantity(lambda: self._eth.gas_price)

    def get_suggested_tip(self) -> int | None:
        """Return the suggested priority fee in wei, or None if the server lacks the call."""
        try:
            return self._query_quantity(lambda: self._eth.max_priority_fee)
        except RpcError:  # Not every server has this call.
            return None

    def get_block(self, block: BlockId = None) -> ChainBlock:
        """Return the header fields of `block`, by default the latest."""
        result = self._query(_Block | None, self._eth.get_block, _to_block_identifier(block))
        if result is None or block not in (None, result["number"]):
            raise RpcUnavailableError(f"{self.name} does not have block {block}")
        base_fee = result.get("baseFeePerGas")
        return ChainBlock(result["number"], result["hash"], result["timestamp"], base_fee)

    def get_timestamp(self, block: BlockId = None) -> int:
        """Return the timestamp of `block`, by default the latest."""
        return self.get_block(block).timestamp

    def get_balance(self, address: Address, block: BlockId = None) -> int:
        """Return the balance of `address` at `block`, in wei."""
        return self._query_quantity(self._eth.get_balance, address, _to_block_identifier(block))

    def get_code(self, address: Address, block: BlockId = None) -> bytes:
        """Return the bytecode at `address` at `block`."""
        return cast(
            bytes, self._query(bytes, self._eth.get_code, address, _to_block_identifier(block))
        )

    def get_nonce(self, address: Address, block: BlockId = None, *, pending: bool = False) -> int:
        """Return the transaction count of `address` at `block`.

        Without `pending` it counts mined transactions only, so a repeat competes with a pending one
        for its nonce.
        """
        tag = "pending" if pending else _to_block_identifier(block)
        return self._query_quantity(self._eth.get_transaction_count, address, tag)

    def send_raw_transaction(self, raw_transaction: bytes) -> None:
        """Broadcast `raw_transaction` once. After `RpcUnavailableError`, it may have been
        delivered.
        """
        self._query(Digest, self._eth.send_raw_transaction, raw_transaction)

    def get_transaction(self, transaction_hash: Digest) -> TransactionData | None:
        """Return the pending or mined transaction with this hash, if the server has it."""
        result = self._query(TransactionData | None, self._eth.get_transaction, transaction_hash)
        return cast(TransactionData | None, result)

    def get_block_transactions(self, block: int) -> list[TransactionData]:
        """Return the transactions of the block with the number `get_block`."""
        result: _FullBlock = self._query(_FullBlock, self._eth.get_block, block, True)
        return result["transactions"]

    def get_receipt(self, transaction_hash: bytes) -> Receipt | None:
        """Return the receipt for `transaction_hash`, if the server has it."""
        result = self._query(Receipt | None, self._eth.get_transaction_receipt, transaction_hash)
        return cast(Receipt | None, result)

    def get_mined_transaction(
        self, transaction_hash: bytes, block: int
    ) -> tuple[TransactionData, Receipt]:
        """Return the transaction with `transaction_hash` and its receipt.

        After a year, geth finds them only through their `block`.
        """
        if (sent := self.get_transaction(transaction_hash)) and (
            receipt := self.get_receipt(transaction_hash)
        ):
            return sent, receipt
        for block_receipt in (
            self._query(list[Receipt] | None, self._eth.get_block_receipts, block) or ()
        ):
            if block_receipt["transactionHash"] == transaction_hash:
                by_index = self._eth.get_transaction_by_block
                index = block_receipt["transactionIndex"]
                return self._query(TransactionData, by_index, block, index), block_receipt
        raise RpcUnavailableError(
            f"{self.name} does not have transaction {to_hex(transaction_hash)}"
        )

    def call(self, tx: Transaction, sender: Address | None = None, block: BlockId = None) -> bytes:
        """Return the result of running `tx` from `sender` at `block`, with `eth_call`."""
        fields = {"from": sender, "to": tx.to, "data": tx.data, "gas": tx.gas, "value": tx.value}
        call_fields = {key: value for key, value in fields.items() if value is not None}
        return cast(
            bytes, self._query(bytes, self._eth.call, call_fields, _to_block_identifier(block))
        )

    def estimate_transfer_gas(self, sender: Address, payee: Address) -> int:
        """Estimate the gas of a transfer from `sender` to `payee`.

        It is 21,000 on Ethereum, but more on some rollups and for a payee that has code.
        """
        return self._query_quantity(
            self._eth.estimate_gas, {"from": sender, "to": payee, "value": 1}
        )

    def iter_logs(self, address: Address, first: int, last: int) -> Iterator[Log]:
        """Yield the logs of `address` from block `first` to `last`, in order.

        Limits on ranges and results vary by provider, so any `RpcError` halves the page.
        """
        page_size = LOG_PAGE_BLOCKS
        while first <= last:
            end = min(first + page_size - 1, last)
            try:
                page = self._get_log_page(address, first, end)
            except RpcError:
                if end == first:
                    raise
                page_size = (end - first + 1) // 2
                continue
            if len(page) >= FULL_PAGE_LOGS:  # Its last block starts the next page, if it can.
                end = max(page[-1]["blockNumber"] - 1, first)
            yield from (log for log in page if log["blockNumber"] <= end)
            first = end + 1

    def _get_log_page(self, address: Address, first: int, last: int) -> list[Log]:
        query = {"address": address, "fromBlock": first, "toBlock": last}
        logs: dict[tuple[int, int, int], Log] = {}
        for log in self._query(list[Log], self._eth.get_logs, query):
            if not first <= log["blockNumber"] <= last or from_hex(log["address"]) != address:
                raise RpcUnavailableError(f"{self.name} gave logs that were not asked for")
            logs[log["blockNumber"], log["transactionIndex"], log["logIndex"]] = log
        return [logs[position] for position in sorted(logs)]

    def _query_quantity(self, function: Callable[..., object], *arguments: object) -> int:
        return cast(int, self._query(_Quantity, function, *arguments))

    def _query(self, schema: object, function: Callable[..., object], *arguments: object) -> Any:
        """Return web3's result as `schema`. web3 converts a result, but does not validate it."""
        from web3.exceptions import BlockNotFound, TransactionNotFound, Web3Exception

        try:
            try:
                result = function(*arguments)
            except BlockNotFound, TransactionNotFound:
                result = None
            return msgspec.convert(result, schema, builtin_types=[bytes])
        except Web3Exception, ValueError, TypeError, LookupError, AttributeError:
            raise RpcUnavailableError(f"{self.name} gave a malformed answer") from None


def _to_block_identifier(block: BlockId) -> BlockIdentifier:
    return "latest" if block is None else block
