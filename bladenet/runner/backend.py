"""The `RunBackend` protocol, and the inputs of a run that its implementations share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from bladenet.bootstrap.federation_setup import FederationSetup
from bladenet.chain.local import LocalChain
from bladenet.consensus.genesis import Genesis
from bladenet.consensus.strategy import AggregationStrategy
from bladenet.execution.jobs import JobStarter
from bladenet.models.task import Task, TaskMapper
from bladenet.primitives.signing import Domain
from bladenet.roles.peer import RoleHandlers
from bladenet.runner.observer import Observer
from bladenet.runner.recorder import RunRecorder
from bladenet.settings import Settings
from bladenet.storage.run_directory import RunDirectory
from bladenet.strategies.default import DefaultStrategy


@dataclass(frozen=True)
class RunContext:
    """A run's validated settings, locked directory, observer and `perf_counter` start time."""

    settings: Settings
    directory: RunDirectory
    observer: Observer
    start_time: float


@dataclass(frozen=True)
class RunComponents:
    """A run's task, aggregation strategy and role handlers.

    `hostile_handlers` replaces `honest_handlers` for the hostile peers, by participant index.
    """

    task: Task
    strategy: AggregationStrategy = field(default_factory=DefaultStrategy)
    honest_handlers: RoleHandlers = field(default_factory=RoleHandlers)
    hostile_handlers: Mapping[int, RoleHandlers] = field(default_factory=dict)


class RunBackend(Protocol):
    """Runs a federation's peers. `train_federation` calls the methods in the order below.

    `local_chain` is None if the run settles in memory or on a chain by URL.
    """

    local_chain: LocalChain | None

    def require_memory(self, task: Task) -> None:
        """Raise `BadInput` if the peers' copies of the loaded `task` would not fit in memory."""

    def create_setup(self, task: Task, run_all: TaskMapper) -> FederationSetup:
        """Return the setup of a new run of `task`."""

    def restore_setup(self, genesis: Genesis, domain: Domain) -> FederationSetup:
        """Return the setup of a resumed run, from its stored `genesis` and `domain`."""

    def deploy_and_replay(self, recorder: RunRecorder) -> None:
        """Deploy the contract if needed, and settle the stored blocks that `recorder` replays."""

    def run_rounds(
        self, recorder: RunRecorder, components: RunComponents, start_job: JobStarter
    ) -> None:
        """Run the remaining rounds, pass each block to `recorder`, and close the contract.

        `start_job` runs a job in this process's job pool. Settlement may continue after the return.
        """

    def wait_for_settlement(self) -> None:
        """Block until every block is stored and settled, and the contract is closed."""
