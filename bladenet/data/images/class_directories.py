"""Reads classification datasets with one directory per class.

The class directories may be nested in per-peer and per-split directories.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from bladenet.data.images import files
from bladenet.data.images.samples import Annotation, DatasetListing, ImageEntry
from bladenet.errors import BadInput

PathParts = tuple[str, ...]


def read_class_directories(
    root: Path, image_paths: Sequence[Path], listing: DatasetListing
) -> None:
    """Append each of `image_paths` to `listing`, labelled by its directory under `root`."""
    paths = {
        directory: directory.relative_to(root).parts
        for directory in {p.parent for p in image_paths}
    }
    split_directories = _find_split_directories(root, paths.values())
    class_paths, splits = {}, {}
    for directory, parts in paths.items():
        roles = [
            (part, parts[: depth + 1] in split_directories) for depth, part in enumerate(parts)
        ]
        splits[directory] = files.find_split(part for part, is_split in roles if is_split)
        others = (part for part, is_split in roles if not is_split)
        class_paths[directory] = tuple(part for part in others if part.lower() != "images")
    has_owners = _has_owners(root, {*filter(None, class_paths.values())})
    for image in image_paths:
        entry = ImageEntry(str(image), image, None, splits[image.parent])
        if parts := class_paths[image.parent]:
            entry.owner, label = parts[:2] if has_owners else ("", parts[0])
            entry.annotations = [Annotation(str(image), label)]
        listing.entries.append(entry)


def _find_split_directories(root: Path, paths: Collection[PathParts]) -> set[PathParts]:
    """Return the directories that, like all their siblings, are named after a split.

    A `train` directory next to `bus` is therefore a class.
    """
    children: defaultdict[PathParts, set[str]] = defaultdict(set)
    for parts in paths:
        for depth, part in enumerate(parts):
            children[parts[:depth]].add(part)
    split_directories = set()
    for parent, names in children.items():
        candidates = {(*parent, name) for name in names if files.parse_split_name(name)}
        if len(candidates) == len(names):
            split_directories |= candidates
        elif any(children.get(candidate, set()) - {"images"} for candidate in candidates):
            unexpected_directory = root.joinpath(
                *parent, min(n for n in names if not files.parse_split_name(n))
            )
            raise BadInput(
                f"{unexpected_directory} lies beside the directories of splits, "
                "but is no train, val or test"
            )
    return split_directories


def _has_owners(root: Path, class_paths: set[PathParts]) -> bool:
    """Return whether the top directories are peers, as in `north/rust` and `south/rust`."""
    nested = {parts[:2] for parts in class_paths if len(parts) > 1}
    flat = {parts[0] for parts in class_paths if len(parts) == 1}
    top_directories = {top for top, _ in nested}
    has_shared_class = max(Counter(label for _, label in nested).values(), default=0) > 1
    if top_directories <= flat and not has_shared_class:
        return False
    if not flat and (has_shared_class or len(top_directories) == 1):
        return True
    raise BadInput(
        f"{root.joinpath(*max(nested))} could be a class, or a part of the class above it; "
        "lay all the images out as class/image, or all as peer/class/image"
    )
