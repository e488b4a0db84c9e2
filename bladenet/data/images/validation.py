"""Builds the `bladenet data check` report of an image dataset."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

from bladenet.data.images.dataset import partition_by_peer, split_train_test
from bladenet.data.images.loading import read_image_dataset
from bladenet.data.images.samples import ImageDataset, InvalidImagesError, Sample
from bladenet.data.images.splits import group_samples
from bladenet.errors import BadInput
from bladenet.settings import Settings

ImageCheckReport = dict[str, Any]


def check_images(path: Path, settings: Settings) -> ImageCheckReport:
    """Return the validation report of the dataset at `path`.

    If the dataset cannot be read, the report lists its `problems` and no statistics.
    """
    report = {"kind": "images", "task": settings.task}
    try:
        dataset = read_image_dataset(path, settings)
    except InvalidImagesError as error:
        return report | {"problems": error.problems}
    samples = dataset.samples
    sizes = sorted(
        (sample.width * sample.height, sample.width, sample.height) for sample in samples
    )
    return report | {
        "problems": [],
        "formats": dataset.formats,
        "images": len(samples),
        "smallest": sizes[0][1:],
        "largest": sizes[-1][1:],
        "copies": len(samples) - len({sample.pixel_digest for sample in samples}),
        "groups": len(group_samples(samples, 0)),
        "empty": sum(not len(sample.labels) for sample in samples),
        "classes": _summarize_classes(dataset),
        **_preview_partitions(dataset, settings),
    }


def _summarize_classes(dataset: ImageDataset) -> dict[str, dict[str, Any]]:
    """Return counts per class. `median_box` is the side, in pixels, of the median-area square."""
    counts = _count_images_per_class(dataset.samples)
    sides: list[list[int]] = [[] for _ in dataset.classes]
    for sample in dataset.samples:
        for label, (x0, y0, x1, y1) in zip(sample.labels, sample.boxes.tolist(), strict=False):
            sides[label].append(
                round(((x1 - x0) * sample.width * (y1 - y0) * sample.height) ** 0.5)
            )
    return {
        name: {
            "images": counts[n],
            "boxes": len(class_sides),
            "median_box": median_low(class_sides or [0]) or None,
        }
        for n, (name, class_sides) in enumerate(zip(dataset.classes, sides, strict=True))
    }


def _preview_partitions(dataset: ImageDataset, settings: Settings) -> ImageCheckReport:
    """Report how `bladenet run` would split and partition `dataset`.

    A single owner's dataset may be too small for that, which yields a note and not an error.
    """
    try:
        data_split = split_train_test(dataset, settings)
        partitions = partition_by_peer(data_split.training, settings)
    except InvalidImagesError:
        raise
    except BadInput as error:
        return {"test": None, "peers": [], "notes": [*dataset.notes, f"It cannot run: {error}."]}
    notes = list(dataset.notes)
    if data_split.excluded_count:
        notes.append(
            f"{data_split.excluded_count} image(s) recur in the test data, and are not trained on."
        )
    for part, samples in (("training", data_split.training), ("test", data_split.test)):
        counts = _count_images_per_class(samples)
        if missing_classes := [name for n, name in enumerate(dataset.classes) if not counts[n]]:
            notes.append(f"The {part} data have no {', '.join(missing_classes)[:200]}.")
    return {
        "test": _summarize_partition("test", data_split.test, dataset.classes),
        "peers": [
            _summarize_partition(name, partition, dataset.classes)
            for name, partition in partitions.items()
        ],
        "notes": notes,
    }


def _summarize_partition(
    name: str, samples: Sequence[Sample], classes: Sequence[str]
) -> ImageCheckReport:
    counts = _count_images_per_class(samples)
    return {
        "name": name,
        "images": len(samples),
        "classes": {classes[number]: counts[number] for number in sorted(counts)},
        "scenes": sorted({sample.scene for sample in samples} - {""}),
    }


def _count_images_per_class(samples: Sequence[Sample]) -> Counter[int]:
    """Count, for each class index, the `samples` that contain it."""
    return Counter(label for sample in samples for label in set(sample.labels.tolist()))
