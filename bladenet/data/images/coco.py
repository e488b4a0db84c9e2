"""Reads COCO datasets: JSON files that list images, classes and boxes in pixels."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from bladenet.data.images import files
from bladenet.data.images.samples import Annotation, DatasetListing, ImageEntry
from bladenet.errors import BadInput

MAX_JSON_BYTES = 2**30  # Twice that of COCO's own training set.

Id = int | str


class CocoImage(msgspec.Struct):
    """An element of a COCO file's `images`."""

    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None


class CocoCategory(msgspec.Struct):
    """An element of a COCO file's `categories`."""

    id: Id
    name: str | int
    supercategory: str | None = None


class CocoAnnotation(msgspec.Struct):
    """An element of a COCO file's `annotations`; `bbox` is x, y, width, height in pixels."""

    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = None


class CocoDocument(msgspec.Struct):
    """The parts of a COCO file that detection needs."""

    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoAnnotation]


class CocoProbe(msgspec.Struct):
    """Undecoded top-level keys, which distinguish COCO from other JSON without a full parse."""

    images: msgspec.Raw = msgspec.Raw()
    categories: msgspec.Raw = msgspec.Raw()


def read_coco(
    root: Path, json_files: Sequence[Path], image_paths: Sequence[Path], listing: DatasetListing
) -> None:
    """Append the images listed in `json_files` to `listing`; each must be in `image_paths`."""
    by_name: defaultdict[str, list[Path]] = defaultdict(list)
    for image in image_paths:
        by_name[image.name].append(image)
    entries: dict[Path, ImageEntry] = {}
    # Captions and key points describe the same images once more.
    for file in [
        candidate for candidate in json_files if candidate.stem.startswith("instances")
    ] or json_files:
        coco = _decode_document(file)
        if coco is None:
            continue
        annotations = _read_annotations(file, coco, listing)
        for coco_image in coco.images:
            with listing.collect_errors():
                image = _resolve_image_path(file, coco_image.file_name, by_name)
                entry = entries.setdefault(image, ImageEntry(str(image), image, None))
                entry.annotations = (entry.annotations or []) + annotations[str(coco_image.id)]
                split = files.infer_index_split(file, root) or files.infer_image_split(image, root)
                entry.split = max(entry.split, split, key=("", "train", "val", "test").index)
    if not entries and not listing.problems:
        raise BadInput(f"{json_files[0]} is not COCO: it needs images, annotations and categories")
    listing.entries += entries.values()


def _decode_document(file: Path) -> CocoDocument | None:
    content = files.read_bytes(file, MAX_JSON_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        probe = msgspec.json.decode(content, type=CocoProbe | list[msgspec.Raw])
        if isinstance(probe, list) or not (probe.images and probe.categories):
            return None
        return msgspec.json.decode(content, type=CocoDocument, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInput(f"{file} cannot be read as COCO: {error}") from error


def _read_annotations(
    file: Path, coco: CocoDocument, listing: DatasetListing
) -> dict[str, list[Annotation]]:
    """Return the annotations by image id, and add the classes of `file` to `listing`."""
    images_by_id = {str(image.id): image for image in coco.images}
    names = {str(category.id): str(category.name).strip() for category in coco.categories}
    if len(images_by_id) < len(coco.images) or len(names) < len(coco.categories):
        raise BadInput(f"{file} gives one id to two images, or to two categories")
    annotations: dict[str, list[Annotation]] = {key: [] for key in images_by_id}
    for number, record in enumerate(coco.annotations, start=1):
        coco_image = images_by_id.get(str(record.image_id))
        name = names.get(str(record.category_id))
        origin = f"{file}, annotation {number}"
        if coco_image is None:
            listing.problems.append(f"{origin}: no image has the id {record.image_id}")
        elif not name:
            listing.problems.append(f"{origin}: category {record.category_id} is unknown")
        elif not record.iscrowd:
            (x, y, width, height) = record.bbox
            declared_size = (coco_image.width or 0, coco_image.height or 0)
            annotations[str(coco_image.id)].append(
                Annotation(origin, name, (x, y, x + width, y + height), declared_size)
            )
    if crowd_count := sum(bool(record.iscrowd) for record in coco.annotations):
        listing.notes.append(f"{file} marks {crowd_count} crowd(s), which are left out.")
    # Some exports list the name of the whole set as a category, above all the others.
    used = {names.get(str(record.category_id)) for record in coco.annotations}
    supercategories = {
        category.supercategory
        for category in coco.categories
        if category.supercategory != category.name
    }
    class_names = [name for name in names.values() if name in used or name not in supercategories]
    listing.classes = list(dict.fromkeys([*listing.classes, *class_names]))
    return annotations


def _resolve_image_path(file: Path, path_text: str, by_name: defaultdict[str, list[Path]]) -> Path:
    parts = files.split_path(path_text) or ("",)
    same_name_paths = by_name[parts[-1]]
    suffix_matches = [path for path in same_name_paths if path.parts[-len(parts) :] == parts]
    image = files.find_nearest_image(file, suffix_matches or same_name_paths)
    if image is None:
        raise BadInput(f"{file} lists {path_text[:200]}, which is not there")
    return image
