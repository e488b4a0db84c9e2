"""Replays a stored ledger with the peers' rules: signatures, roles, seals, tallies and tensors."""

from dataclasses import dataclass, field

from bladenet.audit.findings import Finding
from bladenet.consensus.ledger import (
    LedgerState,
    ModelState,
    apply_block,
    apply_final_block,
    verify_models,
)
from bladenet.consensus.membership import MembershipChange
from bladenet.consensus.messages import FinalBlock
from bladenet.consensus.voting import UpdateDecision
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.types import Address
from bladenet.storage.database import DamagedLedger
from bladenet.storage.replay import LedgerReader


@dataclass
class LedgerAudit:
    """A replay's result. `state`, `blocks` and `decisions` end at the last valid block."""

    state: LedgerState
    blocks: list[FinalBlock] = field(default_factory=list)
    decisions: list[UpdateDecision] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    membership_changes: dict[int, MembershipChange] = field(default_factory=dict)
    pruned_height: int = 0  # The last height whose updates were deleted.
    reaggregated_count: int = 0  # Blocks whose model was computed again.
    is_valid: bool = True  # Whether every stored block was valid.


def audit_ledger(
    store: LedgerReader, genesis_state: LedgerState, *, endorsed: bool, owner: Address | None = None
) -> LedgerAudit:
    """Replay the blocks in `store` from `genesis_state`, and verify their tensors.

    After an error in the tensors it continues without models; after one in a block it stops. A
    node's blocks are not `endorsed`: their endorsements are on the chain, and audited there. If the
    node's `owner` is a client, it has no tensors except its own models.
    """
    audit, models = LedgerAudit(genesis_state), None
    client = owner if owner in genesis_state.member_set.client_addresses else None
    try:
        models = None if client else _load_starting_models(audit, store)
        for final in store.iter_blocks():
            height = audit.state.height + 1
            membership_change = (
                MembershipChange() if endorsed else store.read_membership_change(height)
            )
            state = (
                apply_final_block(audit.state, final)
                if endorsed
                else apply_block(audit.state, final.proposal)
            )
            audit.state = state.apply_membership_change(membership_change)
            audit.membership_changes[height] = membership_change
            audit.blocks.append(final)
            audit.decisions += state.decisions
            if client:
                _check_client_model(audit, store, client)
            elif height <= audit.pruned_height:
                models = _load_starting_models(audit, store)
            else:
                models = _verify_next_models(audit, state, store, final, models)
    except (ProtocolError, DamagedLedger) as error:
        audit.findings.append(_to_finding(audit.state.height + 1, error))
        audit.is_valid = False
    return audit


def _load_starting_models(audit: LedgerAudit, store: LedgerReader) -> ModelState | None:
    """Load the initial models, or those that a node retained when it pruned earlier updates."""
    audit.pruned_height = store.read_pruned_height()
    try:
        if audit.state.height == audit.pruned_height:
            return ModelState.from_storage(audit.state, store.load_tensors)
    except ProtocolError as error:
        if store.read_pruned_height() > audit.pruned_height:
            return _load_starting_models(audit, store)
        audit.findings.append(_to_finding(audit.pruned_height, error))
    return None


def _check_client_model(audit: LedgerAudit, store: LedgerReader, client: Address) -> None:
    try:
        store.load_tensors(audit.state.get_model_digest(client))
    except ProtocolError as error:
        if audit.state.height >= store.read_pruned_height():
            audit.findings.append(_to_finding(audit.state.height, error))


def _verify_next_models(
    audit: LedgerAudit,
    state: LedgerState,
    store: LedgerReader,
    final: FinalBlock,
    models: ModelState | None,
) -> ModelState | None:
    try:
        tensors_by_digest = store.load_block_tensors(final)
        if models is None:
            return None
        models = verify_models(state, models, tensors_by_digest)
    except ProtocolError as error:
        if store.read_pruned_height() >= state.height:  # A running node has just deleted them.
            return _load_starting_models(audit, store)
        audit.findings.append(_to_finding(state.height, error))
        return None
    audit.reaggregated_count += 1
    return models


def _to_finding(height: int, error: ProtocolError | DamagedLedger) -> Finding:
    if isinstance(error, ProtocolError):
        return Finding(height, error.peer, type(error).__name__, error.detail)
    return Finding(height, None, type(error).__name__, str(error))
