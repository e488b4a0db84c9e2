"""Distinguishes an image dataset from sensor data without importing the image libraries."""

from pathlib import Path

from bladenet.data.images import files
from bladenet.data.images.meta import META_FILE_NAME
from bladenet.data.images.parquet import has_image_column
from bladenet.errors import BadInput

MAX_IMAGES_PER_EXPORT = 10  # A directory with at most this many images per table is sensor data.


def is_image_dataset(path: Path) -> bool:
    """Return whether the file or directory at `path` is an image dataset, not sensor data."""
    try:
        file_paths = [path] if path.is_file() else files.list_files(path)
        if any(map(has_image_column, files.filter_by_suffix(file_paths, ".parquet")[:1])):
            return True
    except BadInput:  # The reader reports the error.
        return False
    if path.is_file():
        return bool(
            files.filter_by_suffix(file_paths, *files.YAML_SUFFIXES, ".json", *files.IMAGE_SUFFIXES)
        )
    image_paths = files.filter_by_suffix(
        file_paths, *files.IMAGE_SUFFIXES, *files.UNREADABLE_SUFFIXES
    )
    tables = files.filter_by_suffix(file_paths, ".csv", ".tsv", ".dat", ".parquet", ".xlsx")
    tables = [table for table in tables if table.name.lower() != META_FILE_NAME]
    return (
        len(image_paths) > MAX_IMAGES_PER_EXPORT * len(tables) or path / "data.yaml" in file_paths
    )
