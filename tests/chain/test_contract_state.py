import pytest
from msgspec import structs
from pydantic.alias_generators import to_snake

from bladenet.chain import events
from bladenet.chain.contract_state import ChainMismatchError, ContractState
from bladenet.chain.memory_settlement import InMemorySettlement
from bladenet.chain.versions import FEDERATION
from scripts.support.federations import MILLI, generate_blocks, make_deployment, settle_full_run
from tests.chain.chains import DeployedFederation


def test_each_solidity_event_has_a_class_with_its_fields_in_order():
    expected = {
        entry["name"]: tuple(to_snake(field["name"]) for field in entry["inputs"])
        for entry in FEDERATION.abi
        if entry["type"] == "event"
    }
    assert {name: cls.__match_args__ for name, cls in events.EVENT_TYPES.items()} == expected


def test_state_from_a_whole_run_matches_the_contract_model():
    federation = DeployedFederation(round_cap=10 * MILLI)
    deployment = federation.deployment
    settle_full_run(federation.settlement, deployment)
    *block_credits, closing_credits = settle_full_run(InMemorySettlement(deployment), deployment)
    state = ContractState.from_deployment(deployment)
    state.apply_events(federation.contract.read_events())
    headers = [header for header, _ in generate_blocks(deployment)]
    assert [state.find_credits(header) for header in headers] == block_credits
    assert state.find_credits(structs.replace(headers[0], body=bytes(32))) is None
    assert state.closing_credits == closing_credits != {}
    assert (state.head, state.staked) == (headers[-1].compute_digest(), set())
    assert state.paid_out == {key.address for key in (*deployment.members, deployment.buyer)}


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (events.Founded(b"\x07" * 32, bytes(32), ()), "its genesis is 0x0707"),
        (events.Finalised(2, 0, bytes(32), bytes(32), bytes(32), ()), "events of block 1"),
    ],
)
def test_an_event_that_contradicts_the_state_is_rejected(event, message):
    with pytest.raises(ChainMismatchError, match=message):
        ContractState.from_deployment(make_deployment("state")).apply_events([event])
