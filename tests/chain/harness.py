"""Drives the contracts in contracts/test/Harness.sol."""

from dataclasses import replace
from pathlib import Path

from bladenet.chain.abi import CompiledContract
from bladenet.chain.dev_chain import GAS_PRICE
from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import Transaction, from_hex
from bladenet.chain.sender import TransactionSender

FLI_HARNESS = CompiledContract(Path(__file__).parent / "compiled" / "FliHarness.json")
HOSTILE_PAYEE = CompiledContract(Path(__file__).parent / "compiled" / "HostilePayee.json")


def deploy_test_contract(rpc, key, compiled, *arguments):
    tx = Transaction(None, compiled.encode_deployment(*arguments), 3_000_000)
    return from_hex(TransactionSender(rpc).send(key, tx)["contractAddress"])


class HostilePayee(TransactionSender):
    """Sends every call through a contract that, when paid, withdraws again or reverts."""

    def __init__(self, rpc, key, *, refuses):
        super().__init__(rpc, simulate_first=False, gas_price=GAS_PRICE)
        self.address = deploy_test_contract(rpc, key, HOSTILE_PAYEE, refuses)

    def send(self, key, tx, nonce=None):
        data = HOSTILE_PAYEE.encode_call("relay", tx.to, tx.data)
        return super().send(key, replace(tx, to=self.address, data=data, gas=2 * tx.gas), nonce)

    def bind_federation(self, address):
        return FederationContract(self, address)

    def count_reentrant_withdrawals(self):
        call = Transaction(self.address, HOSTILE_PAYEE.encode_call("secondWithdrawals"), 100_000)
        return HOSTILE_PAYEE.decode_result("secondWithdrawals", self.rpc.call(call))


class NonPostingContract(FederationContract):
    """Sends only the requested call and posts no deferred entries, like a sender that crashes."""

    _transact_and_post = FederationContract._transact
