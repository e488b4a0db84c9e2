"""One chain of each kind for the whole test process."""

import atexit
import itertools
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from bladenet.chain.contract_settlement import ContractSettlement
from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient, Transaction
from bladenet.incentives.contract_model import ContractRevertError
from scripts.support.federations import generate_blocks, make_deployment, sign_with_keys

on_both_chains = pytest.mark.parametrize("kind", ["anvil", "ganache"])

_chain_stack = ExitStack()
atexit.register(_chain_stack.close)
_deployment_counter = itertools.count()


@cache
def get_shared_chain_url(kind="anvil"):
    return _chain_stack.enter_context(LocalChain(kind, None)).url


def make_unique_deployment(**options):
    """Return deployment arguments with keys that no other test in this process has used."""
    return make_deployment(f"test {next(_deployment_counter)}", **options)


@contextmanager
def assert_reverts(name):
    with pytest.raises(ContractRevertError) as caught:
        yield
    assert caught.value.name == name


class DeployedFederation:
    """A federation on a shared chain, in which every founder has joined."""

    def __init__(self, kind="anvil", url=None, **options):
        self.url = url or get_shared_chain_url(kind)
        self.rpc = RpcClient(self.url)
        self.dev_chain = DevChainClient(self.rpc)
        self.deployment = make_unique_deployment(**options)
        self.members, self.buyer = self.deployment.members, self.deployment.buyer
        self.terms = self.deployment.terms
        self.settlement = ContractSettlement(self.url, self.deployment)
        self.settlement.deploy_contract()
        for member in self.members[:9]:  # Their stakes were relayed, and tests send from them.
            self.dev_chain.fund_account(member.address)
        self.contract = self.settlement.federation
        self.address, self.domain = self.contract.address, self.contract.get_domain()
        self.blocks = generate_blocks(self.deployment)

    def sign_statement(self, statement, signers=None):
        return sign_with_keys(self.members if signers is None else signers, self.domain, statement)

    def finalise_blocks(self, rounds=1):
        for block in itertools.islice(self.blocks, rounds):
            self.contract.finalise_block(self.buyer, *block)

    def create_funded_key(self, wei=0):
        key = make_unique_deployment().buyer
        self.dev_chain.fund_account(key.address, wei)
        return key

    def get_balance(self):
        return self.rpc.get_balance(self.address)


class Payer:
    def __init__(self, url):
        self.url, self.rpc, self.key = url, RpcClient(url), make_unique_deployment().buyer
        self.payee = make_unique_deployment().buyer.address
        DevChainClient(self.rpc).fund_account(self.key.address)

    def send_payment(self, sender, wei=1):
        return sender.send(self.key, Transaction(self.payee, b"", 21_000, wei))

    def collect_gas_prices(self, sender, count):
        return [self.send_payment(sender)["effectiveGasPrice"] for _ in range(count)]
