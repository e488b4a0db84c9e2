"""Lists export files, and derives a turbine's name from the path if the file has none."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from bladenet.data.channels import ESSENTIAL_CHANNELS
from bladenet.data.exports.tables import SUFFIXES
from bladenet.data.records import SensorRecord
from bladenet.data.vocabulary import parse_name, split_signal_name
from bladenet.errors import BadInput

MAX_DEPTH = 3  # Such as farm/turbine/year/month.csv.
MONTH_NAME = (
    r"(jan(uary?)?|feb(ruary?)?|m[aä]r(ch|z)?|apr(il)?|ma[iy]|jun[ei]?|jul[iy]?|aug(ust)?"
    r"|sep(t(ember)?)?|o[ck]t(ober)?|nov(ember)?|de[cz](ember)?)"
)
YEAR, MONTH, DAY = r"(19|20)\d\d", r"(0[1-9]|1[0-2])", r"[0-3]\d"
PERIOD = re.compile(
    rf"(?i)(?<![^\W_])({YEAR}[-_. ]?({MONTH}([-_.]?{DAY})?|q[1-4]|w\d\d|{MONTH_NAME})"
    rf"|{DAY}[-.]{DAY}[-.]{YEAR}|{MONTH}[-.]{YEAR}|{MONTH_NAME}([-_. ]?{YEAR})?)(?![^\W_])"
)
LONE_YEAR = re.compile(rf"(?<![^\W_]){YEAR}(?![^\W_])")
MAX_OVERLAP_FRACTION = 0.5  # Exports of one turbine overlap by less, exports of two by more.


def list_export_files(
    path: Path, recursive: bool, excluded: Sequence[Path | None] = ()
) -> list[Path]:
    """Return the supported files at `path`, including subdirectories if `recursive`.

    Hidden files, run directories and the `excluded` paths are skipped.
    """
    if not path.exists():
        raise BadInput(f"no such file or directory: {path}")
    if not path.is_dir():
        return [path]
    run_directories = [
        entry.parent for depth in (1, 2) for entry in path.glob("*/" * depth + "run.json")
    ]
    excluded_paths = {entry.resolve() for entry in (*excluded, *run_directories) if entry}
    excluded_paths -= {path.resolve(), *path.resolve().parents}
    files = [
        file
        for depth in range(MAX_DEPTH + 1 if recursive else 1)
        for file in path.glob("*/" * depth + "*")
        if file.suffix.lower() in SUFFIXES
        and file.is_file()
        and excluded_paths.isdisjoint([file.resolve(), *file.resolve().parents])
        and not any(part.startswith((".", "~$", "__")) for part in file.relative_to(path).parts)
    ]
    if not files:
        raise BadInput(f"{path} holds no {', '.join(SUFFIXES)} file")
    return sorted(files)


def strip_dates(name: str) -> str:
    """Remove dates from `name`: `T01_2024-03` gives `T01`."""
    rest = PERIOD.sub("", name)
    # In `turbine_2001`, the number may be the turbine's only identifier.
    if not re.search(r"[^\W_]", without_year := LONE_YEAR.sub("", rest)) or re.search(
        r"\d", without_year
    ):
        rest = without_year
    return name if rest == name else re.sub(r"([-_. ])[-_. ]+", r"\1", rest).strip("-_. ")


def derive_turbine_names(root: Path, unnamed: Mapping[Path, SensorRecord]) -> dict[Path, str]:
    """Name the turbine of each `unnamed` file after its subdirectory of `root`.

    If there is none, or its files overlap in time, the file name is used as well.
    """
    if root.is_file() and len(unnamed) == 1:
        return dict.fromkeys(unnamed, strip_dates(root.stem) or root.stem)
    files_by_directory: dict[str, list[Path]] = {}
    for file in unnamed:
        parent_parts = file.relative_to(root).parts[:-1]
        part_names = (
            _get_turbine_name(part.removesuffix(file.suffix), unnamed[file])
            for part in parent_parts
        )
        files_by_directory.setdefault("-".join(filter(None, part_names)), []).append(file)
    names = {}
    for directory_name, files in files_by_directory.items():
        records = [unnamed[file] for file in files]
        # An empty or unreadable file has no times to compare, so the file names decide.
        stems = {
            strip_dates(file.stem) for file in files if "turbine" in parse_name(file.stem).meanings
        }
        names_differ = len(stems) == len(files) > 1 and sum(map(bool, records)) < 2
        one_turbine = directory_name and not (names_differ or _are_concurrent(records))
        for file in files:
            file_turbine_name = "" if one_turbine else _get_turbine_name(file.stem, unnamed[file])
            names[file] = (
                "-".join(filter(None, (directory_name, file_turbine_name)))
                or root.absolute().stem
                or file.stem
            )
    return names


def _get_turbine_name(stem: str, record: SensorRecord) -> str:
    """Return the path's `stem` without dates, and without signals if `record` has only some."""
    name = strip_dates(stem)
    is_partial = record.channels and not set(ESSENTIAL_CHANNELS) <= set(record.channels)
    return split_signal_name(name)[1] if is_partial else name


def _are_concurrent(records: Sequence[SensorRecord]) -> bool:
    spans = sorted(
        (record.channels, record.seconds.min(), record.seconds.max())
        for record in records
        if len(record)
    )
    return any(
        channels == others
        and min(end, later_end) - later > MAX_OVERLAP_FRACTION * max(end - start, later_end - later)
        for (channels, start, end), (others, later, later_end) in pairwise(spans)
    )
