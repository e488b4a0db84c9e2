"""Reads classification datasets in Parquet, with an encoded-image column and a class column."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from bladenet.data.exports.tables import normalize_column_name, wrap_read_errors
from bladenet.data.images import files
from bladenet.data.images.meta import META_COLUMNS, apply_metadata
from bladenet.data.images.samples import (
    MAX_IMAGES,
    Annotation,
    DatasetListing,
    ImageEntry,
    ImageSource,
)
from bladenet.errors import BadInput

LABEL_COLUMNS = ("label", "labels", "class", "fine_label", "category")


def read_parquet(
    root: Path, tables: Sequence[Path], label: str | None, listing: DatasetListing
) -> None:
    """Append the rows of `tables` to `listing`, with classes from the column `label`.

    A file or directory directly under `root` is a peer, unless it is named after a split.
    """
    for file in tables:
        with wrap_read_errors(file):
            entries = _read_entries(file, label, listing)
        top = file.relative_to(root).with_suffix("").parts[0]
        split = files.infer_index_split(file, root)
        is_owner = not (files.infer_index_split(root / top, root) or "-of-" in top)
        for entry in entries:
            entry.split, entry.owner = entry.split or split, entry.owner or top * is_owner
        listing.entries += entries


def read_parquet_images(file: Path) -> list[tuple[str, ImageSource]]:
    """Return the name and image of each row of `file`, with or without a class."""
    with wrap_read_errors(file):
        rows = _scan_parquet(file)
        images = rows.select(pl.selectors.by_name(_select_image_column(rows, MAX_IMAGES))).collect()
    rows_with_origin = (
        (f"{file}, row {n}", value) for n, value in enumerate(images.to_series(), start=1)
    )
    return [
        (origin, _resolve_image_source(file, origin, value)) for origin, value in rows_with_origin
    ]


def has_image_column(file: Path) -> bool:
    """Return whether the Parquet `file` has a column of encoded images."""
    with wrap_read_errors(file):
        return bool(_find_image_columns(_scan_parquet(file).collect_schema()))


def _scan_parquet(file: Path) -> pl.LazyFrame:
    return pl.scan_parquet(file, glob=False, hive_partitioning=False)


def _find_image_columns(schema: pl.Schema) -> list[str]:
    return [
        name
        for name, dtype in schema.items()
        if dtype == pl.Binary or (isinstance(dtype, pl.Struct) and "bytes" in dtype.to_schema())
    ]


def _select_image_column(rows: pl.LazyFrame, max_rows: int) -> str:
    images = _find_image_columns(rows.collect_schema())
    if not images:
        raise BadInput("has no column of images, as bytes or as {bytes, path}")
    if rows.select(pl.len()).collect().item() > max_rows:
        raise BadInput(f"brings the set to more than {MAX_IMAGES:,} images")
    return next(
        (name for name in images if normalize_column_name(name) in ("image", "img")), images[0]
    )


def _read_entries(file: Path, label: str | None, listing: DatasetListing) -> list[ImageEntry]:
    rows = _scan_parquet(file)
    schema = rows.collect_schema()
    image = _select_image_column(rows, MAX_IMAGES - len(listing.entries))
    scalar_columns = {
        normalize_column_name(name): name for name, dtype in schema.items() if not dtype.is_nested()
    }
    label_keys = [normalize_column_name(label)] if label else LABEL_COLUMNS
    column = next((scalar_columns[key] for key in label_keys if key in scalar_columns), None)
    if column is None:
        raise BadInput(
            f"has no column '{label_keys[0]}' with one class a row; name it with --label"
        )
    metadata_columns = {
        key: scalar_columns[key]
        for key in META_COLUMNS
        if key in scalar_columns and scalar_columns[key] != column
    }
    table = rows.select(pl.selectors.by_name(image, column, *metadata_columns.values())).collect()
    names = _read_class_names(file, column) if schema[column].is_numeric() else []
    listing.classes = list(dict.fromkeys([*listing.classes, *names]))
    entries = []
    for number, row in enumerate(table.iter_rows(named=True), start=1):
        origin = f"{file}, row {number}"
        with listing.collect_errors():
            annotations = _parse_label(origin, row[column], names)
            entries.append(
                entry := ImageEntry(
                    origin, _resolve_image_source(file, origin, row[image]), annotations
                )
            )
            apply_metadata(
                entry,
                {key: _format_cell(row[name]) for key, name in metadata_columns.items()},
                file.parent,
            )
    return entries


def _read_class_names(file: Path, column: str) -> list[str]:
    """Return the class names of `column`, which Hugging Face stores in the metadata of `file`."""
    try:
        features = json.loads(pl.read_parquet_metadata(file)["huggingface"])["info"]["features"]
        return [str(name).strip() for name in features[column]["names"]]
    except KeyError, TypeError, ValueError, RecursionError:
        return []


def _format_cell(value: Any) -> str:
    """Return `value` as text. An integer column with nulls is often stored as floats."""
    if isinstance(value, float):
        value = int(value) if value.is_integer() else None if value != value else value
    return "" if value is None else str(value).strip()


def _parse_label(origin: str, value: Any, names: Sequence[str]) -> list[Annotation] | None:
    label = _format_cell(value)
    if not label or (names and label == "-1"):  # Hugging Face's mark for a withheld label.
        return None
    if names and not (label.isdecimal() and int(label) < len(names)):
        raise BadInput(f"{origin}: class {label} is unknown; there are 0 to {len(names) - 1}")
    return [Annotation(origin, names[int(label)] if names else label)]


def _resolve_image_source(file: Path, origin: str, value: Any) -> ImageSource:
    content, path = (value["bytes"], value.get("path")) if isinstance(value, dict) else (value, "")
    if isinstance(content, bytes) and content:
        return content
    parts = files.split_path(str(path or ""))
    if not parts or {"/", ".."} & {*parts}:
        raise BadInput(f"{origin} has no image, nor the path of one below {file.parent}")
    return file.parent.joinpath(*parts)
