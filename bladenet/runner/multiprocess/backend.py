"""The run backend that starts each peer as a daemon, and copies the blocks that they make final."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pkgutil import resolve_name
from statistics import median

import cloudpickle

from bladenet.bootstrap.federation_setup import FederationSetup, create_setup, restore_setup
from bladenet.chain.local import LocalChain
from bladenet.chain.local_domain import FIRST_NONCE
from bladenet.chain.rpc import RpcClient
from bladenet.consensus.genesis import Genesis
from bladenet.consensus.messages import FinalBlock
from bladenet.errors import BadInput, BladenetError
from bladenet.execution.jobs import JobStarter
from bladenet.execution.selection import require_engine
from bladenet.models.task import Task, TaskMapper
from bladenet.node import federation_directory
from bladenet.node.config import NodeConfig
from bladenet.node.membership.clients import add_client_contacts, create_client_contact
from bladenet.node.node_directory import NodeDirectory
from bladenet.plugins import InlinePlugin, wrap_user_errors
from bladenet.primitives.signing import Domain
from bladenet.roles.effects import EvaluateModel
from bladenet.runner.backend import RunComponents, RunContext
from bladenet.runner.local_network import MAX_ATTEMPTS
from bladenet.runner.multiprocess import daemons, memory
from bladenet.runner.multiprocess.funding import DevChainFunder
from bladenet.runner.multiprocess.launcher_settlement import (
    ChainConnectionConfig,
    LauncherSettlement,
)
from bladenet.runner.multiprocess.remote_chain import RemoteChain
from bladenet.runner.observer import RoundReport
from bladenet.runner.recorder import RunRecorder
from bladenet.runner.stored_chain import start_local_chain
from bladenet.settings import Settings
from bladenet.storage.block_store import BlockStore
from bladenet.storage.tensor_store import link_tensor_file

ANY_LOOPBACK_PORT = "127.0.0.1:0"
POLL_SECONDS_PER_PEER = 0.02  # Keeps a local chain's request rate independent of the peer count.


def validate_daemon_settings(settings: Settings) -> None:
    """Raise `BadInput` for `settings` that daemons do not support, or that exceed the memory."""
    require_engine(settings)
    if settings.chain == "remote" and not settings.withdraw:
        raise BadInput("withdraw = false would leave real money with the run's own keys")
    for is_unsupported, description in (
        (settings.attack or settings.attackers, "an attack"),
        (settings.defence != "default", f"the defence '{settings.defence}'"),
        (settings.chain == "none", "--chain none"),
    ):
        if is_unsupported:
            raise BadInput(f"nodes do not support {description}; that needs --transport local")
    if settings.chain != "remote" and settings.confirmations:
        raise BadInput(
            f"{settings.chain} mines only when asked, so 'confirmations' must be 0, "
            f"not {settings.confirmations}"
        )
    memory.require_memory(settings.peers or 0)


@contextmanager
def open_multiprocess_backend(
    run: RunContext,
    allowed_plugins: Collection[object],
    remote_chain: RemoteChain | None = None,
) -> Iterator[MultiprocessBackend]:
    """Start the fork server and any local chain without waiting, and yield the backend.

    The settings of `run` must have passed `validate_daemon_settings`. The daemons may load only
    the task among `allowed_plugins`.
    """
    task_name = run.settings.task
    plugins = [p for p in allowed_plugins if isinstance(p, InlinePlugin) or p == task_name]
    with wrap_user_errors("the task cannot be sent to the nodes, so name it as module:object"):
        pickled_plugins = cloudpickle.dumps(plugins)
    daemons.start_fork_server()
    with start_local_chain(run.settings, run.directory) as local_chain:
        for name in ("torch", run.settings.task_spec.loader):
            resolve_name(name)  # Before the measurement, since the daemons share this memory.
        yield MultiprocessBackend(run, pickled_plugins, local_chain, remote_chain)


class MultiprocessBackend:
    """A `RunBackend` on daemons, which finalise blocks on `local_chain` or on `remote_chain`.

    Create it before the task is loaded, since it measures the memory that loading takes.
    """

    _settlement: LauncherSettlement

    def __init__(
        self,
        run: RunContext,
        pickled_plugins: bytes,
        local_chain: LocalChain | None,
        remote_chain: RemoteChain | None,
    ) -> None:
        self._run, self._store, self._pickled_plugins = run, run.directory.store, pickled_plugins
        self.local_chain, self._remote_chain = local_chain, remote_chain
        self._get_memory_growth = memory.start_memory_measurement()
        self._quality: float | None = None

    def require_memory(self, task: Task) -> None:
        """Raise `BadInput` unless every daemon's copy of the data of `task` fits in memory."""
        self._data_bytes = self._get_memory_growth() + len(self._pickled_plugins)
        memory.require_memory(len(task.participants), self._data_bytes)

    def create_setup(self, task: Task, run_all: TaskMapper) -> FederationSetup:
        """Return a new setup for `task`, whose genesis has the clients' TLS identities."""
        if self._remote_chain:
            setup = self._remote_chain.create_setup(task, run_all)
        else:
            setup = create_setup(self._run.settings, task, run_all)
        keys = {key.address: key for key in setup.keys}
        genesis = add_client_contacts(
            setup.genesis, lambda client: create_client_contact(keys[client])
        )
        return replace(setup, genesis=genesis)

    def restore_setup(self, genesis: Genesis, domain: Domain) -> FederationSetup:
        """Return the setup of the stored `genesis` and `domain`."""
        if self._remote_chain:
            return self._remote_chain.restore_setup(genesis, domain)
        return restore_setup(self._run.settings, genesis, self._store.load_tensors(genesis.model))

    def deploy_and_replay(self, recorder: RunRecorder) -> None:
        """Check that the daemons' models fit in memory, deploy, and settle the stored blocks.

        It uses no background thread, for which Ctrl-C would have to wait on a slow chain.
        """
        setup = recorder.setup
        model_bytes = memory.MODELS_PER_DAEMON * setup.model.layout.byte_count
        memory.require_memory(len(setup.keys), max(self._data_bytes, model_bytes))
        self._settlement = self._create_settlement(setup)
        recorder.settlement.deploy_contract(self._settlement)
        for final in recorder.replay_stored_blocks(self._store):
            recorder.settlement.settle_block(final)

    def run_rounds(
        self, recorder: RunRecorder, components: RunComponents, start_job: JobStarter
    ) -> None:
        """Start the daemons, copy each remaining block to `recorder`, and close the contract.

        The daemons resolve their own `components`. `start_job` scores each new model.
        """
        ledger, directory = recorder.peer_state.ledger, self._run.directory
        if ledger.height < self._run.settings.rounds:
            nodes = [self._prepare_node(recorder, index) for index in range(len(recorder.names))]
            members = ledger.member_set.by_address  # A client's store has no updates.
            stores = [BlockStore(node.path) for node in nodes if node.key.address in members]
            url = self._settlement.connection.url
            with daemons.run_daemons(nodes, url, directory.logs, self._pickled_plugins) as running:
                for _ in recorder.iter_remaining_rounds():
                    final, source = self._wait_for_next_block(recorder, running, stores)
                    self._import_block(recorder, final, source, start_job)
        recorder.settlement.close()
        shutil.rmtree(directory.nodes, ignore_errors=True)

    def wait_for_settlement(self) -> None:
        """Return at once, since `run_rounds` settles synchronously."""

    def _create_settlement(self, setup: FederationSetup) -> LauncherSettlement:
        if self._remote_chain:
            return self._remote_chain.create_settlement(setup, self._run.observer)
        assert self.local_chain
        url, poll_seconds = self.local_chain.url, POLL_SECONDS_PER_PEER * len(setup.keys)
        return LauncherSettlement(
            ChainConnectionConfig(url, setup.domain, nonce=FIRST_NONCE, poll_seconds=poll_seconds),
            setup.to_deployment_arguments(),
            DevChainFunder(RpcClient(url)),
            self._run.observer.noticed,
        )

    def _prepare_node(self, recorder: RunRecorder, peer_index: int) -> daemons.DaemonSpec:
        """Create the directory of the node at `peer_index`.

        Its ledger and WAL outlive the launcher, so that it never signs twice.
        """
        setup, connection = recorder.setup, self._settlement.connection
        node, genesis = NodeDirectory(self._run.directory.nodes / str(peer_index)), setup.genesis
        federation_file = federation_directory.FederationFile(
            federation_directory.FORMAT,
            connection.domain,
            connection.first_block,
            genesis,
            self._run.settings.model_dump(mode="json"),
            [recorder.policies[member] for member in genesis.by_address],
        )
        federation_directory.write_federation_file(node.federation, federation_file, setup.model)
        config = NodeConfig(
            name=str(peer_index),
            listen=ANY_LOOPBACK_PORT,
            monitor=ANY_LOOPBACK_PORT,
            confirmations=connection.confirmations,
            poll_seconds=connection.poll_seconds,
            max_model_mb=setup.model.layout.byte_count / 10**6 + 1,  # The user chose this model.
            participant=peer_index,
        )
        node.write_config(config)
        if node.store.read_genesis() is None:
            node.store.write_genesis(genesis, connection.domain, setup.model)
        key = setup.keys[peer_index]
        return daemons.DaemonSpec(
            recorder.names[key.address], node.path, key, is_seeded_run=not connection.remote
        )

    def _wait_for_next_block(
        self, recorder: RunRecorder, running: Sequence[daemons.Daemon], stores: Sequence[BlockStore]
    ) -> tuple[FinalBlock, BlockStore]:
        ledger, contract_state = recorder.peer_state.ledger, self._settlement.contract_state
        height, reported_attempt = ledger.height + 1, None

        def poll_stored_block() -> tuple[FinalBlock, BlockStore] | None:
            nonlocal reported_attempt
            recorder.settlement.deposit_through(contract_state.height)
            for daemon in running:
                for warning in daemon.read_warnings():
                    self._run.observer.noticed(f"{daemon.name}: {warning}")
            if contract_state.height >= height:
                candidates = (
                    (next(store.iter_blocks(after=height - 1), None), store) for store in stores
                )
                return next(((final, store) for final, store in candidates if final), None)
            if contract_state.closed:
                raise BladenetError(f"the federation was closed after round {ledger.height}")
            if contract_state.attempt >= MAX_ATTEMPTS:
                raise BladenetError(
                    f"no majority endorsed block {height} in {MAX_ATTEMPTS} attempts"
                )
            if reported_attempt != contract_state.attempt:
                self._run.observer.dealt(
                    ledger.get_assignment(reported_attempt := contract_state.attempt)
                )
            return None

        return self._settlement.wait_until(poll_stored_block)

    def _import_block(
        self, recorder: RunRecorder, final: FinalBlock, source: BlockStore, start_job: JobStarter
    ) -> None:
        parent, tensors = recorder.peer_state, source.load_block_tensors(final)
        credited = recorder.settlement.settle_block(final)  # Raises unless the contract has it.
        recorder.record_state(state := parent.apply_block(final.proposal, tensors))
        for digest in tensors:
            link_tensor_file(source.get_tensor_path(digest), self._store.get_tensor_path(digest))
        self._store.append_block(final, tensors, {})
        if state.model != parent.model:
            members = parent.ledger.member_set.by_address
            scores = [
                start_job(index, EvaluateModel(state.model))
                for index, address in enumerate(recorder.names)
                if address in members and members[address].samples
            ]
            self._quality = median(score.result().quality for score in scores)
        assignment = parent.ledger.get_assignment(final.block.header.attempt)
        report = RoundReport(assignment, final.block, state.ledger.decisions, self._quality, [])
        self._run.observer.settled(report, credited)
        recorder.record_settlement()
