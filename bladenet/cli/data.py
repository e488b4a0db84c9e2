"""The `bladenet data check` command."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from bladenet.cli import options
from bladenet.errors import BadInput, BladenetError

if TYPE_CHECKING:
    from bladenet.data.exports.events import EventLog
    from bladenet.data.exports.validation import DataCheckReport
    from bladenet.settings import Settings

data = typer.Typer(no_args_is_help=True, help="Look at your files before you train on them.")

# Later files take precedence: a run's card has the channels that were found in its data.
FEDERATION_FILES = ("federation.json", "run.json", "card.json", "model/card.json")


@data.command()
def check(
    context: typer.Context,
    path: Annotated[
        Path,
        Argument(metavar="FILE", help="Exports, an event log or images: a file or a directory."),
    ],
    federation: Annotated[
        Path | None,
        Option(
            metavar="PATH", help="A run or federation to join. Exits with 1 if the data do not fit."
        ),
    ] = None,
    label: options.Label = None,
    ignore: options.Ignore = None,
    events: options.Events = None,
    mapping: options.Mapping = None,
    peers: Annotated[
        int | None, Option(metavar="N", help="How many peers share the images. Default: 5.")
    ] = None,
    task: options.TaskName = None,
    config: options.Config = None,
    assignments: options.ReaderAssignments = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what was understood in a file, what was dropped and why, and how it is labelled."""
    from bladenet.data.exports import validation
    from bladenet.data.exports.reading import NotSignalsError
    from bladenet.settings import expand_home, parse_settings, set_setting

    path = expand_home(path)
    federation_settings = _read_federation_settings(federation) if federation else {}
    raw_settings = options.collect_raw_settings(context)
    for key, value in federation_settings.items():
        set_setting(raw_settings, key, value)
    settings = parse_settings(_infer_task(raw_settings, path))
    if settings.task_spec.has_images:
        _check_images(path, settings, as_json, federated=federation is not None)
        return
    if not settings.task_spec.has_sensor_data:
        raise BadInput(f"'{settings.task}' reads its own data; `bladenet quote` tries it out")
    try:
        report = validation.check_sensor_data(path, settings, federated=federation is not None)
    except NotSignalsError as error:
        if error.log is None:
            raise
        _check_event_log(error.log, settings, as_json)
        return
    _print_report(report, as_json)
    if federation and not report["federation"]["can_join"]:
        raise typer.Exit(1)


def _infer_task(raw_settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return `raw_settings` with `task` set, if it is absent and `path` is an image dataset."""
    from bladenet.data.images.recognition import is_image_dataset

    if "task" in raw_settings or not is_image_dataset(path):
        return raw_settings
    from bladenet.data.images.layouts import infer_image_task

    return raw_settings | {"task": infer_image_task(path)}


def _check_images(path: Path, settings: Settings, as_json: bool, federated: bool) -> None:
    from bladenet.data.images.validation import check_images

    report = check_images(path, settings)
    if federated:
        report["federation"] = {"can_join": not report["problems"]}
    _print_report(report, as_json)
    if count := len(report["problems"]):
        raise (BladenetError if federated else BadInput)(f"{path} has {count:,} problem(s)")


def _check_event_log(log: EventLog, settings: Settings, as_json: bool) -> None:
    """Print the codes of `log`; raise `BadInput` if `settings` does not say which mean icing."""
    from bladenet.data.exports.labelling import ICED, get_event_states, require_codes
    from bladenet.data.exports.validation import describe_log
    from bladenet.settings import apply_mapping_file

    report, settings = describe_log(log), apply_mapping_file(settings)
    try:
        require_codes([log], settings)
        report["icing_events"] = int((get_event_states(log, settings) == ICED).sum())
    finally:
        _print_report(report, as_json)


def _print_report(report: DataCheckReport, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        from bladenet.cli.data_view import show_check_report

        show_check_report(report)


def _read_federation_settings(path: Path) -> dict[str, Any]:
    from bladenet.settings import RECORD_KEYS

    files = [path] if path.is_file() else [path / name for name in FEDERATION_FILES]
    shared: dict[str, Any] = {}
    for file in filter(Path.is_file, files):
        try:
            content = json.loads(file.read_bytes())
            values = content.get("settings", content)
            shared |= {key: values[key] for key in RECORD_KEYS if values.get(key) is not None}
            if classes := values.get("classes") or values.get("images", {}).get("classes"):
                shared["images.classes"] = classes
        except (OSError, ValueError, AttributeError, RecursionError) as error:
            raise BadInput(f"cannot read {file}: {error}") from error
    if not shared:
        raise BadInput(f"{path} is not the directory of a run or a federation")
    return shared
