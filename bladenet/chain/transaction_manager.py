"""Gets transactions mined exactly once, and replaces a stuck one at a higher fee.

A transaction counts as possibly mined from before it is sent until there is evidence: its receipt,
another transaction in a block under its nonce, or a rejection by the pool at the first attempt.
"""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tenacity import Retrying, retry_if_exception_type, retry_if_not_result, wait_exponential

from bladenet.chain.fees import FeeEstimator, GasFee, GasPriceTooHighError
from bladenet.chain.rpc import Json, Receipt, RpcClient, Transaction, from_hex, to_hex
from bladenet.chain.rpc_errors import RpcError, RpcUnavailableError
from bladenet.errors import BladenetError
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address

RECEIPT_TIMEOUT_SECONDS = 300
RESEND_INTERVAL_SECONDS = 20  # A pool may have dropped the transaction, or gas prices have risen.
FIRST_RESEND_SECONDS = 0.5  # After a send that failed. It doubles up to `RESEND_INTERVAL_SECONDS`.
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.002, 2.0  # Local chains mine at once, others do not.
MAX_SEARCHED_BLOCKS = 256

_MAX_OUTBIDS = 3
# The errors with which pools reject a transaction. Any other error leaves the outcome unknown.
_POOL_REJECTION_PATTERN = re.compile(
    r"underpriced|nonce|insufficient|enough funds|up-?front|\bgas\b|\bfee|oversized|initcode"
    r"|invalid (sender|signature|chain|transaction)|not supported|HTTP status 40[135]",
    re.IGNORECASE,
)


class TransactionUnconfirmedError(BladenetError):
    """A transaction was sent and may yet be mined, under any of `hashes`."""

    def __init__(
        self, hashes: Sequence[bytes], timeout_seconds: float, error: BladenetError | None = None
    ) -> None:
        super().__init__(
            f"transaction {to_hex(hashes[-1])} was not confirmed within {timeout_seconds:.0f} s, "
            "and may yet be mined" + (f" ({error})" if error else "")
        )
        self.hashes = hashes


class TransactionRejectedError(BladenetError):
    """The server rejected a transaction, which therefore has no effect."""


class NonceConflictError(TransactionRejectedError):
    """A block holds another transaction under this one's nonce."""

    def __init__(self, owner: Address, nonce: int) -> None:
        super().__init__(f"another transaction from {to_hex(owner)} has used nonce {nonce}")


class InsufficientFundsError(BladenetError):
    """The balance of `owner` does not cover a transaction's value and gas."""

    def __init__(self, owner: Address, balance_wei: int, required_wei: int) -> None:
        super().__init__(
            f"{to_hex(owner)} holds {balance_wei / 10**18:g} ETH "
            f"and needs {required_wei / 10**18:g} ETH, "
            "gas included; send it more"
        )


@dataclass(frozen=True)
class _PendingTransaction:
    nonce: int
    tx: Transaction | None  # None for another sender's transaction, which is stuck.
    fee: GasFee
    hashes: tuple[bytes, ...] = ()  # Of this transaction, at each fee so far.
    outbid_count: int = 0  # Of the other sender's transaction.


class TransactionManager:
    """Sends, resends and replaces transactions. Without `gas_price` it uses a `FeeEstimator`.

    `waits_for_server` is False for a local chain, which does not come back once it has stopped.
    """

    def __init__(
        self,
        rpc: RpcClient,
        gas_price: int | None = None,
        timeout_seconds: float | None = None,
        *,
        waits_for_server: bool = True,
    ) -> None:
        self._rpc, self._gas_price = rpc, gas_price
        self._timeout_seconds = timeout_seconds
        self._transient_errors = (
            (RpcError, RpcUnavailableError) if waits_for_server else (RpcError,)
        )
        self._pending_by_owner: dict[Address, _PendingTransaction] = {}

    def get_unconfirmed_nonce(self, owner: Address, tx: Transaction) -> int | None:
        """Return the nonce under which `owner` last sent `tx`, if its outcome is still unknown."""
        pending = self._pending_by_owner.get(owner)
        return pending.nonce if pending and pending.tx == tx else None

    def send(self, key: SigningKey, tx: Transaction, nonce: int) -> Receipt:
        """Send `tx` under `nonce` and return its receipt. A repeat only waits for that receipt.

        `TransactionRejectedError` and `InsufficientFundsError` mean that it has no effect, and
        `TransactionUnconfirmedError` that it may.
        """
        timeout_seconds = self._timeout_seconds or RECEIPT_TIMEOUT_SECONDS
        error = self._broadcast_first(key, tx, nonce, timeout_seconds)
        deadline = time.monotonic() + timeout_seconds
        interval_seconds = (
            min(FIRST_RESEND_SECONDS, RESEND_INTERVAL_SECONDS) if error else RESEND_INTERVAL_SECONDS
        )
        while True:
            hashes = self._pending_by_owner[key.address].hashes
            poll_deadline = min(time.monotonic() + interval_seconds, deadline)
            if receipt := self._wait_for_receipt(hashes, poll_deadline):
                del self._pending_by_owner[key.address]
                return receipt
            with suppress(*self._transient_errors, GasPriceTooHighError):
                tip = self._rpc.get_block_number()
                if self._rpc.get_nonce(key.address, tip) <= nonce:
                    if time.monotonic() < deadline:
                        error = self._broadcast(key, tx, nonce)
                elif not self._is_mined(key.address, tip):
                    del self._pending_by_owner[key.address]
                    raise NonceConflictError(key.address, nonce)
            if time.monotonic() >= deadline:
                raise TransactionUnconfirmedError(hashes, timeout_seconds, error)
            interval_seconds = min(2 * interval_seconds, RESEND_INTERVAL_SECONDS)

    def _broadcast_first(
        self, key: SigningKey, tx: Transaction, nonce: int, timeout_seconds: float
    ) -> BladenetError | None:
        """Raise if the server's pool refuses `tx`. Return an error that leaves the outcome open."""
        rpc, owner = self._rpc, key.address
        previous = self._get_pending(owner, nonce)
        if previous and previous.tx == tx:
            # Nonce 0 would run again on Ganache, so what has been mined is not sent again.
            return self._broadcast(key, tx, nonce) if rpc.get_nonce(owner) <= nonce else None
        error = self._broadcast(key, tx, nonce)
        if not (isinstance(error, RpcError) and _POOL_REJECTION_PATTERN.search(str(error))):
            return error
        pending = self._pending_by_owner[owner]
        try:
            # A gateway may have delivered it, sent it again, and passed on the second answer.
            if rpc.get_transaction(pending.hashes[0]) or rpc.get_nonce(owner) > nonce:
                return error
        except self._transient_errors:
            return error
        del self._pending_by_owner[owner]
        if previous and previous.tx:
            self._pending_by_owner[owner] = previous
            raise error
        if (balance_wei := rpc.get_balance(owner)) < (
            required_wei := tx.value + tx.gas * pending.fee.max_fee_per_gas
        ):
            raise InsufficientFundsError(owner, balance_wei, required_wei)
        outbid_count = previous.outbid_count if previous else 0
        if rpc.get_nonce(owner, pending=True) <= nonce or outbid_count >= _MAX_OUTBIDS:
            raise TransactionRejectedError(str(error))
        # Another sender has this nonce. If it is stuck, as after a restart, the next fee is higher.
        if self._poll(lambda: rpc.get_nonce(owner) > nonce, time.monotonic() + timeout_seconds):
            self._pending_by_owner[owner] = pending
            return error
        self._pending_by_owner[owner] = _PendingTransaction(
            nonce, None, pending.fee, outbid_count=outbid_count + 1
        )
        return self._broadcast_first(key, tx, nonce, timeout_seconds)

    def _get_pending(self, owner: Address, nonce: int) -> _PendingTransaction | None:
        last = self._pending_by_owner.get(owner)
        return last if last and last.nonce == nonce else None

    def _broadcast(self, key: SigningKey, tx: Transaction, nonce: int) -> BladenetError | None:
        """Record the hash of `tx`, send it once, and return the server's error if there is one."""
        from bladenet.chain.wallet import sign_transaction  # Slow to import.

        previous = self._get_pending(key.address, nonce)
        fee = self._choose_fee(previous, tx)
        fields: Json = {
            "data": tx.data,
            "gas": tx.gas,
            "value": tx.value,
            **fee.to_transaction_fields(),
        }
        fields |= {"nonce": nonce, "chainId": self._rpc.get_chain_id()}
        if tx.to is not None:
            fields["to"] = tx.to
        tx_hash, raw = sign_transaction(fields, key)
        earlier_hashes = previous.hashes if previous and previous.tx == tx else ()
        hashes = tuple(dict.fromkeys((*earlier_hashes, tx_hash)))
        self._pending_by_owner[key.address] = _PendingTransaction(nonce, tx, fee, hashes)
        try:
            self._rpc.send_raw_transaction(raw)
        except (RpcError, RpcUnavailableError) as error:
            return error
        return None

    def _choose_fee(self, previous: _PendingTransaction | None, tx: Transaction) -> GasFee:
        """Return the fee for `tx`. It rises above that of `previous` only if that is underpriced.

        A foreign transaction under the same nonce is always outbid.
        """
        if self._gas_price:
            return GasFee(self._gas_price)
        estimator = FeeEstimator(self._rpc)
        if previous and (previous.tx is None or estimator.is_underpriced(previous.fee)):
            return estimator.calculate_replacement_fee(previous.fee)
        return previous.fee if previous and previous.tx == tx else estimator.fee

    def _is_mined(self, owner: Address, tip: int) -> bool:
        """Return whether the pending transaction of `owner` has used its nonce by block `tip`.

        Recent blocks are searched, since a server that is behind has no receipt for them.
        """
        pending = self._pending_by_owner[owner]
        for block in range(tip, max(tip - MAX_SEARCHED_BLOCKS, 0), -1):
            for mined in self._rpc.get_block_transactions(block):
                if (from_hex(mined["from"]), mined["nonce"]) == (owner, pending.nonce):
                    return mined["hash"] in pending.hashes
        return any(map(self._rpc.get_receipt, pending.hashes))

    def _wait_for_receipt(self, hashes: Sequence[bytes], deadline: float) -> Receipt | None:
        return self._poll(
            lambda: next(filter(None, map(self._rpc.get_receipt, hashes)), None), deadline
        )

    def _poll[Result](self, query: Callable[[], Result], deadline: float) -> Result | None:
        """Return the first true result of `query`, or None at the monotonic time `deadline`."""
        backoff = wait_exponential(multiplier=MIN_POLL_SECONDS, exp_base=1.5, max=MAX_POLL_SECONDS)
        return Retrying(
            retry=retry_if_not_result(bool) | retry_if_exception_type(self._transient_errors),
            wait=lambda state: max(min(backoff(state), deadline - time.monotonic()), 0),
            stop=lambda _: time.monotonic() >= deadline,
            retry_error_callback=lambda _: None,
        )(query)
