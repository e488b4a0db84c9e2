"""Reads meta.csv, which gives each image's group, subset, scene, peer and split."""

import csv
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from bladenet.data.exports.cells import MISSING_VALUE_WORDS
from bladenet.data.exports.headers import SEPARATORS
from bladenet.data.exports.tables import SAMPLE_ROWS, normalize_column_name
from bladenet.data.images import files
from bladenet.data.images.samples import DatasetListing, ImageEntry, normalize_name
from bladenet.errors import BadInput

META_FILE_NAME = "meta.csv"
FILE_COLUMNS = ("file", "file_name", "filename", "image", "path")
META_COLUMNS = ("group", "subset", "scene", "peer", "split")

MetadataRow = Mapping[str, str]


def read_metadata(root: Path, listing: DatasetListing, require_all: bool = True) -> None:
    """Apply the meta.csv in `root`, if there is one, to the entries of `listing`.

    With `require_all`, every image needs a row, because an omitted image could leak its group.
    """
    file = next((path for path in root.glob("*") if path.name.lower() == META_FILE_NAME), None)
    if file is None:
        return
    rows = _read_rows(file)
    entry_sources = [(entry, entry.source) for entry in listing.entries]
    # A row may give any path suffix that matches exactly one image.
    suffix_lists = [
        _list_path_suffixes(source) if isinstance(source, Path) else []
        for _, source in entry_sources
    ]
    match_counts = Counter(
        path_suffix
        for entry_suffixes in suffix_lists
        for path_suffix in entry_suffixes
        if path_suffix in rows
    )
    for (entry, source), path_suffixes in zip(entry_sources, suffix_lists, strict=True):
        with listing.collect_errors():
            path_suffix = next((suffix for suffix in path_suffixes if suffix in rows), None)
            if (
                path_suffix
                and match_counts[path_suffix] > 1
                and root.joinpath(*path_suffix) != source
            ):
                raise BadInput(
                    f"{file}: several images are named {'/'.join(path_suffix)}; give paths"
                )
            if path_suffix:
                apply_metadata(entry, rows[path_suffix], file)
            elif require_all and path_suffixes and entry.annotations is not None:
                raise BadInput(f"{entry.name} has no row in {file}")


def apply_metadata(entry: ImageEntry, row: MetadataRow, scope: Path) -> None:
    """Copy the values of `row` to `entry`. Group names are local to `scope`."""
    if (
        group := normalize_name(row.get("group", "")).casefold()
    ) and group not in MISSING_VALUE_WORDS:
        entry.group = f"{scope}:{group}"
    entry.subset = normalize_name(row.get("subset", "")).casefold() or entry.subset
    entry.scene = normalize_name(row.get("scene", "")).casefold() or entry.scene
    entry.owner = row.get("peer") or entry.owner
    if split_text := row.get("split"):
        entry.split = files.parse_split_name(split_text)
        if not entry.split:
            raise BadInput(
                f"{entry.name}: its split is '{split_text[:40]}', not train, val or test"
            )


def _list_path_suffixes(image: Path) -> list[tuple[str, ...]]:
    """Return the trailing parts of the `image` path, longest first, and finally its stem."""
    return [*(image.parts[start:] for start in range(len(image.parts))), (image.stem,)]


def _read_rows(file: Path) -> dict[tuple[str, ...], MetadataRow]:
    lines = files.read_lines(file, files.MAX_LIST_BYTES)
    rows: dict[tuple[str, ...], MetadataRow] = {}
    try:
        start, separator, header = _find_header(file, lines)
        file_column = next(key for key in FILE_COLUMNS if key in header)
        for cells in csv.reader(lines[start:], delimiter=separator, skipinitialspace=True):
            row = dict(zip(header, map(str.strip, cells), strict=False))
            if not row.get(file_column) or normalize_column_name(row[file_column]) == file_column:
                continue
            if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                raise BadInput(f"{file}: the row of {row[file_column]} does not fit the header")
            metadata = {key: row[key] for key in META_COLUMNS if key in row}
            if rows.setdefault(files.split_path(row[file_column]), metadata) != metadata:
                raise BadInput(f"{file} has two different rows for {row[file_column]}")
    except csv.Error as error:
        raise BadInput(f"{file} cannot be read: {error}") from error
    return rows


def _find_header(file: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the number of lines before the data rows, the separator and the column keys."""
    for number, line in enumerate(lines[:SAMPLE_ROWS], start=1):
        for separator in SEPARATORS:
            header = [
                normalize_column_name(cell)
                for cell in next(csv.reader([line], delimiter=separator))
            ]
            if {*header} & {*FILE_COLUMNS} and {*header} & {*META_COLUMNS}:
                return number, separator, header
    raise BadInput(f"{file} needs a column 'file', and one of {', '.join(META_COLUMNS)}")
