"""Sends a transaction under the next free nonce, and decodes the reason if it reverts."""

from collections.abc import Callable, Collection
from contextlib import suppress

from bladenet.chain.fees import FeeEstimator
from bladenet.chain.rpc import Receipt, RpcClient, Transaction, to_hex
from bladenet.chain.rpc_errors import RpcError
from bladenet.chain.transaction_manager import (
    InsufficientFundsError,
    NonceConflictError,
    TransactionManager,
)
from bladenet.chain.versions import FEDERATION
from bladenet.errors import BladenetError
from bladenet.primitives.signing import SigningKey

_MAX_NONCE_CONFLICTS = 3


def retry_on_nonce_conflict[Result](send: Callable[[], Result]) -> Result:
    """Call `send` again while the chain shows that another transaction took its nonce."""
    for _ in range(_MAX_NONCE_CONFLICTS):
        with suppress(NonceConflictError):
            return send()
    return send()


class TransactionSender:
    """Chooses nonces and reports reverts, on top of a `TransactionManager`.

    With `simulate_first`, a call that would revert raises before it costs gas, unless its error is
    in `ignored_reverts`. The other parameters go to the `TransactionManager`.
    """

    def __init__(
        self,
        rpc: RpcClient,
        *,
        simulate_first: bool = True,
        ignored_reverts: Collection[str] = (),
        gas_price: int | None = None,
        timeout_seconds: float | None = None,
        waits_for_server: bool = True,
    ) -> None:
        self.rpc = rpc
        self._simulate_first, self._ignored_reverts = simulate_first, ignored_reverts
        self._manager = TransactionManager(
            rpc, gas_price, timeout_seconds, waits_for_server=waits_for_server
        )

    def send(self, key: SigningKey, tx: Transaction, nonce: int | None = None) -> Receipt:
        """Send `tx` from `key` and return its receipt.

        Without `nonce`, retry under a new one if another sender with this key uses it first.
        """
        if nonce is not None:
            return self._send_with_nonce(key, tx, nonce)
        return retry_on_nonce_conflict(
            lambda: self._send_with_nonce(key, tx, self._choose_nonce(key, tx))
        )

    def _choose_nonce(self, key: SigningKey, tx: Transaction) -> int:
        """A repeat of an unconfirmed transaction keeps its nonce, in case it has been mined."""
        nonce = self._manager.get_unconfirmed_nonce(key.address, tx)
        return self.rpc.get_nonce(key.address) if nonce is None else nonce

    def _send_with_nonce(self, key: SigningKey, tx: Transaction, nonce: int) -> Receipt:
        if self._simulate_first:
            self._simulate_call(key, tx, self._ignored_reverts)
        receipt = self._manager.send(key, tx, nonce)
        if not receipt["status"]:
            self._simulate_call(key, tx)  # A receipt has no revert reason.
            raise BladenetError(f"transaction {to_hex(receipt['transactionHash'])} reverted")
        return receipt

    def _simulate_call(
        self, key: SigningKey, tx: Transaction, ignored_reverts: Collection[str] = ()
    ) -> None:
        try:
            self.rpc.call(tx, key.address)
        except RpcError as error:
            revert = FEDERATION.decode_revert(error.data)
            if not revert and (balance_wei := self.rpc.get_balance(key.address)) < tx.value:
                required_wei = tx.value + tx.gas * FeeEstimator(self.rpc).fee.max_fee_per_gas
                raise InsufficientFundsError(key.address, balance_wei, required_wei) from None
            if not (revert and revert.name in ignored_reverts):
                raise (revert or error) from None
