"""Batching among in-process peers must save work without changing results."""

import numpy as np
import pytest

from bladenet.roles.message_pool import MessagePool
from bladenet.roles.peer import Peer, RoleHandlers
from bladenet.runner.local_network import _MessageBatch
from tests.support.federation import ToyFederation, assign_handlers, make_scaling_worker
from tests.support.toy import ToyTask


def test_steps_per_round_grow_linearly_with_the_peer_count(monkeypatch):
    calls = []

    def count_calls(method):
        def call_counted(*arguments):
            calls[-1] += 1
            return method(*arguments)

        return call_counted

    monkeypatch.setattr(Peer, "handle_events", count_calls(Peer.handle_events))
    monkeypatch.setattr(MessagePool, "add_message", count_calls(MessagePool.add_message))
    for peers in (30, 150):
        calls.append(0)
        ToyFederation(ToyTask([40] * peers)).run_rounds()
    assert calls[1] < 5.5 * calls[0]


def test_members_share_one_state_after_each_block():
    federation = ToyFederation()
    federation.run_rounds(2)
    assert {peer.state for peer in federation.peers} == {federation.network.peer_state}


@pytest.mark.parametrize("factor", [1, np.nan, -30])
def test_batched_delivery_matches_delivery_of_single_messages(factor, monkeypatch):
    def run_federation():
        federation = ToyFederation(
            handlers_for=assign_handlers({0, 3, 4}, RoleHandlers(work=make_scaling_worker(factor)))
        )
        federation.run_rounds(3)
        return federation.ledger.head, sorted(map(str, federation.rejections))

    def deliver_unbatched(batch, peer, now_ms):
        return [effect for event in batch.received for effect in peer.handle_event(event, now_ms)]

    batched_result = run_federation()
    monkeypatch.setattr(_MessageBatch, "deliver_to", deliver_unbatched)
    assert run_federation() == batched_result
    assert bool(batched_result[1]) == np.isnan(factor)
