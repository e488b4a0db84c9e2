"""The contract's per-owner accounts and totals, as in contracts/Accounts.sol."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from bladenet.incentives import fli
from bladenet.primitives.types import Address


class AccountStatus(IntEnum):
    """The membership state of an account."""

    UNREGISTERED = 0
    ADMITTED = 1
    ACTIVE = 2
    GONE = 3


@dataclass(slots=True)
class Account:
    """One owner's status, credit, stake and FLI queues. Amounts are in wei."""

    status: AccountStatus = AccountStatus.UNREGISTERED
    credit: int = 0
    stake: int = 0
    unbonds_at: int = 0
    queues: fli.Queues = field(default_factory=fli.Queues)


class SettlementEntry(NamedTuple):
    """What a settlement writes to one account."""

    payee: Address
    pay: int
    queues: fli.Queues

    def to_words(self) -> tuple[int, int, int]:
        """Return the entry as the three 256-bit words that the contract packs it into."""
        debt, wait, claimed, claim_count = self.queues
        first = self.pay << 8 | claim_count << 112 | claimed << 136
        return int.from_bytes(self.payee), first, debt | wait << 120 | 1 << 240


class Withdrawal(NamedTuple):
    """The amounts of one withdrawal, in wei."""

    credit: int
    stake: int
    refund: int


@dataclass(slots=True)
class Totals:
    """The contract's totals, in wei.

    `withdrawn` counts credits and stakes. `in_escrow` is not yet allocated to anyone.
    """

    funded: int = 0
    staked: int = 0
    credited: int = 0
    withdrawn: int = 0
    refunded: int = 0
    slashed: int = 0
    unpaid_debt: int = 0
    in_escrow: int = 0

    @property
    def balance(self) -> int:
        """The contract's balance, in wei."""
        return self.funded + self.staked - self.withdrawn - self.refunded
