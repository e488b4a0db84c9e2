"""Settlement on a local chain. The buyer's account relays what members sign."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from bladenet.chain.contract_state import ContractState
from bladenet.chain.dev_chain import GAS_PRICE, DevChainClient
from bladenet.chain.events import ContractEvent
from bladenet.chain.federation import FederationContract
from bladenet.chain.federation_model import require_next_block
from bladenet.chain.local_domain import FIRST_NONCE, compute_local_domain
from bladenet.chain.rpc import RpcClient
from bladenet.chain.sender import TransactionSender
from bladenet.chain.settlement import DeploymentArguments
from bladenet.chain.statements import create_joining_statement, create_withdrawal_statement
from bladenet.consensus.header import Header
from bladenet.errors import BladenetError
from bladenet.incentives.contract_model import ContractModel
from bladenet.primitives.signing import SigningKey, Statement
from bladenet.primitives.types import Address, Signature


class ContractSettlement:
    """A `SettlementBackend` on the chain at `url`.

    It derives its progress from the contract's events, so it can resume at any point.
    """

    def __init__(self, url: str, deployment: DeploymentArguments) -> None:
        ContractModel(deployment.terms, deployment.admissions)  # Reverts if the deployment would.
        self._deployment = deployment
        self._rpc = RpcClient(url)
        self._dev_chain = DevChainClient(self._rpc)
        # Gas is free here, and simulating each call first would double the chain's work.
        self._sender = TransactionSender(
            self._rpc, simulate_first=False, gas_price=GAS_PRICE, waits_for_server=False
        )
        self._domain = compute_local_domain(deployment.buyer)
        self.federation = FederationContract(self._sender, self._domain.contract)
        self._cached_state: ContractState | None = None

    def deploy_contract(self) -> None:
        """Deploy the contract or finish its deployment, and stake for the missing members."""
        deployment, federation = self._deployment, self.federation
        buyer, stake = deployment.buyer, deployment.terms.min_stake
        self._dev_chain.fund_account(
            buyer.address, deployment.budget + stake * len(deployment.members)
        )
        if self._rpc.get_code(federation.address):
            federation.resume_deployment(
                buyer, deployment.genesis, deployment.admissions, deployment.budget
            )
            federation.post(buyer)
        else:
            self._deploy()
        state = self._get_state()
        if not state.is_deployed:
            raise BladenetError("the chain holds the federation of another run")
        consents = self._sign_with_keys(
            create_joining_statement(stake), deployment.members, state.joined
        )
        self._transact(federation.join_for, consents, stake)

    def fund_up_to(self, buyer: SigningKey, total: int) -> None:
        """Raise the deposits of `buyer` to `total` wei, unless the federation is closed."""
        if not self._get_state().closed:
            self._dev_chain.fund_account(buyer.address, total)
            self.federation.fund_up_to(buyer, total)

    def finalise_block(
        self, header: Header, endorsements: Sequence[Signature]
    ) -> Mapping[Address, int]:
        """Make `header` final, advancing the chain's clock as needed, and return the credits."""
        state, terms = self._get_state(), self._deployment.terms
        if (credits := state.find_credits(header)) is not None:
            return credits
        require_next_block(state, replace(header, attempt=state.attempt))
        if terms.min_interval_seconds:
            self._dev_chain.advance_time(terms.min_interval_seconds)
        while state.attempt < header.attempt:
            self._dev_chain.advance_time(terms.calculate_attempt_seconds(state.attempt))
            self._transact(self.federation.advance)
        # Each signature costs the chain time, and a bare majority is enough.
        majority = endorsements[: len(state.joined) // 2 + 1]
        self._transact(self.federation.finalise_block, header, majority)
        return state.final_blocks[header.height].credits

    def close(self) -> Mapping[Address, int]:
        """Close the federation, and return the wei credited against debts."""
        state = self._get_state()
        if not state.closed:
            debtors = sorted(state.joined) if self.federation.call_view("unpaidDebt") else []
            self._transact(self.federation.close, debtors)
        return state.closing_credits

    def withdraw_funds(self, owners: Sequence[SigningKey]) -> None:
        """Relay a withdrawal for each of `owners` who has not withdrawn since the closing."""
        state = self._get_state()
        requests = self._sign_with_keys(
            create_withdrawal_statement(state.height), owners, state.paid_out
        )
        self._transact(self.federation.withdraw_for, requests)

    def _sign_with_keys(
        self, statement: Statement, keys: Sequence[SigningKey], excluded: set[Address]
    ) -> list[Signature]:
        return [key.sign(self._domain, statement) for key in keys if key.address not in excluded]

    def _deploy(self) -> None:
        if self._rpc.get_nonce(self._deployment.buyer.address) != FIRST_NONCE:
            raise BladenetError(
                f"the buyer's account 0x{self._deployment.buyer.address.hex()} on this chain "
                "has been used for something else"
            )
        FederationContract.deploy_contract(self._sender, self._deployment)

    def _get_state(self) -> ContractState:
        if not self._cached_state:
            state = ContractState.from_deployment(self._deployment)
            state.apply_events(self.federation.read_events())
            self._cached_state = state
        return self._cached_state

    def _transact(self, send: Callable[..., list[ContractEvent]], *arguments: object) -> None:
        """Call `send(buyer, *arguments)`, and apply the events that it returns.

        An error drops the cached state, since a failed transaction may have been mined.
        """
        state, self._cached_state = self._get_state(), None
        state.apply_events(send(self._deployment.buyer, *arguments))
        self._cached_state = state
