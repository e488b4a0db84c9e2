"""The default strategy: which accepted updates enter the model, and their weights."""

from collections.abc import Sequence
from statistics import median_low

from bladenet.consensus.aggregation import calculate_candidate_weight, combine_updates
from bladenet.consensus.genesis import Genesis
from bladenet.consensus.messages import Vote
from bladenet.consensus.reputation import WorkerReputation
from bladenet.consensus.strategy import AggregationStrategy, WeightedUpdate
from bladenet.primitives.tensors import Tensors

# Validators measure an update at the candidate weight, so its real weight must not be far higher.
MAX_WEIGHT_MULTIPLE = 2
# Divides the step size until the first epoch's last round. Otherwise the first workers' updates
# would capture nearly all the gain that the members' data have in common.
WARMUP_DAMPING = 8


class DefaultStrategy(AggregationStrategy):
    """Prunes updates by their median gain, and averages the rest with capped weights."""

    def should_keep_update(
        self, genesis: Genesis, reputation: WorkerReputation, votes: Sequence[Vote]
    ) -> bool:
        """Return whether an accepted update is aggregated, given its `votes` and `reputation`.

        Late in a run, an honest update and mild poisoning score alike on other peers' data. So a
        slightly negative median gain passes only if the worker's influence has reached
        `proving_gain`.
        """
        rules = genesis.rules
        is_proven = reputation.calculate_influence(rules) >= rules.proving_gain
        min_gain = rules.prune_below if is_proven else rules.proving_gain
        return median_low(vote.gain for vote in votes) >= min_gain

    def aggregate(
        self,
        genesis: Genesis,
        height: int,
        worker_count: int,
        model: Tensors,
        updates: Sequence[WeightedUpdate],
        state: Tensors,
    ) -> tuple[Tensors, Tensors]:
        """Return `model` plus the weighted mean of `updates`, with capped weights and norms.

        `worker_count` is the number of worker slots in the role assignment.
        """
        counts = [update.weight for update in updates]
        total = sum(counts) * (WARMUP_DAMPING if height <= _count_ramp_rounds(genesis) else 1)
        weight_cap = _calculate_weight_cap(genesis, height, worker_count)
        weights = (min(count / total, weight_cap) for count in counts)
        weighted = tuple(zip(weights, (update.tensors for update in updates), strict=True))
        return combine_updates(model, weighted, genesis.rules.max_update_length), state


def _calculate_weight_cap(genesis: Genesis, height: int, worker_count: int) -> float:
    """Return the maximum weight of one update, which falls linearly over the last rounds.

    Colluders who are assigned most of a round's worker slots can do harm that no single update
    reveals. The next round repairs it, but none follows the last. With many workers such an
    assignment is improbable, and weights are too small for this cap to bind.
    """
    ramp_fraction = (genesis.terms.rounds - height + 1) / (_count_ramp_rounds(genesis) + 1)
    return MAX_WEIGHT_MULTIPLE * min(
        1 / worker_count, ramp_fraction * calculate_candidate_weight(worker_count)
    )


def _count_ramp_rounds(genesis: Genesis) -> int:
    """Return the length of the warm-up at the start of a run, and of the ramp at its end."""
    return min(genesis.epoch.rounds - 1, genesis.terms.rounds // 4)
