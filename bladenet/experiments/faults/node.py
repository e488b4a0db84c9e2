"""Drives one replica as `daemon.service` does, on its own clock, and can crash at any point."""

import math
from collections.abc import Callable
from functools import partial

from bladenet.chain.events import SIGNER_ID_BYTES, Admitted, Announced, Left
from bladenet.consensus.voting import Score
from bladenet.execution.jobs import run_job
from bladenet.experiments.faults.byzantine import ByzantineBehaviour
from bladenet.experiments.faults.contract import SimulatedContract
from bladenet.experiments.faults.environment import SimulatedTransaction, SimulationEnvironment
from bladenet.experiments.faults.memory_storage import MemoryStorage
from bladenet.experiments.faults.network import SimulatedNetwork
from bladenet.experiments.faults.schedule import MAX_CLOCK_DRIFT, Crash, CrashPoint
from bladenet.node.replica.actions import (
    Action,
    Advance,
    Announce,
    BlockApplied,
    CallScheduler,
    Close,
    PendingContractCall,
    RefreshBestScore,
    ReplicaJob,
    SendFrame,
    SendProbe,
    Slash,
    Stake,
    Submit,
)
from bladenet.node.replica.frames import CHALLENGE_BYTES, GossipMessage, decode_frame
from bladenet.node.replica.key_guard import KeyInUseError
from bladenet.node.replica.replica import Replica
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.roles.attempt_context import WorkerPolicy
from bladenet.roles.effects import MessageRejected, TrainModel
from bladenet.roles.peer import RoleHandlers
from bladenet.storage.replay import replay_to_state

LIGHT_JOB_FRACTION = 0.02  # Anything but training takes this share of its time.


class SimulatedCrash(BaseException):
    """Raised to crash a node. It is a `BaseException`, so that the replica cannot catch it."""


class SimulatedNode:
    """Implements `SimulatedHost`. Only the storage and the best model survive a crash.

    `sent_frames` has every frame that it has sent. `has_refused_key` is true once it has stopped
    because another process uses its key. Hostile twins share a signer id, and so evade that check.
    """

    def __init__(
        self,
        environment: SimulationEnvironment,
        network: SimulatedNetwork,
        owner_index: int,
        key: SigningKey,
        behaviour: ByzantineBehaviour | None,
        twin: int | None,
    ) -> None:
        self._environment, self._network = environment, network
        self._genesis_state = environment.genesis_state.restrict_to(key.address)
        self._key = key
        self._behaviour = behaviour
        self._owner = environment.schedule.owners[owner_index]
        self.owner_index, self.address, self.twin = owner_index, key.address, twin
        self.listens, self.honest = self._owner.listens, self._owner.fault is None
        self.storage = self._create_empty_storage()
        self.is_duplicate = self.has_crashed = self.has_refused_key = self._loses_probes = False
        self._backups: dict[Crash, MemoryStorage] = {}
        self.replica: Replica | None = None
        self.crashes: list[Crash] = []  # Armed, and not yet triggered.
        self.sent_frames: set[bytes] = set()
        self._data_seed = environment.rng.getrandbits(32)
        self._best_model: Tensors | None = None
        self._crash_point_count = 0
        self._isolated_until = 0.0

    def start(self) -> None:
        """Start a replica from the stored blocks, unless one is running or its key was refused."""
        if self.replica or self.has_refused_key:
            return
        rng = self._environment.rng
        handlers = self._behaviour.create_handlers() if self._behaviour else RoleHandlers()
        self._clock_offset = rng.uniform(-1e6, 1e6)
        self._clock_rate = 1 + MAX_CLOCK_DRIFT * rng.uniform(-1, 1)
        state = replay_to_state(self.storage.take_snapshot(), self._genesis_state)
        contact, challenge = b"contact", self._environment.nonce_rng.randbytes(CHALLENGE_BYTES)
        self.replica = Replica(
            self._key, state, self.storage, WorkerPolicy(), handlers, contact, challenge
        )
        self._cursor = 0
        self._timer_at = math.inf
        self._trainer_free_at = self._caller_free_at = 0.0
        self._retries = CallScheduler(self.replica.tick_seconds)
        self._set_timer(self.replica, self.read_clock() + rng.random() * self.replica.tick_seconds)

    def create_duplicate(self, loses_probes: bool) -> SimulatedNode:
        """Return a stopped node with a copy of this directory, as `Duplicate` describes."""
        node = SimulatedNode(
            self._environment,
            self._network,
            self.owner_index,
            self._key,
            self._behaviour,
            self.twin,
        )
        node.storage = self.storage.create_copy(
            self._generate_signer_id(), node._maybe_crash_before_write
        )
        node.is_duplicate, node._loses_probes = True, loses_probes
        return node

    def take_backup(self, crash: Crash) -> None:
        """Copy the directory, to be restored after `crash`."""
        self._backups[crash] = self.storage.create_copy(
            self._generate_signer_id(), self._maybe_crash_before_write
        )

    def clear_faults(self) -> None:
        """Cancel pending crashes and isolation, and start the replica."""
        self.crashes, self._isolated_until = [], 0.0
        self.start()

    def arm_crash(self, crash: Crash) -> None:
        """Make `crash` occur at its next crash point."""
        self.crashes.append(crash)
        if self.replica and self._should_crash("while idle"):
            self._simulate_crash()

    def accepts_peer(self, peer: Address) -> bool:
        """Return whether the node may link, is not isolated, and has `peer` among its contacts."""
        if (
            not (self.replica and self.replica.may_link)
            or self._environment.now < self._isolated_until
        ):
            return False
        return peer in self.replica.contract_state.get_allowed_contacts(self.address)

    def handle_connect(self, peer: Address) -> None:
        """Pass a new link with `peer` to the replica."""
        if self.replica:
            self._call_replica(self.replica, self.replica.handle_connect, peer)

    def handle_disconnect(self, peer: Address) -> None:
        """Pass the loss of the link with `peer` to the replica."""
        if self.replica:
            self.replica.handle_disconnect(peer)

    def handle_frame(self, peer: Address, frame: bytes) -> None:
        """Pass `frame` from `peer` to the replica."""
        if self.replica:
            self._call_replica(self.replica, self.replica.handle_frame, peer, frame)

    def answer_probe(self, member: Address, challenge: bytes) -> bytes:
        """Return the reply to `challenge` from a process that has the key of `member`."""
        if not self.replica or not (member == self.address or self.accepts_peer(member)):
            return b""
        reply, actions = self.replica.answer_probe(member, challenge)
        self._call_replica(self.replica, lambda _: actions)
        return self._behaviour.forge_probe_reply(challenge, reply) if self._behaviour else reply

    def read_clock(self) -> float:
        """Return the node's local time, which has an offset and a drift."""
        return self._clock_offset + self._clock_rate * self._environment.now

    def _create_empty_storage(self) -> MemoryStorage:
        model, chunk_bytes = self._environment.setup.model, self._environment.schedule.chunk_bytes
        return MemoryStorage(
            model, self._maybe_crash_before_write, chunk_bytes, self._generate_signer_id()
        )

    def _generate_signer_id(self) -> bytes:
        if self.twin is not None:
            return bytes(SIGNER_ID_BYTES)
        return self._environment.nonce_rng.randbytes(SIGNER_ID_BYTES)

    def _check_probe_reply(self, replica: Replica, reply: bytes) -> None:
        if replica is self.replica:
            self._call_replica(replica, replica.check_probe_reply, reply)

    def _refuse_key(self, replica: Replica) -> None:
        cause = "a probe" if replica.key_guard.is_probing(self.read_clock()) else "the chain"
        self._environment.event_counts[f"key: second process stopped by {cause}"] += 1
        self.replica, self.has_refused_key = None, True
        self._network.disconnect_host(self)
        self._network.schedule_link_update()

    def _call_replica(
        self, replica: Replica, step: Callable[..., list[Action]], *arguments: object
    ) -> None:
        try:
            actions = step(*arguments, self.read_clock())
        except SimulatedCrash:
            self._simulate_crash()
            return
        except KeyInUseError:
            self._refuse_key(replica)
            return
        should_crash = (
            self.crashes
            and any(map(self._is_first_send, actions))
            and self._should_crash("amid actions")
        )
        for action in (
            actions[: self._environment.rng.randint(0, len(actions))] if should_crash else actions
        ):
            self._execute_action(replica, action)
        if should_crash:
            self._simulate_crash()
        elif (wake_at := replica.next_tick_at) < self._timer_at:
            self._set_timer(replica, wake_at)

    def _is_first_send(self, action: Action) -> bool:
        """Return whether `action` first sends an own message, which is when a crash is worst."""
        if not isinstance(action, SendFrame) or action.frame in self.sent_frames:
            return False
        frame = decode_frame(action.frame)
        return isinstance(frame, GossipMessage) and frame.message.sender == self.address

    def _set_timer(self, replica: Replica, at: float) -> None:
        self._timer_at = at
        seconds = max(at - self.read_clock(), 0) / self._clock_rate
        self._environment.call_later(seconds + 1e-6, self._handle_timer, replica, at)

    def _handle_timer(self, replica: Replica, at: float) -> None:
        """Tick the replica, read the chain, and send a pending contract call."""
        if replica is not self.replica or at != self._timer_at:
            return
        environment, self._timer_at = self._environment, math.inf
        self._call_replica(replica, replica.handle_tick)
        if not environment.can_reach_chain(self.owner_index):
            environment.event_counts["chain: out of a node's reach"] += 1
            return
        if replica is self.replica and self._cursor < len(environment.contract.steps):
            self._cursor, events, age_seconds = environment.read_confirmed_events(self._cursor)
            self._call_replica(replica, replica.handle_chain_events, events, age_seconds)
            if any(isinstance(event, Admitted | Announced | Left) for event in events):
                self._network.schedule_link_update()
        if replica is self.replica:
            self._send_pending_call(replica)

    def _send_pending_call(self, replica: Replica) -> None:
        environment, now = self._environment, self._environment.now
        if now < self._caller_free_at:
            return
        pending_calls = replica.iter_pending_calls(self.read_clock())
        allowed_calls = (
            d for d in pending_calls if self.honest or isinstance(d, Announce | Stake | Submit)
        )
        if call := self._retries.select_call(allowed_calls, now):
            if transaction := _build_transaction(environment.contract, call):
                self._caller_free_at = now + environment.send_transaction(self.address, transaction)
            self._retries.record_attempt(call, max(now, self._caller_free_at))

    def _execute_action(self, replica: Replica, action: Action) -> None:
        environment = self._environment
        if isinstance(action, SendFrame):
            self.sent_frames.add(action.frame)
            if not self._behaviour:
                self._network.send(self, action.peer, action.frame)
                return
            for frame in self._behaviour.intercept_frame(replica, action.peer, action.frame):
                self._network.send(self, action.peer, frame)
        elif isinstance(action, SendProbe):
            if not self._loses_probes:
                self._network.send_probe(self, action, partial(self._check_probe_reply, replica))
        elif isinstance(action, MessageRejected):
            environment.event_counts[f"refused: {type(action.error).__name__}"] += self.honest
        elif not isinstance(action, BlockApplied):
            share = environment.conditions.training_duration * (
                1 if isinstance(action, TrainModel) else LIGHT_JOB_FRACTION
            )
            self._trainer_free_at = max(
                self._trainer_free_at, environment.now
            ) + environment.sample_delay(share)
            environment.call_later(
                self._trainer_free_at - environment.now, self._finish_job, replica, action
            )

    def _finish_job(self, replica: Replica, work: ReplicaJob) -> None:
        if replica is self.replica and replica.needs_job(work):
            self._call_replica(replica, replica.handle_job_result, work, self._run_job(work))

    def _run_job(self, work: ReplicaJob) -> object:
        if not isinstance(work, RefreshBestScore):
            return run_job(self._environment.task, self._data_seed, work)
        if not self._owner.samples or work.model == self._genesis_state.model:
            return None
        models = filter(None, (self._best_model, work.model))
        scores = {
            model: Score(*self._environment.task.score(self._data_seed, model)) for model in models
        }
        self._best_model = min(scores, key=lambda model: scores[model].loss)
        return scores[self._best_model]

    def _maybe_crash_before_write(self) -> None:
        if self.crashes and self._should_crash("before a write"):
            raise SimulatedCrash

    def _should_crash(self, crash_point: CrashPoint) -> bool:
        """Return whether the last of `crashes` occurs at `crash_point`."""
        crash = self.crashes[-1]
        self._crash_point_count += crash.crash_point == crash_point
        return crash.crash_point == crash_point and (
            crash_point == "while idle" or self._crash_point_count > crash.skip
        )

    def _simulate_crash(self) -> None:
        environment, crash = self._environment, self.crashes.pop()
        environment.event_counts[f"crash: {crash.crash_point}"] += 1
        if crash.changes_data:
            environment.event_counts["crash: back with other data"] += 1
            self._data_seed = environment.rng.getrandbits(32)
        if crash.backup_age is not None:
            backup = self._backups.get(crash)
            environment.event_counts[
                f"crash: back with {'a backup' if backup else 'an empty directory'}"
            ] += 1
            self.storage = backup or self._create_empty_storage()
        self.replica, self._crash_point_count, self.has_crashed = None, 0, True
        self._network.disconnect_host(self)
        environment.call_later(crash.downtime * environment.round_seconds, self.start)
        # Without isolation, peers would at once return all its earlier messages to it.
        self._isolated_until = environment.now + (
            isolation_seconds := (crash.downtime + crash.isolation_time) * environment.round_seconds
        )
        environment.call_later(isolation_seconds, self._network.schedule_link_update)


def _build_transaction(
    contract: SimulatedContract, call: PendingContractCall
) -> SimulatedTransaction | None:
    """Return the transaction for `call`, as a real node's `ContractCaller` builds it."""
    match call:
        case Announce(contact):
            return partial(contract.announce, contact=contact)
        case Stake(wei):
            return partial(contract.join, stake=wei)
        case Submit(final):
            header = final.block.header
            return partial(contract.finalise_block, header=header, endorsements=final.endorsements)
        case Advance(height, attempt):
            model = contract.contract_model
            is_current = (model.height + 1, model.attempt) == (height, attempt)
            return contract.advance if is_current else None
        case Slash(first, second):
            one, other = (
                (message.to_statement(), message.signature) for message in (first, second)
            )
            return partial(contract.slash, first=one, second=other)
        case Close():
            return contract.close
