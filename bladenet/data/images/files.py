"""Finds and reads the files of an image dataset."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from bladenet.data.exports.encodings import detect_encoding
from bladenet.data.exports.tables import wrap_read_errors
from bladenet.data.images.samples import MAX_IMAGES, Split
from bladenet.errors import BadInput

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm",
    ".avif",
)  # fmt: skip
UNREADABLE_SUFFIXES = (".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".jxl", ".jp2")
YAML_SUFFIXES = (".yaml", ".yml")
IMAGE_DIRECTORIES = ("images", "jpegimages")
MAX_FILES = 3 * MAX_IMAGES
MAX_DEPTH = 8
MAX_LABEL_BYTES = 2**22  # Of a file that labels one image, or names the classes.
MAX_LIST_BYTES = 2**28  # Of a file with a line per image.
SPLIT_NAME_PATTERN = re.compile(
    r"(?i)(train(?:ing|val)?|val(?:id|idation)?|test(?:ing)?)(?:[-_ ]?set)?\d*"
)


def list_files(root: Path, excluded: Collection[Path] = ()) -> list[Path]:
    """Return every file under `root`, except hidden files, run directories and `excluded` paths."""
    if not root.is_dir():
        raise BadInput(f"no such file or directory: {root}")
    excluded_paths = {path.resolve() for path in excluded} - {root.resolve()}
    file_paths: list[Path] = []

    def visit_directory(directory: Path, ancestors: tuple[Path, ...]) -> None:
        real_path = directory.resolve()
        if (
            real_path in ancestors
            or real_path in excluded_paths
            or (ancestors and (directory / "run.json").exists())
        ):
            return
        if len(ancestors) > MAX_DEPTH:
            raise BadInput(f"{directory} lies more than {MAX_DEPTH} directories deep")
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise BadInput(f"cannot read {directory}: {error.strerror}") from error
        for entry in entries:
            if entry.name.startswith((".", "~$", "__MACOSX", "@eaDir")):
                continue
            if entry.is_dir():
                visit_directory(directory / entry.name, (*ancestors, real_path))
            elif not excluded_paths or real_path / entry.name not in excluded_paths:
                file_paths.append(directory / entry.name)
        if len(file_paths) > MAX_FILES:
            raise BadInput(f"{root} holds more than {MAX_FILES:,} files")

    visit_directory(root, ())
    return file_paths


def filter_by_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    """Return the `files` whose lower-case suffix is one of `suffixes`."""
    return [file for file in files if file.suffix.lower() in suffixes]


def filter_images(files: Sequence[Path]) -> list[Path]:
    """Return the images in `files`.

    A photo in an unsupported format raises `BadInput`, so that it is not dropped silently, unless a
    readable image has the same stem.
    """
    image_paths = filter_by_suffix(files, *IMAGE_SUFFIXES)
    if unreadable := filter_by_suffix(files, *UNREADABLE_SUFFIXES):
        readable_stems = {file.with_suffix("") for file in image_paths}
        for file in unreadable:
            if file.with_suffix("") not in readable_stems:
                raise BadInput(f"{file}: {file.suffix} files cannot be read; save them as JPEG")
    return image_paths


def list_images(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else every image under that directory."""
    if path.is_file():
        return [path]
    files = filter_images(list_files(path))
    if not files:
        raise BadInput(f"{path} holds no {', '.join(IMAGE_SUFFIXES)} file")
    return files


def read_bytes(file: Path, max_bytes: int) -> bytes:
    """Return the content of `file`; raise `BadInput` if it is unreadable or exceeds `max_bytes`."""
    try:
        if not file.is_file():
            raise BadInput(f"{file} is missing, or not a file")
        if file.stat().st_size > max_bytes:
            raise BadInput(f"{file} is larger than {max_bytes >> 20} MiB")
        return file.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from error


def read_text(file: Path, max_bytes: int = MAX_LABEL_BYTES) -> str:
    """Return `file`, of at most `max_bytes`, decoded with its detected encoding."""
    content = read_bytes(file, max_bytes)
    with wrap_read_errors(file):
        return content.decode(detect_encoding(content))


def read_lines(file: Path, max_bytes: int = MAX_LABEL_BYTES) -> list[str]:
    """Return the stripped, non-empty lines of `file`, which may have at most `max_bytes`."""
    return [
        line for raw_line in read_text(file, max_bytes).splitlines() if (line := raw_line.strip())
    ]


def split_path(path_text: str) -> tuple[str, ...]:
    """Split `path_text` from a label file into components, accepting Windows separators."""
    return PurePosixPath(path_text.strip().replace("\\", "/")).parts


def parse_split_name(name: str) -> Split:
    """Return the split that `name` denotes, or "". `valid` and `val2017` give `val`."""
    if not SPLIT_NAME_PATTERN.fullmatch(name):
        return ""
    splits_by_prefix: dict[str, Split] = {"tr": "train", "va": "val", "te": "test"}
    return splits_by_prefix[name[:2].lower()]


def find_split(names: Iterable[str]) -> Split:
    """Return the first split that one of `names` denotes, or ""."""
    return next(filter(None, map(parse_split_name, names)), "")


def infer_image_split(file: Path, root: Path) -> Split:
    """Infer the split of `file` from its directories under `root`."""
    return find_split(file.relative_to(root).parts[:-1])


def infer_index_split(file: Path, root: Path) -> Split:
    """Infer the split of an index `file` from its name, or else from its directories.

    For example, `instances_val2017` gives `val`.
    """
    return find_split(re.split(r"[\W_]+", file.stem)) or infer_image_split(file, root)


def find_nearest_image(file: Path, candidates: Sequence[Path]) -> Path | None:
    """Return the one of `candidates` that shares the most directory names with `file`.

    The candidates are images of the same name. A tie raises `BadInput`.
    """
    if len(candidates) < 2:
        return next(iter(candidates), None)
    names = {*file.parent.parts, *re.split(r"[\W_]+", file.stem)}

    def score_similarity(image: Path) -> tuple[int, int]:
        return len(names.intersection(image.parent.parts)), -len(image.parts)

    best, second = sorted(candidates, key=score_similarity, reverse=True)[:2]
    if score_similarity(best) == score_similarity(second):
        raise BadInput(f"{file} could label {best} or {second}; rename one")
    return best
