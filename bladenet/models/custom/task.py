"""A user's torch model and data as a `Task`."""

import copy
import hashlib
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bladenet.data.counts import count_available_samples
from bladenet.errors import BadInput
from bladenet.models.custom.batch_norm import BatchNormWarmup
from bladenet.models.custom.calibration import UpdateLimits, calibrate_limits
from bladenet.models.custom.local_training import CustomTrainer
from bladenet.models.custom.metrics import (
    MetricCalculator,
    calculate_default_loss,
    is_classification,
    to_score,
)
from bladenet.models.custom.modules import (
    build_module,
    find_output_parameters,
    get_shared_weights,
    load_shared_weights,
    predict_batches,
)
from bladenet.models.custom.partitions import PartitionedSamples
from bladenet.models.custom.samples import Samples
from bladenet.models.custom.skew import SkewCorrection, create_skew_correction
from bladenet.models.custom.torch_task import TorchTask
from bladenet.models.rng import sample_validation_indices, use_seed
from bladenet.models.task import Lesson, Outcome, Participant, TaskMapper, Weights
from bladenet.models.training import select_device
from bladenet.plugins import wrap_user_errors
from bladenet.settings import Settings

UNSCORABLE = (math.nan, math.nan, math.nan)


class _ValidatedPartition(NamedTuple):
    """Samples that the model and the loss can take."""

    samples: Samples
    digest: bytes
    classes: int
    skew: SkewCorrection | None


class CustomTask:
    """The `Task` of a `TorchTask`. Each job gets a copy of the module, so none leaks state."""

    def __init__(
        self, torch_task: TorchTask, dataset: PartitionedSamples, settings: Settings
    ) -> None:
        self._settings, self._metric_calculator = settings, MetricCalculator(torch_task)
        self._make_model = torch_task.model
        self._largest_partition = max(dataset.training.values(), key=len)
        self._module = build_module(torch_task.model, settings.seed, self._largest_partition)
        self._batch_norm_warmup = BatchNormWarmup(self._module, settings.batch_size)
        self._trainer = self._create_trainer(torch_task)
        partitions = {
            n: self._validate_partition(samples, f"the data of {n}")
            for n, samples in dataset.training.items()
        }
        self._partitions = list(partitions.values())
        self._test = [self._validate_partition(part, "the test data") for part in dataset.test]
        self._baseline_losses: dict[int, float] = {}
        self.source = dataset.source
        self.participants = [
            Participant(n, len(partition.samples), partition.classes)
            for n, partition in partitions.items()
        ]
        shapes = [(name, array.shape) for name, array in get_shared_weights(self._module).items()]
        self.data_hashes = {
            **{f"data/{name}": partition.digest.hex() for name, partition in partitions.items()},
            **{f"test/{part}": partition.digest.hex() for part, partition in enumerate(self._test)},
            "model": hashlib.sha256(repr(shapes).encode()).hexdigest(),
        }

    @property
    def max_update_length(self) -> float:
        """The calibrated limit on an update's L2 norm."""
        return self._limits.max_length

    @property
    def max_cosine(self) -> float:
        """The calibrated cosine threshold of copy detection."""
        return self._limits.max_cosine

    def initial_weights(self, seed: int) -> Weights:
        """Return the initial model for `seed`."""
        if seed == self._settings.seed:
            return get_shared_weights(self._module)
        return get_shared_weights(build_module(self._make_model, seed, self._largest_partition))

    def train(self, peer: int, weights: Weights, lesson: Lesson) -> Weights:
        """Return `weights` after training on the available samples of `peer`."""
        partition = self._partitions[peer]
        samples = partition.samples[
            : count_available_samples(len(partition.samples), lesson.arrived)
        ]
        return self._train_on_samples(weights, samples, lesson, partition.skew)

    def data_digest(self, peer: int, arrived: float) -> bytes:
        """Return the digest of the oldest fraction `arrived` of the samples of `peer`."""
        partition = self._partitions[peer]
        count = count_available_samples(len(partition.samples), arrived)
        return hashlib.sha256(partition.digest + count.to_bytes(8)).digest()

    def score(self, peer: int, weights: Weights) -> tuple[float, float, float]:
        """Return quality, normalised loss and accuracy; NaN if `weights` make the model raise."""
        partition = self._partitions[peer]
        samples = partition.samples[
            sample_validation_indices(len(partition.samples), self._settings.validation_rows)
        ]
        if peer not in self._baseline_losses:
            self._baseline_losses[peer] = self._metric_calculator.calculate_baseline_loss(
                *self._predict_samples(self._copy_module(), samples)
            )
        try:
            penalty = self._batch_norm_warmup.prepare_module(
                module := self._copy_module(weights), samples
            )
            metrics = self._calculate_metrics(
                *self._predict_samples(module, samples), partition.skew
            )
        except IndexError, RuntimeError, ValueError:
            # A hostile update can make a model raise, as with an index out of range. If the
            # untrained one raises too, the update is not the cause.
            self._calculate_metrics(
                *self._predict_samples(self._copy_module(), samples), partition.skew
            )
            return UNSCORABLE
        quality, loss, accuracy = to_score(metrics, self._baseline_losses[peer])
        return quality, loss + penalty, accuracy

    def finish(self, weights: Weights, run_all: TaskMapper) -> Outcome:
        """Return the test metrics of `weights`, with the model card."""
        test: dict[str, float | int | None] = {
            "rows": sum(len(partition.samples) for partition in self._test)
        }
        card = {"task": self._settings.task}
        if not self._test:
            return Outcome(test, card)
        parts = run_all(
            "predict_test_outputs", [(part, weights) for part in range(len(self._test))]
        )
        outputs, targets = (torch.tensor(np.concatenate(x)) for x in zip(*parts, strict=True))
        with use_seed(0), torch.no_grad():
            skill = self._metric_calculator.calculate_skill(outputs, targets)
        return Outcome(test | self._calculate_metrics(outputs, targets, None), card, skill)

    def predict_test_outputs(self, part: int, weights: Weights) -> list[Any]:
        """Return the outputs and the targets of test partition `part`, as numpy arrays."""
        return [
            x.numpy()
            for x in self._predict_samples(self._copy_module(weights), self._test[part].samples)
        ]

    def _create_trainer(self, torch_task: TorchTask) -> CustomTrainer:
        """Infer classification or regression from two samples, and configure the trainer for it."""
        classes, head = 0, set[str]()
        with wrap_user_errors("the task fails on its data"), use_seed(0):
            for batch in self._largest_partition[:2].iter_batches(2):
                outputs, targets = predict_batches(module := self._copy_module(), [batch])
                if is_classification(outputs, targets):
                    classes = outputs.shape[1]
                elif self._metric_calculator.is_regression:
                    head = find_output_parameters(module, batch)
        return CustomTrainer(
            settings=self._settings,
            loss=self._metric_calculator.calculate_loss,
            make_optimiser=torch_task.optimiser,
            class_count=classes,
            ignore_index=self._metric_calculator.ignore_index,
            head_parameters=head,
        )

    def _validate_partition(self, samples: Samples, description: str) -> _ValidatedPartition:
        classes, ignore_index = self._trainer.class_count, self._metric_calculator.ignore_index
        with wrap_user_errors(f"the task fails on {description}"):
            digest, counted = samples.scan_samples(self._settings.batch_size, classes, ignore_index)
            if not samples:
                return _ValidatedPartition(samples, digest, 0, None)
            outputs, targets = self._predict_samples(self._copy_module(), samples[:2])
            if not (classes and is_classification(outputs, targets)):
                self._metric_calculator.calculate_loss(outputs, targets)
                return _ValidatedPartition(samples, digest, 1, None)
        counts, unknown = counted[:-1], counted[-1]
        if unknown and self._metric_calculator.loss is calculate_default_loss:
            raise BadInput(
                f"{description} hold class numbers outside 0 to {classes - 1}, for which the "
                f"model has outputs; mark padding with {ignore_index}"
            )
        is_plain = self._metric_calculator.is_plain_cross_entropy and not unknown
        skew = create_skew_correction(counts, ignore_index) if is_plain else None
        return _ValidatedPartition(samples, digest, int((counts >= 1).sum()), skew)

    @cached_property
    def _limits(self) -> UpdateLimits:
        """Calibrated by training once on each half of the largest peer's samples."""
        samples, _, _, skew = max(self._partitions, key=lambda partition: len(partition.samples))
        model = self.initial_weights(self._settings.seed)
        halves = np.array_split(np.random.default_rng(0).permutation(max(len(samples), 2)), 2)
        trial_models = (
            self._train_on_samples(model, samples[half % len(samples)], Lesson(seed, 0.0), skew)
            for seed, half in enumerate(halves)
        )
        with wrap_user_errors("the task fails in training"):
            return calibrate_limits(model, trial_models)

    def _train_on_samples(
        self, weights: Weights, samples: Samples, config: Lesson, skew: SkewCorrection | None
    ) -> Weights:
        with self._batch_norm_warmup.track_training(module := self._copy_module(weights), samples):
            self._trainer.train_module(module, samples, config, skew)
        return get_shared_weights(module)

    def _copy_module(self, weights: Weights | None = None) -> nn.Module:
        """Return a copy of the module in eval mode, with `weights` or else the initial ones."""
        with use_seed(0):
            module = copy.deepcopy(self._module)
        if weights is not None:
            load_shared_weights(module, weights)
        return module.to(select_device(self._settings.device))

    def _predict_samples(self, module: nn.Module, samples: Samples) -> tuple[Tensor, Tensor]:
        with use_seed(self._settings.seed):
            return predict_batches(module, samples.iter_batches(self._settings.batch_size))

    def _calculate_metrics(
        self, outputs: Tensor, targets: Tensor, skew: SkewCorrection | None
    ) -> dict[str, float]:
        with use_seed(0), torch.no_grad():
            return self._metric_calculator.calculate_metrics(outputs, targets, skew)
