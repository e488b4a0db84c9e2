"""Loads an image dataset: parses its label files and validates every image against them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from bladenet.data.images.boxes import normalize_box
from bladenet.data.images.decoding import ImageInfo, inspect_image
from bladenet.data.images.layouts import list_classification_dataset, list_detection_dataset
from bladenet.data.images.meta import read_metadata
from bladenet.data.images.samples import (
    MAX_BOXES,
    MAX_CLASSES,
    MAX_IMAGES,
    DatasetListing,
    ImageDataset,
    ImageEntry,
    ImageSource,
    InvalidImagesError,
    Sample,
    normalize_name,
)
from bladenet.errors import BadInput
from bladenet.settings import Settings

SCENE_THUMBNAIL_SIDE = 32  # Enough to tell backgrounds apart.
MAX_THUMBNAIL_BYTES = 2**34
MAX_THREADS = 8  # Each may hold a whole decoded image.
DECODE_CHUNK_SIZE = 64
NO_BOXES = np.zeros((0, 4), np.float32)


def read_image_dataset(
    path: Path, settings: Settings, known_classes: Sequence[str] = ()
) -> ImageDataset:
    """Read and validate the image dataset at `path`.

    If `known_classes` or `settings.images.classes` is given, any other class is an error.
    """
    known_classes = known_classes or settings.images.classes or ()
    excluded = [settings.test] if settings.test and path != settings.test else []
    is_classification = not settings.task_spec.has_boxes
    if is_classification:
        label = settings.label if settings.label != Settings().label else None
        listing = list_classification_dataset(path, label, excluded)
    else:
        listing = list_detection_dataset(path, known_classes, excluded)
    if path == settings.test and settings.data and settings.data in path.parents:
        # The groups of the enclosing dataset may include test images.
        read_metadata(settings.data, listing, require_all=False)
    entries = _select_labelled(listing, settings.images.unlabelled, is_classification)
    if len({entry.split for entry in entries}) == 1:  # Such as one file, named test.parquet.
        for entry in entries:
            entry.split = ""
    classes = tuple(
        dict.fromkeys(map(normalize_name, known_classes or _collect_classes(path, listing)))
    )
    side = settings.classify.side if is_classification else SCENE_THUMBNAIL_SIDE
    if len(classes) > MAX_CLASSES or len(entries) > MAX_IMAGES:
        raise BadInput(f"{path} has more than {MAX_IMAGES:,} images or {MAX_CLASSES:,} classes")
    if 3 * side**2 * len(entries) > MAX_THUMBNAIL_BYTES:
        max_gib = MAX_THUMBNAIL_BYTES >> 30
        raise BadInput(f"{path} would take more than {max_gib} GiB of memory; lower classify.side")
    class_indices = {name: number for number, name in enumerate(classes)}
    samples = []
    sources = [(entry.name, entry.source) for entry in entries]
    for entry, image_info in zip(entries, _inspect_images(sources, side), strict=True):
        with listing.collect_errors():
            if isinstance(image_info, BadInput):
                raise image_info
            samples.append(_build_sample(entry, image_info, class_indices))
    if listing.problems:
        raise InvalidImagesError(listing.problems)
    if not samples:
        raise BadInput(f"{path} holds no labelled image")
    return ImageDataset(tuple(dict.fromkeys(listing.formats)), classes, samples, listing.notes)


def _inspect_images(
    sources: Sequence[tuple[str, ImageSource]], side: int
) -> Iterator[ImageInfo | BadInput]:
    """Yield the info or error of each of `sources`, in order.

    Files are decoded in threads; for small in-memory rows the overhead exceeds the gain.
    """
    chunks = [
        sources[start : start + DECODE_CHUNK_SIZE]
        for start in range(0, len(sources), DECODE_CHUNK_SIZE)
    ]
    in_files = any(isinstance(source, Path) for _, source in sources[:1])
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
    try:
        for chunk in (pool.map if in_files else map)(partial(_inspect_chunk, side=side), chunks):
            yield from chunk
    finally:
        pool.shutdown(cancel_futures=True)  # No thread may be left when the trainers fork.


def inspect_valid_images(
    sources: Sequence[tuple[str, ImageSource]], side: int
) -> Iterator[ImageInfo]:
    """Yield the info of `sources` up to the first corrupt image, then raise with all errors."""
    problems = []
    for image_info in _inspect_images(sources, side):
        if isinstance(image_info, BadInput):
            problems.append(str(image_info))
        elif not problems:
            yield image_info
    if problems:
        raise InvalidImagesError(problems)


def _inspect_chunk(
    sources: Sequence[tuple[str, ImageSource]], side: int
) -> list[ImageInfo | BadInput]:
    results: list[ImageInfo | BadInput] = []
    for name, source in sources:
        try:
            results.append(inspect_image(name, source, side))
        except BadInput as error:
            results.append(BadInput(str(error)))  # Without the traceback, which holds the file.
    return results


def _select_labelled(
    listing: DatasetListing, unlabelled: str, is_classification: bool
) -> list[ImageEntry]:
    """Apply the `unlabelled` policy. Such an image may not be empty, so the default is an error."""
    unlabelled_entries = [entry for entry in listing.entries if entry.annotations is None]
    if unlabelled_entries and unlabelled == "background" and not is_classification:
        listing.notes.append(
            f"{len(unlabelled_entries)} image(s) without labels count as background."
        )
        return listing.entries
    if unlabelled_entries and unlabelled == "skip":
        listing.notes.append(f"{len(unlabelled_entries)} image(s) without labels are left out.")
    else:
        missing_item, policies = (
            ("class", "skip") if is_classification else ("label file", "background or skip")
        )
        listing.problems += [
            f"{entry.name} has no {missing_item}; "
            f"give it one, or set images.unlabelled to {policies}"
            for entry in unlabelled_entries
        ]
    return [entry for entry in listing.entries if entry.annotations is not None]


def _collect_classes(path: Path, listing: DatasetListing) -> list[str]:
    """Return the declared classes in their order, followed by any others sorted by name."""
    used = {annotation.label for entry in listing.entries for annotation in entry.annotations or ()}
    numbered = all(name.isdecimal() for name in used)
    others = sorted(used, key=lambda name: (len(name) * numbered, name))
    classes = list(dict.fromkeys(map(normalize_name, [*listing.classes, *others])))
    first_spellings: dict[str, str] = {}
    for name in classes:
        if (
            len(name) > 1
            and (other_spelling := first_spellings.setdefault(name.casefold(), name)) != name
        ):
            raise BadInput(
                f"{path} has the classes '{other_spelling}' and '{name}'; "
                "spell them alike, or list both in images.classes"
            )
    return classes


def _build_sample(
    entry: ImageEntry, image_info: ImageInfo, class_indices: Mapping[str, int]
) -> Sample:
    annotations = entry.annotations or []
    if len(annotations) > MAX_BOXES:
        raise BadInput(f"{entry.name} has more than {MAX_BOXES:,} boxes")
    for annotation in annotations:
        if normalize_name(annotation.label) not in class_indices:
            known = ", ".join(class_indices)[:200]
            raise BadInput(
                f"{annotation.origin}: class '{annotation.label[:80]}' is none of {known}"
            )
    # A box that two files both give counts once.
    labelled = dict.fromkeys(
        (
            class_indices[normalize_name(annotation.label)],
            annotation.box and normalize_box(annotation, entry.name, image_info),
        )
        for annotation in annotations
    )
    boxes = [box for _, box in labelled if box]
    return Sample(
        name=entry.name,
        source=entry.source,
        width=image_info.width,
        height=image_info.height,
        boxes=np.array(boxes, np.float32) if boxes else NO_BOXES,
        labels=np.array([label for label, _ in labelled], np.int64),
        thumbnail=image_info.thumbnail,
        digest=image_info.digest,
        pixel_digest=image_info.pixel_digest,
        group=entry.group,
        subset=entry.subset,
        scene=entry.scene,
        owner=normalize_name(entry.owner),
        split=entry.split,
    )
