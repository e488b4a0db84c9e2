"""The interface through which a run deploys, funds and settles, on a chain or in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from bladenet.consensus.header import Header
from bladenet.incentives.parameters import Admission, FederationParameters
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address, Digest, Signature


@dataclass(frozen=True)
class DeploymentArguments:
    """The arguments of a deployment. `buyer` deploys the contract and deposits `budget`.

    A run relays the stakes of `members`.
    """

    genesis: Digest
    model: Digest
    terms: FederationParameters
    admissions: Sequence[Admission]
    members: Sequence[SigningKey]
    buyer: SigningKey
    budget: int


class SettlementBackend(Protocol):
    """Settles a run. Every method is idempotent, so it can be repeated after an interruption."""

    def deploy_contract(self) -> None:
        """Deploy the contract, deposit the budget and stake for every member."""

    def fund_up_to(self, buyer: SigningKey, total: int) -> None:
        """Deposit what is missing for the deposits of `buyer` to sum to `total` wei."""

    def finalise_block(
        self, header: Header, endorsements: Sequence[Signature]
    ) -> Mapping[Address, int]:
        """Advance to the attempt of `header`, make it final, and return the wei credited.

        For a block that is already final, return what was credited then.
        """

    def close(self) -> Mapping[Address, int]:
        """Close the federation after the last round, and return the wei credited against debts."""

    def withdraw_funds(self, owners: Sequence[SigningKey]) -> None:
        """Withdraw all available credit, stake and refund for each of `owners`."""
