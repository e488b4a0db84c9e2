"""The run backend that simulates all peers in this process, and settles in the background."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

from bladenet.bootstrap.federation_setup import FederationSetup, create_setup, restore_setup
from bladenet.chain.local import LocalChain
from bladenet.consensus.genesis import Genesis
from bladenet.consensus.voting import Score
from bladenet.errors import BadInput
from bladenet.execution.futures import wait_for_result
from bladenet.execution.jobs import JobStarter
from bladenet.execution.selection import require_engine
from bladenet.models.task import Task, TaskMapper
from bladenet.primitives.signing import Domain
from bladenet.primitives.types import Address
from bladenet.roles.effects import SubmitFinalBlock
from bladenet.roles.peer import Peer
from bladenet.runner.backend import RunComponents, RunContext
from bladenet.runner.local_network import LocalNetwork
from bladenet.runner.observer import RoundReport
from bladenet.runner.recorder import RunRecorder
from bladenet.runner.settlement import open_settlement_backend
from bladenet.runner.stored_chain import start_local_chain

# Covers the chain's start-up time, and bounds the rounds to repeat after an interruption.
MAX_PENDING_STEPS = 8


@contextmanager
def open_in_process_backend(run: RunContext) -> Iterator[InProcessBackend]:
    """Validate the settings of `run`, start its chain without waiting, and yield the backend."""
    require_engine(run.settings)
    if run.settings.transport != "local" or run.settings.chain == "remote":
        raise BadInput(
            "only `bladenet run` starts nodes or uses a chain by URL; "
            f"got transport = {run.settings.transport}, chain = {run.settings.chain}"
        )
    with start_local_chain(run.settings, run.directory) as chain, ExitStack() as stack:
        stack.callback((executor := ThreadPoolExecutor(1)).shutdown, cancel_futures=True)
        yield InProcessBackend(run, chain, executor)


class InProcessBackend:
    """A `RunBackend` on a `LocalNetwork`. The single-threaded `executor` stores and settles blocks.

    Peers proceed once a block has a majority. That is safe here, because only this process could
    start a competing attempt.
    """

    def __init__(self, run: RunContext, local_chain: LocalChain | None, executor: Executor) -> None:
        self._run, self.local_chain, self._executor = run, local_chain, executor
        self._store = run.directory.store
        self._pending_steps: deque[Future[None]] = deque()
        self._has_failed = False

    def require_memory(self, task: Task) -> None:
        """Accept any `task`, since all peers share the copy that is already loaded."""

    def create_setup(self, task: Task, run_all: TaskMapper) -> FederationSetup:
        """Return a new setup for `task`, with keys that derive from the seed."""
        return create_setup(self._run.settings, task, run_all)

    def restore_setup(self, genesis: Genesis, domain: Domain) -> FederationSetup:
        """Return the setup of the stored `genesis`."""
        return restore_setup(self._run.settings, genesis, self._store.load_tensors(genesis.model))

    def deploy_and_replay(self, recorder: RunRecorder) -> None:
        """Queue the deployment, and the settlement of each stored block that `recorder` replays."""
        settlement, chain = recorder.settlement, self.local_chain
        arguments = recorder.setup.to_deployment_arguments()
        self._submit_step(
            lambda: settlement.deploy_contract(open_settlement_backend(chain, arguments))
        )
        for final in recorder.replay_stored_blocks(self._store):
            self._submit_step(partial(settlement.settle_block, final))

    def run_rounds(
        self, recorder: RunRecorder, components: RunComponents, start_job: JobStarter
    ) -> None:
        """Run the remaining rounds with the handlers of `components` and jobs on `start_job`."""
        best_scores = self._store.read_best_scores()
        peers = [
            Peer(
                key,
                recorder.peer_state.restrict_to(key.address),
                recorder.policies[key.address],
                components.hostile_handlers.get(index, components.honest_handlers),
                best_scores.get(key.address),
            )
            for index, key in enumerate(recorder.setup.keys)
        ]
        network = LocalNetwork(peers, start_job)
        for parent_ledger in recorder.iter_remaining_rounds():
            self._run.observer.dealt(parent_ledger.get_assignment(0))
            submission = network.run_round()
            recorder.record_state(network.peer_state)
            block = submission.final.block
            qualities = [peer.score.quality for peer in peers if peer.score]
            report = RoundReport(
                parent_ledger.get_assignment(block.header.attempt),
                block,
                network.ledger.decisions,
                median(qualities) if qualities else None,
                [error for _, error in network.rejections],
            )
            best_scores = {peer.key.address: peer.best for peer in peers if peer.best}
            self._submit_step(
                partial(self._store_and_settle, recorder, submission, best_scores, report)
            )
        self._submit_step(recorder.settlement.close)

    def wait_for_settlement(self) -> None:
        """Block until every queued step has finished, and raise the first failure."""
        while self._pending_steps:
            wait_for_result(self._pending_steps.popleft())

    def _store_and_settle(
        self,
        recorder: RunRecorder,
        submission: SubmitFinalBlock,
        best_scores: dict[Address, Score],
        report: RoundReport,
    ) -> None:
        self._store.append_block(submission.final, submission.tensors, best_scores)
        self._run.observer.settled(report, recorder.settlement.settle_block(submission.final))
        recorder.record_settlement()

    def _submit_step(self, step: Callable[[], object]) -> None:
        """Queue `step`, and block while more than `MAX_PENDING_STEPS` are pending."""
        (pending := self._pending_steps).append(self._executor.submit(self._run_step, step))
        while pending and (len(pending) > MAX_PENDING_STEPS or pending[0].done()):
            wait_for_result(pending.popleft())

    def _run_step(self, step: Callable[[], object]) -> None:
        """Run `step`, unless an earlier one raised."""
        if not self._has_failed:
            self._has_failed = True
            step()
            self._has_failed = False
