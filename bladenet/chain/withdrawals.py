"""Closes a federation and withdraws its owners' funds."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from bladenet.chain.events import ContractEvent, Joined, Refunded, Withdrawn
from bladenet.chain.federation import FederationContract
from bladenet.chain.statements import create_withdrawal_statement
from bladenet.incentives.accounts import Withdrawal
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address, Signature


@dataclass(frozen=True)
class WithdrawalResult:
    """What was withdrawn, and what the contract still holds for the owner, in wei."""

    withdrawn: Withdrawal
    stake_held: int = 0
    debt_queued: int = 0
    deposit_held: int = 0
    unbonds_at: int = 0  # When the stake is free, if the owner has left.


def close_federation(
    federation: FederationContract, caller: SigningKey, signatures: Sequence[Signature] = ()
) -> None:
    """Close `federation` and pay its debts, unless it is closed.

    Before the last round or a stall, this needs a majority's `signatures`.
    """
    federation.post(caller)
    if not federation.call_view("closed"):
        events = federation.read_events() if federation.call_view("unpaidDebt") else ()
        members = (event.member for event in events if isinstance(event, Joined))
        debtors = sorted(
            member for member in members if federation.read_account(member).queues.debt
        )
        federation.close(caller, debtors, signatures)


def withdraw_funds(
    federation: FederationContract, owner: SigningKey, to: Address | None = None
) -> WithdrawalResult:
    """Withdraw all available funds of `owner` to the address `to`, by default its own."""
    federation.post(owner)
    events = (
        federation.withdraw_funds(owner, to)
        if any(federation.read_withdrawable(owner.address))
        else []
    )
    return _build_withdrawal_results(federation, [owner], events)[0]


def relay_withdrawals(
    federation: FederationContract, relay: SigningKey, owners: Collection[SigningKey]
) -> list[WithdrawalResult]:
    """Withdraw for `owners` in transactions from `relay`. Each is paid at its own address."""
    domain = federation.get_domain()
    request = create_withdrawal_statement(federation.call_view("height"))
    requesters = owners if federation.rpc.get_balance(federation.address) else ()
    events = federation.withdraw_for(relay, [owner.sign(domain, request) for owner in requesters])
    return _build_withdrawal_results(federation, owners, events)


def _build_withdrawal_results(
    federation: FederationContract, owners: Iterable[SigningKey], events: list[ContractEvent]
) -> list[WithdrawalResult]:
    withdrawn = {e.member: (e.credit, e.stake) for e in events if isinstance(e, Withdrawn)}
    refunds = {e.buyer: e.amount for e in events if isinstance(e, Refunded)}
    closed, results = federation.call_view("closed"), []
    for owner in (key.address for key in owners):
        withdrawal = Withdrawal(*withdrawn.get(owner, (0, 0)), refunds.get(owner, 0))
        if closed:
            results.append(WithdrawalResult(withdrawal))
        else:
            account = federation.read_account(owner)
            held = (account.stake, account.queues.debt, federation.call_view("depositOf", owner))
            results.append(WithdrawalResult(withdrawal, *held, account.unbonds_at))
    return results
