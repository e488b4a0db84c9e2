"""BLADE's network on labelled sensor records: the `icing` and `series` tasks."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bladenet.data.conforming import align_source_labels
from bladenet.data.dataset import PartitionedDataset
from bladenet.data.exports.reader_config import build_reader_config
from bladenet.data.windows import CLASS_COUNT, RowIndices, Windows
from bladenet.models.rng import use_seed
from bladenet.models.sensor.batches import BatchSampler
from bladenet.models.sensor.card import (
    NORMAL_QUANTILE,
    DebounceConfig,
    SensorCard,
    calibrate_debounce,
    encode_card,
)
from bladenet.models.sensor.inference import (
    calculate_margins,
    predict_logits,
    predict_probabilities,
)
from bladenet.models.sensor.local_training import train_models
from bladenet.models.sensor.metrics import (
    build_logit_histogram,
    calculate_binary_metrics,
    find_best_threshold,
    find_logit_quantile,
)
from bladenet.models.sensor.network import BladeNetwork
from bladenet.models.task import BatchTransform, Lesson, Outcome, Participant, TaskMapper, Weights
from bladenet.models.threads import use_single_thread
from bladenet.models.training import (
    copy_into_state,
    get_weights,
    raise_mmap_threshold,
    select_device,
    select_matmul_dtype,
)
from bladenet.models.validation_rows import select_spread_indices
from bladenet.settings import Settings

THRESHOLD_ROWS = 2048  # Per peer and class, to fit the alarm threshold.
THRESHOLD_PEERS = 10  # With more peers, the total row count stays that of this many.
# With fewer iced rows than this, the threshold is shrunk towards `DEFAULT_THRESHOLD`.
THRESHOLD_ICED_ROWS = 100
DEFAULT_THRESHOLD = 2.5


class _ValidationSample(NamedTuple):
    """The rows that a peer scores models on, and two weightings of them that each sum to 1."""

    rows: RowIndices
    signs: NDArray[np.float64]  # Of the margin that each label asks for.
    balanced_weights: NDArray[np.float64]  # Each class counts the same.
    frequency_weights: NDArray[np.float64]  # Classes have their frequency in the peer's rows.


class SensorTask:
    """The `Task` that trains BLADE's network on the windows of `dataset`."""

    max_cosine = 0.95

    def __init__(
        self,
        settings: Settings,
        dataset: PartitionedDataset,
        source: str,
        data_hashes: Mapping[str, str],
        notices: Sequence[str] = (),
    ) -> None:
        """`notices` are messages for the owner about how the data were read."""
        self.notices = notices
        self.source = source
        self.data_hashes = data_hashes
        self._settings = settings
        self.dataset = dataset
        # Built here because it opens files, which a forked process must not.
        self._reader_config = build_reader_config(settings)
        self._rows_by_class = [windows.group_rows_by_class() for windows in dataset.training]
        self.participants = [
            Participant(name, sum(map(len, classes)), sum(len(rows) > 0 for rows in classes))
            for name, classes in zip(dataset.names, self._rows_by_class, strict=True)
        ]
        self._validation_samples = [
            _select_validation_sample(classes, settings.validation_rows)
            for classes in self._rows_by_class
        ]
        self._input_count = dataset.training[0].inputs.shape[1]
        # Adam moves each parameter by about the learning rate per step. Most updates are about half
        # as long as such a random walk, and those of the first round up to 2.7 times as long.
        parameter_count = sum(
            parameter.numel() for parameter in self._create_network().parameters()
        )
        self.max_update_length = (
            3 * settings.learning_rate * math.sqrt(parameter_count * settings.steps)
        )

    def initial_weights(self, seed: int) -> Weights:
        """Return the initial model for `seed`."""
        with use_seed(seed):
            return get_weights(self._create_network())

    def train(self, peer: int, weights: Weights, lesson: Lesson) -> Weights:
        """Return `weights` after local training on the windows of `peer`."""
        return self.train_batched([(peer, weights, lesson)])[0]

    def train_batched(self, requests: Sequence[tuple[int, Weights, Lesson]]) -> list[Weights]:
        """Run several `train` calls, each a tuple in `requests`, as one stack of networks."""
        samplers = [
            self._create_sampler(peer, config, weights) for peer, weights, config in requests
        ]
        return self._train_models([weights for _, weights, _ in requests], samplers)

    def data_digest(self, peer: int, arrived: float) -> bytes:
        """Return the digest of the oldest fraction `arrived` of the rows of `peer`."""
        windows = self.dataset.training[peer]
        return windows.hash_rows(np.flatnonzero(windows.mask_oldest_rows(arrived)))

    def score(self, peer: int, weights: Weights) -> tuple[float, float, float]:
        """Return balanced accuracy, class-averaged loss and accuracy over the classes of `peer`."""
        rows, signs, balanced_weights, frequency_weights = self._validation_samples[peer]
        signed_margins = signs * self._predict_margins(weights, self.dataset.training[peer], rows)
        is_correct = (signed_margins > 0) | ((signed_margins == 0) & (signs < 0))
        with np.errstate(invalid="ignore"):  # A broken model scores as non-finite.
            loss = np.logaddexp(0, -signed_margins) @ balanced_weights
        return (
            min(float(is_correct @ balanced_weights), 1),
            float(loss),
            min(float(is_correct @ frequency_weights), 1),
        )

    def finish(self, weights: Weights, run_all: TaskMapper) -> Outcome:
        """Fit the alarm threshold and debounce to the training rows, and score the test rows."""
        peers = [(peer, weights) for peer in range(len(self.participants))]
        histograms = np.sum(run_all("build_class_histograms", peers), axis=0)
        threshold = self._fit_threshold(histograms)
        quiet_below = find_logit_quantile(histograms[0], NORMAL_QUANTILE) - threshold
        debounce = calibrate_debounce(
            quiet_below, is_icing=self._settings.task_spec.has_turbine_data
        )
        parts = [(part, weights) for part in range(len(self.dataset.test))]
        scored = [
            (np.zeros(0, np.float32), np.zeros(0, np.int8)),
            *run_all("predict_test_logits", parts),
        ]
        logits, labels = (np.concatenate(column) for column in zip(*scored, strict=True))
        card = encode_card(self._build_card(threshold, debounce))
        return Outcome(calculate_binary_metrics(logits, labels, threshold), card)

    def train_standalone(self, peer: int) -> tuple[Weights, float]:
        """Return the weights and threshold of `peer` after training in every round by itself."""
        settings, weights = self._settings, self.initial_weights(self._settings.seed)
        seeds = np.random.default_rng([settings.seed, peer]).integers(2**63, size=settings.rounds)
        for round_index, seed in enumerate(seeds.tolist()):
            sampler = self._create_sampler(
                peer, Lesson(seed, round_index / settings.rounds), teacher=None
            )
            [weights] = self._train_models([weights], [sampler])
        return weights, self._fit_threshold(self.build_class_histograms(peer, weights))

    def build_class_histograms(self, peer: int, weights: Weights) -> NDArray[np.float64]:
        """Count the training rows of `peer` by class and logit, for fitting the threshold."""
        histograms = []
        max_rows = math.ceil(THRESHOLD_ROWS * min(THRESHOLD_PEERS / len(self.participants), 1))
        for rows in self._rows_by_class[peer]:
            sample = _select_spread_rows(rows, max_rows)
            margins = self._predict_margins(weights, self.dataset.training[peer], sample)
            histograms.append(build_logit_histogram(margins) * len(rows) / max(len(sample), 1))
        return np.stack(histograms)

    def predict_test_logits(
        self, part: int, weights: Weights
    ) -> tuple[NDArray[np.float32], NDArray[np.int8]]:
        """Return the margins and labels of the labelled rows of test record `part`."""
        origin = self.dataset.test_sources[part]
        steps, labels = align_source_labels(origin.record, origin.first_row)
        scored, positions = np.unique(steps, return_inverse=True)
        return self._predict_margins(weights, self.dataset.test[part], scored)[positions], labels

    def predict_positive_logits(
        self, weights: Weights, batch_transform: BatchTransform | None
    ) -> NDArray[np.float32]:
        """Return the margins of all test rows labelled 1, after `batch_transform`."""
        parts = ((windows, windows.group_rows_by_class()[1]) for windows in self.dataset.test)
        return np.concatenate(
            [self._predict_margins(weights, *part, batch_transform) for part in parts]
        )

    def _create_sampler(self, peer: int, config: Lesson, teacher: Weights | None) -> BatchSampler:
        """`teacher` is the global model, or None in standalone training."""
        is_available = self.dataset.training[peer].mask_oldest_rows(config.arrived)
        classes = [rows[is_available[rows]] for rows in self._rows_by_class[peer]]
        predict = None if teacher is None else partial(self._predict_probabilities, teacher)
        return BatchSampler(self._settings, self.dataset, peer, classes, config, predict)

    def _predict_probabilities(self, weights: Weights, batch: NDArray[np.float32]) -> Tensor:
        return predict_probabilities(self._load_network(weights), batch)

    @use_single_thread()
    def _train_models(
        self, initial_models: Sequence[Weights], samplers: Sequence[BatchSampler]
    ) -> list[Weights]:
        return train_models(self._load_network(initial_models[0]), initial_models, samplers)

    def _fit_threshold(self, histograms: NDArray[np.float64]) -> float:
        fitted = find_best_threshold(*histograms)
        if not self._settings.task_spec.has_turbine_data or self._settings.loss != "balanced":
            return fitted
        fitted_weight = min(float(histograms[1].sum()) / THRESHOLD_ICED_ROWS, 1)
        return fitted_weight * fitted + (1 - fitted_weight) * DEFAULT_THRESHOLD

    def _build_card(self, threshold: float, debounce: DebounceConfig) -> SensorCard:
        settings = self._settings
        return SensorCard(
            task=settings.task,
            head=settings.head,
            attention=settings.attention,
            window=settings.window,
            channels=self.dataset.channels,
            step_seconds=settings.step_seconds,
            inputs=self._input_count,
            threshold=threshold,
            debounce=debounce,
            recipe=self._reader_config,
            preprocessing=self.dataset.preprocessing,
        )

    def _predict_margins(
        self,
        weights: Weights,
        windows: Windows,
        rows: RowIndices,
        batch_transform: BatchTransform | None = None,
    ) -> NDArray[np.float32]:
        network = self._load_network(weights)
        return calculate_margins(
            predict_logits(network, windows, rows, self._settings.window, batch_transform)
        )

    def _load_network(self, weights: Weights) -> BladeNetwork:
        network, state = self._cached_network
        copy_into_state(state, weights)
        return network

    @cached_property
    def _cached_network(self) -> tuple[BladeNetwork, dict[str, Tensor]]:
        """Built in the process that uses it, since CUDA state survives no fork or pickling."""
        raise_mmap_threshold()
        device = select_device(self._settings.device)
        network = self._create_network(select_matmul_dtype(self._settings.precision, device)).to(
            device
        )
        return network, network.state_dict()

    def _create_network(self, matmul_dtype: torch.dtype | None = None) -> BladeNetwork:
        return BladeNetwork(
            self._input_count, self._settings.head, self._settings.attention, matmul_dtype
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_cached_network"}


def _select_validation_sample(classes: list[RowIndices], max_rows: int) -> _ValidationSample:
    selected = [_select_spread_rows(rows, max_rows // CLASS_COUNT) for rows in classes]
    sizes, counts = (np.array([len(rows) for rows in groups]) for groups in (selected, classes))
    labels = np.repeat(np.arange(CLASS_COUNT), sizes)
    within_class = 1 / sizes[labels]
    return _ValidationSample(
        np.concatenate(selected),
        2.0 * labels - 1,
        within_class / np.count_nonzero(sizes),
        within_class * counts[labels] / counts.sum(),
    )


def _select_spread_rows(rows: RowIndices, max_rows: int) -> RowIndices:
    """Return up to `max_rows` of `rows`, spread evenly in time to cover every icing event."""
    return rows[select_spread_indices(len(rows), max_rows)]
