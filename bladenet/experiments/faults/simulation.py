"""Runs a schedule: first its faults, then a healed network with only Byzantine members faulty."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial

from bladenet.audit.findings import Finding
from bladenet.audit.transactions import CallEvents
from bladenet.chain.events import OPENING_EVENTS, Begun, Finalised, MemberProfile
from bladenet.chain.statements import create_admission_statement
from bladenet.experiments.attacks.base import Coalition
from bladenet.experiments.faults.byzantine import BYZANTINE_BEHAVIOURS
from bladenet.experiments.faults.environment import SimulationEnvironment
from bladenet.experiments.faults.invariants import InvariantChecker
from bladenet.experiments.faults.network import SimulatedNetwork
from bladenet.experiments.faults.node import SimulatedNode
from bladenet.experiments.faults.schedule import (
    TWINS,
    Crash,
    Duplicate,
    FaultSchedule,
    NetworkConditions,
    NetworkPartition,
)
from bladenet.incentives.accounts import AccountStatus
from bladenet.incentives.parameters import Admission
from bladenet.primitives.signing import SigningKey

# After healing, the attempt under way may be lost, and so may the next while nodes catch up.
# Then each absent member can waste one turn as the miner, and the attempt after that succeeds.
SPARE_ATTEMPTS = 3
TIMEOUT_ROUNDS = 3  # For what takes no attempt: staking, catching up, advancing and closing.
CHECKS_PER_ROUND = 20
BLOCKS_AFTER_HEALING = 2  # A short federation heals early, so that it has these left.
MAX_BLOCKS_AFTER_HEALING = 10


@dataclass(frozen=True)
class SimulationResult:
    """The findings and event counts of a simulation.

    `max_attempts` is the highest attempt count of a block after healing, and `allowed_attempts` its
    bound.
    """

    findings: list[Finding]
    event_counts: Counter[str]
    max_attempts: int
    allowed_attempts: int


class Simulation:
    """The nodes, network and contract of one `schedule`."""

    def __init__(self, schedule: FaultSchedule) -> None:
        self.environment = environment = SimulationEnvironment(schedule, self._handle_contract_step)
        self._schedule, self._network = schedule, SimulatedNetwork(environment)
        self.keys = list(environment.setup.keys)
        if schedule.joins_at is not None:
            self.keys.append(SigningKey.from_seed(schedule.settings.seed, "newcomer"))
        self.nodes = self._create_nodes()
        self._network.hosts += self.nodes
        absent = sum(bool(owner.fault) for owner in schedule.owners) + bool(schedule.resigns)
        self._allowed_attempts = absent + SPARE_ATTEMPTS
        self._healed = False
        self._attempts = self._max_attempts = 0  # Since healing or the last block after it.
        self._blocks_since_healing = 0  # Since healing.
        self._settled_height: int | None = None  # When all honest nodes first had the head again.
        self._progress_deadline = float("inf")

    def start(self) -> None:
        """Start all nodes."""
        for node in self.nodes:
            node.start()

    def run(self) -> SimulationResult:
        """Run until the network converges after healing or stalls, and check the invariants."""
        environment = self.environment
        self.start()
        environment.call_later(
            (TIMEOUT_ROUNDS + self._schedule.heals_at) * environment.round_seconds,
            self._heal_network,
        )
        findings: list[Finding] = []
        while not (findings or self._is_over()):
            environment.run(environment.round_seconds / CHECKS_PER_ROUND)
            findings = self._check_liveness()
        findings += InvariantChecker(environment, self.nodes).collect_findings(self._settled_height)
        return SimulationResult(
            findings, +environment.event_counts, self._max_attempts, self._allowed_attempts
        )

    def _create_nodes(self) -> list[SimulatedNode]:
        environment, owners, nodes = self.environment, self._schedule.owners, []
        faulty = frozenset(owner_index for owner_index, owner in enumerate(owners) if owner.fault)
        coalition = Coalition(
            faulty, frozenset(self.keys[owner_index].address for owner_index in faulty)
        )
        for owner_index, (owner, key) in enumerate(zip(owners, self.keys, strict=True)):
            behaviour_type = BYZANTINE_BEHAVIOURS.get(owner.fault or "")
            behaviour = (
                behaviour_type(key, coalition, environment.rng, environment.event_counts)
                if behaviour_type
                else None
            )
            for twin in (0, 1) if owner.fault == TWINS else (None,):
                nodes.append(
                    SimulatedNode(environment, self._network, owner_index, key, behaviour, twin)
                )
        return nodes

    def _handle_contract_step(self, step: CallEvents) -> None:
        environment, event = self.environment, step.event
        if isinstance(event, Begun):
            self._schedule_faults()
        if isinstance(event, OPENING_EVENTS):
            self._schedule_early_advance()
            self._attempts += self._healed
            self._extend_progress_deadline()
        if isinstance(event, Finalised):
            self._max_attempts = max(self._max_attempts, self._attempts - 1)
            self._attempts = int(self._healed)
            self._blocks_since_healing += self._healed
            if event.height == environment.contract.terms.rounds - BLOCKS_AFTER_HEALING:
                self._heal_network()

    def _schedule_faults(self) -> None:
        environment, schedule = self.environment, self._schedule
        for crash in schedule.crashes:
            environment.call_later(crash.at * environment.round_seconds, self._arm_crash, crash)
            if crash.backup_age is not None and crash.backup_age < math.inf:
                seconds = max(crash.at - crash.backup_age, 0) * environment.round_seconds
                environment.call_later(seconds, self._find_node(crash.owner).take_backup, crash)
        for duplicate in schedule.duplicates:
            environment.call_later(
                duplicate.at * environment.round_seconds, self._copy_node, duplicate
            )
        for partition in schedule.partitions:
            environment.call_later(
                partition.at * environment.round_seconds, self._start_partition, partition
            )
        if schedule.joins_at is not None:
            environment.call_later(
                schedule.joins_at * environment.round_seconds, self._admit_newcomer
            )
        if schedule.resigns:
            environment.call_later(
                schedule.resigns[0] * environment.round_seconds,
                self._resign_owner,
                schedule.resigns[1],
            )
        environment.call_later(schedule.heals_at * environment.round_seconds, self._heal_network)

    def _arm_crash(self, crash: Crash) -> None:
        if not self._healed:
            self._find_node(crash.owner).arm_crash(crash)

    def _find_node(self, owner: int) -> SimulatedNode:
        return next(node for node in self.nodes if node.owner_index == owner)

    def _copy_node(self, duplicate: Duplicate) -> None:
        if not self._healed:
            node = self._find_node(duplicate.owner).create_duplicate(duplicate.loses_probes)
            self.nodes.append(node)
            self._network.hosts.append(node)
            self.environment.call_later(
                duplicate.delay * self.environment.round_seconds, node.start
            )

    def _start_partition(self, partition: NetworkPartition) -> None:
        if not self._healed:
            self.environment.partitions.append(partition)
            self._network.schedule_link_update()
            self.environment.call_later(
                partition.duration * self.environment.round_seconds, self._end_partition, partition
            )

    def _end_partition(self, partition: NetworkPartition) -> None:
        self.environment.partitions = [
            active for active in self.environment.partitions if active is not partition
        ]
        self._network.schedule_link_update()

    def _admit_newcomer(self) -> None:
        if not self._healed:
            environment, admission = self.environment, Admission(self.keys[-1].address)
            profile = MemberProfile("newcomer", self._schedule.owners[-1].samples, 2).to_bytes()
            statement = create_admission_statement(admission, profile)
            founders = sorted(environment.setup.keys, key=lambda key: key.address)
            signatures = [key.sign(environment.setup.domain, statement) for key in founders]
            admit = partial(
                environment.contract.admit,
                admission=admission,
                signatures=signatures,
                profile=profile,
            )
            environment.mine_transaction(founders[0].address, admit)

    def _resign_owner(self, owner_index: int) -> None:
        if not self._healed:
            self.environment.mine_transaction(
                self.keys[owner_index].address, self.environment.contract.resign
            )

    def _schedule_early_advance(self) -> None:
        """Call `advance` once too early, and again in the first second that allows it."""
        environment, contract = self.environment, self.environment.contract
        for owner, key in zip(self._schedule.owners, self.keys, strict=True):
            if owner.advances_early:
                environment.event_counts["hostile: early advance"] += 1
                for seconds in (
                    environment.sample_delay(0.2),
                    environment.contract_model.deadline - environment.now + 1e-6,
                ):
                    environment.call_later(
                        seconds, environment.mine_transaction, key.address, contract.advance
                    )
                return

    def _heal_network(self) -> None:
        if not self._healed:
            self._healed, self._attempts = True, int(bool(self.environment.contract_model.deadline))
            self.environment.conditions, self.environment.partitions = NetworkConditions(), []
            self._network.schedule_link_update()
            self._extend_progress_deadline()
            for node in self.nodes:
                node.clear_faults()

    def _extend_progress_deadline(self) -> None:
        environment = self.environment
        if self._healed:
            due = max(environment.contract_model.deadline, environment.now)
            self._progress_deadline = due + TIMEOUT_ROUNDS * environment.round_seconds

    def _list_lagging_nodes(self) -> list[SimulatedNode]:
        """Return the honest peers that have no process able to sign at the contract's head."""
        contract = self.environment.contract_model
        clients = self.environment.setup.genesis.member_set.client_addresses
        process_counts = Counter(node.address for node in self.nodes if not node.has_refused_key)
        ready = {
            node.address
            for node in self.nodes
            if (replica := node.replica)
            and replica.state.ledger.head == contract.head
            and process_counts[node.address] == 1
            and (replica.may_sign or replica.contract_state.is_finished)
        }
        return [
            node
            for node in self.nodes
            if node.honest
            and (
                node.address in clients
                or contract.get_account(node.address).status
                in (AccountStatus.ADMITTED, AccountStatus.ACTIVE)
            )
            and node.address not in ready
        ]

    def _is_over(self) -> bool:
        """Return whether all nodes agree, and finalised an attempt begun after they first did."""
        contract = self.environment.contract_model
        if not self._healed or self._list_lagging_nodes():
            return False
        if self._settled_height is None:
            self._settled_height = contract.height
        if contract.height == contract.terms.rounds:
            return contract.closed
        return contract.height >= self._settled_height + BLOCKS_AFTER_HEALING

    def _check_liveness(self) -> list[Finding]:
        contract, height = self.environment.contract_model, self.environment.contract_model.height
        if self._attempts > self._allowed_attempts:
            return [
                Finding(height + 1, None, "NoProgress", f"{self._allowed_attempts} attempts failed")
            ]
        if (
            self.environment.now > self._progress_deadline
            or self._blocks_since_healing > MAX_BLOCKS_AFTER_HEALING
        ):
            detail = "the honest node never came to the contract's head"
            lags = [
                Finding(height, node.address, "LeftBehind", detail)
                for node in self._list_lagging_nodes()
            ]
            stalled = f"nobody ended attempt {contract.attempt}, or closed the federation"
            return lags or [Finding(height + 1, None, "Stalled", stalled)]
        return []
