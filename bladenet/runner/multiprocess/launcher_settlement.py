"""The launcher's settlement on a chain where nodes finalise the blocks: it funds and waits."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass

from bladenet.chain import withdrawals
from bladenet.chain.confirmed_events import ConfirmedEventReader
from bladenet.chain.contract_state import ContractState
from bladenet.chain.federation import FederationContract
from bladenet.chain.fees import GasPriceTooHighError
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.chain.rpc_errors import RpcError, RpcUnavailableError
from bladenet.chain.sender import TransactionSender
from bladenet.chain.settlement import DeploymentArguments
from bladenet.chain.statements import create_closing_statement
from bladenet.chain.transaction_manager import (
    InsufficientFundsError,
    TransactionRejectedError,
    TransactionUnconfirmedError,
)
from bladenet.consensus.header import Header
from bladenet.errors import BladenetError
from bladenet.incentives.accounts import AccountStatus
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.primitives.types import Address, Signature
from bladenet.runner.multiprocess.funding import AccountFunder

# Between checks for deposits that a reorganisation has undone, and balances that gas has used up.
RECONCILE_INTERVAL_SECONDS = 10
INACTIVITY_TIMEOUT_SECONDS = 900  # Without a new attempt, beyond the pause and two attempts.
TRANSIENT_ERRORS = (
    RpcUnavailableError,
    RpcError,
    TransactionRejectedError,
    TransactionUnconfirmedError,
    GasPriceTooHighError,
)


@dataclass(frozen=True)
class ChainConnectionConfig:
    """The RPC URL, contract domain and polling settings of a run.

    Errors are retried only on a `remote` chain, since a local one does not restart.
    """

    url: str
    domain: Domain
    _: KW_ONLY
    nonce: int  # Of the buyer's deployment.
    poll_seconds: float
    first_block: int = 0
    confirmations: int = 0
    remote: bool = False


class LauncherSettlement:
    """Implements `SettlementBackend`. Each step repeats until confirmed events show it done."""

    def __init__(
        self,
        connection: ChainConnectionConfig,
        deployment: DeploymentArguments,
        funding: AccountFunder,
        notify: Callable[[str], None],
    ) -> None:
        self.connection = connection
        self._deployment = deployment
        self._funding = funding
        self._notify = notify
        self._rpc = rpc = RpcClient(connection.url)
        self._sender = TransactionSender(rpc, waits_for_server=connection.remote)
        contract = connection.domain.contract
        self._federation = FederationContract(self._sender, contract)
        self._events = ConfirmedEventReader(
            rpc, contract, connection.first_block, connection.confirmations
        )
        self.contract_state = ContractState.from_deployment(deployment)
        self._deposits: dict[Address, tuple[SigningKey, int]] = {}
        self._reconcile_at = 0.0

    def wait_until[Result](self, ready: Callable[[], Result | None]) -> Result:
        """Poll the chain and reconcile funding until `ready` returns a true value, and return it.

        Raise `BladenetError` if the chain makes no progress for too long.
        """
        state, terms = self.contract_state, self._deployment.terms
        last_progress, since, last_error = None, time.monotonic(), None
        while True:
            try:
                state.apply_events(self._events.read())
                self._reconcile_funding()
                if result := ready():
                    return result
                last_error = None
            except TRANSIENT_ERRORS as error:
                if not self.connection.remote:
                    raise
                if not last_error:
                    self._notify(f"{error}; trying again")
                last_error = error
            now, progress = time.monotonic(), (state.is_deployed, state.height, state.attempt)
            if progress != last_progress:
                last_progress, since = progress, now
            expected_seconds = terms.min_interval_seconds + 2 * terms.calculate_attempt_seconds(
                state.attempt
            )
            if now - since > expected_seconds + INACTIVITY_TIMEOUT_SECONDS:
                cause = last_error or "the chain has confirmed nothing new"
                raise BladenetError(f"gave up after {now - since:.0f} s: {cause}; --resume goes on")
            time.sleep(self.connection.poll_seconds)

    def deploy_contract(self) -> None:
        """Deploy the contract if needed, and wait until that is confirmed."""
        if (connection := self.connection).remote:
            contract, confirmations = to_hex(connection.domain.contract), connection.confirmations
            self._notify(f"contract {contract}; each step waits for {confirmations} confirmations")
        self.wait_until(lambda: self.contract_state.is_deployed)

    def fund_up_to(self, buyer: SigningKey, total: int) -> None:
        """Schedule the deposits of `buyer` to reach `total` wei during the next wait."""
        if total > self._deposits.get(buyer.address, (buyer, 0))[1]:
            self._deposits[buyer.address], self._reconcile_at = (buyer, total), 0

    def finalise_block(
        self, header: Header, endorsements: Sequence[Signature]
    ) -> Mapping[Address, int]:
        """Return the credits of `header`, which the nodes have already made final."""
        if (credits := self.contract_state.find_credits(header)) is None:
            raise BladenetError(f"the chain no longer shows this run's block {header.height}")
        return credits

    def close(self) -> Mapping[Address, int]:
        """Close the federation, and return the wei credited against debts."""
        self.wait_until(lambda: self._try_close(()))
        for address, (_, total) in self._deposits.items():
            if self.contract_state.deposits[address] < total:
                self._notify(f"the federation closed before the deposit of {to_hex(address)}")
        return self.contract_state.closing_credits

    def close_early(self) -> None:
        """Close before the last round, which needs a majority after all founders have staked."""
        deployment, federation = self._deployment, self._federation
        members = sorted(deployment.members, key=lambda key: key.address)
        signatures = [
            key.sign(self.connection.domain, create_closing_statement()) for key in members
        ]

        def try_close() -> bool:
            for key in () if federation.call_view("closed") else members:
                if federation.read_account(key.address).status == AccountStatus.ADMITTED:
                    federation.join(key, deployment.terms.min_stake)
            return self._try_close(signatures)

        self.wait_until(try_close)

    def withdraw_funds(self, owners: Sequence[SigningKey]) -> None:
        """Withdraw and sweep the funds of `owners` until a confirmed check finds none left."""
        federation, funding, moved_in = self._federation, self._funding, None

        def try_drain_accounts() -> bool:
            nonlocal moved_in
            block = self._rpc.get_block_number()
            if moved_in is not None and block < moved_in + self.connection.confirmations:
                return False
            # The first pass counts as a transfer: an earlier launcher's may be unconfirmed.
            moved, moved_in = moved_in is None, None
            for owner in owners:
                if any(federation.read_withdrawable(owner.address)):
                    self._withdraw_for_owner(owner, block)
                    moved = True
                moved |= funding.sweep_balance(owner)
            moved_in = self._rpc.get_block_number()
            return not moved

        self.wait_until(try_drain_accounts)

    def _withdraw_for_owner(self, owner: SigningKey, block: int) -> None:
        with _ignore_revert("NothingOwed"):
            try:
                self._federation.withdraw_funds(owner, self._funding.refund_address)
            except InsufficientFundsError:
                self._funding.ensure_balance(owner.address, 0, block)
                self._federation.withdraw_funds(owner, self._funding.refund_address)

    def _try_close(self, signatures: Sequence[Signature]) -> bool:
        with _ignore_revert("AlreadyClosed"):
            withdrawals.close_federation(self._federation, self._deployment.buyer, signatures)
        return self.contract_state.closed

    def _reconcile_funding(self) -> None:
        state, deployment, federation = self.contract_state, self._deployment, self._federation
        if state.closed or time.monotonic() < self._reconcile_at:
            return
        block = self._rpc.get_block_number() if state.is_deployed else self._deploy()
        if (
            federation.call_view("head", block=block) != deployment.genesis
            and not state.is_deployed
        ):
            return  # The confirmed `Founded` event will show whether this is the run's contract.
        for member in deployment.members:
            staked = federation.read_account(member.address, block).stake
            self._funding.ensure_balance(
                member.address, 0 if staked else deployment.terms.min_stake, block
            )
        for address, (buyer, total) in self._deposits.items():
            if (missing := total - federation.call_view("depositOf", address, block=block)) > 0:
                self._funding.ensure_balance(address, missing, block)
                with _ignore_revert("AlreadyClosed"):
                    federation.fund_up_to(buyer, total)
        self._reconcile_at = time.monotonic() + RECONCILE_INTERVAL_SECONDS

    def _deploy(self) -> int:
        """Deploy or finish deploying, and return the number of a block that has the contract."""
        deployment, buyer, rpc = self._deployment, self._deployment.buyer, self._rpc
        self._funding.ensure_balance(buyer.address, deployment.budget, rpc.get_block_number())
        block = rpc.get_block_number()  # Every read uses this block, in case the server lags.
        if rpc.get_code(self._federation.address, block):
            founders = (deployment.genesis, deployment.admissions, deployment.budget)
            resume_events = self._federation.resume_deployment(buyer, *founders)
            return rpc.get_block_number() if resume_events else block
        if rpc.get_nonce(buyer.address, block) > self.connection.nonce:
            raise BladenetError(
                "the buyer has sent another transaction in place of the deployment. "
                "No money has moved; start a new run"
            )
        FederationContract.deploy_contract(self._sender, deployment, self.connection.nonce)
        return rpc.get_block_number()


@contextmanager
def _ignore_revert(error_name: str) -> Iterator[None]:
    try:
        yield
    except ContractRevertError as error:
        if error.name != error_name:
            raise
