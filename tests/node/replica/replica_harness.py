"""One replica in its first attempt. The test sends the messages of all other members."""

import os
from functools import cache, partial

import numpy as np

from bladenet.chain.events import SIGNER_ID_BYTES, encode_announcement
from bladenet.consensus.ledger import ModelState, build_block
from bladenet.consensus.messages import Body, Update, sign_message
from bladenet.execution.jobs import run_job
from bladenet.experiments.faults.environment import SimulationEnvironment
from bladenet.experiments.faults.memory_storage import MemoryStorage
from bladenet.experiments.faults.schedule import FaultSchedule, OwnerConfig
from bladenet.node.replica.actions import RefreshBestScore, ReplicaJob, SendFrame, SendProbe
from bladenet.node.replica.frames import (
    CHALLENGE_BYTES,
    ChunkRequest,
    ChunkResponse,
    GossipMessage,
    StatementsRequest,
    StatementsResponse,
    decode_frame,
    encode_frame,
)
from bladenet.node.replica.replica import Replica
from bladenet.primitives.tensors import Tensors
from bladenet.roles.attempt_context import WorkerPolicy
from bladenet.roles.effects import MessageRejected
from bladenet.roles.peer import RoleHandlers
from bladenet.settings import Settings

ROUND_SECONDS = 120
CLOCK_START = -5000.0  # A clock may start anywhere.


def announce_signer(environment, key, signer_id=bytes(SIGNER_ID_BYTES)):
    """The default `signer_id` is that of a new `MemoryStorage`."""
    contact = encode_announcement(signer_id, b"")
    environment.mine_transaction(
        key.address, partial(environment.contract.announce, contact=contact)
    )


def create_started_environment():
    """Seven members: three workers, three validators and a miner."""
    environment = SimulationEnvironment(
        FaultSchedule(Settings(round_seconds=ROUND_SECONDS), (OwnerConfig(100),) * 7),
        lambda step: None,
    )
    for key in environment.setup.keys:
        announce_signer(environment, key)
        environment.mine_transaction(
            key.address,
            partial(environment.contract.join, stake=environment.contract.terms.min_stake),
        )
    return environment


get_shared_environment = cache(create_started_environment)


class ReplicaHarness:
    """Drives one replica and completes its jobs instantly.

    `sent` has its frames, and `error_names` the names of its protocol errors.
    """

    def __init__(self, role="workers", environment=None, key=None):
        self.environment = environment = environment or get_shared_environment()
        self.keys = {key.address: key for key in environment.setup.keys}
        self.ledger, self.model = environment.genesis_state.ledger, environment.genesis_state.model
        self.assignment = self.ledger.get_assignment(0)
        self.key = key or self.keys[getattr(self.assignment, role)[-1]]
        self.storage, self.now, self.tensors_by_digest = MemoryStorage(self.model), CLOCK_START, {}
        self.sent, self.error_names, self.withholding = [], [], set()
        self.probes, self.held_statements = [], ()
        self.restart()

    def restart(self):
        state, self._event_cursor = self.environment.genesis_state, 0
        challenge = os.urandom(CHALLENGE_BYTES)
        self.replica = Replica(
            self.key, state, self.storage, WorkerPolicy(), RoleHandlers(), b"", challenge
        )
        for peer in self.keys:
            if peer != self.key.address:
                self.replica.handle_connect(peer, self.now)
        self.deliver_chain_events()
        self._execute_actions(self.replica.handle_tick(self.now))

    def deliver_chain_events(self):
        new = self.environment.contract.steps[self._event_cursor :]
        self._event_cursor += len(new)
        events = [step.event for step in new]
        self._execute_actions(
            self.replica.handle_chain_events(events, self.now - CLOCK_START, self.now)
        )

    def advance_clock_to(self, round_fraction):
        self.now = CLOCK_START + round_fraction * ROUND_SECONDS
        self._execute_actions(self.replica.handle_tick(self.now))

    def sign_payload(self, sender, payload, height=1, attempt=0):
        return sign_message(self.keys[sender], self.ledger.domain, height, attempt, payload)

    def make_update(self, worker, value=0.01):
        """Return a signed update, whose tensors any link that is not in `withholding` serves."""
        tensors = Tensors({name: np.full_like(a, value) for name, a in self.model.items()})
        self.tensors_by_digest[tensors.digest] = tensors
        return self.sign_payload(worker, Update(tensors.digest, bytes(32), bytes(32), 1))

    def make_block(self, updates=(), ballots=()):
        sorted_lists = (
            tuple(sorted(messages, key=lambda m: m.sender)) for messages in (updates, ballots)
        )
        body = Body(*sorted_lists, False, self.assignment.miners[0])
        return self.sign_payload(
            body.proposer,
            build_block(self.ledger, 0, body, ModelState(self.model), self.tensors_by_digest),
        )

    def deliver_message(self, message, link=None):
        self.deliver_frame(link or message.sender, encode_frame(GossipMessage(message)))

    def deliver_frame(self, link, raw):
        self._execute_actions(self.replica.handle_frame(link, raw, self.now))

    def list_sent_payloads(self, kind):
        messages = (frame.message for _, frame in self.sent if isinstance(frame, GossipMessage))
        own = (message.payload for message in messages if message.sender == self.key.address)
        return list(dict.fromkeys(payload for payload in own if isinstance(payload, kind)))

    def _execute_actions(self, actions):
        for action in actions:
            if isinstance(action, MessageRejected):
                self.error_names.append(type(action.error).__name__)
            elif isinstance(action, ReplicaJob):
                job = not isinstance(action, RefreshBestScore)
                result = run_job(self.environment.task, 0, action) if job else None
                self._execute_actions(self.replica.handle_job_result(action, result, self.now))
            elif isinstance(action, SendProbe):
                self.probes.append(action)
            elif isinstance(action, SendFrame) and isinstance(
                decode_frame(action.frame), StatementsRequest
            ):
                if action.peer not in self.withholding:
                    self.deliver_frame(
                        action.peer, encode_frame(StatementsResponse(self.held_statements))
                    )
            elif isinstance(action, SendFrame):
                self.sent.append((action.peer, frame := decode_frame(action.frame)))
                held = isinstance(frame, ChunkRequest) and frame.tensors in self.tensors_by_digest
                if held and action.peer not in self.withholding:
                    raw = self.tensors_by_digest[frame.tensors].to_bytes()
                    self.deliver_frame(
                        action.peer, encode_frame(ChunkResponse(frame.tensors, 0, len(raw), raw))
                    )
