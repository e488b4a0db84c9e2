"""Local training: a few Adam steps from the global model, for several workers in one pass.

On one small model, half of a step's time is torch's call overhead. Batched workers get results that
are bit-identical to those of separate calls.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bladenet.models.sensor.batches import Batch, BatchSampler
from bladenet.models.sensor.network import BladeNetwork
from bladenet.models.task import Weights
from bladenet.models.training import FusedAdam, run_training_loop

# The fraction of the run that covers the weight ramp-up and the first round at full weight.
STATISTICS_FREEZE_PROGRESS = 0.25
MAX_TIME_STEPS_PER_PASS = 5 * 1024  # More would not fit in the CPU cache.


class _BatchingKey(NamedTuple):
    """The parameters that workers must share to be trained in one pass."""

    steps: int
    batch_size: int
    learning_rate: float
    updates_statistics: bool
    updates_centres: bool


def train_models(
    network: BladeNetwork, initial_models: Sequence[Weights], samplers: Sequence[BatchSampler]
) -> list[Weights]:
    """Train each of `initial_models` on its sampler. `network` supplies only the architecture."""
    indices_by_key = defaultdict(list)
    for index, sampler in enumerate(samplers):
        indices_by_key[_get_batching_key(sampler)].append(index)
    results: dict[int, Weights] = {}
    for key, indices in indices_by_key.items():
        capacity = MAX_TIME_STEPS_PER_PASS // (key.batch_size * samplers[0].settings.window)
        stack_size = max(capacity, 1) if network.is_stackable else 1
        for first in range(0, len(indices), stack_size):
            stack_indices = indices[first : first + stack_size]
            stack = network.stack_models([initial_models[index] for index in stack_indices])
            _train_stack(stack, [samplers[index] for index in stack_indices], key)
            results.update(zip(stack_indices, network.unstack_models(stack), strict=True))
    return [results[index] for index in range(len(samplers))]


def _get_batching_key(sampler: BatchSampler) -> _BatchingKey:
    settings, config = sampler.settings, sampler.config
    return _BatchingKey(
        sampler.step_count,
        sampler.batch_size,
        settings.learning_rate * config.rate_share,
        # Batch norm statistics are frozen after the first rounds. Each worker would otherwise
        # replace them with those of its own data, which do not match other peers' data.
        updates_statistics=sampler.has_all_classes and config.progress < STATISTICS_FREEZE_PROGRESS,
        updates_centres=sampler.has_all_classes and settings.head == "cluster",
    )


def _train_stack(stack: BladeNetwork, samplers: Sequence[BatchSampler], key: _BatchingKey) -> None:
    stack.train(key.updates_statistics)
    device, penalties = stack.device, [sampler.input_penalty for sampler in samplers]

    def calculate_loss(batches: Sequence[Batch]) -> Tensor:
        windows, labels, targets = (
            torch.stack(tensors).to(device) for tensors in zip(*batches, strict=True)
        )
        logits: Tensor = stack(windows, labels if key.updates_centres else None)
        loss = (logits.log_softmax(2) * targets).sum() / -key.batch_size
        if any(penalties):
            loss = loss + (loss.new_tensor(penalties) * stack.calculate_input_norms().sum(-1)).sum()
        return loss

    optimiser = FusedAdam(stack.parameters(), key.learning_rate, len(samplers))
    stacked_batches = zip(*(sampler.iter_batches() for sampler in samplers), strict=True)
    run_training_loop(stack.parameters(), optimiser, stacked_batches, calculate_loss)
