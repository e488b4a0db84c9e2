"""A Python model of the rounds in contracts/Federation.sol: when a block or a closing is valid.

The audit checks the same rules with code of its own, so that an error here cannot hide itself.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from bladenet.chain.contract_state import ContractState
from bladenet.chain.settlement import DeploymentArguments
from bladenet.consensus.header import Header
from bladenet.incentives.contract_model import ContractModel, ContractRevertError
from bladenet.primitives.signing import Domain, Statement, StatementKind, recover_signer
from bladenet.primitives.types import Address, Signature


class FederationModel(ContractModel):
    """A `ContractModel` with the head, deadlines and signature checks of one `deployment`.

    Signatures are for `domain`. Each `now` is the block time of the call, in seconds.
    """

    def __init__(self, deployment: DeploymentArguments, domain: Domain, now: int) -> None:
        super().__init__(deployment.terms, deployment.admissions)
        self.domain, self.head, self.last_final_at = domain, deployment.genesis, now
        self.height = self.attempt = self.deadline = 0

    def require_signatures(self, statement: Statement, signatures: Sequence[Signature]) -> None:
        """Revert unless a majority of the active members made `signatures` of `statement`."""
        signers = (recover_signer(self.domain, statement, signature) for signature in signatures)
        self.require_majority(signers, for_block=statement.kind == StatementKind.ENDORSEMENT)

    def finalise_block(
        self, header: Header, endorsements: Sequence[Signature], now: int
    ) -> dict[Address, int]:
        """Check the `endorsements` of `header`, settle its claims, and return the credits.

        The contract is not sent the parent, so a wrong one shows as invalid endorsements.
        """
        header = replace(header, parent=self.head)
        require_next_block(self, header)
        _require_time(now, self.last_final_at + self.terms.min_interval_seconds)
        self.require_signatures(header.to_endorsement_statement(), endorsements)
        credits = self.settle(header.claims)
        self.head, self.height, self.last_final_at = header.compute_digest(), header.height, now
        self.open_attempt(0, now)
        return credits

    def advance_attempt(self, now: int) -> None:
        """Open the next attempt, if the deadline has passed at `now`."""
        _require_running(self)
        self.require_begun()
        _require_time(now, self.deadline)
        self.open_attempt(self.attempt + 1, now)

    def open_attempt(self, attempt: int, now: int) -> None:
        """Make `attempt` the current one, and set its deadline from `now`."""
        start = now if attempt else now + self.terms.min_interval_seconds
        self.attempt, self.deadline = attempt, start + self.terms.calculate_attempt_seconds(attempt)

    def close_federation(self, now: int) -> dict[Address, int]:
        """Close after the last round or a stall, pay all debtors, and return the credits."""
        self.require_open()
        if self.height < self.terms.rounds:
            _require_time(now, self.last_final_at + self.terms.stall_seconds)
        return self.close(self.list_debtors())


def require_next_block(contract: FederationModel | ContractState, header: Header) -> None:
    """Revert unless `header` extends the head of `contract` in its current attempt."""
    _require_running(contract)
    expected = (contract.height + 1, contract.attempt)
    if (header.height, header.attempt) != expected or header.parent != contract.head:
        raise ContractRevertError("NotCurrent", *expected)


def _require_running(contract: FederationModel | ContractState) -> None:
    if contract.closed or contract.height == contract.terms.rounds:
        raise ContractRevertError("AlreadyClosed" if contract.closed else "AllRoundsDone")


def _require_time(now: int, not_before: int) -> None:
    if now < not_before:
        raise ContractRevertError("TooEarly", not_before)
