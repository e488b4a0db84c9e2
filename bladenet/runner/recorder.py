"""Records a run's final blocks: the ledger state, earnings, update statistics and round times."""

import time
from collections.abc import Collection, Iterator
from typing import Any

from bladenet.bootstrap.federation_setup import FederationSetup
from bladenet.consensus.ledger import LedgerState
from bladenet.consensus.messages import FinalBlock
from bladenet.consensus.strategy import AggregationStrategy
from bladenet.roles.peer_state import PeerState
from bladenet.runner.settlement import RunSettlement
from bladenet.runner.update_statistics import UpdateStatistics
from bladenet.settings import Settings
from bladenet.storage.block_store import BlockStore
from bladenet.storage.replay import replay_blocks


class RunRecorder:
    """Accumulates the results of the run of `setup`, whichever backend produces its blocks.

    `peer_state` is a member's state after the last recorded block. `names` and `policies` are in
    participant order, to which `hostile_indices` refer.
    """

    def __init__(
        self,
        settings: Settings,
        setup: FederationSetup,
        strategy: AggregationStrategy,
        hostile_indices: Collection[int],
    ) -> None:
        self.setup, self.settlement = setup, RunSettlement(settings, setup)
        ledger = LedgerState.from_genesis(setup.genesis, setup.domain, strategy)
        self.peer_state = PeerState(ledger, setup.model)
        self.names = {key.address: setup.genesis.by_address[key.address].name for key in setup.keys}
        self.policies = {
            peer: estimate.policy
            for peer, estimate in zip(self.names, setup.payout_plan.estimates, strict=True)
        }
        self._statistics = UpdateStatistics(
            hostile={setup.keys[index].address for index in hostile_indices},
            idle={peer for peer, policy in self.policies.items() if not policy.effort},
        )
        self._round_start_times, self._last_settlement_time = list[float](), 0.0

    def replay_stored_blocks(self, store: BlockStore) -> Iterator[FinalBlock]:
        """Validate, record and yield each block of `store`."""
        for final, peer_state in replay_blocks(store, self.peer_state):
            self.record_state(peer_state)
            yield final

    def iter_remaining_rounds(self) -> Iterator[LedgerState]:
        """Yield the ledger before each round, and time the round until `record_settlement`."""
        while (ledger := self.peer_state.ledger).height < ledger.genesis.terms.rounds:
            self._round_start_times.append(time.perf_counter())
            yield ledger

    def record_state(self, peer_state: PeerState) -> None:
        """Record `peer_state`, the state after the next final block."""
        self.peer_state = peer_state
        self._statistics.record_decisions(peer_state.ledger.decisions)

    def record_settlement(self) -> None:
        """Record the time at which a round was settled."""
        self._last_settlement_time = time.perf_counter()

    def build_summary(self) -> dict[str, Any]:
        """Return the run's statistics for summary.json. Settlement must have finished."""
        seconds_per_round = None
        # The first round is excluded, since processes and the chain are still starting.
        if start_times := self._round_start_times[1:]:
            elapsed_seconds = self._last_settlement_time - start_times[0]
            seconds_per_round = round(elapsed_seconds / len(start_times), 3)
        earned = self.settlement.earnings.earned
        statistics = self._statistics.build_summary(self.peer_state.ledger, self.names, earned)
        return {"seconds_per_round": seconds_per_round, **statistics}
