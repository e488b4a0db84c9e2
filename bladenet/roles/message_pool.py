"""The validated messages that one peer holds for one attempt."""

from collections.abc import Mapping
from typing import Any, cast

from bladenet.consensus.aggregation import check_update
from bladenet.consensus.checks import check_message
from bladenet.consensus.ledger import (
    ModelState,
    TensorsByDigest,
    apply_block,
    verify_models,
)
from bladenet.consensus.messages import (
    Ballot,
    Block,
    Body,
    Commitment,
    CommitmentList,
    Endorsement,
    FinalBlock,
    Message,
    Payload,
    Update,
    Verdict,
)
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.primitives.protocol_errors import (
    Equivocation,
    MisshapenUpdate,
    MissingTensors,
    NonFiniteUpdate,
    ReplayedUpdate,
    TooManyProposals,
)
from bladenet.primitives.signing import StatementKind
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest, Signature
from bladenet.roles.peer_state import PeerState

VERDICT_BY_ERROR = {
    NonFiniteUpdate: Verdict.NON_FINITE,
    MisshapenUpdate: Verdict.MISSHAPEN,
    ReplayedUpdate: Verdict.REPLAYED,
}


class MessagePool:
    """Validated messages, with one slot per sender and kind so that memory is bounded.

    `electorate` has the members whose endorsements the contract would count now.
    """

    def __init__(self, state: PeerState, assignment: RoleAssignment) -> None:
        self._ledger, self._models = state.ledger, state.model_state
        self._verified_models: list[ModelState] = []  # Keeps the `verify_models` cache alive.
        self._assignment = assignment
        self.electorate = state.ledger.member_set
        self.commitments: dict[Address, Message[Commitment]] = {}
        self.committed_ms: dict[Address, float] = {}
        self.commitment_lists: dict[Address, Message[CommitmentList]] = {}
        self.reveals: dict[Address, Message[Update]] = {}
        self.invalid_updates: dict[Address, Verdict] = {}
        self.ballots: dict[Address, Message[Ballot]] = {}
        self.proposals: dict[Digest, Message[Block]] = {}
        self.endorsements: dict[Digest, dict[Address, Signature]] = {}
        self.tensors_by_digest: dict[Digest, Tensors] = {}

    def add_message(self, message: Message[Any], tensors: TensorsByDigest, now_ms: float) -> bool:
        """Validate and store `message`, and return whether it is new.

        Raise the `ProtocolError` for the rule that it violates.
        """
        check_message(self.electorate, self._ledger.domain, self._assignment, message)
        match message.payload:
            case Commitment():
                self.committed_ms.setdefault(message.sender, now_ms)
                return _fill_slot(self.commitments, message)
            case CommitmentList():
                return _fill_slot(self.commitment_lists, message)
            case Update():
                return self._add_update(message, tensors)
            case Ballot():
                return _fill_slot(self.ballots, message)
            case Block():
                return self._add_proposal(message, tensors)
        signatures = self.endorsements.get(cast(Endorsement, message.payload).header)
        if signatures is None or message.sender in signatures:
            return False
        signatures[message.sender] = message.signature
        return True

    def try_merge(self, other: MessagePool) -> bool:
        """Add all commitment lists, updates and ballots of `other`, and return True.

        If any of their slots is already filled, add nothing and return False.
        """
        slots: list[tuple[dict[Any, Any], dict[Any, Any]]] = [
            (self.commitment_lists, other.commitment_lists),
            (self.reveals, other.reveals),
            (self.ballots, other.ballots),
        ]
        if not all(target.keys().isdisjoint(source.keys()) for target, source in slots):
            return False
        for target, source in (*slots, (self.tensors_by_digest, other.tensors_by_digest)):
            target.update(source)
        return True

    def get_message(self, sender: Address, kind: StatementKind) -> Message[Payload] | None:
        """Return the message of `kind` from `sender`, for the kinds sent once per attempt."""
        slots: dict[StatementKind, Mapping[Address, Message[Payload]]] = {
            StatementKind.COMMITMENT: self.commitments,
            StatementKind.ROSTER: self.commitment_lists,
            StatementKind.UPDATE: self.reveals,
            StatementKind.BALLOT: self.ballots,
        }
        return slots.get(kind, {}).get(sender)

    def has_accepted(self, message: Message[Payload]) -> bool:
        """Return whether `message` was accepted into the pool."""
        match message.payload:
            case Block(header):
                return self.proposals.get(header.compute_digest()) == message
            case Endorsement(header):
                return self.endorsements.get(header, {}).get(message.sender) == message.signature
            case Update() if message.sender in self.invalid_updates:
                return False
        return self.get_message(message.sender, message.payload.KIND) == message

    def find_final_block(self) -> FinalBlock | None:
        """Return a proposal that a majority of `electorate` has endorsed, if there is one."""
        for header, signatures in self.endorsements.items():
            if self.electorate.is_majority(len(signatures)):
                voters = sorted(signatures.keys() & self.electorate.by_address.keys())
                if self.electorate.is_majority(len(voters)):
                    return FinalBlock(self.proposals[header], tuple(signatures[v] for v in voters))
        return None

    def count_block_messages(self) -> int:
        """Return the number of valid updates and ballots, which a block must include."""
        return len(self.reveals) - len(self.invalid_updates) + len(self.ballots)

    def build_body(self, proposer: Address, skip_aggregation: bool) -> Body:
        """Return a block body by `proposer` with all valid updates and all ballots."""
        updates = (self.reveals[w] for w in sorted(self.reveals) if w not in self.invalid_updates)
        ballots = (self.ballots[validator] for validator in sorted(self.ballots))
        return Body(tuple(updates), tuple(ballots), skip_aggregation, proposer)

    def get_update(self, worker: Address) -> Tensors:
        """Return the tensors of the update that `worker` revealed."""
        return self.tensors_by_digest[self.reveals[worker].payload.tensors]

    def get_tensors(self, *updates: Message[Update]) -> TensorsByDigest:
        """Return the tensors of `updates`, by digest."""
        return {
            update.payload.tensors: self.tensors_by_digest[update.payload.tensors]
            for update in updates
        }

    def _add_update(self, message: Message[Update], tensors: TensorsByDigest) -> bool:
        update = tensors.get(message.payload.tensors)
        # A relay can substitute the tensors, so this error does not fill the worker's slot.
        if update is None or update.digest != message.payload.tensors:
            raise MissingTensors("the update came without the tensors it names", message.sender)
        # An invalid update is replaceable. Otherwise a worker could send one to the miners and a
        # valid one to the endorsers, who would then require an update that no block can include.
        if message.sender in self.invalid_updates and self.reveals[message.sender] != message:
            del self.invalid_updates[message.sender], self.reveals[message.sender]
        if not _fill_slot(self.reveals, message):
            return False
        try:
            self._ledger.check_not_replayed(message)
            check_update(update, self._models.model, message.sender)
        except (NonFiniteUpdate, MisshapenUpdate, ReplayedUpdate) as error:
            self.invalid_updates[message.sender] = VERDICT_BY_ERROR[type(error)]
            raise
        self.tensors_by_digest[update.digest] = update
        return True

    def _add_proposal(self, message: Message[Block], tensors: TensorsByDigest) -> bool:
        next_ledger = apply_block(self._ledger, message)
        if next_ledger.head in self.proposals:
            return False
        proposal_count = sum(
            proposal.sender == message.sender for proposal in self.proposals.values()
        )
        if proposal_count >= self._assignment.most_proposals:
            raise TooManyProposals(f"{proposal_count} came before this one", message.sender)
        tensors_by_digest = dict(self.tensors_by_digest)
        if missing := next_ledger.recent_updates[0].difference(tensors_by_digest):
            tensors_by_digest |= {t.digest: t for t in tensors.values() if t.digest in missing}
        models = verify_models(next_ledger, self._models, tensors_by_digest)
        self._verified_models.append(models)
        tensors_by_digest[next_ledger.model] = models.model
        self.tensors_by_digest = tensors_by_digest
        self.proposals[next_ledger.head] = message
        self.endorsements[next_ledger.head] = {}
        return True


def _fill_slot[P: Payload](slots: dict[Address, Message[P]], message: Message[P]) -> bool:
    existing = slots.get(message.sender)
    if existing is None:
        slots[message.sender] = message
    elif existing.payload != message.payload:
        raise Equivocation(f"a second {message.payload.KIND.name.lower()}", message.sender)
    return existing is None
