"""Reads a federation's events once they are confirmed, from a server that may fail or lag."""

from collections.abc import Iterator

from bladenet.chain.events import ContractEvent
from bladenet.chain.rpc import LOG_PAGE_BLOCKS, ChainBlock, RpcClient
from bladenet.chain.rpc_errors import RpcUnavailableError
from bladenet.chain.versions import FEDERATION
from bladenet.errors import BladenetError
from bladenet.primitives.types import Address

# A provider balances requests over servers, and a lagging one omits logs without an error.
# This many blocks after the last event are therefore read again.
REREAD_BLOCKS = 32
BLOCK_TIME_SAMPLE_SIZE = 32
MAX_REORGANISATION_DEPTH = 64  # A reorganisation can move the deployment to an earlier block.


class ReorganisationError(BladenetError):
    """A block was replaced after it had the required confirmations."""


class ConfirmedEventReader:
    """Reads the events of `contract` from `first_block` on, after `confirmations` blocks.

    `tip` is the latest block that a complete read has seen.
    """

    def __init__(
        self, rpc: RpcClient, contract: Address, first_block: int, confirmations: int
    ) -> None:
        self._rpc, self._contract, self._confirmations = rpc, contract, confirmations
        self._next_block_number = first_block
        self._last_read_block: ChainBlock | None = None
        self.tip: ChainBlock | None = None

    def read(self) -> Iterator[ContractEvent]:
        """Yield each newly confirmed event once. After an error, the next read resumes there."""
        rpc, tip = self._rpc, self._rpc.get_block()
        if self._last_read_block and tip.number < self._last_read_block.number:
            raise RpcUnavailableError(
                f"{rpc.name} is at block {tip.number}, "
                f"and has shown block {self._last_read_block.number}"
            )
        if tip == self.tip:
            return
        end = tip.number - self._confirmations
        first = self._next_block_number
        if first > end:
            self._check_no_reorganisation()
        while first <= end:
            number = min(first + LOG_PAGE_BLOCKS - 1, end)
            block = tip if number == tip.number else rpc.get_block(number)
            events = [*map(FEDERATION.decode_event, rpc.iter_logs(self._contract, first, number))]
            self._check_no_reorganisation()
            if not self._last_read_block or number > self._last_read_block.number:
                self._last_read_block = block
            after_events = events[-1].block + 1 if events else self._next_block_number
            self._next_block_number = max(after_events, min(number, end - REREAD_BLOCKS) + 1)
            yield from events
            first = number + 1
        self.tip = tip

    def _check_no_reorganisation(self) -> None:
        if (last := self._last_read_block) and self._rpc.get_block(last.number).hash != last.hash:
            raise ReorganisationError(
                f"the chain replaced block {last.number} after {self._confirmations} confirmations"
            )


def estimate_confirmation_seconds(rpc: RpcClient, confirmations: int) -> float:
    """Estimate the duration of `confirmations` blocks from the times of the latest ones."""
    tip = rpc.get_block()
    # The first block's time may be arbitrary.
    block_count = min(BLOCK_TIME_SAMPLE_SIZE, tip.number - 1)
    if not confirmations or block_count < 1:
        return 0
    return (
        confirmations
        * max(tip.timestamp - rpc.get_timestamp(tip.number - block_count), 0)
        / block_count
    )
