"""Copies, backups and restarts of real `bladenet node run` processes. The tests run in order."""

import copy
import os
import shutil
import signal
from contextlib import contextmanager

import pytest

from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient
from bladenet.consensus.aggregation import calculate_update
from bladenet.execution.jobs import run_job
from bladenet.node.contract.watcher import read_contract_state
from bladenet.node.learning.task_loading import load_node_task
from bladenet.node.membership.governance import Governance
from bladenet.node.node_directory import NodeDirectory
from bladenet.roles.attempt_context import AttemptContext, WorkerPolicy
from bladenet.roles.peer_state import PeerState
from bladenet.roles.worker import create_secret_training_job, create_training_job
from bladenet.strategies.loading import create_genesis_ledger
from tests.support.nodes import (
    NodeCluster,
    assert_reports_lost_membership,
    find_free_port,
    wait_until,
)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Four members, so that a node would report an offence. The last one only dials out."""
    with (
        LocalChain("anvil", None) as chain,
        NodeCluster(tmp_path_factory.mktemp("duplicates"), chain.url) as hosts,
    ):
        for _ in range(3):
            hosts.add_node(listen=f"127.0.0.1:{find_free_port()}")
        hosts.add_node(listen=None)
        hosts.create_federation(rounds=1000, round_seconds=12)
        hosts.start_nodes()
        hosts.wait_for_height(1)
        yield hosts


def create_genesis_state(hosts):
    genesis, domain = hosts.federation_file.genesis, hosts.federation_file.domain
    model = hosts.nodes[0].directory.store.load_tensors(genesis.model)
    return PeerState(create_genesis_ledger(genesis, domain), model)


def read_current_state(hosts):
    return read_contract_state(RpcClient(hosts.url), hosts.federation_file)


@contextmanager
def suspend_node(node):
    """Keep the files of `node` from changing, as a snapshot would."""
    if node.process:
        node.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, node.process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        if node.process:
            node.process.send_signal(signal.SIGCONT)


def copy_node(hosts, node, name):
    """Return a stopped node with a copy of the directory of `node`, on other ports."""
    duplicate = copy.copy(node)
    with suspend_node(node):
        duplicate.directory = NodeDirectory(shutil.copytree(node.directory.path, hosts.root / name))
    config = node.directory.read_config()
    ports = {"monitor": f"127.0.0.1:{find_free_port()}", "listen": config.listen and "127.0.0.1:0"}
    duplicate.directory.write_config(config.model_copy(update=ports))
    duplicate.process, duplicate.log_file = None, hosts.root / f"{name}.log"
    hosts.callback(duplicate.kill)
    return duplicate


def wait_until_it_signs(hosts, node):
    """Wait for a new block with an update or ballot of `node`. Nobody may be slashed by then."""
    height = read_current_state(hosts).height

    def has_signed():
        bodies = (final.block.body for final in node.directory.store.iter_blocks(after=height))
        senders = {message.sender for body in bodies for message in (*body.updates, *body.ballots)}
        return node.key.address in senders

    wait_until(has_signed)
    assert not read_current_state(hosts).slashed


def assert_refuses_to_sign(duplicate):
    assert duplicate.process.wait(180) == 2
    entry = duplicate.read_log("stopped")[-1]
    assert entry["level"] == "error" and "another process is using the key" in entry["cause"]


def test_only_the_workers_secret_key_regenerates_its_update(hosts):
    store, view = hosts.nodes[0].directory.store, create_genesis_state(hosts)
    block = next(store.iter_blocks()).block
    for update in block.body.updates:
        [node] = (node for node in hosts.nodes if node.key.address == update.sender)
        task = load_node_task(node.directory, node.directory.read_settings())
        turn = AttemptContext(node.key, WorkerPolicy(), view, None, block.header.attempt)
        models = [
            run_job(task, 0, create_job(turn)).model
            for create_job in (create_secret_training_job, create_training_job)
        ]
        digests = [calculate_update(model, view.model).digest for model in models]
        assert digests[0] == update.payload.tensors != digests[1]
    assert block.body.updates


def test_copies_refuse_to_sign_and_the_originals_go_on(hosts):
    originals = [hosts.nodes[0], hosts.nodes[3]]
    duplicates = [copy_node(hosts, node, f"{node.name}-copy") for node in originals]
    for duplicate in duplicates:
        duplicate.start()
    for duplicate, original in zip(duplicates, originals, strict=True):
        assert_refuses_to_sign(duplicate)
        assert not duplicate.read_log("linked") and not duplicate.read_log("transaction")
        wait_until_it_signs(hosts, original)


@pytest.mark.full
def test_all_resume_without_an_announcement_after_kill_9_and_a_simultaneous_copy_stops(hosts):
    for node in hosts.nodes:
        node.kill()
        node.log_file.write_text("")
    duplicate = copy_node(hosts, hosts.nodes[1], "simultaneous-copy")
    duplicate.start()
    hosts.start_nodes()
    assert_refuses_to_sign(duplicate)
    wait_until_it_signs(hosts, hosts.nodes[1])
    calls = {entry["call"] for node in hosts.nodes[2:] for entry in node.read_log("transaction")}
    assert "announce" not in calls


@pytest.mark.full
def test_nodes_restored_together_take_over_their_keys_and_go_on(hosts):
    backup = copy_node(hosts, hosts.nodes[0], "backup")
    wait_until_it_signs(hosts, hosts.nodes[0])
    for node in hosts.nodes:
        node.kill()
        (node.directory.path / "journal.sqlite").unlink()
    hosts.nodes[0] = backup
    hosts.start_nodes()
    wait_until_it_signs(hosts, backup)


def test_a_removed_member_reports_it(hosts):
    *majority, removed = hosts.nodes
    for node in majority:
        governance = Governance(hosts.url, hosts.federation_file, node.key)
        governance.remove_member(removed.key.address, hosts.root / "removal.json")
    assert_reports_lost_membership(removed, "no longer a member")
