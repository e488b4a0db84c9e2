"""Detects the format of a file or directory and calls that format's reader."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from bladenet.data.images import files, yolo
from bladenet.data.images.class_directories import read_class_directories
from bladenet.data.images.coco import read_coco
from bladenet.data.images.meta import read_metadata
from bladenet.data.images.parquet import has_image_column, read_parquet
from bladenet.data.images.samples import DatasetListing, ImageEntry
from bladenet.data.images.voc import read_voc
from bladenet.errors import BadInput

PROBED_IMAGE_COUNT = 20
CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names")


def infer_image_task(path: Path) -> str:
    """Return `classify` or `detect`, according to the layout of the dataset at `path`."""
    file_paths = [path] if path.is_file() else files.list_files(path)
    if _find_image_tables(file_paths):
        return "classify"
    label_format = _detect_label_format(
        file_paths, image_paths := files.filter_by_suffix(file_paths, *files.IMAGE_SUFFIXES)
    )
    # Any JSON file is detected as COCO, and one may lie beside class directories.
    has_boxes = label_format and not (
        label_format == "COCO" and _has_class_directories(path, image_paths)
    )
    return (
        "detect" if has_boxes or path.is_file() or path / "data.yaml" in file_paths else "classify"
    )


def list_classification_dataset(
    path: Path, label: str | None, excluded: Collection[Path]
) -> DatasetListing:
    """List the images and classes at `path`, skipping `excluded`; `label` is a Parquet column."""
    root, file_paths = (
        (path.parent, [path]) if path.is_file() else (path, files.list_files(path, excluded))
    )
    if tables := _find_image_tables(file_paths):
        listing = DatasetListing(["Parquet"])
        read_parquet(root, tables, label, listing)
        return listing
    if path.is_file() or not (image_paths := files.filter_images(file_paths)):
        raise BadInput(f"{path} is neither Parquet nor a directory with a subdirectory per class")
    if _detect_label_format(file_paths, image_paths) in (
        "YOLO",
        "Pascal VOC",
    ) and not _has_class_directories(root, image_paths):
        raise BadInput(f"{path} has boxes for labels; train on it with --task detect")
    listing = DatasetListing(["class folders"])
    read_class_directories(root, image_paths, listing)
    read_metadata(root, listing)
    return listing


def list_detection_dataset(
    path: Path, classes: Sequence[str], excluded: Collection[Path]
) -> DatasetListing:
    """List the images and boxes at `path`, skipping `excluded`.

    `classes` supplies the names for YOLO labels that come without any.
    """
    if path.is_file():
        root, listing = _list_index_file(path)
    else:
        root, listing = path, _list_directory(path, files.list_files(path, excluded), classes)
    read_metadata(root, listing)
    return listing


def _find_image_tables(file_paths: Sequence[Path]) -> list[Path]:
    """Return the Parquet files that hold the images. Beside image files, one may be metadata."""
    tables = files.filter_by_suffix(file_paths, ".parquet")
    return [*filter(has_image_column, tables)] if files.filter_images(file_paths) else tables


def _has_class_directories(root: Path, image_paths: Sequence[Path]) -> bool:
    """Return whether `image_paths` span several directories that could be class names."""
    names = {candidate.parent.name.lower() for candidate in image_paths}
    names -= {root.name.lower(), *files.IMAGE_DIRECTORIES}
    return len([name for name in names if not files.parse_split_name(name)]) > 1


def _list_index_file(file: Path) -> tuple[Path, DatasetListing]:
    if files.filter_by_suffix([file], *files.YAML_SUFFIXES) and (values := yolo.read_config(file)):
        yolo.read_with_config(file, values, listing := DatasetListing(["YOLO"]))
        return file.parent, listing
    if not files.filter_by_suffix([file], ".json"):
        raise BadInput(f"{file} is neither a YOLO data.yaml nor a COCO file; or name a directory")
    root = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    image_paths = files.filter_by_suffix(files.list_files(root), *files.IMAGE_SUFFIXES)
    read_coco(root, [file], image_paths, listing := DatasetListing(["COCO"]))
    return root, listing


def _list_directory(
    root: Path, file_paths: Sequence[Path], classes: Sequence[str]
) -> DatasetListing:
    yaml_files = [
        candidate
        for candidate in files.filter_by_suffix(file_paths, *files.YAML_SUFFIXES)
        if candidate.parent == root
    ]
    if config_files := [candidate for candidate in yaml_files if yolo.read_config(candidate)]:
        if len(config_files) > 1:
            raise BadInput(
                f"{root} has {config_files[0].name} and {config_files[1].name}; name one"
            )
        return _list_index_file(config_files[0])[1]
    image_paths = files.filter_images(file_paths)
    if not image_paths:
        raise BadInput(f"{root} holds no images")
    class_list_files = [
        candidate for candidate in file_paths if candidate.name.lower() in CLASS_LIST_NAMES
    ]
    if parts := _find_nested_datasets(root, file_paths):
        root_class_lists = [candidate for candidate in class_list_files if candidate.parent == root]
        return _merge_datasets(parts, _read_class_list(root_class_lists) or classes)
    label_format = _detect_label_format(file_paths, image_paths)
    listing = DatasetListing([label_format], _read_class_list(class_list_files))
    if label_format == "Pascal VOC":
        read_voc(root, file_paths, image_paths, listing)
    elif label_format == "YOLO":
        # A subdirectory of a dataset, such as --test set/test, uses the dataset's class indices.
        listing.classes = listing.classes or _read_parent_classes(root) or list(classes)
        yolo.read_without_config(root, image_paths, listing)
    elif label_format == "COCO":
        read_coco(root, files.filter_by_suffix(file_paths, ".json"), image_paths, listing)
        listed = {entry.source for entry in listing.entries}
        listing.entries += [
            ImageEntry(str(candidate), candidate, None)
            for candidate in image_paths
            if candidate not in listed
        ]
    else:
        raise BadInput(f"{root} has images, but no labels in YOLO, Pascal VOC or COCO format")
    return listing


def _detect_label_format(file_paths: Sequence[Path], image_paths: Sequence[Path]) -> str:
    stems = {candidate.stem for candidate in image_paths}
    if any(candidate.stem in stems for candidate in files.filter_by_suffix(file_paths, ".xml")):
        return "Pascal VOC"
    if any(candidate.stem in stems for candidate in files.filter_by_suffix(file_paths, ".txt")):
        return "YOLO"
    # A JSON file named after an image, as photo libraries export, is only that image's metadata.
    if any(
        candidate.name.split(".")[0] not in stems
        for candidate in files.filter_by_suffix(file_paths, ".json")
    ):
        return "COCO"
    if any(
        map(yolo.find_label_file, image_paths[:PROBED_IMAGE_COUNT])
    ):  # The directory holds only a dataset's images.
        return "YOLO"
    return "Pascal VOC" if files.filter_by_suffix(file_paths, ".xml") else ""


def _read_class_list(class_list_files: Sequence[Path]) -> list[str]:
    first, *others = [files.read_lines(candidate) for candidate in class_list_files] or [[]]
    for file, other in zip(class_list_files[1:], others, strict=True):
        if other != first:
            raise BadInput(f"{class_list_files[0]} and {file} name different classes")
    return first


def _read_parent_classes(root: Path) -> list[str]:
    for directory in root.parents[:2]:
        if (file := directory / "data.yaml").is_file() and (values := yolo.read_config(file)):
            return yolo.parse_class_names(file, values)
    return []


def _find_nested_datasets(root: Path, file_paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the files of each subdirectory, if every one is a dataset with images and labels."""
    files_by_directory: defaultdict[Path, list[Path]] = defaultdict(list)
    for file in file_paths:
        top, *rest = file.parts[len(root.parts) :]
        files_by_directory[root / top if rest else root].append(file)
    images_by_directory = {
        top: files.filter_by_suffix(directory_files, *files.IMAGE_SUFFIXES)
        for top, directory_files in files_by_directory.items()
    }
    datasets = {
        top: directory_files
        for top, directory_files in files_by_directory.items()
        if images_by_directory[top]
    }
    are_complete = all(
        top != root
        and top.name.lower() not in files.IMAGE_DIRECTORIES
        and not files.parse_split_name(top.name)
        and _detect_label_format(directory_files, images_by_directory[top])
        for top, directory_files in datasets.items()
    )
    return datasets if are_complete else {}


def _merge_datasets(parts: dict[Path, list[Path]], classes: Sequence[str]) -> DatasetListing:
    merged = DatasetListing()
    for directory, file_paths in parts.items():
        part = _list_directory(directory, file_paths, classes)
        read_metadata(directory, part)
        for entry in part.entries if len(parts) > 1 else ():
            entry.owner = directory.name
        merged.formats += part.formats
        merged.classes = list(dict.fromkeys([*merged.classes, *part.classes]))
        merged.entries += part.entries
        merged.notes += part.notes
        merged.problems += part.problems
    return merged
