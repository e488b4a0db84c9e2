"""Replays a federation's events through `ContractModel`, and records each rule violation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal, cast

from bladenet.audit.findings import Finding
from bladenet.audit.transactions import CallEvents, MinedTransaction
from bladenet.chain import events
from bladenet.chain.federation import decode_parameters
from bladenet.chain.statements import (
    create_admission_statement,
    create_closing_statement,
    create_joining_statement,
    create_removal_statement,
    create_withdrawal_statement,
)
from bladenet.consensus.header import Header
from bladenet.incentives.accounts import Totals, Withdrawal
from bladenet.incentives.contract_model import ContractModel, ContractRevertError
from bladenet.incentives.earnings import EarningsTracker
from bladenet.incentives.parameters import Claim, WorkKind
from bladenet.primitives.protocol_errors import WrongSignature
from bladenet.primitives.signing import Domain, Statement, StatementKind, recover_signer
from bladenet.primitives.types import Address, Digest

MovementKind = Literal["funded", "staked", "credited", "withdrawn", "refunded", "slashed"]
AccountRole = Literal["buyer", "member", "worker", "validator", "miner"]
_ROLE_BY_WORK: dict[WorkKind, AccountRole] = {
    WorkKind.UPDATE: "worker",
    WorkKind.BALLOT: "validator",
    WorkKind.PROPOSAL: "miner",
}


@dataclass(frozen=True, slots=True)
class MoneyMovement:
    """One movement of `amount` wei. It adds to the field of `Totals` that `movement` names.

    `round` is the number of blocks final at that time, so deployment is round 0, and closing
    belongs to the last round. `gas` is that of the whole transaction, which may have several
    movements.
    """

    time: datetime
    transaction: bytes
    round: int
    owner: Address
    role: AccountRole
    rule: str
    movement: MovementKind
    amount: int
    gas: int


@dataclass(slots=True)
class RoundAccounting:
    """What each payee claimed in a round, and the totals at its end."""

    costs: dict[Address, int] = field(default_factory=dict)
    shares_ppm: dict[Address, int] = field(default_factory=dict)
    totals: Totals = field(default_factory=Totals)


class EventReplay:
    """Applies contract events to a `ContractModel`, and collects findings and money movements.

    After a finding it continues with the amounts that the rules give, not those in the events.
    """

    def __init__(self, domain: Domain, deployment_steps: Sequence[CallEvents]) -> None:
        """`deployment_steps` are the founders' `Admitted` events and then the `Founded` event."""
        self.deployment, founded_step = deployment_steps[0], deployment_steps[-1]
        founded = cast(events.Founded, founded_step.event)
        self.domain, self.genesis, self.initial_model = domain, founded.genesis, founded.model
        self.founders = [
            step.event.admission
            for step in deployment_steps
            if isinstance(step.event, events.Admitted)
        ]
        self.contract_model = ContractModel(decode_parameters(founded.terms), self.founders)
        self.head, self.attempt = self.genesis, 0
        self.headers: list[Header] = []
        self.endorsers: dict[int, list[Address]] = {}
        self.movements: list[MoneyMovement] = []
        self.rounds = [RoundAccounting()]
        self.gas_paid: Counter[Address] = Counter()
        for transaction in {
            step.transaction.hash: step.transaction for step in deployment_steps
        }.values():
            self._charge_gas(transaction)
        self.findings: list[Finding] = []
        self.unverified_call_count = 0  # Calls whose signatures the transaction does not show.
        self._earnings = EarningsTracker(self.contract_model.prices)
        self._last_final_at = founded_step.transaction.time
        self._step = founded_step
        self._early_endorsers: dict[Statement, list[Address]] = {}  # From an `Endorsed` event.
        self._relay_signers: set[Address] | None = None  # Who signed the present relayed call.
        self._deadline = self._calculate_first_deadline()

    @property
    def height(self) -> int:
        """The number of blocks made final so far."""
        return len(self.headers)

    def apply_step(self, step: CallEvents) -> None:
        """Apply the event of `step`. A call that the rules would revert becomes a finding."""
        if step.transaction.hash != self._step.transaction.hash:
            self._charge_gas(step.transaction)
            self._relay_signers = None
        self._step = step
        try:
            self._apply_event(step.event)
        except ContractRevertError as error:
            detail = f"{step.event.name} took effect, but {error}"
            self._add_finding(_get_owner(step.event), error.name, detail)
        self.rounds[-1].totals = replace(self.contract_model.totals)

    def _apply_event(self, event: events.ContractEvent) -> None:
        match event:
            case events.Funded(buyer, amount):
                self.contract_model.fund(buyer, amount)
                self._record_movement(buyer, "buyer", "deposit", "funded", amount)
            case events.Admitted(admission=admission, profile=profile):
                self._require_majority("admit", create_admission_statement(admission, profile))
                self.contract_model.admit(admission)
            case events.Begun():
                self._deadline = self._calculate_first_deadline()
            case events.Announced():
                pass
            case events.Joined(member, stake):
                self._require_consent("joinFor", create_joining_statement(stake), member)
                self.contract_model.join(member, stake)
                self._record_movement(member, "member", "stake", "staked", stake)
            case events.Left(member):
                self._handle_left(member)
            case events.Slashed(member, amount):
                self._handle_slashed(member, amount)
            case events.Advanced():
                self._handle_advanced()
            case events.Endorsed(height, attempt, header):
                statement = Statement(StatementKind.ENDORSEMENT, height, attempt, header)
                self._early_endorsers = {statement: self._require_majority("endorse", statement)}
            case events.Finalised():
                self._handle_finalised(event)
            case events.Closed():
                self._handle_closed(event)
            case events.Posted():
                self.contract_model.post_deferred_entries()
            case events.Withdrawn(member, _, credit, stake):
                following = self._step.following_events
                refund = sum(e.amount for e in following if isinstance(e, events.Refunded))
                self._handle_withdrawn(member, Withdrawal(credit, stake, refund))
            case events.Refunded(buyer, _, amount):
                self._handle_withdrawn(buyer, Withdrawal(0, 0, amount))
            case _:
                self._add_finding(None, "StrayEvent", f"no call explains this {event.name} event")

    def _handle_finalised(self, event: events.Finalised) -> None:
        now, parameters = self._step.transaction.time, self.contract_model.terms
        claims = tuple(map(Claim.from_word, event.claims))
        header = Header(event.height, event.attempt, self.head, event.body, event.model, claims)
        expected = (self.height + 1, self.attempt)
        self.headers.append(header)
        self.rounds.append(RoundAccounting())
        if (header.height, header.attempt) != expected or self.height > parameters.rounds:
            actual_position = f"height {header.height}, attempt {header.attempt}"
            self._add_finding(None, "NotCurrent", f"the block made final has {actual_position}")
        if header.compute_digest() != event.head:
            self._add_finding(
                None, "WrongHead", "the head is not the hash of the header and its parent"
            )
        if now < self._last_final_at + parameters.min_interval_seconds:
            self._add_finding(
                None, "TooEarly", "the block came before min_interval_seconds had passed"
            )
        self.head, self.attempt, self._last_final_at = event.head, 0, now
        self._deadline = self._calculate_first_deadline()
        if (endorsers := self._early_endorsers.get(header.to_endorsement_statement())) is None:
            endorsers = self._require_majority("finalise", header.to_endorsement_statement())
        if endorsers:
            self.endorsers[self.height] = endorsers
        credits = self.contract_model.settle(claims)
        counted_claims = self.contract_model.filter_claims(claims)
        costs = zip(
            counted_claims, self.contract_model.prices.calculate_costs(counted_claims), strict=True
        )
        self.rounds[-1].costs = {claim.payee: cost for claim, cost in costs}
        self.rounds[-1].shares_ppm = {claim.payee: claim.share_ppm for claim in counted_claims}
        self._check_credits(event, counted_claims, credits)

    def _handle_advanced(self) -> None:
        now = self._step.transaction.time
        if now < self._deadline:
            detail = (
                f"attempt {self.attempt} was ended {self._deadline - now} s before its deadline"
            )
            self.findings.append(Finding(self.height + 1, None, "TooEarly", detail))
        self.attempt += 1
        self._deadline = now + self.contract_model.terms.calculate_attempt_seconds(self.attempt)

    def _handle_closed(self, event: events.Closed) -> None:
        parameters = self.contract_model.terms
        stalled = self._step.transaction.time >= self._last_final_at + parameters.stall_seconds
        if self.height < parameters.rounds and not stalled:
            self._require_majority("close", create_closing_statement())
        self._check_credits(event, (), self.contract_model.close(event.debtors))

    def _check_credits(
        self,
        settled: events.Finalised | events.Closed,
        claims: Sequence[Claim],
        expected: Mapping[Address, int],
    ) -> None:
        paid = Counter(dict.fromkeys(expected, 0))
        deferred: tuple[int, ...] = ()
        for event in self._step.following_events:
            if isinstance(event, events.Deferred):
                deferred += event.entries
            elif isinstance(event, events.Credited):
                paid.update(events.extract_credits(settled, event))
        if deferred != self.contract_model.pack_deferred_entries():
            self._add_finding(
                None, "WrongEntries", "the entries to post are not those the rules give"
            )
        for member, amount in paid.items():
            if amount != expected.get(member, 0):
                detail = f"credited {amount} wei where the rules give {expected.get(member, 0)}"
                self._add_finding(member, "WrongPayout", detail)
        for member, parts in self._earnings.record_block(claims, expected).items():
            for work, amount in parts.items():
                rule = (
                    self.contract_model.terms.rule.name.lower()
                    if work == WorkKind.UPDATE
                    else "fee"
                )
                rule = "debt" if self.contract_model.closed else rule
                self._record_movement(member, _ROLE_BY_WORK[work], rule, "credited", amount)

    def _handle_left(self, member: Address) -> None:
        transaction = self._step.transaction
        resigned = transaction.function == "resign" and transaction.sender == member
        if not resigned and transaction.function != "slash":
            self._require_majority("remove", create_removal_statement(member))
        self.contract_model.remove(member, transaction.time)

    def _handle_slashed(self, member: Address, amount: int) -> None:
        transaction = self._step.transaction
        if transaction.function != "slash":
            self.unverified_call_count += 1
        elif not self._is_equivocation_proof(member, *transaction.arguments):
            self._add_finding(
                member, "NotAnOffence", "slashed without two conflicting signed messages"
            )
        stake = self.contract_model.slash(member, transaction.time)
        if amount != stake:
            self._add_finding(member, "WrongSlash", f"slashed {amount} wei of a stake of {stake}")
        self._record_movement(member, "member", "slash", "slashed", stake)

    def _is_equivocation_proof(
        self,
        member: Address,
        first: tuple[int, int, int, Digest],
        signed: tuple[bytes, bytes],
        other_content: Digest,
        other_signed: tuple[bytes, bytes],
    ) -> bool:
        kind, height, attempt, content = first
        if kind not in (StatementKind.COMMITMENT, StatementKind.BALLOT) or content == other_content:
            return False
        return all(
            self._recover_signers(
                Statement(StatementKind(kind), height, attempt, signed_content), [signature]
            )
            == [member]
            for signed_content, signature in ((content, signed), (other_content, other_signed))
        )

    def _handle_withdrawn(self, owner: Address, actual: Withdrawal) -> None:
        self._require_consent("withdrawFor", create_withdrawal_statement(self.height), owner)
        expected = self.contract_model.withdraw(owner, self._step.transaction.time)
        for part, amount, expected_amount in zip(Withdrawal._fields, actual, expected, strict=True):
            if amount != expected_amount:
                detail = f"took {amount} wei of {part} where the rules give {expected_amount}"
                self._add_finding(owner, "WrongWithdrawal", detail)
        self._record_movement(owner, "member", "credit", "withdrawn", expected.credit)
        self._record_movement(owner, "member", "stake", "withdrawn", expected.stake)
        self._record_movement(owner, "buyer", "refund", "refunded", expected.refund)

    def _require_majority(self, function: str, statement: Statement) -> list[Address]:
        """Every function that needs a majority takes the signatures as its last argument."""
        transaction = self._step.transaction
        if transaction.function != function:
            self.unverified_call_count += 1
            return []
        signers = self._recover_signers(statement, transaction.arguments[-1])
        try:
            self.contract_model.require_majority(
                signers, for_block=statement.kind == StatementKind.ENDORSEMENT
            )
        except ContractRevertError as error:
            self._add_finding(None, error.name, f"{function}() took effect, but {error}")
        return [address for address in signers if address in self.contract_model.accounts]

    def _require_consent(self, function: str, statement: Statement, owner: Address) -> None:
        transaction = self._step.transaction
        if transaction.function == function:
            if self._relay_signers is None:
                self._relay_signers = set(
                    self._recover_signers(statement, transaction.arguments[-1])
                )
            if owner not in self._relay_signers:
                self._add_finding(
                    owner, "NoConsent", f"{function}() took effect without its signature"
                )

    def _charge_gas(self, transaction: MinedTransaction) -> None:
        self.gas_paid[transaction.sender] += transaction.gas * transaction.gas_price

    def _recover_signers(
        self, statement: Statement, signatures: Sequence[tuple[bytes, bytes]]
    ) -> list[Address]:
        try:
            return [recover_signer(self.domain, statement, r + vs) for r, vs in signatures]
        except WrongSignature:
            return []  # The contract refuses the whole call, so none of them counts.

    def _calculate_first_deadline(self) -> int:
        parameters = self.contract_model.terms
        return (
            self._step.transaction.time + parameters.min_interval_seconds + parameters.round_seconds
        )

    def _record_movement(
        self, owner: Address, role: AccountRole, rule: str, movement: MovementKind, amount: int
    ) -> None:
        if amount:
            transaction = self._step.transaction
            time = datetime.fromtimestamp(transaction.time, UTC)
            self.movements.append(
                MoneyMovement(
                    time,
                    transaction.hash,
                    self.height,
                    owner,
                    role,
                    rule,
                    movement,
                    amount,
                    transaction.gas,
                )
            )

    def _add_finding(self, peer: Address | None, rule: str, detail: str) -> None:
        self.findings.append(Finding(self.height or None, peer, rule, detail))


def _get_owner(event: events.ContractEvent) -> Address | None:
    return getattr(event, "member", None) or getattr(event, "buyer", None)
