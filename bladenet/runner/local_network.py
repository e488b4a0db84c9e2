"""Discrete-event simulation of N peers in logical time, so that a seed fixes the result.

Messages arrive without delay. A job's logical duration follows from the constants below, whatever
its wall-clock time. Peers with the same state share the work of validating a broadcast and of
applying a block, so that the cost of a round is linear in N.
"""

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.ledger import LedgerState, apply_final_block
from bladenet.consensus.messages import Ballot, CommitmentList, Update
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.errors import BladenetError
from bladenet.execution.jobs import JobStarter, PendingJob
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.roles.attempt_context import AttemptContext
from bladenet.roles.effects import (
    AttemptOpened,
    BlockFinalised,
    Effect,
    Event,
    FindNonce,
    Job,
    JobCompleted,
    MessageReceived,
    MessageRejected,
    ScheduleTimeout,
    SendMessage,
    SubmitFinalBlock,
    TimeoutElapsed,
    TrainModel,
)
from bladenet.roles.message_pool import MessagePool
from bladenet.roles.peer import Peer, RoleHandlers
from bladenet.roles.peer_state import PeerState
from bladenet.roles.validator import create_candidate_jobs

MAX_ATTEMPTS = 16  # Each reassigns the roles, so all fail only without an honest majority.
SHORT_JOB_MS = 1.0
MEAN_MINING_MS = 1000.0  # For 2**difficulty hashes: the miner with the fewest attempts wins.


@dataclass(frozen=True)
class _RunningJob:
    job: Job
    future: PendingJob


@dataclass
class _MessageBatch:
    """Broadcasts that reach many peers at once, and are validated once per distinct peer state."""

    received: Sequence[MessageReceived]
    validation_cache: dict[PeerState, _ValidatedBatch] = field(default_factory=dict)

    def deliver_to(self, peer: Peer, now_ms: float) -> list[Effect]:
        """Merge the valid messages into the pool of `peer`, and deliver the others as events."""
        context = peer.context
        assert context  # `AttemptOpened` precedes every message.
        if peer.state not in self.validation_cache:
            self.validation_cache[peer.state] = _validate_batch(context, self.received, now_ms)
        valid, invalid = self.validation_cache[peer.state]
        is_merged = context.inbox.try_merge(valid)
        return peer.handle_events(invalid if is_merged else self.received, now_ms)


type _ValidatedBatch = tuple[MessagePool, list[MessageReceived]]
type _QueueItem = Event | _RunningJob | _MessageBatch


class _ScorePrefetcher:
    """Starts one attempt's scoring jobs on idle cores, while the last workers are still training.

    A score is a pure function of a model and a peer's data; a validator gets it only on request.
    Only the workers in `honest_peers` are certain to submit the update that they trained.
    """

    def __init__(
        self,
        start_job: Callable[[Address, Job], PendingJob],
        peer_state: PeerState,
        assignment: RoleAssignment,
        honest_peers: Collection[Address],
    ) -> None:
        self._start_job, self._peer_state, self._assignment = start_job, peer_state, assignment
        self._expected_workers = {worker for worker in assignment.workers if worker in honest_peers}
        self._updates: dict[Address, Tensors] = {}
        self._prefetched: dict[tuple[Address, Job], PendingJob] = {}

    def start_job(self, peer: Address, job: Job) -> PendingJob:
        """Return the prefetched `job` of `peer`, or start it now."""
        return self._prefetched.pop((peer, job), None) or self._start_job(peer, job)

    def prefetch_scores(self, worker: Address, model: Tensors, trained: Tensors) -> None:
        """Start the committee's jobs that score the step of `worker` from `model` to `trained`."""
        if worker not in self._expected_workers:
            return
        peer_state, assignment = self._peer_state, self._assignment
        self._updates[worker] = update = calculate_update(trained, model)
        for job in create_candidate_jobs(
            model, peer_state.model, update, assignment, peer_state.ledger.genesis.rules
        ):
            for validator in assignment.committees[worker]:
                self._prefetched[validator, job] = self._start_job(validator, job)
        if self._updates.keys() == self._expected_workers:
            # One pass over the recent updates, instead of one per committee.
            peer_state.find_copiers(self._updates)


class LocalNetwork:
    """Delivers events among `peers`, which are in participant order.

    `rejections` holds the last round's protocol errors, each with the peer that reported it.
    """

    _jobs: _ScorePrefetcher

    def __init__(self, peers: Sequence[Peer], start_job: JobStarter) -> None:
        self.rejections: list[tuple[Address, ProtocolError]] = []
        self._peers = {peer.key.address: peer for peer in peers}
        peer_indices = {address: peer_index for peer_index, address in enumerate(self._peers)}
        self._start_job = lambda peer, job: start_job(peer_indices[peer], job)
        self._queue: list[tuple[float, int, Address, _QueueItem]] = []
        self._pending_broadcasts: dict[tuple[Address, ...], list[MessageReceived]] = {}
        self._sequence_numbers = count()
        self._honest_peers = {peer.key.address for peer in peers if peer.handlers == RoleHandlers()}
        clients = peers[0].state.ledger.member_set.client_addresses
        self._members = [address for address in self._peers if address not in clients]
        self._clients = [address for address in self._peers if address in clients]

    @property
    def peer_state(self) -> PeerState:
        """The state of the first member."""
        return self._peers[self._members[0]].state

    @property
    def ledger(self) -> LedgerState:
        """The ledger state of the first member."""
        return self.peer_state.ledger

    def run_round(self) -> SubmitFinalBlock:
        """Run up to `MAX_ATTEMPTS` attempts, as the contract would, and return the final block."""
        self.rejections = []
        for attempt in range(MAX_ATTEMPTS):
            if submission := self._run_attempt(attempt):
                self._deliver_final_block(submission)
                return submission
        height = self.ledger.height + 1
        raise BladenetError(f"no majority endorsed block {height} in {MAX_ATTEMPTS} attempts")

    def _deliver_final_block(self, submission: SubmitFinalBlock) -> None:
        """Apply the block once per distinct state. A client receives only its own model."""
        proposal, next_states = submission.final.proposal, dict[PeerState, PeerState]()
        for member in (self._peers[address] for address in self._members):
            if (state := member.state) not in next_states:
                next_states[state] = state.apply_block(proposal, submission.tensors)
            member.handle_event(BlockFinalised(next_states[state]), 0)
        for client in (self._peers[address] for address in self._clients):
            model = self.peer_state.get_model(client.key.address)
            state = client.state.apply_block(proposal, {model.digest: model})
            client.handle_event(BlockFinalised(state), 0)

    def _run_attempt(self, attempt: int) -> SubmitFinalBlock | None:
        self._queue, self._pending_broadcasts = [], {}
        assignment = self.ledger.get_assignment(attempt)
        self._jobs = _ScorePrefetcher(
            self._start_job, self.peer_state, assignment, self._honest_peers
        )
        self._schedule_event(0, self._peers, AttemptOpened(attempt))
        now_ms = 0.0
        while self._queue or self._pending_broadcasts:
            if self._pending_broadcasts and not (self._queue and self._queue[0][0] == now_ms):
                self._flush_broadcasts(now_ms)
            now_ms, _, peer, event = heapq.heappop(self._queue)
            if isinstance(event, _RunningJob):
                self._collect_job_result(now_ms, peer, event)
                continue
            if isinstance(event, _MessageBatch):
                effects = event.deliver_to(self._peers[peer], now_ms)
            else:
                effects = self._peers[peer].handle_event(event, now_ms)
            for effect in effects:
                if submission := self._execute_effect(now_ms, peer, effect):
                    return submission
        return None

    def _execute_effect(
        self, now_ms: float, peer: Address, effect: Effect
    ) -> SubmitFinalBlock | None:
        match effect:
            case SendMessage(message, to, tensors):
                received = MessageReceived(message, tensors)
                recipients = self._members if to is None else to
                if _is_batchable(effect) and recipients:
                    self._pending_broadcasts.setdefault(tuple(recipients), []).append(received)
                else:
                    self._schedule_event(now_ms, recipients, received)
            case ScheduleTimeout(at_ms):
                self._schedule_event(at_ms, [peer], TimeoutElapsed())
            case MessageRejected(error):
                self.rejections.append((peer, error))
            case SubmitFinalBlock(final):
                try:
                    apply_final_block(self.ledger, final)
                except ProtocolError as error:
                    return self._execute_effect(now_ms, peer, MessageRejected(error))
                return effect
            case job:
                # All jobs of a phase start before the first is awaited, which fills the cores.
                running = _RunningJob(job, self._jobs.start_job(peer, job))
                duration_ms = job.duration_ms if isinstance(job, TrainModel) else SHORT_JOB_MS
                self._schedule_event(now_ms + duration_ms, [peer], running)
        return None

    def _flush_broadcasts(self, now_ms: float) -> None:
        """Deliver the pending broadcasts as one event per peer, to avoid N² steps for N peers."""
        for recipients, received in self._pending_broadcasts.items():
            self._schedule_event(now_ms, recipients, _MessageBatch(received))
        self._pending_broadcasts = {}

    def _collect_job_result(self, now_ms: float, peer: Address, running: _RunningJob) -> None:
        job, result = running.job, running.future.result()
        if isinstance(job, TrainModel):
            self._jobs.prefetch_scores(peer, job.model, result.model)
        elif isinstance(job, FindNonce):
            now_ms += MEAN_MINING_MS * result / 2**job.difficulty
        self._schedule_event(now_ms, [peer], JobCompleted(job, result))

    def _schedule_event(self, at_ms: float, peers: Iterable[Address], event: _QueueItem) -> None:
        for peer in peers:
            heapq.heappush(self._queue, (at_ms, next(self._sequence_numbers), peer, event))


def _is_batchable(send: SendMessage) -> bool:
    """Return whether many peers send this kind of message to the same recipients.

    Commitment lists go to all workers. Updates and ballots go to all members, unless forwarded.
    """
    payload = send.message.payload
    is_broadcast = send.to is None and isinstance(payload, Update | Ballot)
    return is_broadcast or isinstance(payload, CommitmentList)


def _validate_batch(
    context: AttemptContext, received: Sequence[MessageReceived], now_ms: float
) -> _ValidatedBatch:
    """Return a pool of the valid messages in `received`, and a list of the others.

    One invalid message excludes all of its sender's, since their order may matter.
    """
    pool, rejected_senders = MessagePool(context.view, context.deal), set()
    for event in received:
        try:
            pool.add_message(event.message, event.tensors, now_ms)
        except ProtocolError:
            rejected_senders.add(event.message.sender)
    if rejected_senders:
        remaining = [event for event in received if event.message.sender not in rejected_senders]
        pool, _ = _validate_batch(context, remaining, now_ms)
    return pool, [event for event in received if event.message.sender in rejected_senders]
