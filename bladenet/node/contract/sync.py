"""Synchronises a replica with the chain. Each RPC call blocks in a thread of its own."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import structlog

from bladenet.chain.contract_state import ChainMismatchError
from bladenet.chain.rpc import RpcClient
from bladenet.errors import BladenetError
from bladenet.node.contract.caller import ContractCaller
from bladenet.node.contract.watcher import ContractWatcher, EventBatch
from bladenet.node.monitoring.monitor import Monitor
from bladenet.node.monitoring.status import StatusReporter
from bladenet.node.node_directory import NodeDirectory
from bladenet.node.replica.actions import CallScheduler, Close, PendingContractCall
from bladenet.node.replica.replica import Replica
from bladenet.primitives.signing import SigningKey

log = structlog.get_logger()

RPC_TIMEOUT_SECONDS = 30
RECEIPT_TIMEOUT_SECONDS = 30  # Then the pending calls are recomputed: this one may be obsolete.
# A well-formed response may still hold values that the contract cannot return.
RPC_ERRORS = (BladenetError, LookupError, ValueError)


class ContractSync:
    """Polls the contract's events for `replica`, and sends its pending calls."""

    def __init__(
        self,
        directory: NodeDirectory,
        key: SigningKey,
        replica: Replica,
        status: StatusReporter,
        monitor: Monitor,
    ) -> None:
        url, federation_file = directory.get_rpc_url(), directory.read_federation_file()
        self._replica, self._status, self._monitor = replica, status, monitor
        self._poll_seconds = directory.read_config().poll_seconds
        # A run's launcher closes, once it has made the deposit that may follow the last round.
        self._excluded_calls = () if directory.read_config().participant is None else (Close(),)
        self._watcher = ContractWatcher(
            RpcClient(url, RPC_TIMEOUT_SECONDS), federation_file, directory.get_confirmations()
        )
        self._caller = ContractCaller(
            RpcClient(url, RPC_TIMEOUT_SECONDS),
            federation_file.domain.contract,
            key,
            RECEIPT_TIMEOUT_SECONDS,
        )
        self._sent = asyncio.Event()
        self.calls_changed = asyncio.Event()  # Set it when a contract call may have become due.

    async def poll_events(self, deliver: Callable[[EventBatch], None]) -> None:
        """Pass each batch of confirmed events to `deliver`, until cancelled."""
        while True:
            try:
                batch = await _run_in_daemon_thread(self._watcher.read)
            except ChainMismatchError:
                raise
            except RPC_ERRORS as error:
                self._status.set_component_error("chain", str(error), time.monotonic())
            else:
                self._status.set_component_error("chain", None, time.monotonic())
                deliver(batch)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sent.wait(), self._poll_seconds)
            self._sent.clear()

    async def send_pending_calls(self) -> None:
        """Send the replica's pending calls whenever `calls_changed` is set, until cancelled."""
        scheduler = CallScheduler(self._replica.tick_seconds)
        while True:
            await self.calls_changed.wait()
            self.calls_changed.clear()
            now = time.monotonic()
            pending_calls = [
                pending_call
                for pending_call in self._replica.iter_pending_calls(now)
                if pending_call not in self._excluded_calls
            ]
            if not pending_calls:
                self._status.set_component_error("transaction", None, now)
            if (
                pending_call := scheduler.select_call(pending_calls, now)
            ) and "chain" not in self._status.component_errors:
                await self._execute_call(pending_call)
                scheduler.record_attempt(pending_call, time.monotonic())
                self.calls_changed.set()

    async def _execute_call(self, pending_call: PendingContractCall) -> None:
        call = type(pending_call).__name__.lower()
        try:
            sent = await _run_in_daemon_thread(lambda: self._caller.execute_call(pending_call))
        except RPC_ERRORS as error:
            self._status.set_component_error("transaction", f"{call}: {error}", time.monotonic())
            return
        self._status.set_component_error("transaction", None, time.monotonic())
        if sent:
            self._monitor.calls.labels(call).inc()
            log.info("transaction", call=call)
        self._sent.set()


async def _run_in_daemon_thread[Result](call: Callable[[], Result]) -> Result:
    """An executor's threads would keep a stopping node alive until a dead RPC timed out."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
