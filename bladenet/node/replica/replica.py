"""A node as a state machine. Times are seconds on its own clock, which has an arbitrary zero."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from bladenet.chain.contract_state import ContractState
from bladenet.chain.events import OPENING_EVENTS, Closed, ContractEvent
from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.messages import AnyMessage
from bladenet.consensus.voting import Score
from bladenet.incentives.parameters import MIN_MEMBERS
from bladenet.node.replica import frames
from bladenet.node.replica.access_policy import AccessPolicy
from bladenet.node.replica.actions import (
    Action,
    Advance,
    Close,
    PendingContractCall,
    RefreshBestScore,
    ReplicaJob,
    SendFrame,
    Stake,
    Submit,
)
from bladenet.node.replica.attempt import AttemptRunner, ReplicaResources
from bladenet.node.replica.block_sync import BlockSync
from bladenet.node.replica.downloads import DownloadManager
from bladenet.node.replica.journal_check import JournalCheck
from bladenet.node.replica.key_guard import KeyGuard
from bladenet.node.replica.replica_storage import ReplicaStorage
from bladenet.primitives.protocol_errors import (
    MalformedMessage,
    NotAMember,
    ProtocolError,
    ReplayedMessage,
)
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.types import Address
from bladenet.roles.attempt_context import WorkerPolicy
from bladenet.roles.effects import MessageRejected
from bladenet.roles.peer import Peer, RoleHandlers
from bladenet.roles.peer_state import PeerState

TICKS_PER_ROUND = 40
TICK_RANGE_SECONDS = (0.25, 5.0)
SUMMARIES_PER_TICK = 8
# The fraction of a round that a member waits for higher-ranked members to make a contract call.
FALLBACK_DELAY_FRACTION = 0.1
TENSOR_SLACK_BYTES = 4096  # Another version of safetensors may pad its header differently.
MAX_RELAYED_PROOFS = 4  # For each member, so that several copies of it can probe at once.


class Replica:
    """A node's decisions, without I/O. Each input returns the actions that it causes.

    The driver calls `handle_tick` by `next_tick_at`, and makes the calls from `iter_pending_calls`.
    `challenge` is as in `KeyGuard`. Any input may raise `KeyInUseError`, which ends the node.
    """

    def __init__(
        self,
        key: SigningKey,
        state: PeerState,
        storage: ReplicaStorage,
        policy: WorkerPolicy,
        handlers: RoleHandlers,
        contact: bytes,
        challenge: bytes,
    ) -> None:
        self.address, self.terms = key.address, state.ledger.genesis.terms
        self.contract_state = ContractState.from_genesis(state.ledger.genesis)
        self.links: dict[Address, None] = {}
        self.attempt: AttemptRunner | None = None
        self.opens_at = math.inf  # Of the contract's current attempt.
        min_tick, max_tick = TICK_RANGE_SECONDS
        self.tick_seconds = min(max(self.terms.round_seconds / TICKS_PER_ROUND, min_tick), max_tick)
        update_bytes = len(calculate_update(state.model, state.model).to_bytes())
        update_bytes += TENSOR_SLACK_BYTES
        downloads = DownloadManager(update_bytes, timeout_seconds=2 * self.tick_seconds)
        access_policy = AccessPolicy(state.ledger.member_set.client_addresses, storage)
        self._resources = ReplicaResources(
            storage, access_policy, downloads, {}, self.links, {}, self.tick_seconds
        )
        self.block_sync = BlockSync(state, self.contract_state, self._resources)
        self._create_peer: Callable[[Score | None], Peer] = lambda best: Peer(
            key, self.state, policy, handlers, best
        )
        self.key_guard = KeyGuard(key, storage.signer_id, contact, challenge, self.tick_seconds)
        self._is_client = self.address in state.ledger.member_set.client_addresses
        self._relayed_proofs: defaultdict[Address, deque[bytes]] = defaultdict(
            lambda: deque(maxlen=MAX_RELAYED_PROOFS)
        )
        self._journal_check: JournalCheck | None = None
        self._refresh_job: RefreshBestScore | None = None
        self._endorsed_at = self._finished_at = math.inf
        self._tick_at = -math.inf
        self._tick_count = 0

    @property
    def state(self) -> PeerState:
        """The state after the last applied block."""
        return self.block_sync.state

    @property
    def deadline(self) -> float:
        """The time at which the contract's current attempt can be ended."""
        return self.opens_at + self.terms.calculate_attempt_seconds(self.contract_state.attempt)

    @property
    def may_link(self) -> bool:
        """Whether the driver may open links. Until then it only sends probes."""
        return self._is_client or self.key_guard.is_active

    @property
    def may_sign(self) -> bool:
        """Whether this process may sign in the contract's current attempt."""
        return self._is_client or self.key_guard.owns_attempt

    @property
    def is_refreshing(self) -> bool:
        """Whether the attempt waits for the result of `RefreshBestScore`."""
        return self._refresh_job is not None and self.attempt is None

    @property
    def next_tick_at(self) -> float:
        """The time by which `handle_tick` must be called."""
        return min(self._tick_at, self.attempt.next_timeout_at) if self.attempt else self._tick_at

    def handle_chain_events(
        self, events: Sequence[ContractEvent], age_seconds: float, now: float
    ) -> list[Action]:
        """Apply confirmed `events`.

        `age_seconds` is the age of the last of any `OPENING_EVENTS`, by the chain's clock.
        """
        contract_state, actions = self.contract_state, list[Action]()
        electorate, is_first_read = contract_state.electorate, not contract_state.is_deployed
        for event in events:
            contract_state.apply_events([event])
            if isinstance(event, (*OPENING_EVENTS, Closed)):
                pause = 0 if contract_state.attempt else self.terms.min_interval_seconds
                self.opens_at, self._endorsed_at = now - age_seconds + pause, math.inf
                self._end_attempt()
        self.block_sync.check_stored_head()
        self.key_guard.read_events(events, now)
        if is_first_read and self.key_guard.owns_attempt and not contract_state.pending_founders:
            domain = self.state.ledger.domain
            self._journal_check = JournalCheck(self.address, domain, self._slot, self.tick_seconds)
        if contract_state.is_finished:
            self._finished_at = min(self._finished_at, now)
        if self.attempt and contract_state.electorate is not electorate:
            actions += self.attempt.handle_member_set_change(contract_state.electorate, now)
        return self._append_follow_up_actions(actions, now)

    def handle_connect(self, peer: Address, now: float) -> list[Action]:
        """Register a new link with `peer`, and send it a gossip summary and any journal check."""
        self.links[peer] = None
        self._resources.downloads.handle_reconnect(peer)
        summaries = [self.attempt.gossip.build_summary(peer)] if self.attempt else []
        requests = self._request_statements([peer], now)
        return self._append_follow_up_actions([*summaries, *requests], now)

    def handle_disconnect(self, peer: Address) -> None:
        """Remove the link with `peer`."""
        self.links.pop(peer, None)

    def handle_frame(self, peer: Address, raw: bytes, now: float) -> list[Action]:
        """Handle the frame `raw`. The transport has authenticated `peer`, which any error names."""
        actions: list[Action] = []
        try:
            actions.extend(self._dispatch_frame(peer, raw, now))
        except ProtocolError as error:
            error.peer = peer
            actions.append(MessageRejected(error))
        return self._append_follow_up_actions(actions, now)

    def answer_probe(self, member: Address, challenge: bytes) -> tuple[bytes, list[Action]]:
        """Return the reply to a probe with the key of `member`, and the actions that relay it.

        The reply has the proofs that have arrived so far, so the prober sends `challenge` again.
        """
        if member == self.address:
            return self.key_guard.prove_key_use(challenge) or b"", []
        relay = SendFrame(member, frames.encode_frame(frames.KeyChallenge(challenge)))
        return b"".join(self._relayed_proofs[member]), [relay] if member in self.links else []

    def check_probe_reply(self, reply: bytes, now: float) -> list[Action]:
        """Raise `KeyInUseError` if `reply` proves that another process is using this key."""
        offsets = range(0, MAX_RELAYED_PROOFS * frames.PROOF_BYTES, frames.PROOF_BYTES)
        proofs = (reply[start : start + frames.PROOF_BYTES] for start in offsets)
        self.key_guard.check_proofs(proofs, now)
        return self._append_follow_up_actions((), now)

    def needs_job(self, job: ReplicaJob) -> bool:
        """Return whether `job` is still needed. A job of an attempt that has ended is not."""
        attempt = self.attempt
        return job is self._refresh_job or (attempt is not None and job in attempt.jobs)

    def handle_job_result(self, job: ReplicaJob, result: object, now: float) -> list[Action]:
        """Handle the `result` of `job`. That of `RefreshBestScore` opens the attempt."""
        actions: Iterable[Action] = ()
        if job is self._refresh_job:
            peer = self._create_peer(cast(Score | None, result))
            self.attempt = AttemptRunner(
                peer, self.contract_state.attempt, self.opens_at, self._resources
            )
            actions = self.attempt.open(self.contract_state.electorate, now)
        elif self.attempt and not isinstance(job, RefreshBestScore):
            actions = self.attempt.handle_job_result(job, result, now)
        return self._append_follow_up_actions(actions, now)

    def handle_tick(self, now: float) -> list[Action]:
        """Fire elapsed timeouts, and send due probes, journal checks and gossip summaries."""
        actions = list(self.attempt.handle_timeouts(now)) if self.attempt else []
        if now >= self._tick_at:
            self._tick_at, self._tick_count = now + self.tick_seconds, self._tick_count + 1
            if self.address in self.contract_state.admitted:
                actions += self.key_guard.create_probes(self.contract_state.contacts, now)
            actions += self._request_statements(self.links, now)
            if self.attempt and (links := list(self.links)):
                start = self._tick_count * SUMMARIES_PER_TICK % len(links)
                chosen = (links[start:] + links[:start])[:SUMMARIES_PER_TICK]
                actions += map(self.attempt.gossip.build_summary, chosen)
        return self._append_follow_up_actions(actions, now)

    def iter_pending_calls(self, now: float) -> Iterator[PendingContractCall]:
        """Yield the contract calls that are due at `now`, the most urgent first.

        The member that calls first rotates, so that all share the gas.
        """
        contract_state, call_delay = self.contract_state, self._calculate_call_delay_seconds()
        if self.address not in contract_state.admitted:
            return
        if announcement := self.key_guard.get_due_announcement(now):
            yield announcement
        if contract_state.closed or not self.key_guard.is_active:
            return
        if self.address not in contract_state.staked:
            # Not before it can endorse: from then on, it raises the number that a majority needs.
            if not (announcement or self.block_sync.is_behind or contract_state.is_finished):
                yield Stake(self.terms.min_stake)
            return
        if self.attempt and (final := self.attempt.context.inbox.find_final_block()):
            self._endorsed_at = min(self._endorsed_at, now)
            if (
                final.proposal.sender == self.address
                or now >= self._endorsed_at + self._fallback_delay_seconds + call_delay
            ):
                yield Submit(final)
        for offender, slash in self._resources.evidence.items():
            # With fewer members, the rounds would pause.
            can_remove = (
                len(contract_state.electorate.members) > MIN_MEMBERS
                or offender in contract_state.departed
            )
            if offender in contract_state.staked and offender != self.address and can_remove:
                yield slash
        if now >= self._finished_at + call_delay:
            yield Close()
        elif contract_state.accepts_blocks and now >= self.deadline + call_delay:
            yield Advance(contract_state.height + 1, contract_state.attempt)

    @property
    def _slot(self) -> tuple[int, int]:
        """The height and number of the contract's current attempt."""
        return self.contract_state.height + 1, self.contract_state.attempt

    @property
    def _fallback_delay_seconds(self) -> float:
        return FALLBACK_DELAY_FRACTION * self.terms.round_seconds

    def _calculate_call_delay_seconds(self) -> float:
        members = list(self.contract_state.electorate.by_address)
        member_index = members.index(self.address) if self.address in members else 0
        offset = self.contract_state.height + self.contract_state.attempt
        rank = (member_index - offset) % max(len(members), 1)
        return self._fallback_delay_seconds * math.log2(1 + rank)

    def _dispatch_frame(self, peer: Address, raw: bytes, now: float) -> Iterator[Action]:
        if not self.contract_state.is_participant(peer):
            raise NotAMember(f"link peer 0x{peer.hex()} is not admitted")
        frame, attempt = frames.decode_frame(raw), self.attempt
        match frame:
            case frames.GossipSummary() if attempt:
                yield from attempt.gossip.handle_summary(peer, frame, now)
            case frames.GossipMessage(message):
                self._check_size(raw)
                yield from self._handle_message(peer, message, now)
            case frames.BlockRequest(height, head):
                if proposal := self.block_sync.find_block(height, head):
                    yield SendFrame(peer, frames.encode_frame(frames.BlockResponse(proposal)))
            case frames.BlockResponse(proposal):
                self._check_size(raw)
                self.block_sync.handle_proposal(proposal)
            case frames.ChunkRequest(digest, offset):
                response = frames.ChunkResponse(digest, offset, *self._read_chunk(peer, frame))
                yield SendFrame(peer, frames.encode_frame(response))
            case frames.ChunkResponse():
                if tensors := self._resources.downloads.handle_chunk(peer, frame):
                    self._resources.fetched[tensors.digest] = tensors
                    yield from attempt.handle_fetched_tensors(now) if attempt else ()
            case _ if isinstance(frame, frames.KeyFrame):
                self._check_size(raw)
                yield from self._handle_key_frame(peer, frame)

    def _handle_key_frame(self, peer: Address, frame: frames.KeyFrame) -> Iterator[Action]:
        storage, check = self._resources.storage, self._journal_check
        match frame:
            case frames.KeyChallenge(challenge):
                if proof := self.key_guard.prove_key_use(challenge):
                    yield SendFrame(peer, frames.encode_frame(frames.KeyProof(proof)))
            case frames.KeyProof(proof):
                self._relayed_proofs[peer].append(proof)
            case frames.StatementsRequest(height, attempt):
                messages = self._find_statements(peer, height, attempt)
                yield SendFrame(peer, frames.encode_frame(frames.StatementsResponse(messages)))
            case frames.StatementsResponse() if check and check.slot == self._slot:
                if check.find_missing_statement(peer, frame, storage.read_wal()):
                    height, attempt = self._slot
                    storage.enter_attempt(height, attempt + 1)  # Skips the current attempt.
                    self._end_attempt()

    def _find_statements(
        self, sender: Address, height: int, attempt: int
    ) -> tuple[AnyMessage, ...]:
        candidates: list[Any] = list(self._resources.storage.read_wal())
        if self.attempt:
            candidates += (
                self.attempt.context.inbox.get_message(sender, kind)
                for kind in frames.SINGLE_USE_KINDS
            )
        by_kind = {
            message.payload.KIND: message
            for message in filter(None, candidates)
            if (message.sender, message.height, message.attempt) == (sender, height, attempt)
        }
        return tuple(by_kind[kind] for kind in frames.SINGLE_USE_KINDS if kind in by_kind)

    def _request_statements(self, links: Iterable[Address], now: float) -> Iterator[SendFrame]:
        if (check := self._journal_check) and check.slot == self._slot:
            members = (peer for peer in links if peer in self.contract_state.admitted)
            yield from check.create_requests(members, now)

    def _check_size(self, raw: bytes) -> None:
        limit = frames.calculate_max_message_bytes(len(self.state.ledger.reputations))
        if len(raw) > limit:
            raise MalformedMessage(f"{len(raw)} bytes, where this federation's limit is {limit}")

    def _handle_message(self, peer: Address, message: AnyMessage, now: float) -> Iterator[Action]:
        if self.attempt and (message.height, message.attempt) == self._slot:
            yield from self.attempt.handle_message(peer, message, now)
        # Nodes read the chain at different moments, so an honest one may be a block behind.
        elif message.height < self.contract_state.height:
            raise ReplayedMessage(f"the message was signed for height {message.height}")

    def _read_chunk(self, peer: Address, request: frames.ChunkRequest) -> tuple[int, bytes]:
        """Report forbidden tensors as missing, since an honest client may be one block ahead."""
        access_policy, storage = self._resources.access_policy, self._resources.storage
        if not access_policy.may_fetch(peer, request.tensors, self.state.ledger.height):
            return 0, b""
        return storage.read_chunk(request.tensors, request.offset, frames.CHUNK_BYTES)

    def _end_attempt(self) -> None:
        if self.attempt:
            self._resources.downloads.cancel_all_except(())
            if not self.block_sync.is_behind:
                self._resources.fetched.clear()
        self.attempt = self._refresh_job = None

    def _append_follow_up_actions(self, caused: Iterable[Action], now: float) -> list[Action]:
        actions = list(caused)
        if self.block_sync.is_behind:
            actions += self.block_sync.sync_blocks(now)
        if self._resources.downloads.has_pending:
            actions += self._resources.downloads.generate_requests(now)
        if self._refresh_job is None and self._may_open(now):
            self._refresh_job = RefreshBestScore(self.state.model)
            actions.append(self._refresh_job)
        return actions

    def _may_open(self, now: float) -> bool:
        contract_state, check = self.contract_state, self._journal_check
        electorate = contract_state.electorate
        if check and check.slot == self._slot and not check.is_complete(electorate, now):
            return False
        return (
            self.state.ledger.height == contract_state.height
            and contract_state.is_participant(self.address)
            and contract_state.accepts_blocks
            and self.may_sign
            # An attempt that is over could only yield an empty block, and use up a round.
            and self.opens_at <= now < self.deadline
            and self._resources.storage.enter_attempt(*self._slot)
        )
