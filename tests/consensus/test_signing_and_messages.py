import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from bladenet.consensus.checks import check_message
from bladenet.consensus.ledger import apply_final_block
from bladenet.consensus.messages import (
    MAX_GAIN,
    MAX_MESSAGE_BYTES,
    Ballot,
    FinalBlock,
    decode_record,
    encode_record,
    sign_message,
)
from bladenet.incentives.parameters import Claim
from bladenet.primitives.protocol_errors import (
    MalformedMessage,
    ProtocolError,
    ReplayedMessage,
    WrongRole,
    WrongSignature,
)
from bladenet.primitives.signing import SigningKey
from tests.support.federation import ToyFederation


@pytest.fixture(scope="module")
def finalised_round():
    federation = ToyFederation(committee=2)
    genesis_ledger = federation.ledger
    return federation, genesis_ledger, federation.run_rounds().final


def check_in_first_round(finalised_round, message):
    federation, genesis_ledger, _ = finalised_round
    check_message(
        genesis_ledger.member_set, federation.domain, genesis_ledger.get_assignment(0), message
    )


def test_final_block_round_trips_through_encoding(finalised_round):
    assert decode_record(encode_record(finalised_round[2]), FinalBlock) == finalised_round[2]


@given(st.data())
def test_any_changed_byte_of_a_final_block_is_detected(finalised_round, data):
    _, genesis_ledger, final = finalised_round
    raw = bytearray(encode_record(final))
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        changed = decode_record(bytes(raw), FinalBlock)
        apply_final_block(genesis_ledger, changed)
    except ProtocolError:
        return
    assert changed == final  # MessagePack has several spellings of one value.


@pytest.mark.parametrize(
    "raw",
    [b"", b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", bytes(MAX_MESSAGE_BYTES + 1)],
    ids=["empty", "deeply nested", "endless", "too long"],
)
def test_decoding_invalid_bytes_raises_malformed_message(raw):
    with pytest.raises(MalformedMessage):
        decode_record(raw, FinalBlock)


def test_signature_is_bound_to_sender_payload_chain_and_contract(finalised_round):
    federation, _, final = finalised_round
    update, other = final.block.body.updates[:2]
    key, domain = federation.keys[update.sender], federation.domain
    check_in_first_round(finalised_round, update)
    for forged in (
        replace(update, sender=other.sender),
        replace(update, payload=other.payload),
        replace(update, signature=bytes(64)),
        replace(update, signature=b"\xff" * 64),
        sign_message(key, replace(domain, chain_id=1), 1, 0, update.payload),
        sign_message(key, replace(domain, contract=bytes(20)), 1, 0, update.payload),
    ):
        with pytest.raises(WrongSignature):
            check_in_first_round(finalised_round, forged)


@pytest.mark.parametrize(("height", "attempt"), [(2, 0), (1, 1)])
def test_a_message_of_another_round_is_a_replay(finalised_round, height, attempt):
    federation, _, final = finalised_round
    update = final.block.body.updates[0]
    old = sign_message(
        federation.keys[update.sender], federation.domain, height, attempt, update.payload
    )
    with pytest.raises(ReplayedMessage):
        check_in_first_round(finalised_round, old)


def test_message_from_a_sender_without_the_role_is_rejected(finalised_round):
    federation, _, final = finalised_round
    update, ballot = final.block.body.updates[0], final.block.body.ballots[0]
    others_votes = final.block.body.ballots[1].payload
    for message in (
        federation.sign_modified(update, sender=ballot.sender),
        federation.sign_modified(ballot, sender=update.sender),
        federation.sign_modified(final.proposal, sender=update.sender),
        federation.sign_modified(ballot, others_votes),
        sign_message(SigningKey.from_seed(0, "stranger"), federation.domain, 1, 0, update.payload),
    ):
        with pytest.raises(WrongRole):
            check_in_first_round(finalised_round, message)


def test_a_ballot_cannot_vote_twice_or_beyond_the_bounds(finalised_round):
    federation, _, final = finalised_round
    ballot = final.block.body.ballots[0]
    vote = ballot.payload.votes[0]
    for votes in ((vote, vote), (replace(vote, gain=MAX_GAIN + 1),)):
        with pytest.raises(MalformedMessage):
            check_in_first_round(finalised_round, federation.sign_modified(ballot, Ballot(votes)))


@given(st.binary(min_size=20, max_size=20), st.integers(0, 3), *[st.integers(0, 10**6)] * 4)
def test_claim_round_trips_through_packing(payee, work, share, accuracy, freshness, elapsed):
    claim = Claim(payee, work, share, accuracy, freshness, elapsed)
    assert Claim.from_word(claim.to_word()) == claim


def test_a_genesis_keeps_its_digest_through_storage():
    genesis = ToyFederation(stake=10**6).genesis  # More wei than 64 bits hold.
    stored = msgspec.json.decode(msgspec.json.encode(genesis), type=type(genesis))
    assert stored == genesis
    assert stored.digest == genesis.digest
