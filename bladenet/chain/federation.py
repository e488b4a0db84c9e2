"""Bindings for contracts/Federation.sol on any EVM chain. A revert raises `ContractRevertError`."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import convert
from msgspec.structs import astuple

from bladenet.chain.events import ContractEvent, Deferred
from bladenet.chain.rpc import BlockId, RpcClient, Transaction, from_hex
from bladenet.chain.rpc_errors import RpcUnavailableError
from bladenet.chain.sender import TransactionSender, retry_on_nonce_conflict
from bladenet.chain.settlement import DeploymentArguments
from bladenet.chain.versions import FEDERATION, UnknownContractCodeError, has_known_code
from bladenet.consensus.header import Header
from bladenet.incentives.accounts import Account, AccountStatus, Withdrawal
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.incentives.fli import Queues
from bladenet.incentives.parameters import Admission, FederationParameters
from bladenet.primitives.signing import Domain, SigningKey, Statement
from bladenet.primitives.types import Address, Digest, Signature

BATCH_SIZE = 128  # Members, in a call that admits, stakes or pays out for several.
MAX_SIGNATURES_PER_CALL = 256  # More endorsements than this go ahead of their block.

# Gas limits, well above what the calls use. Unused gas costs nothing.
CALL_GAS = 300_000
MAX_GAS = 15_000_000

_GAS_PER_SIGNATURE = 12_000
_GAS_PER_PAYEE = 30_000
_GAS_PER_ACCOUNT = 85_000  # To admit, stake for or pay out to one member.
_DEPLOYMENT_GAS = 5_500_000


def calculate_call_gas(signature_count: int = 0, payee_count: int = 0) -> int:
    """Return the gas limit of a call with `signature_count` signatures and `payee_count` payees."""
    return min(
        CALL_GAS + _GAS_PER_SIGNATURE * signature_count + _GAS_PER_PAYEE * payee_count, MAX_GAS
    )


def calculate_batch_gas(account_count: int) -> int:
    """Return the gas limit of a call that admits, stakes for or pays `account_count` members."""
    return CALL_GAS + _GAS_PER_ACCOUNT * account_count


def calculate_deployment_gas(founder_count: int) -> int:
    """Return the gas limit of a deployment that admits `founder_count` members."""
    return _DEPLOYMENT_GAS + _GAS_PER_ACCOUNT * founder_count


def decode_parameters(fields: Sequence[Any]) -> FederationParameters:
    """Convert the `fields` of the contract's `Terms` struct to `FederationParameters`."""
    values_by_name = dict(zip(FederationParameters.__struct_fields__, fields, strict=True))
    return convert(values_by_name, FederationParameters)


class FederationContract:
    """The contract at `address`. A method that takes a key sends transactions from it.

    Such a method returns the events that it caused. One that settles or withdraws also posts
    deferred entries: earlier ones that block it, and its own.
    """

    def __init__(self, sender: TransactionSender, address: Address) -> None:
        self.rpc = sender.rpc
        self.address = address
        self._sender = sender

    @staticmethod
    def deploy_contract(
        sender: TransactionSender, deployment: DeploymentArguments, nonce: int | None = None
    ) -> FederationContract:
        """Deploy a contract from `deployment`.

        With many founders this takes several transactions, and the last one deposits the budget.
        """
        founders, budget = deployment.admissions, deployment.budget
        first, complete = [*map(astuple, founders[:BATCH_SIZE])], len(founders) <= BATCH_SIZE
        arguments = (deployment.genesis, deployment.model, astuple(deployment.terms))
        data = FEDERATION.encode_deployment(*arguments, first, complete)
        gas = min(calculate_deployment_gas(len(first)), MAX_GAS)
        tx = Transaction(None, data, gas, budget if complete else 0)
        receipt = sender.send(deployment.buyer, tx, nonce)
        if not (address := receipt.get("contractAddress")):
            raise RpcUnavailableError(
                f"the deployment's receipt from {sender.rpc.name} has no address"
            )
        federation = FederationContract(sender, from_hex(address))
        federation._enrol_founders(deployment.buyer, founders[BATCH_SIZE:], budget)
        return federation

    @staticmethod
    def from_address(rpc: RpcClient, address: Address) -> FederationContract:
        """Bind to the contract at `address`. Raise if its code is unknown, before it is paid."""
        if not has_known_code(rpc, address):
            raise UnknownContractCodeError(address)
        return FederationContract(TransactionSender(rpc), address)

    def get_domain(self) -> Domain:
        """Return the EIP-712 domain of this contract."""
        return Domain(self.rpc.get_chain_id(), self.address)

    def call_view(self, name: str, *arguments: object, block: BlockId = None) -> Any:
        """Return the result of the view function `name` with `arguments`, at `block`."""
        call = Transaction(self.address, FEDERATION.encode_call(name, *arguments), CALL_GAS)
        return FEDERATION.decode_result(name, self.rpc.call(call, block=block))

    def read_parameters(self, block: BlockId = None) -> FederationParameters:
        """Return the contract's parameters at `block`."""
        return decode_parameters(self.call_view("terms", block=block))

    def read_account(self, member: Address, block: BlockId = None) -> Account:
        """Return the account of `member` at `block`."""
        fields = self.call_view("accountOf", member, block=block)
        status, credit, claim_count, claimed, debt, wait, _known, stake, unbonds_at, _admission = (
            fields
        )
        queues = Queues(debt, wait, claimed, claim_count)
        return Account(AccountStatus(status), credit, stake, unbonds_at, queues)

    def read_withdrawable(self, owner: Address) -> Withdrawal:
        """Return what `owner` can withdraw now."""
        return Withdrawal(*self.call_view("withdrawable", owner))

    def read_events(self, first: BlockId = None, last: BlockId = None) -> Iterator[ContractEvent]:
        """Return the events of blocks `first` to `last` in order; by default, all of them."""
        first = self.call_view("foundedInBlock") if first is None else first
        last = self.rpc.get_block_number() if last is None else last
        return map(FEDERATION.decode_event, self.rpc.iter_logs(self.address, first, last))

    def resume_deployment(
        self, buyer: SigningKey, genesis: Digest, founders: Sequence[Admission], budget: int
    ) -> list[ContractEvent]:
        """Finish the deployment of `genesis` by `buyer`, if it was interrupted."""
        if (self.call_view("founder"), self.call_view("head")) != (buyer.address, genesis):
            return []
        return self._enrol_founders(buyer, founders[self.call_view("admitted") :], budget)

    def fund(self, buyer: SigningKey, amount: int) -> list[ContractEvent]:
        """Deposit `amount` wei from `buyer`."""
        return self._transact(buyer, "fund", value=amount)

    def fund_up_to(self, buyer: SigningKey, total: int) -> list[ContractEvent]:
        """Raise the deposits of `buyer` to `total` wei.

        It is safe to repeat while an earlier call is pending: only one of them can be mined.
        """

        def deposit_remainder() -> list[ContractEvent]:
            block = self.rpc.get_block_number()  # The nonce and the deposit must be of one block.
            nonce = self.rpc.get_nonce(buyer.address, block)
            missing = total - self.call_view("depositOf", buyer.address, block=block)
            return self._transact(buyer, "fund", value=missing, nonce=nonce) if missing > 0 else []

        return retry_on_nonce_conflict(deposit_remainder)

    def join(self, member: SigningKey, stake: int) -> list[ContractEvent]:
        """Activate the admitted `member`, with `stake` wei."""
        return self._transact(member, "join", value=stake)

    def join_for(
        self, key: SigningKey, consents: Sequence[Signature], stake: int
    ) -> list[ContractEvent]:
        """Pay `stake` for each member whose signature of the joining statement is in `consents`."""
        return [
            event
            for batch in _split_into_batches(_split_signatures(consents))
            for event in self._transact(
                key, "joinFor", batch, value=stake * len(batch), gas=calculate_batch_gas(len(batch))
            )
        ]

    def resign(self, member: SigningKey) -> list[ContractEvent]:
        """End the membership of `member`."""
        return self._transact(member, "resign")

    def announce(self, member: SigningKey, contact: bytes) -> list[ContractEvent]:
        """Publish `contact` as the network contact of `member`."""
        return self._transact(member, "announce", contact)

    def admit(
        self,
        key: SigningKey,
        admission: Admission,
        signatures: Sequence[Signature],
        profile: bytes = b"",
    ) -> list[ContractEvent]:
        """Admit a member, with a majority's `signatures` of the admission statement.

        The signatures are in order of signer address.
        """
        arguments = (astuple(admission), profile, _split_signatures(signatures))
        return self._transact(key, "admit", *arguments, gas=calculate_call_gas(len(signatures)))

    def remove(
        self, key: SigningKey, member: Address, signatures: Sequence[Signature]
    ) -> list[ContractEvent]:
        """Remove `member`, with a majority's `signatures` of the removal statement."""
        return self._transact(
            key,
            "remove",
            member,
            _split_signatures(signatures),
            gas=calculate_call_gas(len(signatures)),
        )

    def finalise_block(
        self, key: SigningKey, header: Header, endorsements: Sequence[Signature]
    ) -> list[ContractEvent]:
        """Make `header` final. Too many `endorsements` for one call are submitted ahead of it."""
        events = []
        if len(endorsements) > MAX_SIGNATURES_PER_CALL:
            events, endorsements = self.endorse(key, header, endorsements), ()
        claims = [claim.to_word() for claim in header.claims]
        block = (header.height, header.attempt, header.body, header.model, claims)
        gas = calculate_call_gas(len(endorsements), len(claims))
        return events + self._transact_and_post(
            key, "finalise", *block, _split_signatures(endorsements), gas=gas
        )

    def endorse(
        self, key: SigningKey, header: Header, endorsements: Sequence[Signature]
    ) -> list[ContractEvent]:
        """Submit `endorsements` of `header` ahead of the block, unless that has been done."""
        if self.call_view("endorsed") == (digest := header.compute_digest()):
            return []
        arguments = (header.height, header.attempt, digest, _split_signatures(endorsements))
        return self._transact(key, "endorse", *arguments, gas=calculate_call_gas(len(endorsements)))

    def advance(self, key: SigningKey) -> list[ContractEvent]:
        """Open the next attempt, once the current one's deadline has passed."""
        return self._transact(key, "advance")

    def slash(
        self,
        key: SigningKey,
        first: tuple[Statement, Signature],
        second: tuple[Statement, Signature],
    ) -> list[ContractEvent]:
        """Slash the member who signed the conflicting statements `first` and `second`."""
        signed, other_signed = _split_signatures([first[1], second[1]])
        proof = (astuple(first[0]), signed, second[0].content, other_signed)
        return self._transact(key, "slash", *proof)

    def close(
        self, key: SigningKey, debtors: Sequence[Address], signatures: Sequence[Signature] = ()
    ) -> list[ContractEvent]:
        """Close the federation and pay `debtors`.

        Before the last round or a stall, this needs a majority's `signatures` of the closing
        statement.
        """
        gas = calculate_call_gas(len(signatures), len(debtors))
        return self._transact_and_post(
            key, "close", debtors, _split_signatures(signatures), gas=gas
        )

    def withdraw_funds(self, owner: SigningKey, to: Address | None = None) -> list[ContractEvent]:
        """Withdraw all available funds of `owner` to the address `to`, by default its own."""
        return self._transact_and_post(owner, "withdraw", to or owner.address)

    def withdraw_for(self, key: SigningKey, requests: Sequence[Signature]) -> list[ContractEvent]:
        """Pay each owner whose signature of the withdrawal statement is in `requests`.

        Each is paid at its own address.
        """
        return [
            event
            for batch in _split_into_batches(_split_signatures(requests))
            for event in self._transact_and_post(
                key, "withdrawFor", batch, gas=calculate_batch_gas(len(batch))
            )
        ]

    def post(self, key: SigningKey) -> list[ContractEvent]:
        """Post the deferred entries of the last settlement, if any. Any `key` may do so."""
        if not (block := self.call_view("deferredInBlock")):
            return []
        deferrals = [event for event in self.read_events(block) if isinstance(event, Deferred)]
        if not deferrals:
            raise RpcUnavailableError(f"{self.rpc.name} does not show the logs of block {block}")
        return self._post_entries(key, deferrals[-1])

    def _post_entries(self, key: SigningKey, deferred: Deferred) -> list[ContractEvent]:
        words = deferred.entries
        try:
            return self._transact(
                key, "post", words, gas=calculate_call_gas(payee_count=len(words) // 3)
            )
        except ContractRevertError as error:
            if error.name == "NotDeferred":  # Another sender came first.
                return []
            raise

    def _transact_and_post(
        self, key: SigningKey, function: str, *arguments: object, gas: int = CALL_GAS
    ) -> list[ContractEvent]:
        try:
            events = self._transact(key, function, *arguments, gas=gas)
        except ContractRevertError as error:
            if error.name != "PostingAwaited":
                raise
            events = self.post(key) + self._transact(key, function, *arguments, gas=gas)
        if events and isinstance(events[-1], Deferred):
            events += self._post_entries(key, events[-1])
        return events

    def _enrol_founders(
        self, buyer: SigningKey, founders: Sequence[Admission], budget: int
    ) -> list[ContractEvent]:
        events, batches = [], _split_into_batches([*map(astuple, founders)])
        for batch in batches:
            complete = batch is batches[-1]
            value, gas = budget if complete else 0, calculate_batch_gas(len(batch))
            events += self._transact(buyer, "enrol", batch, complete, value=value, gas=gas)
        return events

    def _transact(
        self,
        key: SigningKey,
        function: str,
        *arguments: object,
        value: int = 0,
        gas: int = CALL_GAS,
        nonce: int | None = None,
    ) -> list[ContractEvent]:
        tx = Transaction(self.address, FEDERATION.encode_call(function, *arguments), gas, value)
        logs = self._sender.send(key, tx, nonce)["logs"]
        return [
            FEDERATION.decode_event(log) for log in logs if from_hex(log["address"]) == self.address
        ]


def _split_signatures(signatures: Sequence[Signature]) -> list[tuple[bytes, bytes]]:
    return [(signature[:32], signature[32:]) for signature in signatures]


def _split_into_batches(items: Sequence[object]) -> list[Sequence[object]]:
    return [items[start : start + BATCH_SIZE] for start in range(0, len(items), BATCH_SIZE)]
