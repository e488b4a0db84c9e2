"""`bladenet predict` for the tasks with a `predictor`, such as classifiers and object detectors."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from bladenet.cli.display import build_table, create_console, sanitize_text
from bladenet.cli.outputs import require_outside_inputs
from bladenet.models.loading import Predictor
from bladenet.spreadsheets import escape_formula
from bladenet.storage.files import open_user_output
from bladenet.storage.model_directory import find_model_directory, read_model
from bladenet.tasks import TaskSpec

MAX_LISTED_CLASSES = 20
DECIMALS = 6


def write_predictions(
    spec: TaskSpec,
    run: Path,
    input_path: Path,
    output_path: Path,
    drawings_directory: Path | None,
    confidence: float | None,
) -> None:
    """Apply the model in `run` to `input_path`, and write the predictor's rows to `output_path`.

    An object detector saves its drawings in `drawings_directory`; `confidence` replaces its card's.
    """
    if drawings_directory:
        require_outside_inputs(drawings_directory, [input_path], "the input")
        require_outside_inputs(drawings_directory, [output_path], "--out")
    weights, card = read_model(find_model_directory(run))
    if confidence is not None:
        card |= {"confidence": confidence}
    predictor: Predictor = resolve_name(str(spec.predictor))
    on_drawing = partial(_save_drawing, drawings_directory) if drawings_directory else None
    counts = _write_rows(*predictor(weights, card, input_path, on_drawing), output_path)
    total = f"{counts.total():,}"
    if spec.has_boxes:
        suffix = f", and drawn in {drawings_directory}" if drawings_directory else ""
        _show_class_counts(counts, "Boxes", f"{total} box(es) are in {output_path}{suffix}")
    elif spec.has_images:
        _show_class_counts(
            counts, "Images", f"The classes of {total} image(s) are in {output_path}"
        )
    else:
        print(sanitize_text(f"{total} row(s) are in {output_path}"))


def _save_drawing(directory: Path, name: str, drawing: bytes) -> None:
    """Save `drawing` with a suffix appended to `name`, so that it never overwrites a photo."""
    with open_user_output(directory / f"{name}.boxes.jpg") as file:
        file.write(drawing)


def _write_rows(
    header: Sequence[str], rows: Iterable[Sequence[Any]], output_path: Path
) -> Counter[str]:
    """Write `rows` as CSV to `output_path`, and return the row count per class."""
    counts = Counter[str]()
    with open_user_output(output_path) as file:
        # A file name may hold bytes that are not valid UTF-8.
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="", write_through=True)
        writer = csv.writer(text)
        writer.writerow(header)
        for row in rows:
            writer.writerow(map(_format_cell, row))
            counts[row[header.index("class")] if "class" in header else ""] += 1
        text.detach()
    return counts


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.{DECIMALS}f}".rstrip("0").rstrip(".")
    return escape_formula(value) if isinstance(value, str) else value


def _show_class_counts(counts: Counter[str], count_heading: str, note: str) -> None:
    terminal = create_console()
    rows = [(name, f"{count:,}") for name, count in counts.most_common(MAX_LISTED_CLASSES)]
    if omitted := counts.most_common()[MAX_LISTED_CLASSES:]:
        rows.append((f"{len(omitted)} more", f"{sum(count for _, count in omitted):,}"))
    if rows:
        terminal.print(build_table(("Class", count_heading), rows))
        terminal.print()
    terminal.print(sanitize_text(note), soft_wrap=True)
