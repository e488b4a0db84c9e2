"""contracts/Federation.sol on a `FederationModel`, with real signature checks and real events.

Tests compare it with the compiled contract. It has only the calls that a schedule makes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import astuple, replace

from bladenet.audit.transactions import CallEvents, MinedTransaction
from bladenet.chain import events
from bladenet.chain.federation_model import FederationModel
from bladenet.chain.settlement import DeploymentArguments
from bladenet.chain.statements import create_admission_statement
from bladenet.consensus.header import Header
from bladenet.incentives.accounts import AccountStatus
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.incentives.parameters import Admission
from bladenet.primitives.signing import Domain, Statement, StatementKind, recover_signer
from bladenet.primitives.types import Address, Signature

SignedStatement = tuple[Statement, Signature]


@dataclass(frozen=True)
class CallContext:
    """The sender and the block time of a call."""

    sender: Address
    time: int


class SimulatedContract:
    """A simulated contract. A call that reverts raises `ContractRevertError`.

    `steps` is its history in the form that the audit reads.
    """

    def __init__(self, deployment: DeploymentArguments, domain: Domain, time: int) -> None:
        self.contract_model = FederationModel(deployment, domain, time)
        self.terms = deployment.terms
        self.steps: list[CallEvents] = []
        self._record_transaction(CallContext(deployment.buyer.address, time), None)
        for admission in deployment.admissions:
            self._emit_events(_create_admitted_event(admission, b""))
        self._emit_events(events.Founded(deployment.genesis, deployment.model, astuple(self.terms)))
        self.contract_model.fund(deployment.buyer.address, deployment.budget)
        self._emit_events(events.Funded(deployment.buyer.address, deployment.budget))

    def admit(
        self,
        call: CallContext,
        admission: Admission,
        signatures: Sequence[Signature],
        profile: bytes,
    ) -> None:
        """Admit a member with `profile`, given a majority's `signatures`."""
        self.contract_model.require_open()
        statement = create_admission_statement(admission, profile)
        self.contract_model.require_signatures(statement, signatures)
        self.contract_model.admit(admission)
        self._record_transaction(
            call, "admit", astuple(admission), profile, _split_signatures(signatures)
        )
        self._emit_events(_create_admitted_event(admission, profile))

    def announce(self, call: CallContext, contact: bytes) -> None:
        """Publish `contact` for the sender."""
        if self.contract_model.get_account(call.sender).status not in (
            AccountStatus.ADMITTED,
            AccountStatus.ACTIVE,
        ):
            raise ContractRevertError("NotAMember", call.sender)
        self._record_transaction(call, "announce", contact)
        self._emit_events(events.Announced(call.sender, contact))

    def join(self, call: CallContext, stake: int) -> None:
        """Activate the sender with `stake` wei. The last founder opens the first attempt."""
        is_last_founder = self.contract_model.pending_founder_count == 1
        self.contract_model.join(call.sender, stake)
        self._record_transaction(call, "join")
        self._emit_events(events.Joined(call.sender, stake))
        if is_last_founder:
            self.contract_model.open_attempt(0, call.time)
            self._emit_events(events.Begun())

    def resign(self, call: CallContext) -> None:
        """End the sender's membership."""
        self.contract_model.resign(call.sender, call.time)
        self._record_transaction(call, "resign")
        self._emit_left(call.sender)

    def finalise_block(
        self, call: CallContext, header: Header, endorsements: Sequence[Signature]
    ) -> None:
        """Check the `endorsements` of `header`, settle its claims and open the next height."""
        credits = self.contract_model.finalise_block(header, endorsements, call.time)
        position, head = (header.height, header.attempt), self.contract_model.head
        content = (header.body, header.model, tuple(claim.to_word() for claim in header.claims))
        signatures = _split_signatures(endorsements)
        self._record_transaction(call, "finalise", *position, *content, signatures)
        self._emit_settlement(
            events.Finalised(header.height, header.attempt, head, *content),
            [credits.get(claim.payee, 0) for claim in header.claims],
        )

    def advance(self, call: CallContext) -> None:
        """Open the next attempt, once the deadline has passed."""
        model = self.contract_model
        model.advance_attempt(call.time)
        self._record_transaction(call, "advance")
        self._emit_events(events.Advanced(model.height + 1, model.attempt))

    def slash(self, call: CallContext, first: SignedStatement, second: SignedStatement) -> None:
        """Slash the member who signed the conflicting statements `first` and `second`."""
        self.contract_model.require_open()
        statement, other = first[0], replace(first[0], content=second[0].content)
        member = recover_signer(self.contract_model.domain, *first)
        if (
            statement.kind not in (StatementKind.COMMITMENT, StatementKind.BALLOT)
            or statement == other
            or recover_signer(self.contract_model.domain, other, second[1]) != member
        ):
            raise ContractRevertError("NotAnOffence")
        active = self.contract_model.get_account(member).status == AccountStatus.ACTIVE
        stake = self.contract_model.slash(member, call.time)
        signed, other_signed = _split_signatures([first[1], second[1]])
        self._record_transaction(
            call, "slash", astuple(statement), signed, other.content, other_signed
        )
        if active:
            self._emit_left(member)
        self._emit_events(events.Slashed(member, stake))

    def close(self, call: CallContext) -> None:
        """Close the federation after the last round or a stall, and pay its debts."""
        debtors = tuple(self.contract_model.list_debtors())
        credits = self.contract_model.close_federation(call.time)
        self._record_transaction(call, "close", debtors, ())
        self._emit_settlement(
            events.Closed(self.contract_model.height, debtors),
            [credits.get(debtor, 0) for debtor in debtors],
        )

    def post(self, call: CallContext) -> None:
        """Post the deferred entries of the last settlement."""
        words = self.contract_model.pack_deferred_entries()
        self.contract_model.post_deferred_entries()
        self._record_transaction(call, "post", words)
        self._emit_events(events.Posted())

    def _record_transaction(
        self, call: CallContext, function: str | None, *arguments: object
    ) -> None:
        transaction = len(self.steps).to_bytes(32)
        self._mined = MinedTransaction(
            transaction,
            call.sender,
            call.time,
            gas=0,
            gas_price=0,
            function=function,
            arguments=arguments,
        )

    def _emit_events(self, *call_events: events.ContractEvent) -> None:
        block, transaction = int.from_bytes(self._mined.hash), self._mined.hash
        first, *following = (replace(e, block=block, transaction=transaction) for e in call_events)
        self.steps.append(CallEvents(first, following, self._mined))

    def _emit_settlement(self, settled: events.ContractEvent, amounts: Sequence[int]) -> None:
        words = self.contract_model.pack_deferred_entries()
        deferred = [events.Deferred(words)] if words else []
        self._emit_events(settled, events.Credited(tuple(amounts)), *deferred)

    def _emit_left(self, member: Address) -> None:
        self._emit_events(events.Left(member, self.contract_model.get_account(member).unbonds_at))


def _create_admitted_event(admission: Admission, profile: bytes) -> events.Admitted:
    member, price_per_second, turn_budget = astuple(admission)
    return events.Admitted(member, price_per_second, turn_budget, profile)


def _split_signatures(signatures: Sequence[Signature]) -> tuple[tuple[bytes, bytes], ...]:
    return tuple((signature[:32], signature[32:]) for signature in signatures)
