"""Each member's earnings, gross and net of gas and slashing."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from bladenet.audit.event_replay import MoneyMovement, MovementKind
from bladenet.audit.report import AuditReport
from bladenet.incentives.parameters import WorkKind
from bladenet.primitives.types import Address


@dataclass(frozen=True)
class MemberPay:
    """One member's amounts in wei. `fees` are for ballots and seals."""

    updates: int
    fees: int
    gas: int
    slashed: int

    @property
    def earned(self) -> int:
        """Update pay plus fees."""
        return self.updates + self.fees

    @property
    def net(self) -> int:
        """Earnings less gas and slashed stake."""
        return self.earned - self.gas - self.slashed


@dataclass(frozen=True)
class PaySummary:
    """The pay of all members. Gas, `by_round` and `at_closing` are known only from a chain."""

    members: dict[Address, MemberPay]
    total: MemberPay
    non_member_gas: int  # Gas paid by accounts that are not members.
    by_round: Counter[int]
    at_closing: int


def summarize_pay(audit: AuditReport) -> PaySummary | None:
    """Return the members' pay according to `audit`, or None if it has no earnings."""
    if not audit.earned:
        return None
    lines, gas = (audit.money.lines, audit.money.gas_paid) if audit.money else ([], {})
    slashed, by_round = Counter[Address](), Counter[int]()
    for line in _filter_movements(lines, "slashed"):
        slashed[line.owner] += line.amount
    for line in _filter_movements(lines, "credited"):
        if line.rule != "debt":
            by_round[line.round] += line.amount
    members = {
        address: MemberPay(
            by_work[WorkKind.UPDATE],
            by_work[WorkKind.BALLOT] + by_work[WorkKind.PROPOSAL],
            gas.get(address, 0),
            slashed[address],
        )
        for address, by_work in audit.earned.items()
    }
    total = MemberPay(*map(sum, zip(*map(astuple, members.values()), strict=True)))
    at_closing = total.earned - by_round.total() if lines else 0
    return PaySummary(members, total, sum(gas.values()) - total.gas, by_round, at_closing)


def _filter_movements(
    lines: Iterable[MoneyMovement], movement: MovementKind
) -> Iterable[MoneyMovement]:
    return (line for line in lines if line.movement == movement)
