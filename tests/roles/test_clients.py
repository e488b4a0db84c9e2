"""Rounds of five clients and three aggregators."""

import math
from fractions import Fraction

import numpy as np
import pytest
from msgspec.structs import replace

from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.checks import check_majority, check_message
from bladenet.consensus.entitlement import calculate_client_shares
from bladenet.consensus.ledger import apply_block, build_block
from bladenet.consensus.messages import (
    Ballot,
    CommitmentList,
    Endorsement,
    Verdict,
    hash_record,
    sign_message,
)
from bladenet.consensus.voting import UpdateStatus
from bladenet.errors import BadInput
from bladenet.incentives.parameters import WorkKind
from bladenet.primitives.protocol_errors import MalformedMessage, WrongRole, WrongSignature
from bladenet.roles import miner, worker
from bladenet.roles.effects import BlockFinalised, MessageReceived
from bladenet.roles.peer import RoleHandlers
from bladenet.runner.local_network import _MessageBatch
from tests.support.federation import (
    SILENT,
    ToyFederation,
    assign_handlers,
    make_biased_validator,
    make_scaling_worker,
)
from tests.support.toy import ToyTask

ROWS = (100, 200, 300, 400, 500, 200, 200, 200)
CLIENT_INDICES = range(5)


class WideTask(ToyTask):
    features = 40


def make_model_fair_federation(handlers=lambda index: None, rows=ROWS, noise=None, **settings):
    settings = {"incentive": "model-fair", "contribution": "size", "rounds": 4} | settings
    return ToyFederation(WideTask(rows, noise), handlers, **settings)


def get_peer_model(federation, peer_index):
    return federation.peers[peer_index].state.model


@pytest.mark.parametrize("consensus", ["pos", "pow"])
def test_aggregators_validate_propose_and_endorse_and_clients_only_train(consensus):
    federation = make_model_fair_federation(consensus=consensus, difficulty=4)
    clients, aggregators = set(federation.addresses[:5]), set(federation.addresses[5:])
    for _ in range(3):
        final = federation.run_rounds().final
        body, claims = final.block.body, final.block.header.claims
        assert {update.sender for update in body.updates} == clients
        assert {ballot.sender for ballot in body.ballots} == aggregators
        assert {claim.payee for claim in claims} == aggregators
        assert sorted(claim.work for claim in claims) == [
            WorkKind.BALLOT,
            WorkKind.BALLOT,
            WorkKind.PROPOSAL,
        ]
    assert not federation.rejections


def test_client_majority_cannot_vote_propose_or_endorse():
    federation = make_model_fair_federation()
    before, domain = federation.ledger, federation.domain
    block = federation.run_rounds().final.block
    keys = [federation.keys[client] for client in sorted(federation.addresses[:5])]
    for payload in (
        CommitmentList(()),
        Ballot(()),
        block,
        Endorsement(block.header.compute_digest()),
    ):
        with pytest.raises(WrongRole):
            check_message(
                before.member_set,
                domain,
                before.get_assignment(0),
                sign_message(keys[0], domain, 1, 0, payload),
            )
    signatures = tuple(key.sign(domain, block.header.to_endorsement_statement()) for key in keys)
    with pytest.raises(WrongSignature):
        check_majority(before.member_set, domain, block.header, signatures)


def flatten_tensors(tensors):
    return np.concatenate([array.ravel() for array in tensors.values()])


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("measure", ["size", "standalone", "dynamic", "influence"])
def test_client_receives_only_its_allocation_of_the_largest_entries(
    measure, published, monkeypatch
):
    # Deliver batched messages as events too, so that all of them are recorded.
    monkeypatch.setattr(
        _MessageBatch,
        "deliver_to",
        lambda batch, peer, now_ms: peer.handle_events(batch.received, now_ms),
    )
    federation = make_model_fair_federation(
        contribution=measure, noise={0: 0.3, 1: 0.2}, fair={"published": published}
    )
    events_by_client, partial = {peer_index: [] for peer_index in CLIENT_INDICES}, 0
    for peer_index, events in events_by_client.items():

        def record_events(
            batch, now_ms, handle=federation.peers[peer_index].handle_events, events=events
        ):
            events.extend(batch)
            return handle(batch, now_ms)

        federation.peers[peer_index].handle_events = record_events
    for _ in range(4):
        joint, before = (
            federation.model,
            [get_peer_model(federation, peer_index) for peer_index in CLIENT_INDICES],
        )
        updates = federation.run_rounds().tensors
        step = flatten_tensors(calculate_update(federation.model, joint))
        entries, by_size = np.count_nonzero(step), np.argsort(-abs(step), kind="stable")
        shares = calculate_client_shares(federation.genesis, federation.ledger.reputations)
        for peer_index, events in events_by_client.items():
            *received, finalised = (
                event for event in events if isinstance(event, MessageReceived | BlockFinalised)
            )
            events.clear()
            assert {type(e.message.payload) for e in received} == {CommitmentList}
            assert not any(event.tensors for event in received)
            assert not finalised.state.recent_updates
            [client_model] = finalised.state.models.values()
            decision = federation.get_decisions_for(peer_index)[-1]
            if decision.fate is not UpdateStatus.AGGREGATED:
                continue
            allocation_ratio = Fraction(shares[decision.worker], max(shares.values()))
            largest = by_size[: math.floor(entries * allocation_ratio)]
            # All else is what the party has made itself.
            expected = flatten_tensors(updates[decision.update.tensors]) * (not published)
            expected[largest] = step[largest]
            actual = calculate_update(client_model, before[peer_index])["slopes"]
            assert actual == pytest.approx(expected[: len(actual)], abs=1e-6)
            partial += allocation_ratio < 1
    assert partial >= 8


@pytest.mark.parametrize(("published", "weights"), [(False, [1, 4, 4, 4]), (True, [1, 2, 2, 2])])
def test_update_weight_is_the_squared_allocation_ratio_or_the_sample_count(published, weights):
    federation = make_model_fair_federation(
        rows=(100, 200, 200, 200, 200, 200, 200), fair={"published": published}
    )
    before, tensors_by_digest = federation.model, federation.run_rounds().tensors
    updates = [
        tensors_by_digest[federation.get_decisions_for(peer_index)[0].update.tensors]["slopes"]
        for peer_index in range(4)
    ]
    step = calculate_update(federation.model, before)["slopes"]
    assert step == pytest.approx(np.average(updates, axis=0, weights=weights), abs=1e-5)


@pytest.mark.parametrize("measure", ["standalone", "dynamic", "influence"])
def test_client_with_noisy_labels_gets_the_smallest_share(measure):
    federation = make_model_fair_federation(rows=(300,) * 8, noise={2: 0.4}, contribution=measure)
    federation.run_rounds(4)
    shares = calculate_client_shares(federation.genesis, federation.ledger.reputations)
    assert min(shares, key=shares.get) == federation.addresses[2]


@pytest.mark.parametrize("measure", ["size", "standalone", "dynamic", "influence"])
@pytest.mark.parametrize(
    "handlers",
    [
        SILENT,
        RoleHandlers(work=make_scaling_worker(0)),
        RoleHandlers(work=make_scaling_worker(-20)),
    ],
    ids=["silent", "empty", "poison"],
)
def test_client_that_does_not_contribute_gets_no_allocation(measure, handlers):
    federation = make_model_fair_federation(assign_handlers([4], handlers), contribution=measure)
    federation.run_rounds(4)
    assert (get_peer_model(federation, 4)["slopes"] == federation.setup.model["slopes"]).all()
    assert get_peer_model(federation, 3) != federation.setup.model


@pytest.mark.parametrize("measure", ["size", "standalone", "dynamic", "influence"])
@pytest.mark.parametrize("factor", [0, 1e-5])
def test_client_that_stops_training_gets_no_further_allocation(measure, factor):
    def train_only_in_first_round(context):
        return (worker.run_worker if context.deal.height == 1 else make_scaling_worker(factor))(
            context
        )

    federation = make_model_fair_federation(
        assign_handlers([4], RoleHandlers(work=train_only_in_first_round)), contribution=measure
    )
    federation.run_rounds()
    earned = get_peer_model(federation, 4)["slopes"]
    federation.run_rounds(3)
    assert [bool(decision.portion) for decision in federation.get_decisions_for(4)] == [
        True,
        False,
        False,
        False,
    ]
    assert get_peer_model(federation, 4)["slopes"] == pytest.approx(earned, abs=1e-4)
    assert all(
        decision.portion
        for peer_index in range(4)
        for decision in federation.get_decisions_for(peer_index)
    )


@pytest.mark.parametrize(
    "handlers",
    [
        SILENT,
        RoleHandlers(
            validate=make_biased_validator(
                verdict=Verdict.RAISES_LOSS, gain=-(10**6), quality_ppm=0
            )
        ),
    ],
    ids=["silent", "liar"],
)
def test_one_faulty_aggregator_in_three_cannot_stop_training(handlers):
    federation = make_model_fair_federation(assign_handlers([5], handlers))
    federation.run_rounds(3)
    assert all(decision.fate is UpdateStatus.AGGREGATED for decision in federation.decisions[:5])
    assert get_peer_model(federation, 4) != federation.setup.model


def test_no_aggregator_endorses_a_block_with_a_wrong_client_model():
    def propose_wrong_client_models(context):
        yield lambda: len(context.inbox.ballots) == 3
        body, state = context.inbox.build_body(context.me, skip_aggregation=False), context.view
        block = build_block(
            context.ledger, 0, body, state.model_state, context.inbox.tensors_by_digest
        )
        client_model_digests = tuple(
            replace(entry, model=block.header.model) for entry in block.body.client_model_digests
        )
        body = replace(block.body, client_model_digests=client_model_digests)
        header = replace(block.header, body=hash_record(body))
        yield context.send(replace(block, header=header, body=body))
        yield lambda: context.inbox.find_final_block() is not None
        yield from miner.run_miner(context)

    federation = make_model_fair_federation(
        assign_handlers([5], RoleHandlers(mine=propose_wrong_client_models))
    )
    federation.run_rounds(2)
    assert federation.get_rejection_names() == {"WrongGrant"}
    assert get_peer_model(federation, 0) != federation.model


def test_block_must_list_a_model_digest_for_every_client():
    federation = make_model_fair_federation()
    before, proposal = federation.ledger, federation.run_rounds().final.proposal
    body = replace(
        proposal.payload.body, client_model_digests=proposal.payload.body.client_model_digests[1:]
    )
    header = replace(proposal.payload.header, body=hash_record(body))
    forged = federation.sign_modified(proposal, replace(proposal.payload, header=header, body=body))
    with pytest.raises(MalformedMessage, match="one model digest per client"):
        apply_block(before, forged)


def test_aggregators_can_be_chosen_by_name_and_one_without_data_does_not_validate():
    federation = make_model_fair_federation(
        rows=(0, 200, 200, 200, 200), fair={"stewards": "p0,p2,p4"}
    )
    assignment, addresses = federation.ledger.get_assignment(0), federation.addresses
    assert (set(assignment.workers), set(assignment.validators)) == (
        {addresses[1], addresses[3]},
        {addresses[2], addresses[4]},
    )
    assert set(assignment.miners) == {addresses[0], addresses[2], addresses[4]}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"rows": (200,) * 4}, "--peers counts both"),
        ({"fair": {"stewards": "2"}}, "needs 3 or more"),
        ({"fair": {"stewards": -1}}, "needs 3 or more"),
        ({"fair": {"stewards": "p1,p1,p2"}}, "needs 3 or more"),
        ({"fair": {"stewards": ["p1", "p2", "nobody"]}}, "no peer is named 'nobody'"),
        ({"rows": (200, 200, 0, 0, 0)}, "no steward has labelled data"),
        ({"rows": (0, 200, 200, 200, 200, 200)}, "p0 has no labelled data"),
        ({"roles": "5/2/1"}, "drop --roles"),
        ({"defence": "median", "contribution": "dynamic"}, "no party would earn"),
    ],
)
def test_invalid_client_and_aggregator_settings_are_rejected(given, cause):
    with pytest.raises(BadInput, match=cause):
        make_model_fair_federation(**given)
