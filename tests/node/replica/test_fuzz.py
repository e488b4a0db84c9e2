"""Whatever bytes a member sends, the only error is a `ProtocolError`, and the round continues."""

import json
from contextlib import suppress
from functools import cache

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from bladenet.chain.contract_state import ContractState
from bladenet.chain.events import Admitted, MemberProfile
from bladenet.consensus.messages import (
    MAX_GAIN,
    Ballot,
    Commitment,
    CommitmentList,
    Endorsement,
    Update,
    Verdict,
    Vote,
    sign_message,
)
from bladenet.experiments.faults.schedule import FaultSchedule, NetworkPartition, OwnerConfig
from bladenet.experiments.faults.simulation import Simulation
from bladenet.incentives.parameters import PPM
from bladenet.node.replica import frames
from bladenet.node.replica.frames import GossipMessage, decode_frame, encode_frame
from bladenet.primitives.protocol_errors import MalformedMessage
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings
from tests.node.replica.replica_harness import ROUND_SECONDS, ReplicaHarness, get_shared_environment

FAULT_FREE_SCHEDULE = FaultSchedule(Settings(round_seconds=ROUND_SECONDS), (OwnerConfig(100),) * 7)


@cache
def collect_real_frames():
    """Return frames by kind, from a run of the federation that `ReplicaHarness` uses."""
    cut = NetworkPartition(
        0, 1, frozenset({0}), from_peers=True, from_chain=False, closes_links=True
    )
    simulation = Simulation(
        FaultSchedule(
            FAULT_FREE_SCHEDULE.settings, FAULT_FREE_SCHEDULE.owners, heals_at=1, partitions=(cut,)
        )
    )
    simulation.run()
    kinds = {}
    for raw in sorted({raw for node in simulation.nodes for raw in node.sent_frames}):
        frame = decode_frame(raw)
        if not isinstance(frame, GossipMessage):
            kinds.setdefault(type(frame), []).append(raw)
        elif frame.message.height == 1:
            kinds.setdefault(type(frame.message.payload), []).append(raw)
    assert len(kinds) == 11
    key_frames = (
        frames.KeyChallenge(bytes(32)),
        frames.KeyProof(bytes(32)),
        frames.StatementsRequest(1, 0),
        frames.StatementsResponse((decode_frame(kinds[Commitment][0]).message,)),
    )
    kinds |= {type(frame): [encode_frame(frame)] for frame in key_frames}
    return list(kinds.values())


def make_nested_arrays(levels):
    return msgspec.Raw(b"\x91" * levels + b"\x90")


numbers = st.sampled_from([-(2**63), -1, 0, 1, 2, 2**31, 2**32 - 1, 2**32, 2**40 - 1, 2**64 - 1])
atoms = numbers | st.sampled_from([None, True, 0.5, "", "Say", b"", bytes(20), bytes(32), [], {}])
genuine = st.deferred(lambda: st.sampled_from(collect_real_frames()).flatmap(st.sampled_from))


@st.composite
def splice_bytes(draw, originals):
    raw = draw(originals)
    start = draw(st.integers(0, len(raw)))
    end = draw(st.sampled_from([start, start + 1, start + 4, len(raw)]))
    return raw[:start] + draw(st.binary(max_size=4)) + raw[end:]


@st.composite
def mutate_msgpack_tree(draw):
    """Still MessagePack, with one value replaced or added at some depth."""
    branch = tree = msgspec.msgpack.decode(draw(genuine))
    while (inner := [item for item in branch if isinstance(item, list)]) and draw(
        st.integers(0, 5)
    ):
        branch = draw(st.sampled_from(inner))
    index = draw(st.integers(0, len(branch)))
    branch[index : index + 1] = [draw(atoms | st.just(make_nested_arrays(3000)))]
    return msgspec.msgpack.encode(tree)


hostile_frames = st.one_of(
    genuine, splice_bytes(genuine), mutate_msgpack_tree(), st.binary(max_size=40)
)


@settings(max_examples=600)
@given(hostile_frames)
def test_frame_is_rejected_or_round_trips(raw):
    with suppress(MalformedMessage):
        frame = decode_frame(raw)
        assert decode_frame(encode_frame(frame)) == frame


def test_deep_nesting_in_an_extra_field_is_refused():
    harness = ReplicaHarness()
    tree = msgspec.msgpack.decode(encode_frame(frames.BlockResponse(harness.make_block())))
    header = tree[0][1][3][1]
    for fields in (header, header[-1][0]):
        fields.append(make_nested_arrays(3000))
        harness.deliver_frame(harness.assignment.miners[0], msgspec.msgpack.encode(tree))
        fields.pop()
    assert harness.error_names == ["MalformedMessage"] * 2


def completes_attempt(harness):
    for share in (0.51, 0.56, 0.61, 0.71, 0.86, 1.01):
        harness.advance_clock_to(share)
    expected_payloads = {"workers": Update, "validators": Ballot}
    return all(
        harness.list_sent_payloads(kind)
        for role, kind in expected_payloads.items()
        if harness.key.address in getattr(harness.assignment, role)
    )


roles = st.sampled_from(["workers", "validators", "miners"])


@settings(max_examples=60)
@given(roles, st.lists(st.tuples(st.integers(0, 5), hostile_frames), min_size=5, max_size=15))
def test_replica_completes_its_attempt_despite_arbitrary_frames(role, heard):
    harness = ReplicaHarness(role)
    for link, raw in heard:
        harness.deliver_frame(list(harness.replica.links)[link], raw)
    assert completes_attempt(harness)


@settings(max_examples=60)
@given(roles, st.data())
def test_replica_completes_its_attempt_despite_arbitrary_signed_messages(role, data):
    harness = ReplicaHarness(role)
    others = sorted(harness.replica.links)
    workers, validators = (
        [m for m in r if m in others]
        for r in (harness.assignment.workers, harness.assignment.validators)
    )
    values = [0, 0.01, 3e38, float("nan")]
    updates = [harness.make_update(worker, value) for worker in workers for value in values]
    digests = st.sampled_from([bytes(32), harness.model.digest, *harness.tensors_by_digest])
    votes = st.builds(
        Vote,
        st.sampled_from(harness.assignment.workers),
        digests,
        st.sampled_from([Verdict.YES, *Verdict]),
        st.sampled_from([-MAX_GAIN, MAX_GAIN]),
        st.sampled_from([0, PPM]),
        st.sampled_from([0, 2**32 - 1]),
    )
    ballots = st.lists(votes, max_size=3).map(
        lambda v: Ballot(tuple(sorted(v, key=lambda e: e.worker)))
    )
    commitment_lists = st.lists(st.sampled_from(others), max_size=3).map(tuple).map(CommitmentList)
    messages = st.one_of(
        st.sampled_from(updates),
        st.sampled_from(
            [harness.sign_payload(u.sender, u.payload.to_commitment(u.sender)) for u in updates]
        ),
        st.builds(harness.sign_payload, st.sampled_from(validators), ballots | commitment_lists),
        st.builds(harness.sign_payload, st.sampled_from(others), st.builds(Endorsement, digests)),
    )
    for message in data.draw(st.lists(messages, min_size=6, max_size=20)):
        harness.deliver_message(message)
    assert completes_attempt(harness)


@st.composite
def generate_tensor_files(draw):
    """Generate a safetensors file with an inconsistent header."""
    types = st.sampled_from(["F32", "F64", "BOOL", "I64", "BF16", "F8_E4M3", "F4", "C64", "X"])
    shapes = st.lists(st.integers(0, 2) | numbers, max_size=3) | st.sampled_from(
        [[1] * 70, [0, 2**62]]
    )
    size = draw(st.sampled_from([0, 1, 4, 8]))
    offsets = st.just([0, size]) | st.lists(numbers, max_size=3)
    entry = {"dtype": draw(types), "shape": draw(shapes), "data_offsets": draw(offsets)}
    header = json.dumps(
        {draw(st.sampled_from(["a", "", "\ud800", "__metadata__"])): entry}
    ).encode()
    return len(header).to_bytes(8, "little") + header + b"\xff" * size


@settings(max_examples=600)
@given(
    generate_tensor_files()
    | splice_bytes(st.builds(lambda: get_shared_environment().setup.model.to_bytes()))
)
def test_tensors_are_refused_or_keep_their_digest(raw):
    with suppress(MalformedMessage):
        tensors = Tensors.from_bytes(raw)
        assert Tensors.from_bytes(tensors.to_bytes()).digest == tensors.digest


odd_profiles = st.sampled_from(
    [b'{"x":' + b"[" * 5000, b'{"name":"\\ud800","samples":1,"classes":1}', b'{"samples":1e999}']
)


@settings(max_examples=200)
@given(
    splice_bytes(st.just(MemberProfile("Farm é", 10, 2).to_bytes())) | odd_profiles | st.binary()
)
def test_any_profile_gives_a_member_that_can_be_stored(profile):
    contract_state, member = (
        ContractState.from_genesis(get_shared_environment().setup.genesis),
        bytes(20),
    )
    contract_state.apply_events([Admitted(member, 0, 0, profile)])
    admitted = contract_state.admitted[member]
    assert msgspec.json.decode(msgspec.json.encode(admitted), type=type(admitted)) == admitted


def make_bad_frames(simulation, key):
    """Return invalid frames, each with the error that it must cause in the second round."""
    domain, genuine = simulation.environment.setup.domain, Commitment(bytes(32))

    def encode_gossip(payload=genuine, by=key, domain=domain, height=2):
        return encode_frame(GossipMessage(sign_message(by, domain, height, 0, payload)))

    return {
        "replayed": (encode_gossip(height=0), "ReplayedMessage"),
        "truncated": (encode_gossip()[:-1], "MalformedMessage"),
        "oversized": (encode_gossip(CommitmentList((bytes(20),) * 1000)), "MalformedMessage"),
        "over any limit": (bytes(2**23 + 1), "MalformedMessage"),
        "for another contract": (
            encode_gossip(domain=replace(domain, contract=bytes(20))),
            "WrongSignature",
        ),
        "for another chain": (encode_gossip(domain=replace(domain, chain_id=1)), "WrongSignature"),
        "by a stranger": (encode_gossip(by=SigningKey.from_seed(0, "stranger")), "WrongSignature"),
    }


def test_bad_frames_raise_specific_errors_and_do_not_affect_the_round():
    undisturbed, simulation = Simulation(FAULT_FREE_SCHEDULE), Simulation(FAULT_FREE_SCHEDULE)
    environment, (sender, *others) = simulation.environment, simulation.nodes
    tried = []

    def send_bad_frames():
        if not all(
            node.replica.attempt and node.replica.contract_state.height == 1 for node in others
        ):
            environment.call_later(1, send_bad_frames)
            return
        cases = [
            (sender.address, *case)
            for case in make_bad_frames(simulation, simulation.keys[0]).values()
        ]
        for link, raw, error_name in [*cases, (bytes(20), cases[0][1], "NotAMember")]:
            before = environment.event_counts[f"refused: {error_name}"]
            for node in others:
                node.handle_frame(link, raw)
            tried.append(environment.event_counts[f"refused: {error_name}"] - before)

    environment.call_later(1, send_bad_frames)
    assert not simulation.run().findings + undisturbed.run().findings
    assert tried == [len(others)] * 8
    assert (
        environment.contract.contract_model.head
        == undisturbed.environment.contract.contract_model.head
    )
