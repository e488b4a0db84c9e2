"""Builds the `detect` task."""

from bladenet.data.images.dataset import (
    PartitionedImageDataset,
    load_local_images,
    load_partitioned_images,
)
from bladenet.errors import BadInput
from bladenet.models.detection.pretrained import read_backbone_weights
from bladenet.models.detection.task import DetectionTask
from bladenet.settings import Settings


def load_task(settings: Settings) -> DetectionTask:
    """Read the annotated images, and partition them among the peers."""
    dataset = load_partitioned_images(settings)
    if not any(len(sample.labels) for partition in dataset.training for sample in partition):
        raise BadInput(f"the training images of {dataset.source} hold no box")
    return _build_task(settings, dataset)


def load_local_task(settings: Settings, name: str) -> DetectionTask:
    """Load all of `settings.data` as the training images of the one participant `name`."""
    return _build_task(settings, load_local_images(settings, name))


def _build_task(settings: Settings, dataset: PartitionedImageDataset) -> DetectionTask:
    read_backbone_weights()  # Fails now, and not once stakes are paid.
    return DetectionTask(settings, dataset)
