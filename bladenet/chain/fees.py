"""Gas fee estimation. Servers suggest what recent senders paid, so any markup would compound."""

import os
from contextlib import suppress
from dataclasses import dataclass

from bladenet.chain.rpc import Json, RpcClient
from bladenet.errors import BadInput, BladenetError

MAX_GWEI_VARIABLE = "BLADENET_MAX_GWEI"
DEFAULT_MAX_GWEI = 500
GWEI = 10**9


class GasPriceTooHighError(BladenetError):
    """The gas price exceeds the limit in `BLADENET_MAX_GWEI`."""


@dataclass(frozen=True)
class GasFee:
    """A fee in wei per gas.

    With a `tip` (EIP-1559), only that and the base fee are paid, up to `max_fee_per_gas`.
    """

    max_fee_per_gas: int
    tip: int | None = None

    def to_transaction_fields(self) -> Json:
        """Return the fee fields of a legacy or EIP-1559 transaction."""
        if self.tip is None:
            return {"gasPrice": self.max_fee_per_gas}
        return {"maxFeePerGas": self.max_fee_per_gas, "maxPriorityFeePerGas": self.tip}


class FeeEstimator:
    """The chain's current gas `price`, and the `fee` to offer at that price."""

    def __init__(self, rpc: RpcClient) -> None:
        self.price, self._max_gas_price = rpc.get_gas_price(), _read_max_gas_price()
        self._require_affordable(self.price)
        self.fee = GasFee(self.price)
        if (base := rpc.get_block().base_fee) is not None:
            tip = rpc.get_suggested_tip()
            tip = min(max(self.price - base, 0) if tip is None else tip, self.price)
            # Room for the base fee to double, which takes six full blocks.
            self.fee = GasFee(min(2 * max(base, self.price - tip) + tip, self._max_gas_price), tip)

    def is_underpriced(self, offered: GasFee) -> bool:
        """Return whether the current price or tip has risen above the fee `offered`."""
        return offered.max_fee_per_gas < self.price or _bump_price(offered.tip or 0) < (
            self.fee.tip or 0
        )

    def calculate_replacement_fee(self, offered: GasFee) -> GasFee:
        """Return a fee high enough for a pool to replace a transaction with the fee `offered`."""
        max_fee_per_gas = max(self.fee.max_fee_per_gas, _bump_price(offered.max_fee_per_gas))
        self._require_affordable(max_fee_per_gas)
        if self.fee.tip is None:
            return GasFee(max_fee_per_gas)
        return GasFee(max_fee_per_gas, max(self.fee.tip, _bump_price(offered.tip or 0)))

    def _require_affordable(self, price: int) -> None:
        if price > self._max_gas_price:
            raise GasPriceTooHighError(
                f"gas costs {price / GWEI:g} gwei, and bladenet pays at most "
                f"{self._max_gas_price / GWEI:g}; wait, or raise {MAX_GWEI_VARIABLE}"
            )


def _bump_price(price: int) -> int:
    """Raise `price` by an eighth, since pools replace a transaction only for 10% or 12.5% more."""
    return -(-price * 9 // 8)


def _read_max_gas_price() -> int:
    raw_value = os.environ.get(MAX_GWEI_VARIABLE, DEFAULT_MAX_GWEI)
    with suppress(ValueError, OverflowError):
        if (wei := round(float(raw_value) * GWEI)) > 0:
            return wei
    raise BadInput(f"{MAX_GWEI_VARIABLE} = {raw_value}: give a positive number")
