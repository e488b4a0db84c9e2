"""Reads YOLO datasets: one text file per image, with a class and a normalized box per line."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bladenet.data.images import files
from bladenet.data.images.samples import Annotation, DatasetListing, ImageEntry, Split
from bladenet.errors import BadInput
from bladenet.extras import require_extra

with require_extra("images"):
    import yaml

SPLITS: tuple[Split, ...] = ("train", "val", "test")
BOX_VALUE_COUNT = 4
MIN_POLYGON_VALUE_COUNT = 6


def read_config(file: Path) -> dict[str, Any] | None:
    """Return the content of a data.yaml `file`, or None if it is unrelated YAML."""
    try:
        # This loader keeps every value as text, so a class may be named `no` or `010`.
        values = yaml.load(files.read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise BadInput(f"{file} is not YAML: {' '.join(str(error).split())[:200]}") from error
    return values if isinstance(values, dict) and values.keys() & {"names", "nc"} else None


def read_with_config(file: Path, config: dict[str, Any], listing: DatasetListing) -> None:
    """Append the images and labels that `config`, the content of `file`, specifies to `listing`."""
    listing.classes = parse_class_names(file, config)
    splits = {split: _list_split_images(file, config, split, listing) for split in SPLITS}
    if not any(splits.values()):
        splits["train"] = files.list_images(file.parent)
    # The format demands `val`, so a set with no split names its images twice.
    splits["val"], splits["test"] = (
        [] if set(splits[split]) == set(splits["train"]) else splits[split]
        for split in ("val", "test")
    )
    split_by_image = {image: split for split in SPLITS for image in splits[split]}
    for image, split in split_by_image.items():
        _add_entry(image, split, listing, has_keypoints="kpt_shape" in config)


def read_without_config(root: Path, image_paths: Sequence[Path], listing: DatasetListing) -> None:
    """Append `image_paths` of a dataset without data.yaml; `listing` must have its classes."""
    if not listing.classes:
        raise BadInput(
            f"{root} has YOLO labels but does not name its classes; "
            "add a data.yaml or classes.txt, or set images.classes"
        )
    for image in image_paths:
        _add_entry(image, files.infer_image_split(image, root), listing, has_keypoints=False)


def find_label_file(image: Path) -> Path | None:
    """Return the label file of `image`: under `labels` in place of `images`, or else adjacent."""
    sibling = image.with_suffix(".txt")
    candidates = [
        Path(*sibling.parts[:depth], name, *sibling.parts[depth + 1 :])
        for depth, part in enumerate(sibling.parts)
        if part.lower() in files.IMAGE_DIRECTORIES
        for name in ("Labels", "labels")
    ]
    return next(filter(Path.is_file, [*reversed(candidates), sibling]), None)


def parse_class_names(file: Path, config: dict[str, Any]) -> list[str]:
    """Return the validated class names of `config`, the content of `file`."""
    names, count = config.get("names"), config.get("nc")
    if isinstance(names, dict):
        if set(names) != {str(number) for number in range(len(names))}:
            raise BadInput(f"{file}: the {len(names)} classes must be numbered from 0, in full")
        names = [names[str(number)] for number in range(len(names))]
    if not (names and isinstance(names, list) and all(isinstance(n, str) and n for n in names)):
        raise BadInput(f"{file}: `names` must list the names of the classes")
    if count not in (None, str(len(names))):
        raise BadInput(f"{file}: `nc` does not agree with the {len(names)} classes of `names`")
    return [name.strip() for name in names]


def _list_split_images(
    file: Path, config: dict[str, Any], split: Split, listing: DatasetListing
) -> list[Path]:
    """Return the images of `split`, which names directories or text files of image paths."""
    split_value, base = config.get(split) or [], config.get("path") or "."
    locations = [split_value] if isinstance(split_value, str) else split_value
    if not isinstance(locations, list) or not all(
        isinstance(item, str) for item in (base, *locations)
    ):
        raise BadInput(f"{file}: `path` and `{split}` must name directories")
    bases = [file.parent, _resolve_path([file.parent], base) or file.parent]
    images = []
    for location in dict.fromkeys(item for item in locations if item not in ("null", "~")):
        resolved_path = _resolve_path(bases, location)
        if resolved_path is None and split == "train":
            raise BadInput(f"{file}: the training images, {location}, are not there")
        if resolved_path is None:  # Exports name all three splits, also those that they lack.
            listing.notes.append(f"{file} names {split} images, {location}, which are not there.")
        elif resolved_path.is_dir():
            images += files.filter_images(files.list_files(resolved_path))
        else:
            for line in files.read_lines(resolved_path, files.MAX_LIST_BYTES):
                if image := _resolve_path([resolved_path.parent, *bases], line):
                    images.append(image)
                else:
                    listing.problems.append(
                        f"{resolved_path} lists {line[:200]}, which is not there"
                    )
    return images


def _resolve_path(bases: Sequence[Path], path_text: str) -> Path | None:
    """Resolve `path_text` against `bases`, accepting a match of its trailing components.

    A moved dataset keeps the paths of the machine that created it. Paths inside the dataset take
    precedence, because exports write `../train` for their own `train`.
    """
    parts = files.split_path(path_text)
    relative_parts = [part for part in parts if part not in ("/", "..")][-files.MAX_DEPTH :]
    suffix_paths = [
        base.joinpath(*relative_parts[start:])
        for start in range(len(relative_parts))
        for base in bases
    ]
    full_paths = [base.joinpath(*parts) for base in bases]
    try:
        resolved_path = next(
            filter(Path.exists, [*suffix_paths[: len(bases)], *full_paths, *suffix_paths]), None
        )
    except OSError, ValueError:  # No file could have such a name.
        return None
    return resolved_path and Path(os.path.normpath(resolved_path))


def _add_entry(image: Path, split: Split, listing: DatasetListing, has_keypoints: bool) -> None:
    with listing.collect_errors():
        annotations = None
        if file := find_label_file(image):
            lines = enumerate(files.read_text(file).splitlines(), start=1)
            annotations = [
                _parse_annotation(f"{file}, line {number}", line, listing.classes, has_keypoints)
                for number, line in lines
                if line.strip()
            ]
        listing.entries.append(ImageEntry(str(image), image, annotations, split))


def _parse_annotation(
    origin: str, line: str, classes: Sequence[str], has_keypoints: bool
) -> Annotation:
    """Parse one label `line`. A polygon or a rotated box becomes its axis-aligned bounding box."""
    try:
        number, *values = (float(word.replace(",", ".")) for word in line.split())
    except ValueError:
        number, values = 0, []
    values = values if all(map(math.isfinite, values)) else []
    if len(values) == BOX_VALUE_COUNT or (has_keypoints and len(values) > BOX_VALUE_COUNT):
        x, y, width, height = values[:BOX_VALUE_COUNT]
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    elif len(values) >= MIN_POLYGON_VALUE_COUNT and len(values) % 2 == 0:
        box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    else:
        raise BadInput(f"{origin}: expected 'class x y width height', not '{line.strip()[:80]}'")
    if not (number.is_integer() and 0 <= number < len(classes)):
        raise BadInput(f"{origin}: class {number:g} is unknown; there are 0 to {len(classes) - 1}")
    return Annotation(origin, classes[int(number)], box)
