"""Makes a replica's contract calls. A call that another member has already made costs no gas."""

from collections.abc import Sequence

from bladenet.chain import withdrawals
from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import RpcClient
from bladenet.chain.sender import TransactionSender
from bladenet.chain.transaction_manager import TransactionUnconfirmedError
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.node.replica.actions import (
    Advance,
    Announce,
    Close,
    PendingContractCall,
    Slash,
    Stake,
    Submit,
)
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address

# Reverts which mean that the call has taken effect, although its events are not yet confirmed.
_ALREADY_DONE_ERRORS = (
    "NotCurrent",
    "AllRoundsDone",
    "AlreadyClosed",
    "NotAdmitted",
    "NothingAtStake",
)


class ContractCaller:
    """Sends pending calls to `contract` from `key`."""

    def __init__(
        self,
        rpc: RpcClient,
        contract: Address,
        key: SigningKey,
        timeout_seconds: float | None = None,
    ) -> None:
        # A simulated call sees the time of the last block, which is stale on an idle chain.
        sender = TransactionSender(
            rpc, ignored_reverts=["TooEarly"], timeout_seconds=timeout_seconds
        )
        self._federation, self._key = FederationContract(sender, contract), key
        self._announcement_hashes: dict[Announce, Sequence[bytes]] = {}  # Transaction hashes.

    def execute_call(self, call: PendingContractCall) -> bool:
        """Make `call` unless it is already done, and return whether a transaction was sent."""
        try:
            return self._dispatch_call(call)
        except ContractRevertError as error:
            if error.name in _ALREADY_DONE_ERRORS:
                return False
            raise

    def _dispatch_call(self, call: PendingContractCall) -> bool:
        federation, key = self._federation, self._key
        match call:
            case Announce():
                return self._announce_contact(call)
            case Stake(wei):
                if federation.read_account(key.address).stake:
                    return False  # A simulated call would need the balance for a second stake.
                federation.join(key, wei)
            case Submit(final):
                federation.finalise_block(key, final.block.header, final.endorsements)
            case Advance():
                return self._advance_attempt(call)
            case Slash(first, second):
                federation.slash(key, *((m.to_statement(), m.signature) for m in (first, second)))
            case Close():
                if federation.call_view("closed"):
                    return False
                withdrawals.close_federation(federation, key)
        return True

    def _announce_contact(self, call: Announce) -> bool:
        if any(map(self._federation.rpc.get_receipt, self._announcement_hashes.get(call, ()))):
            return False
        try:
            events = self._federation.announce(self._key, call.contact)
        except TransactionUnconfirmedError as pending:
            self._announcement_hashes = {call: pending.hashes}
            raise
        self._announcement_hashes = {call: [events[0].transaction]}
        return True

    def _advance_attempt(self, call: Advance) -> bool:
        if not self._is_current(call):
            return False
        try:
            self._federation.advance(self._key)
        except ContractRevertError:
            if self._is_current(call):  # Or else another member's call came first.
                raise
        return True

    def _is_current(self, call: Advance) -> bool:
        view = self._federation.call_view
        return (view("height") + 1, view("attempt")) == (call.height, call.attempt)
