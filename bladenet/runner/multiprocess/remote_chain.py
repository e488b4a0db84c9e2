"""A run's keys and settlement on a chain by URL, where the buyer pays with real ether."""

import hmac
import secrets
from functools import partial
from typing import NamedTuple

from bladenet.bootstrap.federation_setup import FederationSetup, create_setup, restore_setup
from bladenet.bootstrap.keyring import Keyring, format_buyer_label
from bladenet.chain.confirmed_events import MAX_REORGANISATION_DEPTH, estimate_confirmation_seconds
from bladenet.chain.local_domain import compute_contract_address
from bladenet.chain.rpc import RpcClient, from_hex, to_hex
from bladenet.chain.rpc_errors import RpcError, RpcUnavailableError
from bladenet.consensus.genesis import Genesis
from bladenet.errors import BadInput
from bladenet.models.task import Task, TaskMapper
from bladenet.node.config import resolve_confirmations
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.runner.multiprocess.funding import BuyerFunder
from bladenet.runner.multiprocess.launcher_settlement import (
    ChainConnectionConfig,
    LauncherSettlement,
)
from bladenet.runner.observer import Observer
from bladenet.settings import FIRST_BUYER, Settings, to_wei
from bladenet.storage.run_directory import RemoteDeployment, RunDirectory

POLL_SECONDS = 1.0


class RemoteEndpoint(NamedTuple):
    """A chain's RPC `url`, its `chain_id`, and the `confirmations` that a run waits for."""

    url: str
    chain_id: int
    confirmations: int


def probe_endpoint(url: str, settings: Settings) -> RemoteEndpoint:
    """Return the endpoint at `url`. Raise `BadInput` if it does not respond."""
    try:
        chain_id = RpcClient(url).get_chain_id()
    except (RpcError, RpcUnavailableError) as error:
        raise BadInput(str(error)) from None
    return RemoteEndpoint(url, chain_id, resolve_confirmations(chain_id, settings.confirmations))


class RemoteChain:
    """Funds the run in `directory` on `endpoint`.

    All of the run's keys derive from the secret of `buyer` and a stored salt.
    """

    def __init__(
        self,
        settings: Settings,
        directory: RunDirectory,
        endpoint: RemoteEndpoint,
        buyer: SigningKey,
    ) -> None:
        self._settings, self._directory, self._buyer = settings, directory, buyer
        self._url, self._chain_id, self._confirmations = endpoint
        self._rpc = RpcClient(endpoint.url)

    def create_setup(self, task: Task, run_all: TaskMapper) -> FederationSetup:
        """Return a new setup for `task`. Raise `BadInput` unless the buyer can pay for the run."""
        rpc, settings, salt = self._rpc, self._settings, secrets.token_bytes(32)
        nonce = rpc.get_nonce(self._buyer.address, pending=True)
        domain = Domain(self._chain_id, compute_contract_address(self._buyer.address, nonce))
        keyring = Keyring(partial(self._derive_key, salt), domain)
        delay_seconds = estimate_confirmation_seconds(rpc, self._confirmations)
        setup = create_setup(settings, task, run_all, keyring, delay_seconds)
        deposits = sum(to_wei(deposit.ether) for deposit in settings.deposits)
        BuyerFunder(rpc, setup.to_deployment_arguments()).require_sufficient_balance(deposits)
        peers = {peer.name: key for peer, key in zip(task.participants, setup.keys, strict=True)}
        owners = {name: to_hex(key.address) for name, key in (peers | setup.buyers).items()}
        first_block = max(rpc.get_block_number() - MAX_REORGANISATION_DEPTH, 0)
        self._directory.pin_remote(RemoteDeployment(to_hex(salt), nonce, first_block, owners))
        return setup

    def restore_setup(self, genesis: Genesis, domain: Domain) -> FederationSetup:
        """Return the setup of the stored `genesis`, if `domain` and the buyer are the run's."""
        remote, address = self._directory.read_remote_deployment(), to_hex(self._buyer.address)
        if self._chain_id != domain.chain_id:
            raise BadInput(f"the run is on chain {domain.chain_id}, and this is {self._chain_id}")
        if address != (payer := remote.owners.get(FIRST_BUYER)):
            raise BadInput(f"the run's buyer is {payer}, and the keystore is that of {address}")
        keyring = Keyring(partial(self._derive_key, from_hex(remote.salt)), domain)
        model = self._directory.store.load_tensors(genesis.model)
        return restore_setup(self._settings, genesis, model, keyring)

    def create_settlement(self, setup: FederationSetup, observer: Observer) -> LauncherSettlement:
        """Return the settlement of `setup`, which reports delays to `observer`."""
        remote = self._directory.read_remote_deployment()
        connection = ChainConnectionConfig(
            self._url,
            setup.domain,
            nonce=remote.nonce,
            poll_seconds=POLL_SECONDS,
            first_block=remote.first_block,
            confirmations=self._confirmations,
            remote=True,
        )
        deployment = setup.to_deployment_arguments()
        funder = BuyerFunder(self._rpc, deployment)
        return LauncherSettlement(connection, deployment, funder, observer.noticed)

    def reclaim_funds(self, observer: Observer) -> int:
        """Close the run early, and return the wei by which the buyer's balance has grown."""
        if (genesis_and_domain := self._directory.store.read_genesis()) is None:
            return 0
        setup = self.restore_setup(*genesis_and_domain)
        if not self._rpc.get_code(setup.domain.contract):
            return 0
        balance_before = self._rpc.get_balance(self._buyer.address)
        settlement = self.create_settlement(setup, observer)
        settlement.deploy_contract()
        settlement.close_early()
        settlement.withdraw_funds([*setup.keys, *setup.buyers.values()])
        return self._rpc.get_balance(self._buyer.address) - balance_before

    def _derive_key(self, salt: bytes, label: str) -> SigningKey:
        if label == format_buyer_label(FIRST_BUYER):
            return self._buyer
        message = b"bladenet run key/" + salt + label.encode()
        return SigningKey(hmac.digest(self._buyer.secret, message, "sha256"))
