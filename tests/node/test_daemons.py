"""One federation of real daemons. The tests take it through its lifecycle, in order."""

import asyncio
import json
import re
import shutil
import stat

import grpc
import pytest
from msgspec.structs import replace

from bladenet.audit.node import audit_node
from bladenet.chain.federation import FederationContract
from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient
from bladenet.consensus.messages import Ballot, Commitment, Verdict, Vote, sign_message
from bladenet.errors import BadInput
from bladenet.node.contract.watcher import read_contract_state
from bladenet.node.disk_storage import BlockHistory
from bladenet.node.links.identity import TlsIdentity, parse_contact
from bladenet.node.membership.governance import Governance
from bladenet.node.node_directory import NodeDirectory
from bladenet.node.replica.frames import MAX_FRAME_BYTES, GossipMessage, encode_frame
from bladenet.node.service import open_ledger
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.storage.database import open_transaction
from bladenet.storage.model_directory import read_weights
from tests.support.nodes import (
    ROW_COUNT,
    NodeCluster,
    assert_reports_lost_membership,
    wait_until,
    write_rows,
)
from tests.support.raw_client import send_raw_frames


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Three daemons, of which one only dials out, and a fourth member that the tests play."""
    with (
        LocalChain("anvil", None) as chain,
        NodeCluster(tmp_path_factory.mktemp("f"), chain.url) as hosts,
    ):
        hosts.honest = [
            hosts.add_node(),
            hosts.add_node(keep_rounds=8),
            hosts.add_node(listen=None),
        ]
        hosts.rogue_node = rogue = hosts.add_node()
        hosts.create_federation(rounds=1000, round_seconds=4)
        domain, hosts.rpc = hosts.federation_file.domain, RpcClient(chain.url)
        hosts.rogue, hosts.identity = rogue.key, TlsIdentity.from_key(rogue.key, domain)
        hosts.contract = FederationContract.from_address(hosts.rpc, domain.contract)
        hosts.contract.announce(rogue.key, hosts.identity.encode_contact())
        hosts.contract.join(rogue.key, hosts.federation_file.genesis.terms.min_stake)
        for node in hosts.honest:
            node.start()
        hosts.wait_for_height(2, hosts.honest)
        hosts.joiner = hosts.add_node()
        hosts.joiner.start()  # It loads while the others wait for the rogue, and is admitted later.
        yield hosts


def read_state(hosts):
    return read_contract_state(hosts.rpc, hosts.federation_file)


def send_frames(hosts, node, frames, identity=None):
    member = node.key.address
    contact = parse_contact(
        read_state(hosts).contacts[member], member, hosts.federation_file.domain
    )
    return asyncio.run(send_raw_frames(identity or hosts.identity, member, contact, frames))


def has_protocol_error(node, rule):
    return f'bladenet_refusals_total{{rule="{rule}"}}' in node.fetch_page("/metrics")


def admit_node(hosts, newcomer):
    proposal_path = hosts.root / f"{newcomer.name}.json"
    counts = [
        Governance(hosts.url, hosts.federation_file, node.key).admit_member(
            newcomer.membership_request, proposal_path
        )
        for node in hosts.honest[:2]
    ]
    assert [count.has_majority for count in counts] == [False, True]


def wait_for_rounds(hosts, rounds=1):
    hosts.wait_for_height(read_state(hosts).height + rounds, hosts.honest)


def test_non_members_and_bad_frames_are_rejected_while_rounds_continue(hosts):
    target, domain = hosts.honest[0], hosts.federation_file.domain
    non_member = TlsIdentity.from_key(SigningKey.from_seed(0, "stranger"), domain)
    elsewhere = TlsIdentity.from_key(hosts.rogue, Domain(domain.chain_id, bytes(20)))
    for identity in (non_member, elsewhere):
        assert send_frames(hosts, target, [b"x"], identity) == grpc.StatusCode.UNAVAILABLE

    old = encode_frame(GossipMessage(next(target.directory.store.iter_blocks()).proposal))
    assert send_frames(hosts, target, [old]) == grpc.StatusCode.OK
    assert has_protocol_error(target, "ReplayedMessage") and not has_protocol_error(
        target, "MalformedMessage"
    )
    assert send_frames(hosts, target, [old[:-1]]) == grpc.StatusCode.OK
    assert has_protocol_error(target, "MalformedMessage")
    send_frames(hosts, target, [bytes(MAX_FRAME_BYTES + 1)])

    send_frames(hosts, target, (bytes(MAX_FRAME_BYTES) for _ in range(10_000)))
    assert send_frames(hosts, target, [old]) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert has_protocol_error(target, "Flood")
    wait_for_rounds(hosts, 2)
    assert len(target.read_log("refused")) < 20


def test_stalled_node_reports_the_peers_that_it_waits_for(hosts):
    absent, watching = hosts.honest[2], hosts.honest[0]
    absent.kill()  # The rogue does not play, so two of four are left.

    def reports_absent_node():
        health = watching.get_health()
        return health["stalled"] and any(who.startswith(absent.name) for who in health["from"])

    wait_until(reports_absent_node)
    assert not watching.get_health()["ok"] and "bladenet_stalled 1.0" in watching.fetch_page(
        "/metrics"
    )
    absent.start()
    wait_for_rounds(hosts)


def test_equivocating_member_loses_its_stake_and_membership(hosts):
    target, rogue, domain = hosts.honest[1], hosts.rogue, hosts.federation_file.domain

    def equivocate_and_check_slashed():
        contract_state, ledger = (
            read_state(hosts),
            BlockHistory(hosts.honest[0].directory.store).replay_to_head().ledger,
        )
        assignment = ledger.get_assignment(contract_state.attempt)
        payloads = [Commitment(bytes([n]) * 32) for n in (1, 2)]
        if rogue.address in assignment.validators:
            vote = Vote(assignment.workers[0], bytes(32), Verdict.NON_FINITE, 0, 0, 0)
            payloads = [Ballot((vote,)), Ballot((replace(vote, gain=1),))]
        messages = (
            sign_message(rogue, domain, assignment.height, assignment.attempt, payload)
            for payload in payloads
        )
        send_frames(hosts, target, [encode_frame(GossipMessage(message)) for message in messages])
        return rogue.address in contract_state.departed

    wait_until(equivocate_and_check_slashed)
    assert hosts.contract.read_account(rogue.address).stake == 0
    wait_for_rounds(hosts, 2)
    assert len(BlockHistory(target.directory.store).replay_to_head().ledger.member_set.members) == 3


def test_a_slashed_member_reports_it_when_it_starts(hosts):
    hosts.rogue_node.start()
    assert_reports_lost_membership(hosts.rogue_node, "was slashed")
    assert hosts.rogue_node.stop() == 0


def test_a_full_disk_stops_a_node_with_a_clear_error_and_a_store_that_opens(
    hosts, tmpfs_mounter, tmp_path
):
    node = hosts.add_node()  # Admitted and never caught up, so it stakes nothing and is not missed.
    admit_node(hosts, node)
    hosts.wait_for_height(12, hosts.honest)
    node.directory = NodeDirectory(
        shutil.copytree(node.directory.path, tmpfs_mounter(tmp_path, 600) / "node")
    )
    node.start()
    assert node.process.wait(180) == 1
    last = node.read_log()[-1]
    assert (last["event"], last["level"]) == ("stopped", "error")
    assert re.match(r"cannot write .*(No space left on device|disk is full)", last["cause"])
    report = audit_node(node.directory)
    assert (
        report.findings == []
        and BlockHistory(node.directory.store).replay_to_head().ledger.height > 0
    )


def test_late_joiner_syncs_to_the_head_and_then_sends_updates(hosts):
    hosts.wait_for_height(12, hosts.honest)  # So that one member has deleted the first updates.
    joiner = hosts.joiner
    wait_until(lambda: joiner.get_health().get("waiting_for") == "admission by a majority")
    admit_node(hosts, joiner)
    hosts.honest.append(joiner)

    def has_worked():
        updates = (u for f in joiner.directory.store.iter_blocks() for u in f.block.body.updates)
        return any(update.sender == joiner.key.address for update in updates)

    wait_until(lambda: joiner.get_health()["height"] > 12 and has_worked())


def test_new_rows_are_trained_on_and_raise_alarms(hosts):
    node = hosts.honest[0]
    wait_until(lambda: node.read_log("watching for alarms"))
    wait_until(
        lambda: 'bladenet_latest_row_seconds{turbine="farm0"} 199.0' in node.fetch_page("/metrics")
    )
    node.data.write_text("time,level,broken\n0,")  # As if it were still being written.
    wait_until(lambda: node.read_log("changed data not used"))
    write_rows(node.data, 0, 2 * ROW_COUNT)
    wait_until(
        lambda: [entry for entry in node.read_log("data read") if entry["samples"] == 2 * ROW_COUNT]
    )
    wait_until(
        lambda: 'bladenet_latest_row_seconds{turbine="farm0"} 399.0' in node.fetch_page("/metrics")
    )


def test_all_nodes_end_on_one_model_and_pass_their_audits(hosts):
    proposal_path = hosts.root / "closing.json"
    for node in hosts.honest[:3]:
        count = Governance(hosts.url, hosts.federation_file, node.key).close_federation(
            proposal_path
        )
    assert count.has_majority
    hosts.wait_for_height(height := read_state(hosts).height, hosts.honest)
    assert len({node.get_health()["model_digest"] for node in hosts.honest}) == 1
    assert [node.stop() for node in hosts.honest] == [0] * 4
    reports = [audit_node(node.directory) for node in hosts.honest[:2]]
    assert [report.findings for report in reports] == [[], []]
    assert [report.not_replayed for report in reports] == [0, height - 8]
    assert reports[0].totals.slashed == hosts.federation_file.genesis.terms.min_stake
    models = {final.block.header.model for final in hosts.honest[0].directory.store.iter_blocks()}
    for node in hosts.honest:
        assert read_weights(node.directory.model).digest in models
        assert stat.S_IMODE(node.directory.keystore.stat().st_mode) == 0o600
        assert node.key.secret.hex() not in node.log_file.read_text()


def test_audit_detects_a_tampered_membership_change(hosts):
    directory = hosts.honest[0].directory
    with open_transaction(directory.path / "ledger.sqlite") as database:
        height, raw = database.execute("SELECT max(height), turnover FROM turnovers").fetchone()
        change = json.loads(raw)
        change["joined"][0]["name"] = "someone else"
        query = "UPDATE turnovers SET turnover = ? WHERE height = ?"
        database.execute(query, (json.dumps(change), height))
    assert [(f.height, f.rule) for f in audit_node(directory).findings] == [
        (height, "WrongMembers")
    ]


def test_a_model_over_the_limit_is_refused_at_the_start(hosts):
    directory = hosts.add_node(max_model_mb=0.001).directory
    with pytest.raises(BadInput, match="max_model_mb"):
        open_ledger(directory)
