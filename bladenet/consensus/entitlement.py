"""Each client's allocation ratio of a round's step, and the weight of its update.

Under the published rule all clients get nearly the same model, since the largest entries hold most
of a step. A client with a lower ratio also falls behind, so that its updates push the joint model
too far. So by default a client keeps its own update in the entries that it is not allocated, and
its weight falls with its ratio.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from bladenet.consensus.allocation import AllocationInput
from bladenet.consensus.claims import calculate_contribution_shares
from bladenet.consensus.genesis import ConsensusRules, Genesis
from bladenet.consensus.membership import MemberSet
from bladenet.consensus.reputation import WorkerReputation
from bladenet.consensus.voting import UpdateDecision, UpdateStatus
from bladenet.incentives import contribution
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest

# The statuses of accepted updates in a block without `skip_aggregation`.
_ACCEPTED_STATUSES = (UpdateStatus.AGGREGATED, UpdateStatus.PRUNED)


def calculate_client_shares(
    genesis: Genesis, reputations: Mapping[Address, WorkerReputation]
) -> dict[Address, int]:
    """Return each client's contribution so far, in ppm of the total of all clients."""
    clients = genesis.parties
    shares = calculate_contribution_shares(genesis.rules, genesis.member_set, clients, reputations)
    return {
        client.address: contribution.to_ppm(share)
        for client, share in zip(clients, shares, strict=True)
    }


def assign_allocation_ratios(
    genesis: Genesis,
    reputations: Mapping[Address, WorkerReputation],
    decisions: Sequence[UpdateDecision],
) -> list[UpdateDecision]:
    """Return `decisions` with their allocation ratios. The largest share gets ratio 1.

    `reputations` already include these decisions.
    """
    shares = calculate_client_shares(genesis, reputations)
    max_share = max(shares.values(), default=0)
    return [
        replace(decision, portion=Fraction(shares[decision.worker], max_share))
        if max_share and _is_eligible(decision, reputations[decision.worker])
        else decision
        for decision in decisions
    ]


def _is_eligible(decision: UpdateDecision, reputation: WorkerReputation) -> bool:
    """Exclude empty and copied updates, which pass the vote and which most measures reward."""
    return (
        decision.fate in _ACCEPTED_STATUSES
        and reputation.has_aggregated_update
        and not decision.copied
    )


def calculate_update_weight(
    rules: ConsensusRules, member_set: MemberSet, decision: UpdateDecision
) -> int:
    """Return the relative aggregation weight of the update in `decision`."""
    if decision.worker not in member_set.client_addresses or rules.published_portions:
        return member_set.capped_sample_counts[decision.worker]
    return max(contribution.to_ppm(decision.portion**2), 1)


def build_allocation_input(
    rules: ConsensusRules,
    model: Tensors,
    decision: UpdateDecision | None,
    tensors_by_digest: Mapping[Digest, Tensors],
) -> AllocationInput:
    """Return the allocation input of the client that holds `model`.

    `decision` is None if the client is suspended.
    """
    if not (decision and decision.update and decision.fate in _ACCEPTED_STATUSES):
        return AllocationInput(model, Fraction(0))
    own_update = None if rules.published_portions else tensors_by_digest[decision.update.tensors]
    return AllocationInput(model, decision.portion, own_update)
