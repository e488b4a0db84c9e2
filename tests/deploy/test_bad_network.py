"""Seven daemons and a chain, each on a host of its own. `pytest -s` shows the run's figures."""

import json
import os
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from bladenet.chain.federation import FederationContract
from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.consensus.messages import AnyMessage, decode_record
from bladenet.primitives.signing import StatementKind
from bladenet.storage.database import open_transaction
from tests.deploy.namespaces import NamespaceNetwork, find_missing_requirement
from tests.support.nodes import NodeCluster, wait_until
from tests.support.runs import run_bladenet

MEMBERS, DIALLING_OUT = 7, (1, 6)
ROUNDS, ROUND_SECONDS = 30, 40
LOSS, DELAY_SECONDS = 0.1, 0.2
TIMEOUT_SECONDS = 900  # It only ends a run that has hung.

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(bool(find_missing_requirement()), reason=str(find_missing_requirement())),
]


@dataclass(frozen=True)
class NodeProgress:
    """What a node has signed in an attempt, by its journal, and what it reports waiting for."""

    height: int
    attempt: int
    signed: frozenset[StatementKind]
    has_proposal: bool
    waits_for: str

    @property
    def phase(self):
        if self.waits_for == f"the contract to take block {self.height}":
            return "finalise" if StatementKind.PROPOSAL in self.signed else None
        if StatementKind.PROPOSAL in self.signed:
            return "seal"
        if self.has_proposal:
            return "endorse" if StatementKind.ENDORSEMENT in self.signed else None
        steps = (
            (StatementKind.BALLOT, "vote"),
            (StatementKind.UPDATE, "reveal"),
            (StatementKind.COMMITMENT, "commit"),
        )
        return next((phase for kind, phase in steps if kind in self.signed), None)


def read_node_progress(node, waits_for=""):
    with open_transaction(node.directory.path / "journal.sqlite") as journal:
        messages = [
            decode_record(raw, AnyMessage)
            for (raw,) in journal.execute("SELECT message FROM notes")
        ]
    if not messages:
        return NodeProgress(0, 0, frozenset(), False, "")
    signed_kinds = frozenset(
        message.payload.KIND for message in messages if message.sender == node.key.address
    )
    has_proposal = any(message.payload.KIND == StatementKind.PROPOSAL for message in messages)
    return NodeProgress(
        messages[0].height, messages[0].attempt, signed_kinds, has_proposal, waits_for
    )


class NetworkTestbed(ExitStack):
    """The test's own thread stays on the chain's host."""

    def __init__(self, root, network):
        super().__init__()
        self.root, self.network, self.start_time = root, network, time.monotonic()
        self.chain_host, *self.node_hosts = network.hosts
        self.kill_count = 0

    def deploy_federation(self):
        self.enter_context(self.chain_host.enter_namespace())
        self._chain_runs = self.enter_context(ExitStack())
        self.start_chain()
        hosts = self.enter_context(NodeCluster(self.root, self.chain.url))
        for number, node_host in enumerate(self.node_hosts):
            addresses = {"listen": "0.0.0.0:7445", "advertise": f"{node_host.ip}:7445"}
            reached = {"listen": None} if number in DIALLING_OUT else addresses
            hosts.add_node(prefix=node_host.prefix, poll_seconds=1, **reached)
        hosts.create_federation(rounds=ROUNDS, round_seconds=ROUND_SECONDS)
        self.nodes, self._host_by_node = (
            hosts.nodes,
            dict(zip(hosts.nodes, self.node_hosts, strict=True)),
        )
        self.contract = FederationContract.from_address(
            RpcClient(self.chain.url), hosts.federation_file.domain.contract
        )
        self.network.loss, self.network.delay_seconds = LOSS, DELAY_SECONDS
        hosts.start_nodes()

    def start_chain(self):
        chain = LocalChain("ganache", self.root / "chain", host=self.chain_host.ip, port=8545)
        self.chain = self._chain_runs.enter_context(chain)
        assert chain.url

    def kill_chain(self):
        os.killpg(self.chain.pid, signal.SIGKILL)
        self._chain_runs.close()

    def log_progress(self, text):
        print(f"{time.monotonic() - self.start_time:5.0f} s  {text}", flush=True)

    def get_health(self, node):
        with self._host_by_node[node].enter_namespace():
            return node.get_health()

    def wait_for_health(self, description, condition, nodes=None):
        def is_true_on_all_nodes():
            time.sleep(0.5)
            return all(condition(self.get_health(node)) for node in nodes or self.nodes)

        wait_until(is_true_on_all_nodes, TIMEOUT_SECONDS, description)
        self.log_progress(description)

    def wait_for_height(self, height, nodes=None):
        what = f"{len(nodes or self.nodes)} nodes have block {height}"
        self.wait_for_health(what, lambda health: health["height"] >= height, nodes)

    @property
    def height(self):
        return self.contract.call_view("height")

    def kill_node_in_phase(self, phase):
        """A kill counts if the dead node's journal shows the phase, in a round not yet final."""
        while True:
            assert self.height < ROUNDS, f"the rounds ran out before a kill in {phase}"
            node, seen = wait_until(lambda: self._find_node_in_phase(phase), TIMEOUT_SECONDS, phase)
            node.kill()
            self.kill_count += 1
            left, open_height = read_node_progress(node, seen.waits_for), self.height + 1
            hit = (left.phase, left.height) == (phase, open_height)
            signed = ", ".join(sorted(kind.name.lower() for kind in left.signed))
            self.log_progress(
                f"SIGKILL {'in' if hit else 'missed'} {phase}: {node.name}, round {left.height}, "
                f"attempt {left.attempt}, had signed {signed}. {left.waits_for}"
            )
            node.start()
            self.wait_for_height(left.height)
            if hit:
                return

    def _find_node_in_phase(self, phase):
        for node in self.nodes:
            progress = read_node_progress(node)
            if phase == "finalise" and StatementKind.PROPOSAL in progress.signed:
                progress = read_node_progress(node, self.get_health(node).get("waiting_for"))
            if progress.phase == phase and progress.height > self.height:
                return node, progress
        return None


def partition_network(testbed):
    """Split into four and two nodes that still reach the chain, and one that reaches nothing."""
    network, alone, pair, rest = (
        testbed.network,
        testbed.node_hosts[:1],
        testbed.node_hosts[1:3],
        testbed.node_hosts[3:],
    )
    network.partition_hosts(alone, network.hosts)
    network.partition_hosts(pair, rest)
    cut_at = testbed.height
    testbed.log_progress(f"partition after block {cut_at}")
    testbed.wait_for_height(cut_at + 2, testbed.nodes[3:])
    assert all(testbed.get_health(node)["height"] <= cut_at + 1 for node in testbed.nodes[:3])
    testbed.wait_for_health(
        "the lone node misses the chain", lambda h: not h["chain_reachable"], testbed.nodes[:1]
    )
    network.clear_partitions()
    testbed.log_progress("healed")
    testbed.wait_for_height(cut_at + 2)


def restart_chain(testbed):
    before = testbed.height
    testbed.kill_chain()
    testbed.wait_for_health(
        f"all miss the chain, killed after block {before}", lambda h: not h["chain_reachable"]
    )
    testbed.start_chain()
    testbed.contract = FederationContract.from_address(
        RpcClient(testbed.chain.url), testbed.contract.address
    )
    testbed.wait_for_height(before + 2)


def measure_round_trip_seconds(testbed):
    with testbed.node_hosts[0].enter_namespace():
        rpc, times = RpcClient(testbed.chain.url), []
        for _ in range(5):
            start_time = time.monotonic()
            rpc.get_block_number()
            times.append(time.monotonic() - start_time)
    return min(times)


def test_seven_daemons_finish_through_loss_delay_a_partition_a_chain_restart_and_kills(tmp_path):
    with NamespaceNetwork(MEMBERS + 1) as network, NetworkTestbed(tmp_path, network) as testbed:
        testbed.deploy_federation()
        assert measure_round_trip_seconds(testbed) >= 2 * DELAY_SECONDS
        testbed.wait_for_height(1)
        for phase in ("commit", "reveal", "vote", "seal", "endorse", "finalise"):
            testbed.kill_node_in_phase(phase)
        restart_chain(testbed)
        partition_network(testbed)
        testbed.wait_for_health(
            "closed", lambda health: health["closed"] and health["height"] == ROUNDS
        )

        lost = network.lost_count / (network.lost_count + network.delivered_count)
        assert lost == pytest.approx(LOSS, abs=0.01)
        digest = to_hex(testbed.contract.call_view("model"))
        assert {testbed.get_health(node)["model_digest"] for node in testbed.nodes} == {digest}
        events = list(testbed.contract.read_events())
        names = [event.name for event in events]
        assert not {"Slashed", "Left"} & {*names}
        models = {event.model for event in events if event.name == "Finalised"}
        assert len(models) > ROUNDS / 2, "most rounds must train, not merely end"
        network.loss = network.delay_seconds = 0
        for node in testbed.nodes:
            report = json.loads(run_bladenet("audit", node.directory.path, "--json").stdout)
            assert (report["ok"], report["rounds"], report["slashed"]) == (True, ROUNDS, "0")
            assert node.stop() == 0
        testbed.log_progress(
            f"{len(models)} models in {ROUNDS} rounds, {names.count('Advanced')} further attempts, "
            f"{testbed.kill_count} kills; {lost:.1%} of "
            f"{network.lost_count + network.delivered_count} packets lost, "
            f"and {network.partitioned_count} more to the partition"
        )
