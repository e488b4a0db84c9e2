"""Replicas of three clients and three aggregators, with lost frames and crashes."""

from dataclasses import replace

import numpy as np
import pytest

from bladenet.consensus.messages import Block, CommitmentList
from bladenet.experiments.faults.schedule import (
    Crash,
    FaultSchedule,
    NetworkConditions,
    NetworkPartition,
    OwnerConfig,
)
from bladenet.experiments.faults.simulation import Simulation
from bladenet.node.replica.access_policy import AccessPolicy
from bladenet.node.replica.actions import SendFrame
from bladenet.node.replica.frames import (
    BlockRequest,
    ChunkRequest,
    ChunkResponse,
    GossipMessage,
    GossipSummary,
    decode_frame,
    encode_frame,
)
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings

CLIENTS = tuple(OwnerConfig(samples, listens=False) for samples in (100, 200, 200))
AGGREGATORS = (OwnerConfig(100),) * 3
PROBING_CLIENT_INDEX, ROUNDS = 0, 4


def make_simulation(seed, aggregators=AGGREGATORS, **faults):
    settings = Settings(
        seed=seed,
        rounds=ROUNDS,
        round_seconds=120,
        incentive="model-fair",
        contribution="size",
        proving_gain=-1,
        prune_below=-1,
        fair={"published": True},  # Then a party's model moves only where it is given an entry.
    )
    return Simulation(FaultSchedule(settings, CLIENTS + aggregators, **faults))


class LeakProbe:
    """Records all that reaches a client, and requests all that any node has held from every node.

    That is more digests than a client could learn, and more links than it could have.
    """

    def __init__(self, simulation):
        self.simulation, self.node = simulation, simulation.nodes[PROBING_CLIENT_INDEX]
        self.frames, self.known_tensors, self.blocks, self.leaked_digests = [], {}, set(), []
        handle_frame = self.node.handle_frame

        def record_and_handle(peer, raw):
            self.record_frame(raw)
            handle_frame(peer, raw)

        self.node.handle_frame = record_and_handle
        for node in simulation.nodes[1:]:
            node.storage.append_to_wal = self.wrap_write(node.storage.append_to_wal)
            node.storage.append_block = self.wrap_write(node.storage.append_block)

    def wrap_write(self, write):
        def write_and_probe(*arguments):
            write(*arguments)
            if isinstance(arguments[0].payload, Block):
                self.simulation.environment.call_later(0, self.request_everything)

        return write_and_probe

    def record_frame(self, raw):
        self.frames.append(frame := decode_frame(raw))
        if isinstance(frame, ChunkResponse) and frame.size:
            final = {
                g.model
                for b in self.list_final_blocks()
                for g in b.body.client_model_digests
                if self.is_own_model(g)
            }
            self.leaked_digests += {frame.tensors} - final

    def is_own_model(self, entry):
        return entry.client == self.node.address

    def list_final_blocks(self):
        ledgers = [
            list(node.storage.take_snapshot().iter_blocks()) for node in self.simulation.nodes
        ]
        return [final.block for final in max(ledgers, key=len)]

    def request_everything(self):
        running = [node for node in self.simulation.nodes[1:] if node.replica]
        for node in running:
            self.known_tensors |= (
                node.replica.state.models | node.storage._attempt_tensors | node.storage._files
            )
            if attempt := node.replica.attempt:
                self.known_tensors |= attempt.context.inbox.tensors_by_digest
                self.blocks |= {
                    (attempt.assignment.height, h) for h in attempt.context.inbox.proposals
                }
        for node in running:
            contract_state = node.replica.contract_state
            for frame in (
                *(ChunkRequest(digest, 0) for digest in self.known_tensors),
                *(BlockRequest(*block) for block in self.blocks),
                GossipSummary(contract_state.height + 1, contract_state.attempt, b""),
            ):
                for action in node.replica._dispatch_frame(
                    self.node.address, encode_frame(frame), node.read_clock()
                ):
                    if isinstance(action, SendFrame):
                        self.record_frame(action.frame)

    def collect_received_tensors(self):
        chunks = (frame for frame in self.frames if isinstance(frame, ChunkResponse) and frame.size)
        return {Tensors.from_bytes(chunk.data) for chunk in chunks}


def run_with_probe(seed, **faults):
    simulation = make_simulation(seed, **faults)
    probe = LeakProbe(simulation)
    assert simulation.run().findings == []
    probe.request_everything()
    return probe


UNRELIABLE_NETWORK = {
    "heals_at": 3,
    "conditions": NetworkConditions(loss=0.3, duplication=0.1, delay=0.05, confirmation_delay=0.05),
    "crashes": (
        Crash(0.05, PROBING_CLIENT_INDEX, "while idle", 0, 0.5, False),
        Crash(0.1, 4, "before a write", 1, 0.3, False),
    ),
    "partitions": (NetworkPartition(0.3, 1, frozenset({1}), True, True, True),),
}


@pytest.mark.parametrize(
    ("seed", "faults"), [(0, {}), (1, UNRELIABLE_NETWORK), (2, UNRELIABLE_NETWORK)]
)
def test_client_cannot_fetch_more_than_its_allocation(seed, faults):
    probe = run_with_probe(seed, **faults)
    blocks, fetched = probe.list_final_blocks(), probe.collect_received_tensors()
    own = [
        g.model
        for block in blocks
        for g in block.body.client_model_digests
        if probe.is_own_model(g)
    ]
    assert len(blocks) >= 2
    assert (
        {tensors.digest for tensors in fetched} | {probe.simulation.environment.setup.model.digest}
    ) >= {*own}
    assert probe.leaked_digests == []
    payload_types = {
        type(frame.message.payload) for frame in probe.frames if isinstance(frame, GossipMessage)
    }
    assert payload_types == {CommitmentList}
    # It has asked for the joint models, and for every update and share that a block names.
    referenced = {block.header.model for block in blocks}
    referenced |= {update.payload.tensors for block in blocks for update in block.body.updates}
    referenced |= {entry.model for block in blocks for entry in block.body.client_model_digests}
    assert referenced <= probe.known_tensors.keys()
    # Half the largest share earns two of the model's four entries a round.
    models = [
        probe.simulation.environment.setup.model,
        *(probe.known_tensors[digest] for digest in own),
    ]
    steps = np.diff([model["slopes"] for model in models], axis=0)
    assert 0 < np.count_nonzero(steps, axis=1).max() <= 2
    assert probe.known_tensors[blocks[-1].header.model] not in fetched


def test_probe_detects_a_leak_when_access_checks_are_disabled(monkeypatch):
    monkeypatch.setattr(AccessPolicy, "may_fetch", lambda *_: True)
    probe = run_with_probe(0)
    assert probe.leaked_digests
    assert (
        probe.known_tensors[probe.list_final_blocks()[-1].header.model]
        in probe.collect_received_tensors()
    )


@pytest.mark.parametrize(
    "fault", ["SilentPeer", "DataWithholder", "ResponseCorrupter", "BlockWithholder", "ModelForger"]
)
def test_clients_get_their_models_despite_a_byzantine_aggregator(fault):
    simulation = make_simulation(3, (replace(AGGREGATORS[0], fault=fault), *AGGREGATORS[1:]))
    assert simulation.run().findings == []
    for client in simulation.nodes[:3]:
        state = client.replica.state
        assert (
            state.model.digest
            == state.ledger.client_model_digests[client.address]
            != state.ledger.genesis.model
        )
