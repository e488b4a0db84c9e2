"""Submits a run's blocks and deposits to the contract, and tracks each member's earnings."""

from collections import Counter, deque
from collections.abc import Mapping

from bladenet.bootstrap.federation_setup import FederationSetup
from bladenet.chain.local import LocalChain
from bladenet.chain.memory_settlement import InMemorySettlement
from bladenet.chain.settlement import DeploymentArguments, SettlementBackend
from bladenet.consensus.messages import FinalBlock
from bladenet.incentives.earnings import EarningsTracker
from bladenet.incentives.prices import PriceList
from bladenet.primitives.types import Address
from bladenet.settings import FIRST_BUYER, Settings, to_wei


def open_settlement_backend(
    chain: LocalChain | None, deployment: DeploymentArguments
) -> SettlementBackend:
    """Return the backend for `deployment`: the contract on `chain`, or in memory for None."""
    if chain is None:
        return InMemorySettlement(deployment)
    # Imported here, so that its libraries load while the first round trains.
    from bladenet.chain.contract_settlement import ContractSettlement

    return ContractSettlement(chain.url, deployment)


class RunSettlement:
    """Settles a run. Every step is idempotent, so a resumed run repeats them all."""

    _backend: SettlementBackend

    def __init__(self, settings: Settings, setup: FederationSetup) -> None:
        self._settings, self._setup = settings, setup
        deployment = setup.to_deployment_arguments()
        self._deposited = Counter({FIRST_BUYER: deployment.budget})
        self._pending_deposits = deque(
            sorted(settings.deposits, key=lambda deposit: deposit.after_round)
        )
        self.earnings = EarningsTracker(PriceList(deployment.terms, deployment.admissions))

    def deploy_contract(self, backend: SettlementBackend) -> None:
        """Deploy the contract through `backend`, and make the deposits due before round 1."""
        self._backend = backend
        backend.deploy_contract()
        self.deposit_through(0)

    def settle_block(self, final: FinalBlock) -> Mapping[Address, int]:
        """Submit `final` and the deposits due after it, and return the wei credited by address."""
        header = final.block.header
        credited = self._backend.finalise_block(header, final.endorsements)
        self.earnings.record_block(header.claims, credited)
        self.deposit_through(header.height)
        return credited

    def close(self) -> None:
        """Close the federation and, if `settings.withdraw`, withdraw every balance."""
        self.earnings.record_block((), self._backend.close())
        if self._settings.withdraw:
            self._backend.withdraw_funds([*self._setup.keys, *self._setup.buyers.values()])

    def deposit_through(self, height: int) -> None:
        """Make the pending deposits that are due up to `height`."""
        while self._pending_deposits and self._pending_deposits[0].after_round <= height:
            deposit = self._pending_deposits.popleft()
            self._deposited[deposit.buyer] += to_wei(deposit.ether)
            buyer = self._setup.buyers[deposit.buyer]
            self._backend.fund_up_to(buyer, self._deposited[deposit.buyer])
