"""The `bladenet predict` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bladenet.cli import options
from bladenet.cli.outputs import require_outside_inputs, require_suffix
from bladenet.errors import BadInput
from bladenet.tasks import get_task_spec


def predict(
    run: options.Model,
    file: Annotated[
        Path, Argument(metavar="FILE", help="Exports or images, as a file or a directory.")
    ],
    out: Annotated[
        Path, Option(metavar="FILE", help="The CSV file to write: a row per time, image or box.")
    ],
    events_out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A CSV file with a row per alarm. Default: beside --out, as *.events.csv.",
        ),
    ] = None,
    drawings_out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="A directory for the annotated images. Default: beside --out, as *.drawings.",
        ),
    ] = None,
    draw: Annotated[bool, Option(help="Whether an object detector draws its boxes.")] = True,
    confidence: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="P",
            help="The minimum confidence of an object detector's boxes. Default: the model's.",
        ),
    ] = None,
    mapping: options.Mapping = None,
    config: options.Config = None,
    assignments: options.ReaderAssignments = None,
) -> None:
    """Raise alarms on a turbine's records, classify images, or find and draw boxes in them."""
    from bladenet.cli.model_task import read_model_task, require_sensor_model

    spec = get_task_spec(read_model_task(run))
    require_suffix("--out", out, ".csv")
    require_outside_inputs(out, [file], "the input")
    should_draw = draw and spec.has_boxes
    if drawings_out and not should_draw:
        raise BadInput("--drawings-out is for an object detector, and not with --no-draw")
    if confidence is not None and not spec.has_boxes:
        raise BadInput("--confidence is for an object detector")
    if spec.predictor:
        if events_out or mapping or assignments:
            raise BadInput("--events-out, --mapping and --set are for sensor models")
        from bladenet.cli.predict_table import write_predictions

        drawings_directory = (drawings_out or out.with_suffix(".drawings")) if should_draw else None
        write_predictions(spec, run, file, out, drawings_directory, confidence)
    else:
        require_sensor_model(run, "predict is for the built-in tasks")
        events_out = events_out or out.with_suffix(".events.csv")
        _predict_records(
            run, file, out, events_out, _collect_reader_settings(config, mapping, assignments or ())
        )


def _collect_reader_settings(
    config: Path | None, mapping: Path | None, assignments: Sequence[str]
) -> dict[str, Any]:
    from bladenet.settings import READER_KEYS, read_raw_settings

    # A run's configuration serves here too, so its other keys are no mistake.
    configured = read_raw_settings(config, {}, ())
    raw_settings = read_raw_settings(config, {"mapping": mapping}, assignments)
    return {
        key: value
        for key, value in raw_settings.items()
        if key in READER_KEYS or value != configured.get(key)
    }


def _predict_records(
    run: Path, file: Path, output_path: Path, events_path: Path, reader_settings: dict[str, Any]
) -> None:
    from bladenet.storage.output_guard import require_safe_output

    require_suffix("--events-out", events_path, ".csv")
    require_outside_inputs(events_path, [file], "the input")
    if output_path.resolve() == events_path.resolve():
        raise BadInput("--out names the same file as --events-out")
    require_safe_output(events_path)

    from bladenet.alarms.csv_files import write_csv
    from bladenet.alarms.detector import Detector
    from bladenet.cli.predict_view import show_predictions

    detector = Detector.load(run)
    failures: dict[str, str] = {}
    results = detector.predict(file, failures, **reader_settings)
    write_csv(results.rows, output_path)
    write_csv(results.events, events_path)
    inherited = detector.get_inherited_settings(file, reader_settings)
    notes = [f"Read with {key} = {value}, from the training." for key, value in inherited.items()]
    show_predictions(
        results.turbines,
        [*notes, f"The rows are in {output_path}, and the alarms in {events_path}"],
    )
    if failures:
        raise BadInput(
            f"the results lack rows of {', '.join(failures)}: {'; '.join(failures.values())}"
        )
