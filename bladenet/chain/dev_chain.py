"""RPC calls that only a development chain allows: setting balances and advancing time."""

from functools import cached_property

from bladenet.chain.local_domain import FIRST_NONCE
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.primitives.types import Address

GAS_PRICE = 4 * 10**9  # Base fees start at 1 gwei on both chains, and fall.
_GAS_RESERVE_WEI = 10**5 * 10**18  # Enough for the most rounds with the most members.


class DevChainClient:
    """Sets balances, nonces and time on the Ganache or Anvil behind `rpc`."""

    def __init__(self, rpc: RpcClient) -> None:
        self._rpc = rpc

    def fund_account(self, owner: Address, wei: int = 0) -> None:
        """Prepare `owner` to send transactions, with `wei` to spend on top of gas."""
        if self._rpc.get_nonce(owner) < FIRST_NONCE:
            # The nonce goes last, since it marks the account as ready.
            self._set_account_field(
                "Balance", owner, self._rpc.get_balance(owner) + wei + _GAS_RESERVE_WEI
            )
            self._set_account_field("Nonce", owner, FIRST_NONCE)
        elif wei and self._rpc.get_balance(owner) < wei + _GAS_RESERVE_WEI // 2:
            self._set_account_field("Balance", owner, wei + _GAS_RESERVE_WEI)

    def advance_time(self, seconds: int) -> None:
        """Make the next block at least `seconds` later than the last."""
        self._rpc.request("evm_increaseTime", seconds + 1)  # The chains round their clocks down.

    def _set_account_field(self, field: str, owner: Address, value: int) -> None:
        self._rpc.request(self._setter_prefix + field, to_hex(owner), hex(value))

    @cached_property
    def _setter_prefix(self) -> str:
        ganache = "ganache" in self._rpc.request("web3_clientVersion").lower()
        return "evm_setAccount" if ganache else "anvil_set"
