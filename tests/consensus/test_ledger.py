import pytest
from msgspec.structs import replace

from bladenet.consensus.ledger import ModelState, apply_block, apply_final_block, verify_models
from bladenet.consensus.messages import hash_record
from bladenet.consensus.proof_of_work import compute_puzzle, find_nonce, is_valid_nonce
from bladenet.primitives import protocol_errors
from bladenet.primitives.signing import SigningKey
from tests.support.federation import ToyFederation


class BlockForger:
    """Holds a round's final block, and signs modified copies with its proposer's key."""

    def __init__(self, **settings):
        self.federation = ToyFederation(**settings)
        self.before, self.model = self.federation.ledger, self.federation.model
        finalised = self.federation.run_rounds()
        self.final, self.tensors_by_digest = finalised.final, finalised.tensors
        self.header, self.body = self.final.block.header, self.final.block.body

    def apply_modified(self, header=None, **body_changes):
        body = replace(self.body, **body_changes)
        changed = replace(self.header, **({"body": hash_record(body)} | (header or {})))
        block = replace(self.final.block, header=changed, body=body)
        return apply_block(self.before, self.federation.sign_modified(self.final.proposal, block))


@pytest.fixture(scope="module")
def forger():
    return BlockForger()


def test_valid_block_applies_without_mutating_the_previous_state(forger):
    after = forger.apply_modified()
    assert (after.height, after.head) == (1, forger.federation.ledger.head)
    assert (
        verify_models(after, ModelState(forger.model), forger.tensors_by_digest).model
        == forger.federation.model
    )
    assert forger.before.height == 0
    assert not any(reputation.work.assigned for reputation in forger.before.reputations.values())


def test_block_with_altered_claims_is_rejected(forger):
    claims = list(forger.header.claims)
    claims[3] = replace(claims[3], share_ppm=1)
    with pytest.raises(protocol_errors.WrongClaims) as caught:
        forger.apply_modified({"claims": tuple(claims)})
    assert caught.value.peer == claims[3].payee


def test_block_with_wrong_model_digest_is_rejected(forger):
    after = forger.apply_modified({"model": forger.model.digest})
    with pytest.raises(protocol_errors.WrongAggregate):
        verify_models(after, ModelState(forger.model), forger.tensors_by_digest)


def test_verify_models_rejects_missing_tensors(forger):
    with pytest.raises(protocol_errors.MissingTensors):
        verify_models(forger.apply_modified(), ModelState(forger.model), {})


def test_forged_header_or_body_raises_the_specific_protocol_error(forger):
    updates, ballots = forger.body.updates, forger.body.ballots
    forged = replace(ballots[0], payload=replace(ballots[0].payload, votes=()))
    for changes, error_type in (
        ({"header": {"parent": bytes(32)}}, protocol_errors.WrongParent),
        ({"header": {"height": 2}}, protocol_errors.WrongParent),
        ({"header": {"attempt": 1}}, protocol_errors.ReplayedMessage),
        ({"header": {"body": bytes(32)}}, protocol_errors.MalformedMessage),
        ({"proposer": updates[0].sender}, protocol_errors.WrongSeal),
        ({"ballots": (ballots[0], *ballots)}, protocol_errors.MalformedMessage),
        ({"updates": updates[::-1]}, protocol_errors.MalformedMessage),
        ({"ballots": (forged, *ballots[1:])}, protocol_errors.WrongSignature),
        ({"ballots": ballots[1:]}, protocol_errors.WrongClaims),
    ):
        with pytest.raises(error_type):
            forger.apply_modified(**changes)


def test_a_block_is_final_only_with_a_majority_of_distinct_members(forger):
    signed = forger.final.endorsements
    assert len(signed) == 6
    non_member_signature = SigningKey.from_seed(0, "stranger").sign(
        forger.before.domain, forger.header.to_endorsement_statement()
    )
    for endorsements, error_type in (
        (signed[:5], protocol_errors.NoMajority),
        ((signed[0], *signed[:5]), protocol_errors.MalformedMessage),
        ((*signed[:5], non_member_signature), protocol_errors.WrongSignature),
    ):
        with pytest.raises(error_type):
            apply_final_block(forger.before, replace(forger.final, endorsements=endorsements))


def test_proof_of_work_nonce_is_bound_to_the_block_body():
    pow_forger = BlockForger(consensus="pow", difficulty=14)
    pow_forger.apply_modified()
    for changes in ({"nonce": pow_forger.body.nonce - 1}, {"skip_aggregation": True}):
        with pytest.raises(protocol_errors.WrongSeal):
            pow_forger.apply_modified(**changes)


def test_miner_with_the_lowest_nonce_is_the_proposer():
    federation = ToyFederation(consensus="pow", difficulty=8)
    for _ in range(8):
        before = federation.ledger
        body = federation.run_rounds().final.block.body
        nonces = {
            miner: find_nonce(compute_puzzle(before.head, 0, replace(body, proposer=miner)), 8)
            for miner in before.get_assignment(0).miners
        }
        assert body.nonce == nonces[body.proposer] == min(nonces.values())


def test_each_bit_of_difficulty_halves_the_solutions():
    solved = [
        sum(is_valid_nonce(bytes(32), nonce, bits) for nonce in range(8000)) for bits in (1, 2, 3)
    ]
    assert solved == pytest.approx([4000, 2000, 1000], rel=0.1)
