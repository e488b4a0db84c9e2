"""Local training of a custom model."""

import copy
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from bladenet.models.custom.placement import call_model
from bladenet.models.custom.samples import Batch, Samples, cast_batch, promote_dtype
from bladenet.models.custom.skew import SkewCorrection
from bladenet.models.rng import sample_batch_indices, use_seed
from bladenet.models.task import BatchTransform, Lesson
from bladenet.models.training import run_training_loop
from bladenet.settings import Settings

MIN_BATCH_SIZE = 2  # Batch norm fails on one sample.


@dataclass(frozen=True, kw_only=True)
class CustomTrainer:
    """Trains a custom module with its `loss`, and with `make_optimiser` or else Adam."""

    settings: Settings
    loss: Callable[[Tensor, Tensor], Tensor]
    make_optimiser: Callable[[list[nn.Parameter]], Optimizer] | None
    class_count: int  # 0 unless the targets are class numbers.
    ignore_index: int
    head_parameters: Set[str]  # The parameters of a regression's last layer.

    def train_module(
        self, module: nn.Module, samples: Samples, config: Lesson, skew: SkewCorrection | None
    ) -> None:
        """Train `module` in place on `samples` as `config` specifies, corrected for any `skew`."""
        with use_seed(config.seed, config.entropy), torch.enable_grad():
            batches = (cast_batch(batch, module) for batch in self._iter_batches(samples, config))
            if (first := next(batches, None)) is None:
                return
            optimiser = self._create_optimiser(module, first)
            for group in optimiser.param_groups:
                group["lr"] *= config.rate_share
            objective = self._build_objective(module, skew)
            module.train()
            run_training_loop(module.parameters(), optimiser, chain([first], batches), objective)

    def _build_objective(
        self, module: nn.Module, skew: SkewCorrection | None
    ) -> Callable[[Batch], Tensor]:
        """Return the loss function of a batch. `module` is still the global model."""
        if skew is None:
            return lambda batch: self.loss(call_model(module, batch[0]), batch[1])
        global_module = copy.deepcopy(module).requires_grad_(False)
        return lambda batch: skew.calculate_training_loss(
            call_model(module, batch[0]), batch[1], call_model(global_module, batch[0])
        )

    def _create_optimiser(self, module: nn.Module, batch: Batch) -> Optimizer:
        trainable = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        if self.make_optimiser:
            return self.make_optimiser(list(trainable.values()))
        learning_rate = self.settings.learning_rate
        body = [value for name, value in trainable.items() if name not in self.head_parameters]
        groups: list[dict[str, Any]] = [{"params": body}]
        if self.head_parameters:
            # Adam moves a weight by its rate, so it would never reach targets in the thousands.
            # This is as if they were standardised, but the model stays in the user's unit.
            with torch.no_grad():
                outputs = call_model(module, batch[0])
                error = float((outputs.flatten() - batch[1].flatten()).abs().mean())
            head = [value for name, value in trainable.items() if name in self.head_parameters]
            groups.append({"params": head, "lr": learning_rate * max(1, error)})
        return Adam(groups, learning_rate, fused=True)

    def _iter_batches(self, samples: Samples, config: Lesson) -> Iterator[Batch]:
        batch_size = max(min(self.settings.batch_size, len(samples)), MIN_BATCH_SIZE)
        steps, rng = config.steps(self.settings.steps), config.create_rng()
        for indices in sample_batch_indices(len(samples), steps, batch_size, rng):
            batch = samples[indices].to_batch()
            yield self._transform_batch(batch, config.edit) if config.edit else batch

    def _transform_batch(self, batch: Batch, batch_transform: BatchTransform) -> Batch:
        inputs, targets = batch
        is_tensor = isinstance(inputs, Tensor)
        labels = promote_dtype(targets).numpy(force=True)
        padding = labels == self.ignore_index
        inputs, new_labels = batch_transform(
            inputs.numpy(force=True) if is_tensor else inputs, labels
        )
        if self.class_count:
            # Padding stays padding, unless the transform has changed the batch's size.
            padding = (
                padding if padding.shape == new_labels.shape else new_labels == self.ignore_index
            )
            new_labels = np.where(padding, self.ignore_index, new_labels % self.class_count)
        return torch.as_tensor(inputs) if is_tensor else inputs, torch.as_tensor(new_labels)
