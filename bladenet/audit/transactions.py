"""Groups a federation's events by the call that caused them, and looks up its transaction."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from bladenet.chain.abi import AbiDecodingError
from bladenet.chain.events import (
    Closed,
    ContractEvent,
    Credited,
    Deferred,
    Finalised,
    Refunded,
    Withdrawn,
)
from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import from_hex, to_hex
from bladenet.chain.versions import FEDERATION
from bladenet.primitives.types import Address


@dataclass(frozen=True, slots=True)
class MinedTransaction:
    """A transaction that emitted federation events, with its decoded call.

    `creation` is its code if it deployed the federation. `function` is None unless it called the
    federation directly, because a transaction does not show the arguments of an internal call.
    """

    hash: bytes
    sender: Address
    time: int
    gas: int
    gas_price: int
    creation: bytes | None = None
    function: str | None = None
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class CallEvents:
    """The first event of a contract call, and the settlement or refund events that follow it."""

    event: ContractEvent
    following_events: list[ContractEvent]
    transaction: MinedTransaction


def group_events_by_call(
    federation: FederationContract, events: Iterable[ContractEvent]
) -> Iterator[CallEvents]:
    """Yield `events` grouped by the call that emitted them, each with its transaction."""
    for _, in_transaction in groupby(events, lambda event: event.transaction):
        first, *others = in_transaction
        transaction = _fetch_transaction(federation, first)
        step = CallEvents(first, [], transaction)
        for event in others:
            if _is_same_call(step.event, event):
                step.following_events.append(event)
            else:
                yield step
                step = CallEvents(event, [], transaction)
        yield step


def _is_same_call(first: ContractEvent, event: ContractEvent) -> bool:
    match first, event:
        case Finalised() | Closed(), Credited() | Deferred():
            return True
        case Withdrawn(member), Refunded(buyer):
            return member == buyer
    return False


def _fetch_transaction(federation: FederationContract, event: ContractEvent) -> MinedTransaction:
    rpc, contract_hex = federation.rpc, to_hex(federation.address)
    sent, receipt = rpc.get_mined_transaction(event.transaction, event.block)
    time, data = rpc.get_timestamp(event.block), sent["input"]
    price = receipt.get("effectiveGasPrice") or sent.get("gasPrice") or 0
    gas = (receipt["gasUsed"], price)
    transaction = MinedTransaction(event.transaction, from_hex(sent["from"]), time, *gas)
    if (receipt.get("contractAddress") or "").lower() == contract_hex:
        return replace(transaction, creation=data)
    if (receipt.get("to") or "").lower() == contract_hex:
        with suppress(AbiDecodingError):  # Solidity accepts some encodings that eth_abi does not.
            function, arguments = FEDERATION.decode_call(data)
            return replace(transaction, function=function, arguments=arguments)
    return transaction
