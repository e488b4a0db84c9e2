"""Audits a federation's contract and funds from only an RPC URL and the contract's address."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields

from bladenet.audit.event_replay import EventReplay, MoneyMovement, RoundAccounting
from bladenet.audit.findings import Finding
from bladenet.audit.transactions import CallEvents, group_events_by_call
from bladenet.chain.events import Admitted, Founded
from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.chain.rpc_errors import RpcError, RpcUnavailableError
from bladenet.chain.sender import TransactionSender
from bladenet.chain.versions import (
    FederationNotFoundError,
    UnknownContractCodeError,
    has_known_code,
    is_known_deployment,
)
from bladenet.consensus.header import Header
from bladenet.errors import BadInput, BladenetError
from bladenet.incentives.accounts import Account, Totals
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.incentives.parameters import Admission, FederationParameters
from bladenet.primitives.signing import Domain
from bladenet.primitives.types import Address, Digest

MAX_AUDIT_ATTEMPTS = 3  # Of the whole history, while it fails and the chain moves on.


@dataclass(frozen=True)
class ContractAudit:
    """The contract state that the events give. Amounts are wei, as the rules compute them.

    A finding says where the chain differs.
    """

    findings: list[Finding]
    trusted: list[str]  # What the audit could not check.
    totals: Totals
    balance: int  # Above `totals.balance` if someone has forced ether on the contract.
    closed: bool
    domain: Domain
    genesis: Digest
    initial_model: Digest
    terms: FederationParameters
    founded_in_block: int
    founders: list[Admission]
    admissions: list[Admission]  # The founders, then the others in order of admission.
    accounts: dict[Address, Account]
    headers: list[Header]
    endorsers: dict[int, list[Address]]  # By height, where the transaction shows them.
    lines: list[MoneyMovement]
    rounds: list[RoundAccounting]  # By height; round 0 is the founding.
    gas_paid: dict[Address, int]  # By sender, for the transactions that left an event.

    @staticmethod
    def from_replay(
        replay: EventReplay, findings: list[Finding], trusted: list[str], balance: int
    ) -> ContractAudit:
        """Combine the final state of `replay` with `findings`, `trusted` and the on-chain
        `balance`.
        """
        contract_model = replay.contract_model
        return ContractAudit(
            findings=findings,
            trusted=trusted,
            totals=contract_model.totals,
            balance=balance,
            closed=contract_model.closed,
            domain=replay.domain,
            genesis=replay.genesis,
            initial_model=replay.initial_model,
            terms=contract_model.terms,
            founded_in_block=replay.deployment.event.block,
            founders=replay.founders,
            admissions=list(contract_model.prices.admissions.values()),
            accounts=contract_model.accounts,
            headers=replay.headers,
            endorsers=replay.endorsers,
            lines=replay.movements,
            rounds=replay.rounds,
            gas_paid=replay.gas_paid,
        )


def audit_contract(url: str, contract: Address) -> ContractAudit:
    """Replay all events of `contract` from the RPC server at `url`, and compare its state.

    A server that cannot supply the history raises `BadInput`; that is never a finding.
    """
    federation = FederationContract(TransactionSender(RpcClient(url)), contract)
    try:
        is_known_code = has_known_code(federation.rpc, contract)
    except (RpcError, RpcUnavailableError) as error:
        raise BadInput(str(error)) from error
    try:
        return _audit_with_retries(federation) if is_known_code else _audit_unknown_code(federation)
    except (RpcError, RpcUnavailableError, ContractRevertError) as error:
        raise BadInput(
            f"the audit could not be finished: {error}; try again, or with an RPC server that "
            "keeps the chain's whole history"
        ) from error


def _audit_with_retries(federation: FederationContract) -> ContractAudit:
    """Retry while the chain moves: a reorg or a lagging server makes a valid history look wrong."""
    for _ in range(MAX_AUDIT_ATTEMPTS - 1):
        with suppress(RpcError, RpcUnavailableError, ContractRevertError):
            tip, audit = federation.rpc.get_block(), _audit_once(federation)
            if not audit.findings or federation.rpc.get_block() == tip:
                return audit
    return _audit_once(federation)


def _audit_unknown_code(federation: FederationContract) -> ContractAudit:
    unknown = UnknownContractCodeError(federation.address)
    try:
        audit = _audit_once(federation)
    except (BladenetError, ValueError) as error:
        raise unknown from error
    audit.findings.insert(0, Finding(None, None, "WrongBytecode", str(unknown)))
    return audit


def _audit_once(federation: FederationContract) -> ContractAudit:
    rpc = federation.rpc
    if any(federation.call_view("founder")):
        raise FederationNotFoundError(
            f"the founding at {to_hex(federation.address)} is not complete"
        )
    first_pass = rpc.get_block_number()
    history = group_events_by_call(federation, federation.read_events(last=first_pass))
    replay = EventReplay(federation.get_domain(), list(_iter_deployment_steps(history, rpc)))
    for step in history:
        replay.apply_step(step)
    # Most servers keep only recent states, so catch up before comparing with one.
    block = max(rpc.get_block_number(), first_pass)
    for step in group_events_by_call(federation, federation.read_events(first_pass + 1, block)):
        replay.apply_step(step)
    contract_model, balance = replay.contract_model, rpc.get_balance(federation.address, block)
    findings = [
        *_check_constructor(replay.deployment),
        *replay.findings,
        *_check_contract_state(federation, block, replay),
        *_check_accounts(federation, block, replay),
    ]
    if balance < contract_model.totals.balance:
        detail = f"the contract holds {balance} wei and owes {contract_model.totals.balance}"
        findings.append(Finding(None, None, "MissingFunds", detail))
    return ContractAudit.from_replay(
        replay, findings, list(_iter_trust_assumptions(replay)), balance
    )


def _iter_deployment_steps(history: Iterator[CallEvents], rpc: RpcClient) -> Iterator[CallEvents]:
    for step in history:
        yield step
        if isinstance(step.event, Founded):
            return
        if not isinstance(step.event, Admitted):
            break
    raise RpcUnavailableError(f"{rpc.name} does not show the events of the founding")


def _check_constructor(deployment: CallEvents) -> Iterator[Finding]:
    """Another constructor could leave the same code behind, with other immutables and storage."""
    creation = deployment.transaction.creation
    if creation is not None and not is_known_deployment(creation):
        yield Finding(None, None, "WrongBytecode", "the constructor is that of no known version")


def _check_contract_state(
    federation: FederationContract, block: int, replay: EventReplay
) -> Iterator[Finding]:
    contract_model = replay.contract_model
    expected = {
        "head": replay.head,
        "model": replay.headers[-1].model if replay.headers else replay.initial_model,
        "height": replay.height,
        "attempt": replay.attempt,
        "closed": contract_model.closed,
        "activeMembers": contract_model.active_members,
        "claimCap": contract_model.prices.claim_cap,
        "inEscrow": contract_model.totals.in_escrow,
        "unpaidDebt": contract_model.totals.unpaid_debt,
    }
    for view, value in expected.items():
        yield from _compare_values(None, view, federation.call_view(view, block=block), value)
    awaits_posting = bool(federation.call_view("deferredInBlock", block=block))
    yield from _compare_values(
        None, "need of a posting", awaits_posting, bool(contract_model.deferred)
    )
    if federation.read_parameters(block) != contract_model.terms:
        yield Finding(None, None, "WrongState", "the terms are not those posted at the founding")


def _check_accounts(
    federation: FederationContract, block: int, replay: EventReplay
) -> Iterator[Finding]:
    for member, account in replay.contract_model.accounts.items():
        stored = federation.read_account(member, block)
        for name in (field.name for field in fields(Account)):
            yield from _compare_values(member, name, getattr(stored, name), getattr(account, name))
    for buyer in dict.fromkeys(line.owner for line in replay.movements if line.role == "buyer"):
        deposit = federation.call_view("depositOf", buyer, block=block)
        yield from _compare_values(
            buyer, "deposit", deposit, replay.contract_model.deposits.get(buyer, 0)
        )


def _compare_values(
    peer: Address | None, name: str, stored: object, expected: object
) -> Iterator[Finding]:
    if stored != expected:
        stored, expected = (to_hex(v) if isinstance(v, bytes) else v for v in (stored, expected))
        detail = f"the contract's {name} is {stored} where its events give {expected}"
        yield Finding(None, peer, "WrongState", detail)


def _iter_trust_assumptions(replay: EventReplay) -> Iterator[str]:
    yield "that the RPC server tells the truth; whoever runs a local chain can rewrite it"
    yield "the measurements in endorsed claims, which only the ledger can confirm"
    if replay.deployment.transaction.creation is None:
        yield "the constructor and the immutables it set, since another contract ran it"
    if replay.unverified_call_count:
        yield (
            f"the contract's own check of signatures in {replay.unverified_call_count} call(s) "
            "whose transactions do not show them"
        )
