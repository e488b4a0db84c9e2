"""`bladenet node run`: drives a replica from one event loop until it receives a signal to stop."""

import asyncio
import secrets
import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from bladenet.consensus.role_assignment import derive_random_number
from bladenet.errors import BadInput, BladenetError
from bladenet.models.validation_rows import set_validation_entropy
from bladenet.node.contract.sync import ContractSync
from bladenet.node.contract.watcher import EventBatch
from bladenet.node.disk_storage import BlockHistory, DiskStorage
from bladenet.node.federation_directory import read_initial_model
from bladenet.node.learning.alarm_monitor import AlarmMonitor
from bladenet.node.learning.trainer import Trainer
from bladenet.node.links.identity import Contact, TlsIdentity, parse_contact
from bladenet.node.links.transport import STOP_GRACE_SECONDS, Transport
from bladenet.node.membership.clients import get_certificate_domain
from bladenet.node.monitoring.monitor import Monitor
from bladenet.node.monitoring.status import StatusReporter
from bladenet.node.monitoring.web_server import PageHandler, serve_pages
from bladenet.node.node_directory import NodeDirectory
from bladenet.node.replica.actions import Action, BlockApplied, ReplicaJob, SendFrame, SendProbe
from bladenet.node.replica.frames import CHALLENGE_BYTES
from bladenet.node.replica.replica import Replica
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address
from bladenet.roles.effects import MessageRejected
from bladenet.roles.worker import run_worker_with_secret_randomness
from bladenet.strategies.loading import find_defence

log = structlog.get_logger()

ALARM_START_ROUND = 20  # Live alarms start at this height even without a reliable model.


def run_node(
    directory: NodeDirectory,
    key: SigningKey,
    report: PageHandler | None = None,
    *,
    is_seeded_run: bool = False,
) -> None:
    """Run the node in `directory` until SIGINT or SIGTERM. Raise an error that no retry can fix.

    `is_seeded_run` is for a run on a local chain, whose `key` derives from the public seed. The
    randomness of training and validation then derives from that seed too, and otherwise from `key`.
    """
    monitor = Monitor()
    if not is_seeded_run:
        set_validation_entropy(derive_random_number(key.secret, "validation rows"))
    pages = monitor.pages | ({"/": report} if report else {})
    with directory.acquire_lock(), serve_pages(directory.read_config().monitor, pages) as port:
        log.info("starting", address=f"0x{key.address.hex()}", monitor_port=port)
        try:
            asyncio.run(NodeService(directory, key, monitor, is_seeded_run).run())
        except OSError as error:
            raise BladenetError(
                f"cannot use {error.filename or directory.path}: {error.strerror}"
            ) from error
        log.info("stopped")


def open_ledger(directory: NodeDirectory, owner: Address | None = None) -> BlockHistory:
    """Return the block history in `directory` for `owner`, initialising the store if needed."""
    federation_file = directory.read_federation_file()
    model = read_initial_model(directory.federation, federation_file)
    directory.read_config().require_model_fits(model.layout.byte_count)
    if directory.store.read_genesis() is None:
        directory.store.write_genesis(federation_file.genesis, federation_file.domain, model)
    if directory.store.read_genesis() != (federation_file.genesis, federation_file.domain):
        raise BadInput(f"the ledger in {directory.path} is that of another federation")
    return BlockHistory(directory.store, owner)


class NodeService:
    """Connects a replica to the transport, chain and trainer.

    Only the event loop's thread changes the replica and its storage.
    """

    def __init__(
        self, directory: NodeDirectory, key: SigningKey, monitor: Monitor, is_seeded_run: bool
    ) -> None:
        self._is_seeded_run = is_seeded_run
        self._directory, self._key, self._monitor = directory, key, monitor
        self._config = directory.read_config()
        self._federation_file = directory.read_federation_file()
        self._history = open_ledger(directory, key.address)
        self._initial_state = state = self._history.replay_to_head()
        self._trainer = Trainer(directory, self._federation_file.genesis, state.model, key)
        watches = (
            self._config.participant is None and directory.read_settings().task_spec.has_sensor_data
        )
        self._alarms = AlarmMonitor(directory) if watches else None
        if self._alarms:
            monitor.registry.register(self._alarms)
        self._training_thread = ThreadPoolExecutor(1)
        self._transport = Transport(self)
        self._announced: dict[Address, bytes] = {}
        self._contacts: dict[Address, Contact] = {}
        self._probes: dict[Address, asyncio.Task[None]] = {}  # At most one for each member.
        self._timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        """Start all components, and run until a signal or an error stops the node."""
        self._loop = loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[None] = loop.create_future()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._request_stop)
        await self._start_components()
        parts = [
            self._chain.poll_events(self._handle_chain_events),
            self._chain.send_pending_calls(),
        ]
        if self._alarms:
            parts.append(self._alarms.poll_data(self._status, self._is_trained))
        tasks = [loop.create_task(part) for part in parts]
        for task in tasks:
            task.add_done_callback(
                lambda t: None if t.cancelled() else self._request_stop(t.exception())
            )
        self._call_replica(self._replica.handle_tick)
        try:
            await self._stopped
        finally:
            for task in (*tasks, *self._probes.values()):
                task.cancel()
            await self._transport.stop()
            # gRPC's own tasks end just after the server. Cancelled, they would log a traceback.
            if remaining_tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(remaining_tasks, timeout=STOP_GRACE_SECONDS)
            self._training_thread.shutdown(cancel_futures=True)

    def handle_connect(self, peer: Address) -> None:
        """Pass a new link with `peer` to the replica."""
        if peer not in self._replica.links:
            log.info("linked", member=self._status.format_member(peer))
        self._call_replica(partial(self._replica.handle_connect, peer))

    def handle_disconnect(self, peer: Address) -> None:
        """Pass the loss of the link with `peer` to the replica."""
        log.info("unlinked", member=self._status.format_member(peer))
        self._replica.handle_disconnect(peer)

    def handle_frame(self, peer: Address, frame: bytes) -> None:
        """Pass `frame` from `peer` to the replica."""
        self._monitor.traffic.labels("in").inc(len(frame))
        self._call_replica(partial(self._replica.handle_frame, peer, frame))

    def handle_protocol_error(self, error: ProtocolError) -> None:
        """Count and log `error`."""
        self._status.report_protocol_error(error, time.monotonic())

    def answer_probe(self, member: Address, challenge: bytes) -> bytes:
        """Return the reply to `challenge` from a process that has the key of `member`."""
        reply, actions = self._replica.answer_probe(member, challenge)
        self._call_replica(lambda _: actions)
        return reply

    async def _start_components(self) -> None:
        config, federation_file, key = self._config, self._federation_file, self._key
        identity = TlsIdentity.from_key(
            key,
            get_certificate_domain(key.address, federation_file.genesis, federation_file.domain),
        )
        listen = (
            None
            if key.address in federation_file.genesis.member_set.client_addresses
            else config.listen
        )
        port = await self._transport.start(identity, listen)
        bound = listen and f"{listen.rpartition(':')[0]}:{port}"
        contact = identity.encode_contact(config.advertise or bound)
        storage = DiskStorage(self._directory.path, allow_copy=self._is_seeded_run)
        handlers = find_defence(federation_file.genesis.rules.defence).conduct
        if not self._is_seeded_run:
            handlers = replace(handlers, work=run_worker_with_secret_randomness)
        policy = federation_file.get_worker_policy(key.address)
        challenge = secrets.token_bytes(CHALLENGE_BYTES)
        self._replica = Replica(
            key, self._initial_state, storage, policy, handlers, contact, challenge
        )
        del self._initial_state
        self._status = StatusReporter(self._replica, self._monitor, time.monotonic())
        self._chain = ContractSync(self._directory, key, self._replica, self._status, self._monitor)
        height = self._replica.state.ledger.height
        log.info("started", height=height, listen=bound, samples=self._trainer.sample_count)
        self._run_in_training_thread(
            partial(self._trainer.publish_model, self._replica.state.model)
        )

    def _is_trained(self) -> bool:
        contract_state, height = self._replica.contract_state, self._replica.state.ledger.height
        late = height == contract_state.height and (
            contract_state.is_finished or height >= ALARM_START_ROUND
        )
        return self._trainer.is_model_reliable or (
            late and self._trainer.has_seen(self._replica.state.model)
        )

    def _request_stop(self, error: BaseException | None = None) -> None:
        if not self._stopped.done():
            self._stopped.set_exception(error) if error else self._stopped.set_result(None)

    def _call_replica(self, step: Callable[[float], Iterable[Action]]) -> None:
        """Run `step` and execute its actions.

        After a failure nothing more is sent: it might depend on state that could not be stored.
        """
        if self._stopped.done():
            return
        try:
            for action in step(time.monotonic()):
                self._execute_action(action)
        except Exception as error:
            self._request_stop(error)
            return
        self._chain.calls_changed.set()
        wake_at = self._replica.next_tick_at
        if self._timer is None or wake_at < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(wake_at, self._handle_timer)

    def _handle_timer(self) -> None:
        self._timer = None
        self._call_replica(self._replica.handle_tick)
        self._status.update_health(time.monotonic())

    def _handle_chain_events(self, batch: EventBatch) -> None:
        if batch.events:
            self._call_replica(
                partial(self._replica.handle_chain_events, batch.events, batch.age_seconds)
            )
            self._update_allowed_contacts()
            self._status.update_health(time.monotonic())

    def _update_allowed_contacts(self) -> None:
        federation_file, contract_state = self._federation_file, self._replica.contract_state
        peers = contract_state.get_allowed_contacts(self._key.address)
        announced = contract_state.contacts | peers  # Probes also go to this key's own endpoint.
        for member, raw in announced.items() - self._announced.items():
            self._contacts.pop(member, None)
            try:
                domain = get_certificate_domain(
                    member, federation_file.genesis, federation_file.domain
                )
                self._contacts[member] = parse_contact(raw, member, domain)
            except ProtocolError as error:
                self.handle_protocol_error(error)
        self._announced = announced
        if self._replica.may_link:
            self._transport.set_allowed_peers(
                {m: contact for m, contact in self._contacts.items() if m in peers}
            )

    def _start_probe(self, probe: SendProbe) -> None:
        async def send_and_check(contact: Contact) -> None:
            reply = await self._transport.send_probe(probe.member, contact, probe.challenge)
            self._call_replica(partial(self._replica.check_probe_reply, reply))

        contact, previous = self._contacts.get(probe.member), self._probes.get(probe.member)
        if contact and contact.endpoint and (previous is None or previous.done()):
            self._probes[probe.member] = self._loop.create_task(send_and_check(contact))

    def _execute_action(self, action: Action) -> None:
        match action:
            case SendFrame(peer, frame):
                sent = self._transport.send(peer, frame)
                self._monitor.traffic.labels("out" if sent else "dropped").inc(len(frame))
            case SendProbe():
                self._start_probe(action)
            case MessageRejected(error):
                self.handle_protocol_error(error)
            case BlockApplied(state):
                height = state.ledger.height
                log.info("block", height=height, model=f"0x{state.model.digest.hex()}")
                self._status.progressed_at = time.monotonic()
                if self._config.keep_rounds:
                    self._history.prune(height - self._config.keep_rounds)
                if height == self._replica.contract_state.height:
                    self._run_in_training_thread(partial(self._trainer.publish_model, state.model))
            case work:
                self._run_in_training_thread(partial(self._run_job, work))

    def _run_job(self, work: ReplicaJob) -> None:
        if self._replica.needs_job(work):
            done = partial(self._replica.handle_job_result, work, self._trainer.run_job(work))
            self._loop.call_soon_threadsafe(self._call_replica, done)

    def _run_in_training_thread(self, call: Callable[[], None]) -> None:
        def call_and_stop_on_error() -> None:
            try:
                call()
            except Exception as error:
                with suppress(RuntimeError):  # The loop has closed already.
                    self._loop.call_soon_threadsafe(self._request_stop, error)

        self._training_thread.submit(call_and_stop_on_error)
