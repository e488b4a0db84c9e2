"""Settlement for `--chain none`: the contract's rules and accounts, with no chain."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from bladenet.chain.federation_model import FederationModel, require_next_block
from bladenet.chain.local_domain import compute_local_domain
from bladenet.chain.settlement import DeploymentArguments
from bladenet.consensus.header import Header
from bladenet.incentives.accounts import AccountStatus
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address, Digest, Signature


class InMemorySettlement:
    """A `SettlementBackend` on a `FederationModel`, whose clock advances only as a block needs.

    Endorsements are signed for `compute_local_domain(deployment.buyer)`, as on a local chain.
    """

    def __init__(self, deployment: DeploymentArguments) -> None:
        domain = compute_local_domain(deployment.buyer)
        self.contract_model = FederationModel(deployment, domain, now=0)
        self._deployment = deployment
        self._credits_by_head: dict[Digest, Mapping[Address, int]] = {}
        self._closing_credits: Mapping[Address, int] = {}

    def deploy_contract(self) -> None:
        """Deposit the budget and stake for members who have not joined."""
        deployment = self._deployment
        if not self.contract_model.totals.funded:
            self.contract_model.fund(deployment.buyer.address, deployment.budget)
        for member in deployment.members:
            if self.contract_model.get_account(member.address).status == AccountStatus.ADMITTED:
                self.contract_model.join(member.address, deployment.terms.min_stake)

    def fund_up_to(self, buyer: SigningKey, total: int) -> None:
        """Raise the deposits of `buyer` to `total` wei, unless the federation is closed."""
        missing = total - self.contract_model.deposits.get(buyer.address, 0)
        if missing > 0 and not self.contract_model.closed:
            self.contract_model.fund(buyer.address, missing)

    def finalise_block(
        self, header: Header, endorsements: Sequence[Signature]
    ) -> Mapping[Address, int]:
        """Check `endorsements`, settle the claims of `header`, and return the credits."""
        model, head = self.contract_model, header.compute_digest()
        if head not in self._credits_by_head:
            require_next_block(model, replace(header, attempt=model.attempt))
            now = model.last_final_at + model.terms.min_interval_seconds
            model.open_attempt(header.attempt, now)
            self._credits_by_head[head] = model.finalise_block(header, endorsements, now)
            self._post_deferred_entries()
        return self._credits_by_head[head]

    def close(self) -> Mapping[Address, int]:
        """Close the federation, and return the wei credited against debts."""
        if not (model := self.contract_model).closed:
            self._closing_credits = model.close_federation(model.last_final_at)
            self._post_deferred_entries()
        return self._closing_credits

    def withdraw_funds(self, owners: Sequence[SigningKey]) -> None:
        """Withdraw all available funds for each of `owners`."""
        model = self.contract_model
        for owner in owners:
            if any(model.calculate_withdrawal(owner.address, model.last_final_at)):
                model.withdraw(owner.address, model.last_final_at)

    def _post_deferred_entries(self) -> None:
        if self.contract_model.deferred:
            self.contract_model.post_deferred_entries()
