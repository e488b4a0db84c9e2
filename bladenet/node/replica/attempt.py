"""A node's part in one attempt: it connects the links and the WAL to the `Peer` state machine."""

import bisect
import math
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import cast

from bladenet.consensus.checks import check_message
from bladenet.consensus.ledger import apply_block
from bladenet.consensus.membership import MemberSet
from bladenet.consensus.messages import AnyMessage, Ballot, Block, Endorsement, Update
from bladenet.node.replica.access_policy import AccessPolicy
from bladenet.node.replica.actions import Action, SendFrame, Slash
from bladenet.node.replica.downloads import DownloadManager
from bladenet.node.replica.gossip import Gossip, Tag, compute_tag
from bladenet.node.replica.replica_storage import ReplicaStorage
from bladenet.primitives.protocol_errors import Equivocation, WrongSignature
from bladenet.primitives.signing import StatementKind
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest
from bladenet.roles.attempt_context import AttemptContext
from bladenet.roles.effects import (
    AttemptOpened,
    Event,
    Job,
    JobCompleted,
    MemberSetChanged,
    MessageReceived,
    MessageRejected,
    ScheduleTimeout,
    SendMessage,
    SubmitFinalBlock,
    TimeoutElapsed,
    TrainedModel,
    TrainModel,
)
from bladenet.roles.peer import Peer

SLASHABLE_KINDS = (StatementKind.COMMITMENT, StatementKind.BALLOT)


def list_tensor_digests(message: AnyMessage) -> list[Digest]:
    """Return the digests of the tensors that `message` refers to."""
    match message.payload:
        case Update(tensors):
            return [tensors]
        case Block(_, body):
            return [update.payload.tensors for update in body.updates]
    return []


@dataclass(frozen=True)
class ReplicaResources:
    """The state that outlives an attempt. The replica updates `links`, and clears `fetched`."""

    storage: ReplicaStorage
    access_policy: AccessPolicy
    downloads: DownloadManager
    fetched: dict[Digest, Tensors]
    links: Collection[Address]
    evidence: dict[Address, Slash]
    tick_seconds: float


class AttemptRunner:
    """Drives `peer` through one attempt.

    Every message that the peer signs or endorses is in the WAL before any action is returned.
    """

    def __init__(
        self, peer: Peer, number: int, opened_at: float, resources: ReplicaResources
    ) -> None:
        self._peer, self._opened_at, self._resources = peer, opened_at, resources
        self.assignment = peer.state.ledger.get_assignment(number)
        self.gossip = Gossip(
            self.assignment,
            resources.access_policy,
            reply_interval_seconds=resources.tick_seconds / 2,
        )
        self.jobs: set[Job] = set()
        self._timeouts: list[float] = []
        self._incomplete: dict[Tag, AnyMessage] = {}  # Waiting for their tensors.
        self._proposed_updates: dict[tuple[Address, Address], Digest] = {}  # By miner and worker.

    @property
    def context(self) -> AttemptContext:
        """The peer's context in this attempt."""
        assert self._peer.context
        return self._peer.context

    @property
    def next_timeout_at(self) -> float:
        """The time of the next scheduled timeout, or infinity."""
        return self._timeouts[0] if self._timeouts else math.inf

    def open(self, electorate: MemberSet, now: float) -> Iterator[Action]:
        """Open the attempt with `electorate`, replaying and resending the messages in the WAL."""
        storage, recovered = self._resources.storage, []
        for message in storage.read_wal():
            stored_tensors = filter(None, map(storage.get_tensors, list_tensor_digests(message)))
            recovered.append(
                MessageReceived(message, {tensors.digest: tensors for tensors in stored_tensors})
            )
            self._resources.fetched.update(recovered[-1].tensors)
            yield from self.gossip.add_message(message, to=self._resources.links)
        self._peer.handle_event(MemberSetChanged(electorate), 0)
        yield from self._dispatch_event(AttemptOpened(self.assignment.attempt, recovered), now)
        yield from map(self.gossip.build_summary, self._resources.links)

    def handle_member_set_change(self, electorate: MemberSet, now: float) -> Iterator[Action]:
        """Tell the peer that the contract now counts endorsements by `electorate`."""
        return self._dispatch_event(MemberSetChanged(electorate), now)

    def handle_timeouts(self, now: float) -> Iterator[Action]:
        """Resume the peer if a timeout has elapsed by `now`."""
        if self.next_timeout_at <= now:
            self._timeouts = [at for at in self._timeouts if at > now]
            yield from self._dispatch_event(TimeoutElapsed(), now)

    def handle_job_result(self, job: Job, result: object, now: float) -> Iterator[Action]:
        """Pass the `result` of `job` to the peer, after storing it if it is a trained model."""
        if job in self.jobs:
            self.jobs.remove(job)
            if isinstance(result, TrainedModel) and self.context.me in self.assignment.committees:
                # Training again after a restart might not give the update that was committed to.
                self._resources.storage.save_trained_model(result)
            yield from self._dispatch_event(JobCompleted(job, result), now)

    def handle_message(self, source: Address, message: AnyMessage, now: float) -> Iterator[Action]:
        """Validate `message` from the link `source`, and forward it once its tensors arrive."""
        pool, ledger, payload = self.context.inbox, self.context.ledger, message.payload
        is_elector = message.sender in pool.electorate.by_address
        if not is_elector and message.sender not in ledger.member_set.peers_by_address:
            raise WrongSignature("the message is not a member's")
        if isinstance(payload, Endorsement) and not (
            is_elector and payload.header in pool.proposals
        ):
            return  # Gossip resends it, and it may be valid by then.
        if not self.gossip.is_new(source, tag := compute_tag(message)):
            return
        check_message(pool.electorate, ledger.domain, self.assignment, message)
        self.gossip.charge_quota(source, tag, message)
        if isinstance(payload, Block):
            apply_block(ledger, message)
            self._check_updates_unchanged(payload)
        self._record_equivocation(message)
        missing = [
            digest
            for digest in list_tensor_digests(message)
            if digest not in self._resources.fetched
        ]
        if not missing:
            yield from self._dispatch_event(self._create_received_event(message), now)
            return
        self._incomplete[tag] = message
        for digest in missing:
            self._resources.downloads.request_tensors(digest, [source])

    def handle_fetched_tensors(self, now: float) -> Iterator[Action]:
        """Pass to the peer the waiting messages whose tensors have all been fetched."""
        for tag, message in list(self._incomplete.items()):
            if self._resources.fetched.keys() >= set(list_tensor_digests(message)):
                del self._incomplete[tag]
                yield from self._dispatch_event(self._create_received_event(message), now)

    def _check_updates_unchanged(self, block: Block) -> None:
        """Raise if the miner has swapped a worker's update. This bounds the tensors to fetch."""
        for update in block.body.updates:
            slot, digest = (block.body.proposer, update.sender), update.payload.tensors
            if self._proposed_updates.setdefault(slot, digest) != digest:
                raise Equivocation("an earlier block of this miner has another update")

    def _create_received_event(self, message: AnyMessage) -> MessageReceived:
        return MessageReceived(
            message, {d: self._resources.fetched[d] for d in list_tensor_digests(message)}
        )

    def _record_equivocation(self, message: AnyMessage) -> None:
        first = self.context.inbox.get_message(message.sender, message.payload.KIND)
        if first and message.payload.KIND in SLASHABLE_KINDS and first.payload != message.payload:
            self._resources.evidence.setdefault(message.sender, Slash(first, message))

    def _dispatch_event(self, first: Event, now: float) -> Iterator[Action]:
        """Run the peer on `first`. Its own messages loop back, and are sent only if it accepts
        them.
        """
        events = deque([first])
        while events:
            event = events.popleft()
            effects = self._peer.handle_event(event, 1000 * (now - self._opened_at))
            if isinstance(event, MessageReceived) and self.context.inbox.has_accepted(
                event.message
            ):
                yield from self._store_and_gossip(event)
            for effect in effects:
                match effect:
                    case SendMessage(message, _, tensors):
                        events.append(MessageReceived(message, tensors))
                    case ScheduleTimeout(at_ms):
                        bisect.insort(self._timeouts, self._opened_at + (at_ms + 1) / 1000)
                    case MessageRejected():
                        yield effect
                    case SubmitFinalBlock():
                        pass  # Any member may submit the block: see `Replica.iter_pending_calls`.
                    case TrainModel() if trained := self._resources.storage.load_trained_model():
                        events.append(JobCompleted(effect, trained))
                    case job if job not in self.jobs:
                        self.jobs.add(job)
                        yield job

    def _store_and_gossip(self, received: MessageReceived) -> Iterator[SendFrame]:
        message = cast(AnyMessage, received.message)
        if self.gossip.has_message(compute_tag(message)):
            return
        is_own = message.sender == self.context.me
        self._resources.fetched.update(received.tensors)
        # If the block becomes final, its endorsers may have the only remaining copies.
        # Without the ballots, a restarted node would endorse a block that censors them.
        if is_own or isinstance(message.payload, Block | Update | Ballot):
            self._resources.storage.append_to_wal(message, received.tensors)
        yield from self.gossip.add_message(message, to=self._resources.links if is_own else ())
