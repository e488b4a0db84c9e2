"""Prints the report of `bladenet data check` for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from bladenet.cli.display import build_table, create_console, sanitize_text
from bladenet.data.exports.validation import DataCheckReport
from bladenet.tasks import get_task_spec

MAX_LISTED_NAMES = 12
MAX_LISTED_ROWS = 50
MAX_CLASS_COLUMNS = 4
UNIT_SYMBOLS = {
    "kw": "kW", "w": "W", "mw": "MW", "mvar": "Mvar", "ampere": "A", "ka": "kA", "mps": "m/s",
    "kmh": "km/h", "radps": "rad/s", "hz": "Hz", "deg": "°", "celsius": "°C", "kelvin": "K",
    "fahrenheit": "°F", "ftps": "ft/s", "cmps": "cm/s", "gw": "GW", "assumed": "none given",
}  # fmt: skip


def show_check_report(report: DataCheckReport) -> None:
    """Print `report`, which describes sensor signals, an event log or an image dataset."""
    terminal = create_console()
    for part in {"signals": _render_signals, "images": _render_images}.get(
        report["kind"], _render_event_log
    )(report):
        terminal.print(
            sanitize_text(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str)
        )


def _render_signals(report: DataCheckReport) -> Iterator[RenderableType]:
    step = f", one every {report['step_seconds']:g} s" if report["step_seconds"] else ""
    yield f"{report['rows']:,} rows from {report['start']} to {report['end']}{step}"
    yield ""
    yield build_table(
        ("Channel", "Column", "Unit in file", "Mean", "Blank", "Of which placeholders"),
        (
            (
                name,
                channel["column"]
                if isinstance(channel["column"], str)
                else _join_truncated(channel["column"]),
                ", ".join(
                    UNIT_SYMBOLS.get(unit, unit) for unit in (channel["unit"] or "").split(", ")
                ),
                "" if channel["mean"] is None else f"{channel['mean']:,.2f}",
                f"{channel['missing']:,}",
                f"{channel['blanked']:,}",
            )
            for name, channel in report["channels"].items()
        ),
        text_columns=3,
    )
    yield ""
    counts = ("rows", "gaps", "positive", "negative", "unknown")
    yield build_table(
        ("Record", "Rows", "Gaps", "Label 1", "Label 0", "Unknown"),
        ((record["name"], *(f"{record[key]:,}" for key in counts)) for record in report["records"]),
    )
    yield ""
    labels = report["labels"]
    if labelled_count := labels["positive"] + labels["negative"]:
        positive_fraction = labels["positive"] / labelled_count
        yield f"Labels: {labels['source']}; {positive_fraction:.1%} of known rows are 1"
    for reason, count in report["dropped_rows"].items():
        yield f"Dropped {count:,} row(s): {reason}"
    unused = report["unused_columns"]
    for reason in dict.fromkeys(unused.values()):
        columns = [column for column in unused if unused[column] == reason]
        yield f"Unused ({reason}): {_join_truncated(columns)}"
    yield from (f"Note: {note}" for note in report["notes"])
    if verdict := report.get("federation"):
        yield "Can join the federation." if verdict["can_join"] else "Cannot join the federation:"
        yield from (f"  {obstacle}" for obstacle in verdict["obstacles"])
        if verdict["blank"] and verdict["can_join"]:
            yield f"The model will see blanks for {', '.join(verdict['blank'])}."


def _render_event_log(report: DataCheckReport) -> Iterator[RenderableType]:
    yield (
        f"An event log, not SCADA signals: {report['rows']:,} events "
        f"from {report['start']} to {report['end']}"
    )
    if report["codes"]:
        yield ""
        yield build_table(
            ("Code", "For example", "Events"),
            ((code["code"], code["about"] or "", code["events"]) for code in report["codes"]),
            text_columns=2,
        )
        yield ""
    if "icing_events" in report:
        yield f"{report['icing_events']:,} mean icing. Label your signals with --events FILE."


def _render_images(report: DataCheckReport) -> Iterator[RenderableType]:
    if problems := report["problems"]:
        yield from _truncate_lines(problems, "problems")
        return
    smallest, largest = ("{} x {}".format(*report[key]) for key in ("smallest", "largest"))
    sizes = smallest if smallest == largest else f"{smallest} to {largest}"
    formats = ", ".join(report["formats"])
    yield f"{report['images']:,} images for --task {report['task']} ({formats}), of {sizes} pixels"
    has_boxes = get_task_spec(report["task"]).has_boxes
    empty = f"; {report['empty']:,} have no box" * has_boxes
    yield f"{report['groups']:,} groups; {report['copies']:,} images are copies of others{empty}"
    yield ""
    columns = {"images": "Images"}
    if has_boxes:
        columns |= {"boxes": "Boxes", "median_box": "Median side, pixels"}
    classes = list(report["classes"].items())
    yield build_table(
        ("Class", *columns.values()),
        (
            (name, *(f"{statistics[key] or 0:,}" for key in columns))
            for name, statistics in classes[:MAX_LISTED_ROWS]
        ),
    )
    if omitted := classes[MAX_LISTED_ROWS:]:
        yield f"and {len(omitted):,} more classes; --json lists all"
    yield ""
    if report["peers"]:
        yield _build_partition_table(report)
        yield ""
    yield from _truncate_lines([f"Note: {note}" for note in report["notes"]], "notes")
    if "federation" in report:
        yield "Can join the federation."


def _build_partition_table(report: DataCheckReport) -> RenderableType:
    partitions, has_few_classes = (
        [*report["peers"], report["test"]],
        len(report["classes"]) <= MAX_CLASS_COLUMNS,
    )
    columns = {"In a run": [partition["name"] for partition in partitions]}
    if any(partition["scenes"] for partition in partitions):
        columns["Scenes"] = [_join_truncated(partition["scenes"]) for partition in partitions]
    text_column_count = len(columns)
    columns["Images"] = [f"{partition['images']:,}" for partition in partitions]
    for name in report["classes"] if has_few_classes else ():
        columns[f"With {name}"] = [
            f"{partition['classes'].get(name, 0):,}" for partition in partitions
        ]
    if not has_few_classes:
        columns["Classes"] = [len(partition["classes"]) for partition in partitions]
    return build_table(
        [sanitize_text(name) for name in columns],
        zip(*columns.values(), strict=True),
        text_column_count,
    )


def _truncate_lines(lines: list[str], noun: str) -> Iterator[str]:
    yield from lines[:MAX_LISTED_ROWS]
    if omitted := lines[MAX_LISTED_ROWS:]:
        yield f"and {len(omitted):,} more {noun}; --json lists all"


def _join_truncated(names: list[str]) -> str:
    more = f" and {len(names) - MAX_LISTED_NAMES} more" if names[MAX_LISTED_NAMES:] else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + more
