"""A Python model of the contract's membership and accounting, exact to the wei.

It checks no signatures and has no clock: callers pass in signers and times. A call that reverts
changes nothing, and raises `ContractRevertError` with the name of the contract's error.
"""

from collections.abc import Iterable, Sequence

from bladenet.errors import BladenetError
from bladenet.incentives import fli
from bladenet.incentives.accounts import Account, AccountStatus, SettlementEntry, Totals, Withdrawal
from bladenet.incentives.parameters import (
    MAX_ACCOUNTS,
    MAX_AMOUNT,
    MIN_GOVERNORS,
    MIN_MEMBERS,
    PPM,
    Admission,
    Claim,
    FederationParameters,
)
from bladenet.incentives.prices import PriceList
from bladenet.primitives.types import Address

_ZERO_ADDRESS = bytes(20)


class ContractRevertError(BladenetError):
    """The contract reverts, or would revert, with the error `name` and its `values`."""

    def __init__(self, name: str, *values: object) -> None:
        super().__init__(name, *values)
        self.name = name
        self.values = values

    def __str__(self) -> str:
        arguments = (f"0x{v.hex()}" if isinstance(v, bytes) else str(v) for v in self.values)
        return f"the contract refuses this with {self.name}({', '.join(arguments)})"


class ContractModel:
    """The accounts, deposits and totals of one contract, with a method for each of its calls."""

    def __init__(self, terms: FederationParameters, founders: Sequence[Admission]) -> None:
        if len(founders) < MIN_MEMBERS:
            raise ContractRevertError("TooFewMembers", len(founders))
        if not terms.is_valid():
            raise ContractRevertError("BadTerms")
        self.terms = terms
        self.prices = PriceList(terms, founders)
        self.accounts: dict[Address, Account] = {}
        self.deposits: dict[Address, int] = {}  # Of the buyers who have not taken their refund.
        self.deferred: list[SettlementEntry] = []  # In the totals, and not yet in the accounts.
        self.totals = Totals()
        self.closed = False
        self.active_members = 0
        self.pending_founder_count = len(founders)
        for founder in founders:
            self.admit(founder)

    def get_account(self, owner: Address) -> Account:
        """Return the account of `owner`, or an empty one if it was never admitted."""
        return self.accounts.get(owner) or Account()

    def list_debtors(self) -> list[Address]:
        """Return the members with an unpaid debt, in address order."""
        return sorted(member for member, account in self.accounts.items() if account.queues.debt)

    def pack_deferred_entries(self) -> tuple[int, ...]:
        """Return the deferred settlement entries as the contract's 256-bit words."""
        return tuple(word for entry in self.deferred for word in entry.to_words())

    def require_posted(self) -> None:
        """Revert if a settlement's entries are still deferred."""
        if self.deferred:
            raise ContractRevertError("PostingAwaited")

    def require_open(self) -> None:
        """Revert if the federation is closed."""
        if self.closed:
            raise ContractRevertError("AlreadyClosed")

    def require_begun(self) -> None:
        """Revert if a founder has not staked."""
        if self.pending_founder_count:
            raise ContractRevertError("FoundersAwaited", self.pending_founder_count)

    def require_majority(self, signers: Iterable[Address], *, for_block: bool = True) -> None:
        """Revert unless `signers` include a majority of the active members, in address order.

        Signers who are not active members are ignored. `for_block` selects the minimum member
        count: that for a block, or that for governance.
        """
        self.require_begun()
        if self.active_members < (MIN_MEMBERS if for_block else MIN_GOVERNORS):
            raise ContractRevertError("TooFewMembers", self.active_members)
        active_signers = [
            signer for signer in signers if self.get_account(signer).status == AccountStatus.ACTIVE
        ]
        for previous, signer in zip([_ZERO_ADDRESS, *active_signers], active_signers, strict=False):
            if signer <= previous:
                raise ContractRevertError("SignersOutOfOrder", signer)
        if 2 * len(active_signers) <= self.active_members:
            raise ContractRevertError("NoMajority", len(active_signers), self.active_members)

    def admit(self, admission: Admission) -> None:
        """Open an account for the member in `admission`."""
        self.require_open()
        if admission.member in self.accounts:
            raise ContractRevertError("AlreadyKnown", admission.member)
        if len(self.accounts) == MAX_ACCOUNTS:
            raise ContractRevertError("TooManyAccounts")
        self.accounts[admission.member] = Account(AccountStatus.ADMITTED)
        self.prices.admissions[admission.member] = admission

    def join(self, member: Address, stake: int) -> None:
        """Activate the admitted `member`, with `stake` wei."""
        self.require_open()
        account = self.get_account(member)
        if account.status != AccountStatus.ADMITTED:
            raise ContractRevertError("NotAdmitted", member)
        if not self.terms.min_stake <= stake <= MAX_AMOUNT:
            raise ContractRevertError("BadStake", stake, self.terms.min_stake)
        account.status, account.stake = AccountStatus.ACTIVE, stake
        self.active_members += 1
        self.pending_founder_count = max(self.pending_founder_count - 1, 0)
        self.totals.staked += stake

    def resign(self, member: Address, now: int) -> None:
        """End the membership of the active `member`, whose stake starts unbonding at `now`."""
        self.require_open()
        if self.get_account(member).status != AccountStatus.ACTIVE:
            raise ContractRevertError("NotAMember", member)
        self.remove(member, now)

    def remove(self, member: Address, now: int) -> None:
        """End the membership or unused admission of `member`, and start unbonding at `now`."""
        self.require_open()
        account = self.get_account(member)
        if account.status not in (AccountStatus.ADMITTED, AccountStatus.ACTIVE):
            raise ContractRevertError("NotAMember", member)
        self.active_members -= account.status == AccountStatus.ACTIVE
        account.status, account.unbonds_at = AccountStatus.GONE, now + self.terms.unbond_seconds

    def slash(self, member: Address, now: int) -> int:
        """Move the stake of `member` to the escrow, end its membership, and return the amount."""
        self.require_open()
        account = self.get_account(member)
        if not account.stake:
            raise ContractRevertError("NothingAtStake", member)
        if account.status == AccountStatus.ACTIVE:
            self.remove(member, now)
        stake, account.stake = account.stake, 0
        self.totals.slashed += stake
        self.totals.in_escrow += stake
        return stake

    def fund(self, buyer: Address, amount: int) -> None:
        """Add a deposit of `amount` wei from `buyer` to the escrow."""
        self.require_open()
        totals = self.totals
        if not 0 < amount <= MAX_AMOUNT - totals.funded:
            raise ContractRevertError("BadDeposit", amount)
        if totals.in_escrow > totals.funded:
            raise ContractRevertError("EscrowInSurplus", totals.in_escrow - totals.funded)
        self.deposits[buyer] = self.deposits.get(buyer, 0) + amount
        totals.funded += amount
        totals.in_escrow += amount

    def filter_claims(self, claims: Sequence[Claim]) -> list[Claim]:
        """Return `claims` as they are priced: that of a member who has left becomes empty."""
        return [
            Claim(claim.payee)
            if self.get_account(claim.payee).status == AccountStatus.GONE
            else claim
            for claim in claims
        ]

    def settle(self, claims: Sequence[Claim]) -> dict[Address, int]:
        """Price a final block's `claims`, and return the credits that the round cap allows."""
        budget = min(self.terms.round_cap, self.totals.in_escrow)
        return self._pay_claims(claims, budget, capped=self.terms.capped)

    def close(self, debtors: Sequence[Address]) -> dict[Address, int]:
        """Pay `debtors` from the whole escrow, release stakes and refunds; return the credits."""
        credits = self._pay_claims([Claim(d) for d in debtors], self.totals.in_escrow, capped=True)
        self.closed = True
        return credits

    def post_deferred_entries(self) -> None:
        """Finish a settlement that had too many payees for one transaction."""
        if not self.deferred:
            raise ContractRevertError("NotDeferred")
        self._write_entries(self.deferred)
        self.deferred = []

    def calculate_withdrawal(self, owner: Address, now: int) -> Withdrawal:
        """Return what `owner` can withdraw at time `now`."""
        account = self.get_account(owner)
        unbonded = account.status == AccountStatus.GONE and now >= account.unbonds_at
        refund = 0
        if self.closed and owner in self.deposits:
            # Rounded up, so that the escrow empties even if a refund under 1 wei is never claimed.
            refund = -(-self.totals.in_escrow * self.deposits[owner] // sum(self.deposits.values()))
        return Withdrawal(account.credit, account.stake if self.closed or unbonded else 0, refund)

    def withdraw(self, owner: Address, now: int) -> Withdrawal:
        """Pay out and return all that `owner` can withdraw at time `now`."""
        self.require_posted()
        withdrawal = self.calculate_withdrawal(owner, now)
        if not any(withdrawal):
            raise ContractRevertError("NothingOwed", owner)
        account = self.get_account(owner)
        account.credit = 0
        account.stake -= withdrawal.stake
        self.totals.withdrawn += withdrawal.credit + withdrawal.stake
        if withdrawal.refund:
            del self.deposits[owner]
            self.totals.refunded += withdrawal.refund
            self.totals.in_escrow -= withdrawal.refund
        return withdrawal

    def _pay_claims(
        self, claims: Sequence[Claim], budget: int, *, capped: bool
    ) -> dict[Address, int]:
        self.require_open()
        self.require_posted()
        claims = self.filter_claims(claims)
        self._check_payees(claims)
        payees = [
            fli.Payee(self.accounts[claim.payee].queues, cost, claim.share_ppm)
            for claim, cost in zip(claims, self.prices.calculate_costs(claims), strict=True)
        ]
        payouts = fli.distribute_budget(payees, budget, self.terms.omega, capped=capped)
        entries = [
            SettlementEntry(claim.payee, payout.pay, payout.queues)
            for claim, payout in zip(claims, payouts, strict=True)
            if payout.pay or payout.queues.debt
        ]
        if len(claims) <= self.terms.posted_at_once:
            self._write_entries(entries)
        else:
            self.deferred = entries
        credits = {entry.payee: entry.pay for entry in entries if entry.pay}
        self.totals.credited += sum(credits.values())
        self.totals.in_escrow -= sum(credits.values())
        self.totals.unpaid_debt = sum(payout.queues.debt for payout in payouts)
        return credits

    def _write_entries(self, entries: Iterable[SettlementEntry]) -> None:
        for payee, pay, queues in entries:
            account = self.accounts[payee]
            account.credit, account.queues = account.credit + pay, queues

    def _check_payees(self, claims: Sequence[Claim]) -> None:
        payees = [claim.payee for claim in claims]
        for previous, payee in zip([_ZERO_ADDRESS, *payees], payees, strict=False):
            if payee <= previous:
                raise ContractRevertError("PayeesOutOfOrder", payee)
            if self.get_account(payee).status < AccountStatus.ACTIVE:
                raise ContractRevertError("NotAPayee", payee)
        listed_debt = sum(self.accounts[payee].queues.debt for payee in payees)
        if listed_debt != self.totals.unpaid_debt:
            raise ContractRevertError("DebtorOmitted", listed_debt, self.totals.unpaid_debt)
        if (shares := sum(claim.share_ppm for claim in claims)) > PPM:
            raise ContractRevertError("SharesExceedOne", shares)
