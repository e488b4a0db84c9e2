"""Builds the `classify` task from image directories or Parquet."""

from bladenet.data.images.dataset import (
    PartitionedImageDataset,
    load_local_images,
    load_partitioned_images,
)
from bladenet.errors import BadInput
from bladenet.models.classification.task import ClassificationTask, LabelledImages
from bladenet.settings import Settings


def load_task(settings: Settings) -> ClassificationTask:
    """Read the labelled images, and partition them among the peers."""
    return _build_task(settings, load_partitioned_images(settings))


def load_local_task(settings: Settings, name: str) -> ClassificationTask:
    """Load all of `settings.data` as the training images of the one participant `name`."""
    return _build_task(settings, load_local_images(settings, name))


def _build_task(settings: Settings, dataset: PartitionedImageDataset) -> ClassificationTask:
    if len(dataset.classes) < 2:
        raise BadInput(f"{settings.data} has only the class '{dataset.classes[0]}'; it needs two")
    training = dict(
        zip(dataset.names, map(LabelledImages.from_samples, dataset.training), strict=True)
    )
    test = LabelledImages.from_samples(dataset.test)
    return ClassificationTask(
        settings, dataset.classes, training, test, dataset.source, dataset.data_hashes
    )
