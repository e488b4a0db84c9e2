"""What simulated nodes share: true time, randomness, network conditions and an unreliable chain."""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

from bladenet.audit.transactions import CallEvents
from bladenet.bootstrap.federation_setup import create_setup
from bladenet.chain.events import OPENING_EVENTS, ContractEvent
from bladenet.experiments.faults.contract import CallContext, SimulatedContract
from bladenet.experiments.faults.schedule import FaultSchedule, NetworkPartition
from bladenet.experiments.faults.task import TinyTask
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.primitives.types import Address
from bladenet.roles.peer_state import PeerState
from bladenet.strategies.loading import create_genesis_ledger

SimulatedTransaction = Callable[[CallContext], None]


class SimulationEnvironment:
    """The event queue, clock, RNG and contract of a simulation.

    `event_counts` counts the faults and outcomes that occurred. `on_step` is called with each new
    step of the contract.
    """

    def __init__(self, schedule: FaultSchedule, on_step: Callable[[CallEvents], None]) -> None:
        self.schedule, self.conditions = schedule, schedule.conditions
        self.rng = random.Random(f"world/{schedule.settings.seed}")
        self.nonce_rng = random.Random(f"nonces/{schedule.settings.seed}")
        self.now = 0.0
        self.event_counts: Counter[str] = Counter()
        self.partitions: list[NetworkPartition] = []
        self.task = task = TinyTask([owner.samples for owner in schedule.founders])
        self.setup = create_setup(
            schedule.settings, task, lambda name, calls: [getattr(task, name)(*c) for c in calls]
        )
        genesis_ledger = create_genesis_ledger(self.setup.genesis, self.setup.domain)
        self.genesis_state = PeerState(genesis_ledger, self.setup.model)
        self.round_seconds = self.setup.genesis.terms.round_seconds
        self.contract = SimulatedContract(
            self.setup.to_deployment_arguments(), self.setup.domain, 0
        )
        self.contract_model = self.contract.contract_model
        self._on_step = on_step
        self._event_queue: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence_numbers = itertools.count()

    def call_later(self, seconds: float, call: Callable[..., None], *arguments: object) -> None:
        """Schedule `call(*arguments)` for `seconds` from now."""
        heapq.heappush(
            self._event_queue, (self.now + seconds, next(self._sequence_numbers), call, arguments)
        )

    def run(self, seconds: float) -> None:
        """Advance the clock by `seconds`, running the calls that become due."""
        queue, end = self._event_queue, self.now + seconds
        while queue and queue[0][0] <= end:
            self.now, _, call, arguments = heapq.heappop(queue)
            call(*arguments)
        self.now = end

    def sample_delay(self, rounds: float) -> float:
        """Return a uniformly random time of up to `rounds` rounds, in seconds."""
        return self.rng.random() * rounds * self.round_seconds

    def can_reach_chain(self, owner: int) -> bool:
        """Return whether no partition separates `owner` from the chain."""
        return not any(
            partition.from_chain and owner in partition.side for partition in self.partitions
        )

    def send_transaction(self, sender: Address, transaction: SimulatedTransaction) -> float:
        """Schedule or drop `transaction`, and return the delay until it is or would be mined."""
        delay = self.sample_delay(self.conditions.mining_delay)
        if self.rng.random() < self.conditions.transaction_loss:
            self.event_counts["chain: transaction dropped"] += 1
        else:
            self.call_later(delay, self.mine_transaction, sender, transaction)
        return delay

    def mine_transaction(self, sender: Address, transaction: SimulatedTransaction) -> None:
        """Execute `transaction` from `sender` now, counting a revert instead of raising it."""
        steps, before = self.contract.steps, len(self.contract.steps)
        try:
            transaction(CallContext(sender, int(self.now)))
        except ContractRevertError as error:
            self.event_counts[f"chain: call refused with {error.name}"] += 1
        for step in steps[before:]:
            self._on_step(step)

    def read_confirmed_events(self, cursor: int) -> tuple[int, list[ContractEvent], float]:
        """Return the next cursor, the events confirmed after `cursor`, and the attempt's age.

        They have the form in which a real node reads them.
        """
        steps = self.contract.steps
        limit = self.now - self.sample_delay(self.conditions.confirmation_delay)
        tip = steps[-1].transaction.time if self.schedule.quiet_chain else int(self.now)
        new = list(itertools.takewhile(lambda step: step.transaction.time <= limit, steps[cursor:]))
        opened = [step.transaction.time for step in new if isinstance(step.event, OPENING_EVENTS)]
        if opened and self.now - opened[-1] > 0.1 * self.round_seconds:
            self.event_counts["chain: attempt learnt of over 0.1 rounds late"] += 1
        events = [event for step in new for event in (step.event, *step.following_events)]
        age_seconds = tip - opened[-1] if opened else 0
        return cursor + len(new), events, age_seconds
