"""How a run's accounts are funded with ether, and where it is returned at the end."""

from typing import Protocol

from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.federation import calculate_call_gas, calculate_deployment_gas
from bladenet.chain.fees import FeeEstimator
from bladenet.chain.rpc import RpcClient, Transaction, to_hex
from bladenet.chain.sender import TransactionSender
from bladenet.chain.settlement import DeploymentArguments
from bladenet.chain.transaction_manager import TransactionRejectedError
from bladenet.errors import BadInput
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address

RESERVE_CALLS = 4  # The gas that a peer is given at a time, in calls that finalise a block.
OTHER_CALLS = 3  # Each peer's: announcing, staking, withdrawing, and two plain transfers.
FEE_MARGINS = (1, 8, 64)  # Rollups add a fee of their own, which no standard RPC method reports.


class AccountFunder(Protocol):
    """Funds a run's accounts. `refund_address` gets what is left; with None, each keeps its own."""

    refund_address: Address | None

    def ensure_balance(self, owner: Address, wei: int, block: int) -> None:
        """Ensure that `owner`, as of `block`, can spend `wei` and pay for gas."""

    def sweep_balance(self, key: SigningKey) -> bool:
        """Move the balance of `key` to `refund_address`, and return whether any ether moved."""


class DevChainFunder:
    """Funds accounts by setting their balances on a development chain."""

    refund_address: Address | None = None

    def __init__(self, rpc: RpcClient) -> None:
        self._dev_chain = DevChainClient(rpc)

    def ensure_balance(self, owner: Address, wei: int, block: int) -> None:
        """Set the balance of `owner` to cover `wei` and gas."""
        self._dev_chain.fund_account(owner, wei)

    def sweep_balance(self, key: SigningKey) -> bool:
        """Move nothing, and return False."""
        return False


class BuyerFunder:
    """Funds accounts by transfers from the buyer, and returns what is left to it."""

    def __init__(self, rpc: RpcClient, deployment: DeploymentArguments) -> None:
        self._rpc, self._deployment, self._buyer = rpc, deployment, deployment.buyer
        self._sender = TransactionSender(rpc, simulate_first=False)
        self._block_gas = calculate_call_gas(len(deployment.members), len(deployment.members))
        self.refund_address: Address | None = deployment.buyer.address

    def require_sufficient_balance(self, later_deposits: int) -> None:
        """Raise `BadInput` unless the buyer can pay for the run and `later_deposits` wei.

        Gas is estimated at its current price.
        """
        deployment, peer_count = self._deployment, len(self._deployment.members)
        blocks = deployment.terms.rounds + 1 + peer_count * RESERVE_CALLS
        gas = (
            calculate_deployment_gas(peer_count)
            + blocks * self._block_gas
            + peer_count * OTHER_CALLS * calculate_call_gas()
        )
        required_wei = {
            "for the escrow": deployment.budget + later_deposits,
            f"for {peer_count} stakes": peer_count * deployment.terms.min_stake,
            "for gas": gas * FeeEstimator(self._rpc).fee.max_fee_per_gas,
        }
        if (balance_wei := self._rpc.get_balance(self._buyer.address)) < sum(required_wei.values()):
            parts = ", ".join(f"{wei / 10**18:.4g} {use}" for use, wei in required_wei.items())
            raise BadInput(
                f"{to_hex(self._buyer.address)} holds {balance_wei / 10**18:.6g} ETH, and the run "
                f"needs {sum(required_wei.values()) / 10**18:.6g}: {parts}. "
                "All but the gas comes back"
            )

    def ensure_balance(self, owner: Address, wei: int, block: int) -> None:
        """Transfer from the buyer what `owner` lacks for `wei` and a gas reserve."""
        rpc, buyer = self._rpc, self._buyer
        reserve = RESERVE_CALLS * self._block_gas * FeeEstimator(rpc).fee.max_fee_per_gas
        balance_wei = rpc.get_balance(owner, block)
        if owner != buyer.address and balance_wei < wei + reserve // 2:
            gas = rpc.estimate_transfer_gas(buyer.address, owner)
            self._sender.send(buyer, Transaction(owner, b"", gas, wei + reserve - balance_wei))

    def sweep_balance(self, key: SigningKey) -> bool:
        """Transfer the balance of `key` to the buyer, and return whether any ether moved."""
        rpc, refund_address = self._rpc, self._buyer.address
        if key.address == refund_address or not (balance_wei := rpc.get_balance(key.address)):
            return False
        gas, price = rpc.estimate_transfer_gas(key.address, refund_address), FeeEstimator(rpc).price
        # A fixed gas price leaves no remainder in the account.
        sender = TransactionSender(rpc, simulate_first=False, gas_price=price)
        for margin in FEE_MARGINS:
            if (wei := balance_wei - margin * gas * price) <= 0:
                break
            try:
                sender.send(
                    key, Transaction(refund_address, b"", gas, wei), rpc.get_nonce(key.address)
                )
                return True
            except TransactionRejectedError:
                if margin == FEE_MARGINS[-1]:
                    raise
        return False
