"""The ledger state, and the state transition that miners, peers and auditors share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from weakref import WeakValueDictionary

import msgspec

from bladenet.consensus.aggregation import check_update
from bladenet.consensus.allocation import allocate_step, rebase_update
from bladenet.consensus.checks import check_majority, check_message, require_ascending
from bladenet.consensus.claims import calculate_claims, is_epoch_end
from bladenet.consensus.entitlement import (
    assign_allocation_ratios,
    build_allocation_input,
    calculate_update_weight,
)
from bladenet.consensus.genesis import Genesis
from bladenet.consensus.header import Header
from bladenet.consensus.membership import MemberSet, MembershipChange
from bladenet.consensus.messages import (
    Block,
    Body,
    ClientModelDigest,
    FinalBlock,
    Message,
    Update,
    hash_record,
)
from bladenet.consensus.proof_of_work import compute_puzzle, is_valid_nonce
from bladenet.consensus.reputation import WorkerReputation
from bladenet.consensus.role_assignment import RoleAssignment, assign_roles
from bladenet.consensus.strategy import EMPTY_STRATEGY_STATE, AggregationStrategy, WeightedUpdate
from bladenet.consensus.voting import UpdateDecision, UpdateStatus, tally_votes
from bladenet.incentives.parameters import Claim
from bladenet.primitives.protocol_errors import (
    MalformedMessage,
    MissingTensors,
    ReplayedUpdate,
    WrongAggregate,
    WrongClaims,
    WrongGrant,
    WrongParent,
    WrongSeal,
)
from bladenet.primitives.signing import Domain
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest

REPLAY_WINDOW_BLOCKS = 64  # A replay of an older update has no gain, so the vote rejects it.

TensorsByDigest = Mapping[Digest, Tensors]


@dataclass(frozen=True, eq=False)
class LedgerState:
    """The immutable state after `height` blocks.

    `last_assignment` and `decisions` belong to the last block. `member_set` has the participants of
    the next block; `reputations` has past members too. `model` is the digest of the joint model,
    and `client_model_digests` has each client's.
    """

    genesis: Genesis
    domain: Domain
    strategy: AggregationStrategy
    member_set: MemberSet
    height: int
    head: Digest
    model: Digest
    reputations: Mapping[Address, WorkerReputation]
    recent_updates: tuple[frozenset[Digest], ...] = ()
    last_assignment: RoleAssignment | None = None
    decisions: Sequence[UpdateDecision] = ()
    client_model_digests: Mapping[Address, Digest] = field(default_factory=dict)

    @staticmethod
    def from_genesis(
        genesis: Genesis, domain: Domain, strategy: AggregationStrategy
    ) -> LedgerState:
        """Return the state at height 0."""
        reputations = dict.fromkeys(genesis.by_address, WorkerReputation())
        member_set, head = genesis.member_set, genesis.digest
        return LedgerState(
            genesis, domain, strategy, member_set, 0, head, genesis.model, reputations
        )

    def apply_membership_change(self, change: MembershipChange) -> LedgerState:
        """Return the state after `change`.

        The contract decides membership, so a change follows a block and is not part of it.
        """
        if not change:
            return self
        reputations = {member.address: WorkerReputation() for member in change.joined} | {
            **self.reputations
        }
        sorted_reputations = {address: reputations[address] for address in sorted(reputations)}
        return replace(
            self, member_set=self.member_set.apply_change(change), reputations=sorted_reputations
        )

    @cached_property
    def suspended(self) -> frozenset[Address]:
        """The members who may not be workers in the next block."""
        reputations = self.reputations.items()
        return frozenset(
            address
            for address, reputation in reputations
            if reputation.suspended_through > self.height
        )

    def get_model_digest(self, peer: Address) -> Digest:
        """Return the digest of the model that `peer` trains from."""
        return self.client_model_digests.get(peer, self.model)

    def get_assignment(self, attempt: int) -> RoleAssignment:
        """Return the role assignment of `attempt` at the next height."""
        return assign_roles(self.genesis, self.member_set, self.height + 1, attempt, self.suspended)

    def check_not_replayed(self, update: Message[Update]) -> None:
        """Raise `ReplayedUpdate` if a recent block contains the tensors of `update`."""
        for age, digests in enumerate(self.recent_updates):
            if update.payload.tensors in digests:
                raise ReplayedUpdate(
                    f"block {self.height - age} already contains its tensors", update.sender
                )


@dataclass(frozen=True, eq=False)
class ModelState:
    """The tensors that the state transition carries from one block to the next.

    A client that `client_models` lacks, as before the first block, has the joint `model`. No block
    commits to `strategy_state`: a replay from the genesis recomputes it.
    """

    model: Tensors
    client_models: Mapping[Address, Tensors] = field(default_factory=dict)
    strategy_state: Tensors = EMPTY_STRATEGY_STATE

    @staticmethod
    def from_storage(ledger: LedgerState, load: Callable[[Digest], Tensors]) -> ModelState:
        """Read the models that `ledger` names with `load`. The strategy state is empty."""
        digests = ledger.client_model_digests.items()
        client_models = {client: load(digest) for client, digest in digests}
        return ModelState(load(ledger.model), client_models)

    def get_model(self, worker: Address) -> Tensors:
        """Return the model that `worker` trains from."""
        return self.client_models.get(worker, self.model)


# Peers in one process verify a block's tensors once, for as long as one of them holds the result.
_verified_models_cache = WeakValueDictionary[tuple[LedgerState, Digest, Digest], ModelState]()


def build_block(
    ledger: LedgerState,
    attempt: int,
    body: Body,
    models: ModelState,
    tensors_by_digest: TensorsByDigest,
) -> Block:
    """Build the next block from `body`, with its claims, aggregate and client model digests."""
    decisions, _, claims = _evaluate_block(ledger, attempt, body)
    next_models = _calculate_models(
        ledger, ledger.get_assignment(attempt), decisions, models, tensors_by_digest
    )
    client_model_digests = tuple(
        ClientModelDigest(client, model.digest)
        for client, model in next_models.client_models.items()
    )
    body = msgspec.structs.replace(body, client_model_digests=client_model_digests)
    header = Header(
        ledger.height + 1, attempt, ledger.head, hash_record(body), next_models.model.digest, claims
    )
    return Block(header, body)


@lru_cache(maxsize=4)
def apply_block(ledger: LedgerState, proposal: Message[Block]) -> LedgerState:
    """Validate all of `proposal` that needs no tensors, and return the next state."""
    header, body, proposer = proposal.payload.header, proposal.payload.body, proposal.sender
    if (header.height, header.parent) != (ledger.height + 1, ledger.head):
        raise WrongParent(f"block {header.height} does not follow block {ledger.height}", proposer)
    _validate_proposal(ledger, proposal)
    _validate_body(ledger, header, body)
    decisions, reputations, claims = _evaluate_block(ledger, header.attempt, body)
    if header.claims != claims:
        wrong_payee = next(
            (claim.payee for claim in claims if claim not in header.claims), proposer
        )
        raise WrongClaims("the claims do not follow from the ballots", wrong_payee)
    digests = frozenset(update.payload.tensors for update in body.updates)
    return replace(
        ledger,
        height=header.height,
        head=header.compute_digest(),
        model=header.model,
        reputations=reputations,
        recent_updates=(digests, *ledger.recent_updates)[:REPLAY_WINDOW_BLOCKS],
        last_assignment=ledger.get_assignment(header.attempt),
        decisions=decisions,
        client_model_digests={entry.client: entry.model for entry in body.client_model_digests},
    )


def apply_final_block(ledger: LedgerState, final: FinalBlock) -> LedgerState:
    """Apply `final` to `ledger`, and check that a majority endorsed it.

    Only for a federation with fixed membership: in any other, only the contract can count
    endorsements.
    """
    next_ledger = apply_block(ledger, final.proposal)
    check_majority(ledger.member_set, ledger.domain, final.block.header, final.endorsements)
    return next_ledger


def verify_models(
    next_ledger: LedgerState, models: ModelState, tensors_by_digest: TensorsByDigest
) -> ModelState:
    """Check the tensors of the block that led to `next_ledger`, and return its model state.

    `models` is the model state before that block.
    """
    cache_key = (next_ledger, models.model.digest, models.strategy_state.digest)
    is_complete = next_ledger.recent_updates[0] <= tensors_by_digest.keys()
    if is_complete and (verified := _verified_models_cache.get(cache_key)):
        return verified
    for decision in next_ledger.decisions:
        if decision.update and decision.update.tensors not in tensors_by_digest:
            raise MissingTensors(f"update {decision.update.tensors.hex()}", decision.worker)
        if decision.update:
            check_update(tensors_by_digest[decision.update.tensors], models.model, decision.worker)
    assert next_ledger.last_assignment
    next_models = _calculate_models(
        next_ledger, next_ledger.last_assignment, next_ledger.decisions, models, tensors_by_digest
    )
    _check_model_digests(next_ledger, next_models)
    _verified_models_cache[cache_key] = next_models
    return next_models


def _check_model_digests(ledger: LedgerState, models: ModelState) -> None:
    if models.model.digest != ledger.model:
        raise WrongAggregate(
            f"block model 0x{ledger.model.hex()} differs from the aggregate of its updates, "
            f"0x{models.model.digest.hex()}"
        )
    for client, model in models.client_models.items():
        if model.digest != (digest := ledger.client_model_digests[client]):
            raise WrongGrant(
                f"client model 0x{digest.hex()} differs from the allocated 0x{model.digest.hex()}",
                client,
            )


def _validate_proposal(ledger: LedgerState, proposal: Message[Block]) -> None:
    header, body, rules = proposal.payload.header, proposal.payload.body, ledger.genesis.rules
    check_message(ledger.member_set, ledger.domain, ledger.get_assignment(header.attempt), proposal)
    if body.proposer != proposal.sender:
        raise WrongSeal(
            f"block proposer 0x{body.proposer.hex()} differs from the message sender",
            proposal.sender,
        )
    if rules.consensus == "pow":
        challenge = compute_puzzle(header.parent, header.attempt, body)
        if not is_valid_nonce(challenge, body.nonce, rules.difficulty):
            raise WrongSeal(f"the nonce misses difficulty {rules.difficulty}", proposal.sender)


def _validate_body(ledger: LedgerState, header: Header, body: Body) -> None:
    if header.body != hash_record(body):
        raise MalformedMessage(
            f"header body digest 0x{header.body.hex()} does not match the body", body.proposer
        )
    require_ascending([update.sender for update in body.updates], "updates", body.proposer)
    require_ascending([ballot.sender for ballot in body.ballots], "ballots", body.proposer)
    if [entry.client for entry in body.client_model_digests] != [
        client.address for client in ledger.member_set.clients
    ]:
        raise MalformedMessage(
            "the block needs one model digest per client, in address order", body.proposer
        )
    assignment = ledger.get_assignment(header.attempt)
    for update in body.updates:
        check_message(ledger.member_set, ledger.domain, assignment, update)
        ledger.check_not_replayed(update)
    for ballot in body.ballots:
        check_message(ledger.member_set, ledger.domain, assignment, ballot)


def _evaluate_block(
    ledger: LedgerState, attempt: int, body: Body
) -> tuple[list[UpdateDecision], dict[Address, WorkerReputation], tuple[Claim, ...]]:
    """Tally the votes in `body`, and return the decisions, new reputations and claims."""
    genesis, member_set, height = ledger.genesis, ledger.member_set, ledger.height + 1
    reputations = dict(ledger.reputations)
    decisions = tally_votes(
        ledger.get_assignment(attempt),
        body,
        lambda address, votes: ledger.strategy.should_keep_update(
            genesis, reputations[address], votes
        ),
    )
    for decision in decisions:
        reputations[decision.worker] = reputations[decision.worker].apply_decision(
            genesis, member_set, height, decision
        )
    claims = calculate_claims(genesis, member_set, height, body, decisions, reputations)
    if is_epoch_end(genesis, height):
        reputations = {
            address: reputation.close_epoch(genesis.rules)
            for address, reputation in reputations.items()
        }
    return assign_allocation_ratios(genesis, reputations, decisions), reputations, claims


def _calculate_models(
    ledger: LedgerState,
    assignment: RoleAssignment,
    decisions: Sequence[UpdateDecision],
    models: ModelState,
    tensors_by_digest: TensorsByDigest,
) -> ModelState:
    """Aggregate the updates in `decisions`, and allocate each client its part of the step."""
    member_set, rules = ledger.member_set, ledger.genesis.rules
    model, strategy_state = models.model, models.strategy_state
    updates = tuple(
        WeightedUpdate(
            member_set.peers_by_address[decision.worker],
            calculate_update_weight(rules, member_set, decision),
            rebase_update(
                tensors_by_digest[decision.update.tensors], models.get_model(decision.worker), model
            ),
            (*decision.votes.values(),),
        )
        for decision in decisions
        if decision.update and decision.fate is UpdateStatus.AGGREGATED
    )
    if updates:
        model, strategy_state = ledger.strategy.aggregate(
            ledger.genesis, assignment.height, assignment.seats, model, updates, strategy_state
        )
    clients = [client.address for client in member_set.clients]
    decision_by_worker = {decision.worker: decision for decision in decisions}
    inputs = tuple(
        build_allocation_input(
            rules, models.get_model(client), decision_by_worker.get(client), tensors_by_digest
        )
        for client in clients
    )
    client_models = allocate_step(models.model, model, inputs) if clients else ()
    return ModelState(model, dict(zip(clients, client_models, strict=True)), strategy_state)
