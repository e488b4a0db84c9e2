"""The `detect` task: peers train a head on the features of their own images."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import msgspec
import torch
from torch import Tensor

from bladenet.data.counts import count_available_samples
from bladenet.data.images.dataset import PartitionedImageDataset, hash_samples
from bladenet.data.images.samples import Sample
from bladenet.data.images.splits import build_rarest_class_key
from bladenet.models.detection.average_precision import calculate_average_precisions, calculate_map
from bladenet.models.detection.boxes import Boxes, Detections, calculate_total_loss, decode_boxes
from bladenet.models.detection.canvas import Canvas
from bladenet.models.detection.card import DetectorCard
from bladenet.models.detection.features import FeatureCache, ImageView
from bladenet.models.detection.head import DetectionHead
from bladenet.models.detection.muon import Muon
from bladenet.models.detection.pretrained import SHA256
from bladenet.models.rng import seed_torch_generator, use_seed
from bladenet.models.task import (
    FINAL_LEARNING_RATE_FACTOR,
    BatchTransform,
    Lesson,
    Outcome,
    Participant,
    TaskMapper,
    Weights,
)
from bladenet.models.threads import use_single_thread
from bladenet.models.training import get_weights, run_training_loop, select_device
from bladenet.models.validation_rows import order_candidate_indices
from bladenet.settings import Settings

SCORING_BATCH_SIZE = 4
TEST_CHUNK_SIZE = 64  # Images per job.


class DetectionTask:
    """The `Task` that trains a detection head on the cached features of `dataset`."""

    max_cosine = 0.95

    def __init__(self, settings: Settings, dataset: PartitionedImageDataset) -> None:
        self.source = dataset.source
        self.data_hashes = dataset.data_hashes | {"backbone": SHA256}
        self.dataset = dataset
        self.participants = [
            Participant(name, len(partition), variety)
            for name, partition, variety in zip(
                dataset.names, dataset.training, dataset.variety, strict=True
            )
        ]
        self._settings = settings
        model = settings.detect.model_dump(exclude={"mirror"})
        self._card = DetectorCard("detect", dataset.classes, SHA256, **model)
        self._canvas = Canvas(self._card.width, self._card.height)
        self._validation_samples = [
            _select_stratified_samples(partition, settings.validation_rows)
            for partition in dataset.training
        ]
        training = self._build_views([*chain(*dataset.training)])
        self._features = FeatureCache([*training, *map(ImageView, dataset.test)], self._canvas)
        parameter_count = sum(array.size for array in self.initial_weights(0).values())
        # Even the first updates are a little shorter than a random walk at the learning rate.
        self.max_update_length = (
            2 * settings.learning_rate * math.sqrt(parameter_count * settings.steps)
        )

    def initial_weights(self, seed: int) -> Weights:
        """Return the initial head for `seed`."""
        with use_seed(seed):
            return get_weights(DetectionHead(len(self.dataset.classes), self._card.filters))

    @use_single_thread()
    def train(self, peer: int, weights: Weights, lesson: Lesson) -> Weights:
        """Return `weights` after Muon steps on the images of `peer`."""
        settings, (head, device) = self._settings, self._load_head(weights)
        views = self._build_views(self._get_available_samples(peer, lesson.arrived))
        steps = lesson.steps(settings.steps)
        learning_rate = settings.learning_rate * (
            1 - (1 - FINAL_LEARNING_RATE_FACTOR) * lesson.progress
        )
        # The rate decays within the call, or validators would see the noise of its last batches.
        learning_rates = (learning_rate * (1 - step / steps) for step in range(steps))
        dropout_rng = seed_torch_generator(torch.Generator(), lesson.seed, lesson.entropy)

        def calculate_loss(batch: list[ImageView]) -> Tensor:
            ground_truths = [self._get_ground_truth(view, lesson.edit) for view in batch]
            outputs = head(self._features.get_features(batch, device), dropout_rng)
            return calculate_total_loss(outputs, ground_truths) / _count_objects(ground_truths)

        optimiser = Muon(head.parameters(), learning_rates)
        batches = _iter_batches(views, steps, settings.batch_size, lesson)
        run_training_loop(head.parameters(), optimiser, batches, calculate_loss)
        return get_weights(head)

    def data_digest(self, peer: int, arrived: float) -> bytes:
        """Return the digest of the oldest fraction `arrived` of the images of `peer`."""
        return hash_samples(self._get_available_samples(peer, arrived))

    @use_single_thread()
    def score(self, peer: int, weights: Weights) -> tuple[float, float, float]:
        """Return mAP@0.5 over the classes of `peer`, log(1 + loss per object), and mAP again.

        The loss falls twentyfold in a run. Its logarithm lets one set of margins serve the whole
        run.
        """
        detections, loss = self._evaluate_samples(weights, self._validation_samples[peer])
        ground_truths = [
            self._get_ground_truth(ImageView(sample)) for sample in self._validation_samples[peer]
        ]
        quality = calculate_map(
            calculate_average_precisions(detections, ground_truths, len(self.dataset.classes))
        )
        return quality or 0.0, math.log1p(loss / _count_objects(ground_truths)), quality or 0.0

    def finish(self, weights: Weights, run_all: TaskMapper) -> Outcome:
        """Return the test mAP and each class's average precision, with the model card."""
        classes, test = self.dataset.classes, self.dataset.test
        parts = run_all(
            "detect_test_chunk",
            [(start, weights) for start in range(0, len(test), TEST_CHUNK_SIZE)],
        )
        ground_truths = [self._get_ground_truth(ImageView(sample)) for sample in test]
        precisions = calculate_average_precisions([*chain(*parts)], ground_truths, len(classes))
        scores = {"rows": len(test), "map50": calculate_map(precisions)}
        scores |= {
            f"ap50_{name}": precision for name, precision in zip(classes, precisions, strict=True)
        }
        return Outcome(scores, msgspec.to_builtins(self._card))

    def detect_test_chunk(self, first: int, weights: Weights) -> list[Detections]:
        """Return the detections in `TEST_CHUNK_SIZE` test images, starting at index `first`."""
        return self._evaluate_samples(weights, self.dataset.test[first : first + TEST_CHUNK_SIZE])[
            0
        ]

    @use_single_thread()
    @torch.no_grad()
    def _evaluate_samples(
        self, weights: Weights, samples: Sequence[Sample]
    ) -> tuple[list[Detections], float]:
        (head, device), detections, loss = self._load_head(weights), list[Detections](), 0.0
        for first in range(0, len(samples), SCORING_BATCH_SIZE):
            views = [ImageView(sample) for sample in samples[first : first + SCORING_BATCH_SIZE]]
            outputs: Tensor = head(self._features.get_features(views, device)).cpu()
            loss += float(
                calculate_total_loss(outputs, [self._get_ground_truth(view) for view in views])
            )
            for output, view in zip(outputs, views, strict=True):
                size = self._canvas.fit_size(view.sample.width, view.sample.height)
                detections.append(decode_boxes(output, size))
        return detections, loss

    def _get_available_samples(self, peer: int, fraction: float) -> Sequence[Sample]:
        partition = self.dataset.training[peer]
        return partition[: count_available_samples(len(partition), fraction)]

    def _build_views(self, samples: Sequence[Sample]) -> list[ImageView]:
        mirror_flags = (False, True) if self._settings.detect.mirror else (False,)
        return [ImageView(sample, mirrored) for sample in samples for mirrored in mirror_flags]

    def _get_ground_truth(
        self, view: ImageView, batch_transform: BatchTransform | None = None
    ) -> Boxes:
        """Return the boxes of `view` after `batch_transform`, labels modulo the class count."""
        ground_truth = view.get_ground_truth(self._canvas)
        if batch_transform is None:
            return ground_truth
        corners, labels = batch_transform(ground_truth.corners.numpy(), ground_truth.labels.numpy())
        classes = len(self.dataset.classes)
        return Boxes(torch.tensor(corners).float(), torch.tensor(labels).long() % classes)

    def _load_head(self, weights: Weights) -> tuple[DetectionHead, torch.device]:
        device = select_device(self._settings.device)
        return self._card.build_head(weights).to(device), device


def _iter_batches(
    views: Sequence[ImageView], steps: int, batch_size: int, config: Lesson
) -> Iterator[list[ImageView]]:
    """Yield `steps` batches of `batch_size` views, in shuffled passes over `views`."""
    rng, order = config.create_rng(), list[int]()
    for _ in range(steps):
        while len(order) < batch_size:
            order[:0] = rng.permutation(len(views)).tolist()
        yield [views[order.pop()] for _ in range(batch_size)]


def _count_objects(ground_truths: Sequence[Boxes]) -> int:
    """Count the boxes in `ground_truths`; an empty image counts as one."""
    return sum(max(len(boxes.labels), 1) for boxes in ground_truths)


def _select_stratified_samples(samples: Sequence[Sample], max_count: int) -> list[Sample]:
    """Select up to `max_count` samples round-robin by class, so that votes cover rare classes."""
    rarest, samples_by_class = build_rarest_class_key(samples), defaultdict(list)
    for index in order_candidate_indices(len(samples)).tolist():
        samples_by_class[rarest(samples[index])].append(samples[index])
    return [sample for sample in chain(*zip_longest(*samples_by_class.values())) if sample][
        :max_count
    ]
