"""Samples a worker's training batches of windows, and builds their soft targets."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bladenet.data.dataset import SHORT_ROWS, PartitionedDataset
from bladenet.data.windows import CLASS_COUNT, RowIndices
from bladenet.models.task import Lesson
from bladenet.settings import Settings

# A worker with few rows of a class would overfit them, and with none, learn a constant output.
# Below this row count, its targets interpolate between its labels and the global model's
# probabilities.
FULL_LABEL_WEIGHT_ROWS = 500
MIN_LABEL_WEIGHT = 0.05
PREFETCH_TIME_STEPS = 2**16  # One update at the default settings: a few megabytes.

# From windows to the global model's probability of each class.
Teacher = Callable[[NDArray[np.float32]], Tensor]


class Batch(NamedTuple):
    """Input `windows`, their hard `labels`, and the soft `targets` of the loss."""

    windows: Tensor
    labels: Tensor
    targets: Tensor


@dataclass(frozen=True)
class BatchSampler:
    """Samples the batches of one training call from `rows_by_class`.

    With a `teacher`, a worker with a rare class mixes the teacher's probabilities into its targets.
    """

    settings: Settings
    dataset: PartitionedDataset
    peer: int
    rows_by_class: list[RowIndices]
    config: Lesson
    teacher: Teacher | None

    @property
    def step_count(self) -> int:
        """The number of optimisation steps."""
        return self.config.steps(self.settings.steps)

    @property
    def batch_size(self) -> int:
        """The configured batch size, rounded down to a multiple of the number of row pools."""
        return self.settings.batch_size - self.settings.batch_size % len(self._get_row_pools())

    @property
    def has_all_classes(self) -> bool:
        """Whether every class has at least one row."""
        return all(map(len, self.rows_by_class))

    @property
    def input_penalty(self) -> float:
        """The group-lasso coefficient on the input weights; larger for small data sets."""
        return self.dataset.task_config.input_weight_penalty * self._calculate_scarcity()

    def iter_batches(self) -> Iterator[Batch]:
        """Yield `step_count` batches."""
        rng, pools = self.config.create_rng(), self._get_row_pools()
        steps_per_chunk = math.ceil(PREFETCH_TIME_STEPS / (self.batch_size * self.settings.window))
        for first_step in range(0, self.step_count, steps_per_chunk):
            shape = (
                min(steps_per_chunk, self.step_count - first_step),
                self.batch_size // len(pools),
            )
            rows = np.hstack([rng.choice(pool, shape) for pool in pools]).ravel()
            if self.config.edit or self.dataset.task_config.level_shift_scale:
                positions = np.arange(len(rows))
            else:  # A small worker draws each row many times, and needs to prepare it only once.
                rows, positions = np.unique(rows, return_inverse=True)
            prepared = self._build_batch(rows, rng)
            for batch_positions in torch.from_numpy(positions).view(-1, self.batch_size):
                yield Batch(*(tensor.index_select(0, batch_positions) for tensor in prepared))

    def _build_batch(self, rows: RowIndices, rng: np.random.Generator) -> Batch:
        partition, kind = self.dataset.training[self.peer], self.dataset.task_config
        windows, labels = partition.build_batch(rows, self.settings.window), partition.labels[rows]
        if self.config.edit:
            windows, labels = self.config.edit(windows, labels)
        if kind.level_shift_scale:
            windows = self._add_drift(windows, rng)
        classes = torch.from_numpy(labels).long()
        targets = (
            torch.eye(CLASS_COUNT) * (1 - kind.label_smoothing) + kind.label_smoothing / CLASS_COUNT
        )[classes]
        label_weight = max(
            min(map(len, self.rows_by_class)) / FULL_LABEL_WEIGHT_ROWS, MIN_LABEL_WEIGHT
        )
        if self.teacher and label_weight < 1:
            targets = self.teacher(windows).lerp(targets, label_weight)
        return Batch(torch.from_numpy(windows), classes, targets)

    def _add_drift(
        self, windows: NDArray[np.float32], rng: np.random.Generator
    ) -> NDArray[np.float32]:
        """Add a random offset to each channel, so that a slow channel cannot identify the time."""
        channels = len(self.dataset.channels)
        shifts = rng.standard_normal((len(windows), 1, channels), dtype=np.float32)
        shifts *= self.dataset.task_config.level_shift_scale * math.sqrt(self._calculate_scarcity())
        # Input i + channels derives from channel i, and moves with it.
        return windows + shifts[:, :, np.arange(windows.shape[2]) % channels]

    def _get_row_pools(self) -> list[RowIndices]:
        """Return the pools that fill a batch equally: one per class if the loss is balanced."""
        if self.settings.loss == "balanced":
            return [rows for rows in self.rows_by_class if len(rows)]
        return [np.concatenate(self.rows_by_class)]

    def _calculate_scarcity(self) -> float:
        return min(SHORT_ROWS / sum(map(len, self.rows_by_class)), 1)
