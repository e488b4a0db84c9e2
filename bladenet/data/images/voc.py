"""Reads Pascal VOC datasets: XML files with class names and boxes in pixels.

An image may have several such files.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from bladenet.data.images import files
from bladenet.data.images.samples import Annotation, DatasetListing, ImageEntry, Split
from bladenet.errors import BadInput
from bladenet.extras import require_extra

with require_extra("images"):
    from defusedxml import DefusedXmlException, ElementTree

CORNERS = ("xmin", "ymin", "xmax", "ymax")
SPLIT_LISTS: dict[str, Split] = {"train": "train", "val": "val", "test": "test"}


def read_voc(
    root: Path, file_paths: Sequence[Path], image_paths: Sequence[Path], listing: DatasetListing
) -> None:
    """Append `image_paths` to `listing`, with annotations from the XML files in `file_paths`."""
    # The directories beside JPEGImages hold masks, under the same names.
    image_paths = [path for path in image_paths if "JPEGImages" in path.parts] or image_paths
    by_stem: defaultdict[str, list[Path]] = defaultdict(list)
    for image in image_paths:
        by_stem[image.stem].append(image)
    annotations: dict[Path, list[Annotation]] = {}
    for file in files.filter_by_suffix(file_paths, ".xml"):
        with listing.collect_errors():
            # A file that cannot be read is one problem, and its image is not a second one.
            if target_image := files.find_nearest_image(file, by_stem[file.stem]):
                annotations.setdefault(target_image, [])
            document = _parse_xml(file)
            if document.tag.lower() != "annotation":
                raise BadInput(f"{file} is not a Pascal VOC annotation")
            # Second, because it goes stale when files are renamed.
            declared_stem = Path(*files.split_path(document.findtext("filename", ""))[-1:]).stem
            if target_image := target_image or _find_unlabelled_image(file, by_stem[declared_stem]):
                annotations.setdefault(target_image, []).extend(_read_annotations(file, document))
            else:
                listing.notes.append(f"{file} labels an image that is not there.")
    splits = _read_split_lists(file_paths)
    for image in image_paths:
        split = splits.get(image.stem) or files.infer_image_split(image, root)
        listing.entries.append(ImageEntry(str(image), image, annotations.get(image), split))


def _find_unlabelled_image(file: Path, candidates: Sequence[Path]) -> Path | None:
    """Return the nearest of `candidates`, unless it has its own label file next to `file`."""
    image = files.find_nearest_image(file, candidates)
    return None if image is None or file.with_stem(image.stem).exists() else image


def _parse_xml(file: Path) -> Element:
    try:
        document: Element = ElementTree.fromstring(files.read_text(file).lstrip())
    except DefusedXmlException as error:
        raise BadInput(f"{file} declares XML entities, which no label file needs") from error
    except ParseError as error:
        raise BadInput(f"{file} is not XML: {error}") from error
    return document


def _read_annotations(file: Path, document: Element) -> list[Annotation]:
    width, height = (
        round(_read_number(str(file), document, f"size/{side}", "0"))
        for side in ("width", "height")
    )
    annotations = []
    for number, element in enumerate(document.findall("object"), start=1):
        origin = f"{file}, object {number}"
        if not (name := element.findtext("name", "").strip()):
            raise BadInput(f"{origin} has no name")
        x0, y0, x1, y1 = (_read_number(origin, element, f"bndbox/{corner}") for corner in CORNERS)
        annotations.append(Annotation(origin, name, (x0, y0, x1, y1), (width, height)))
    return annotations


def _read_number(origin: str, element: Element, path: str, default: str = "") -> float:
    text = element.findtext(path, "").strip() or default
    try:
        round(number := float(text))  # Neither NaN nor infinity can be rounded.
    except ValueError, OverflowError:
        raise BadInput(f"{origin}: {path} is '{text[:40]}', not a number") from None
    return number


def _read_split_lists(file_paths: Sequence[Path]) -> dict[str, Split]:
    """Return the split of each listed image, by file stem."""
    lists = [
        path for path in files.filter_by_suffix(file_paths, ".txt") if path.parent.name == "Main"
    ]
    return {
        name: split
        for stem, split in SPLIT_LISTS.items()
        for file in lists
        if file.stem == stem
        for name in files.read_lines(file, files.MAX_LIST_BYTES)
    }
