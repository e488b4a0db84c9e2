"""FLTrust (Cao et al., 2021): updates weighted by their cosine with a trusted update."""

from collections.abc import Mapping, Sequence
from statistics import median_low

import numpy as np
from msgspec.structs import replace

from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.messages import Verdict, Vote
from bladenet.consensus.similarity import calculate_cosine
from bladenet.consensus.strategy import WeightedUpdate
from bladenet.incentives.parameters import PPM
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.roles import validator, worker
from bladenet.roles.attempt_context import AttemptContext, RoleSteps
from bladenet.strategies.base import FunctionStrategy, Scheme, build_baseline
from bladenet.strategies.fedavg import calculate_weighted_mean
from bladenet.strategies.vectors import Matrix, Vector, stack_updates, unflatten_parameters


def build_scheme(attacker_fraction: float) -> Scheme:
    """Return the FLTrust baseline. `attacker_fraction` is unused."""
    return build_baseline(FlTrustStrategy(calculate_weighted_mean), _vote_by_root_cosine)


class FlTrustStrategy(FunctionStrategy):
    """FLTrust, with the validators as the server and their whole data as its root data set."""

    def _build_inputs(self, updates: Sequence[WeightedUpdate]) -> tuple[Matrix, Vector]:
        scales = [median_low(vote.scale_ppm for vote in update.votes) / PPM for update in updates]
        trust = [median_low(vote.gain for vote in update.votes) for update in updates]
        tensors = (update.tensors for update in updates)
        scaled = (
            unflatten_parameters(scale * u.to_vector(), u)
            for scale, u in zip(scales, tensors, strict=True)
        )
        return stack_updates(scaled), np.array(trust, dtype=float)


def _vote_by_root_cosine(
    context: AttemptContext, updates: Mapping[Address, Tensors]
) -> RoleSteps[list[Vote]]:
    """Report as the gain FLTrust's trust score: the positive cosine with a local update."""
    root = calculate_update((yield from worker.train_model(context)).model, context.model)
    votes = []
    for worker_address, update in updates.items():
        trust = float(np.nan_to_num(calculate_cosine(root, update)).clip(0))
        scale = float(np.nan_to_num(root.norm / (update.norm or np.inf)))
        vote = validator.create_vote(context, worker_address, Verdict.YES, gain=round(trust * PPM))
        votes.append(replace(vote, scale_ppm=min(round(scale * PPM), 2**32 - 1)))
    return votes
