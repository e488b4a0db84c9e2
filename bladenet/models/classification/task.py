"""The `classify` task, on images that are already in memory."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bladenet.data.counts import count_available_samples
from bladenet.data.images.samples import Sample
from bladenet.models.cards import load_checked_weights
from bladenet.models.classification.card import ClassifierCard
from bladenet.models.classification.network import Classifier, predict_logits, to_inputs
from bladenet.models.rng import sample_batch_indices, use_seed
from bladenet.models.skill import calculate_kappa
from bladenet.models.task import Lesson, Outcome, Participant, TaskMapper, Weights
from bladenet.models.threads import use_single_thread
from bladenet.models.training import FusedAdam, get_weights, run_training_loop, select_device
from bladenet.models.validation_rows import select_spread_indices
from bladenet.settings import Settings

MAX_SHIFT_DIVISOR = 16  # An image is shifted by up to its side divided by this.

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class LabelledImages:
    """Square uint8 images, with one class label each."""

    pixels: Pixels  # (images, side, side, 3)
    labels: NDArray[np.int64]

    @staticmethod
    def from_samples(samples: Sequence[Sample]) -> LabelledImages:
        """Stack the thumbnails and first labels of `samples`."""
        pixels = np.array([sample.thumbnail for sample in samples], np.uint8)
        return LabelledImages(pixels, np.array([sample.labels[0] for sample in samples], np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: NDArray[np.intp] | slice) -> LabelledImages:
        return LabelledImages(self.pixels[rows], self.labels[rows])


class ClassificationTask:
    """The `Task` that trains a small convolutional classifier on in-memory images."""

    max_cosine = 0.95

    def __init__(
        self,
        settings: Settings,
        classes: Sequence[str],
        training: Mapping[str, LabelledImages],
        test: LabelledImages,
        source: str,
        data_hashes: Mapping[str, str],
    ) -> None:
        """`training` holds each peer's images under its name, the oldest first."""
        self.classes, self.training, self.test = tuple(classes), list(training.values()), test
        self.source, self.data_hashes = source, data_hashes
        self.participants = [
            Participant(name, len(partition), len(np.unique(partition.labels)))
            for name, partition in training.items()
        ]
        classify_settings = settings.classify
        self.card = ClassifierCard(
            "classify", self.classes, classify_settings.side, classify_settings.filters
        )
        self._settings = settings
        self._network = Classifier(len(classes), settings.classify.filters)
        parameter_count = sum(parameter.numel() for parameter in self._network.parameters())
        # Adam moves each parameter by about the learning rate per step. On CIFAR-10 an update is
        # at most as long as such a random walk.
        random_walk_norm = settings.learning_rate * math.sqrt(parameter_count * settings.steps)
        self.max_update_length = 1.5 * random_walk_norm

    def initial_weights(self, seed: int) -> Weights:
        """Return the initial model for `seed`."""
        with use_seed(seed):
            return get_weights(Classifier(len(self.classes), self._settings.classify.filters))

    @use_single_thread()
    def train(self, peer: int, weights: Weights, lesson: Lesson) -> Weights:
        """Return `weights` after Adam steps on the images of `peer`, with logit adjustment."""
        partition = self._get_available_images(peer, lesson.arrived)
        network = self.load_network(weights)
        device = network.head.weight.device
        prior = self._calculate_log_prior(partition).to(device)

        def calculate_loss(batch: tuple[Tensor, Tensor]) -> Tensor:
            inputs, labels = (tensor.to(device) for tensor in batch)
            return functional.cross_entropy(network(inputs) + prior, labels)

        learning_rate = self._settings.learning_rate * lesson.rate_share
        optimiser = FusedAdam(network.parameters(), learning_rate)
        batches = self._iter_batches(partition, lesson)
        run_training_loop(network.parameters(), optimiser, batches, calculate_loss)
        return get_weights(network)

    def data_digest(self, peer: int, arrived: float) -> bytes:
        """Return the digest of the oldest fraction `arrived` of the images of `peer`."""
        partition = self._get_available_images(peer, arrived)
        return hashlib.sha256(
            partition.pixels.tobytes() + partition.labels.astype("<i8").tobytes()
        ).digest()

    @use_single_thread()
    def score(self, peer: int, weights: Weights) -> tuple[float, float, float]:
        """Return accuracy and loss with the class prior of `peer` added, and plain accuracy."""
        partition = self.training[peer]
        count = min(len(partition), self._settings.validation_rows)
        sample = partition[select_spread_indices(len(partition), count)]
        logits = self.predict_logits(weights, sample.pixels)
        labels = torch.from_numpy(sample.labels)
        adjusted_logits = logits + self._calculate_log_prior(partition)
        quality, accuracy = (
            (values.argmax(1) == labels).double().mean() for values in (adjusted_logits, logits)
        )
        return (
            float(quality),
            float(functional.cross_entropy(adjusted_logits, labels)),
            float(accuracy),
        )

    def finish(self, weights: Weights, run_all: TaskMapper) -> Outcome:
        """Return the test metrics of `weights`, with the model card."""
        card, labels = msgspec.to_builtins(self.card), self.test.labels
        if not len(labels):
            return Outcome({"rows": 0, "accuracy": None, "balanced_accuracy": None}, card)
        [predictions] = run_all("predict_test_labels", [(weights,)])
        is_correct = predictions == labels
        recalls = [is_correct[labels == label].mean() for label in np.unique(labels)]
        scores: dict[str, float | int | None] = {
            "rows": len(labels),
            "accuracy": float(is_correct.mean()),
            "balanced_accuracy": float(np.mean(recalls)),
        }
        return Outcome(scores, card, calculate_kappa(predictions, labels))

    def predict_test_labels(self, weights: Weights) -> NDArray[np.int64]:
        """Return the class index that the model with `weights` predicts for each test image."""
        return self.predict_logits(weights, self.test.pixels).argmax(1).numpy()

    def load_network(self, weights: Weights) -> Classifier:
        """Load `weights` into the shared network and return it; the next call overwrites it."""
        return load_checked_weights(self._network.to(select_device(self._settings.device)), weights)

    @use_single_thread()
    def predict_logits(self, weights: Weights, pixels: Pixels) -> Tensor:
        """Return the class logits of the model `weights` for `pixels`."""
        return predict_logits(self.load_network(weights), pixels)

    def get_images(self, peer: int, rows: Sequence[int]) -> Pixels:
        """Return the training images of `peer` at the indices `rows`."""
        return self.training[peer].pixels[list(rows)]

    def _get_available_images(self, peer: int, fraction: float) -> LabelledImages:
        return self.training[peer][: count_available_samples(len(self.training[peer]), fraction)]

    def _calculate_log_prior(self, partition: LabelledImages) -> Tensor:
        """Return smoothed log class counts. Added to the logits, they absorb label skew."""
        counts = np.bincount(partition.labels, minlength=len(self.classes))
        return torch.from_numpy(np.log(counts + 1.0)).float()

    def _iter_batches(
        self, partition: LabelledImages, config: Lesson
    ) -> Iterator[tuple[Tensor, Tensor]]:
        settings, rng = self._settings, config.create_rng()
        batch_size = min(settings.batch_size, len(partition))
        # A peer with few images would otherwise overfit them, which harms the other peers.
        steps = config.steps(
            min(settings.steps, settings.classify.epochs * len(partition) / batch_size)
        )
        for rows in sample_batch_indices(len(partition), steps, batch_size, rng):
            inputs = to_inputs(
                _augment_images(partition.pixels[rows], settings.classify.mirror, rng)
            )
            labels = partition.labels[rows]
            if config.edit:
                transformed, labels = config.edit(inputs.numpy(), labels)
                inputs = torch.from_numpy(transformed).float()
                labels = labels % len(self.classes)  # A transform has no class count.
            yield inputs, torch.from_numpy(labels).long()


def _augment_images(pixels: Pixels, mirror: bool, rng: np.random.Generator) -> Pixels:
    """Shift each image at random and, if `mirror`, flip it with probability 0.5."""
    count, side = pixels.shape[:2]
    shift = side // MAX_SHIFT_DIVISOR
    if mirror:
        pixels = np.where(rng.random((count, 1, 1, 1)) < 0.5, pixels[:, :, ::-1], pixels)
    padded = np.pad(pixels, ((0, 0), (shift, shift), (shift, shift), (0, 0)), mode="edge")
    y_offsets, x_offsets = rng.integers(2 * shift + 1, size=(2, count))
    views = sliding_window_view(padded, (side, side, 3), axis=(1, 2, 3))
    return np.asarray(views[np.arange(count), y_offsets, x_offsets, 0])
