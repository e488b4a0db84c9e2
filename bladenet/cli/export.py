"""The `bladenet export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bladenet.cli import options
from bladenet.cli.outputs import require_suffix
from bladenet.errors import BadInput


def export(
    run: options.Model,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The ONNX file to write, for a sensor model.")
    ] = None,
    package_out: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new directory for the model package, for a buyer."),
    ] = None,
) -> None:
    """Write a model without private data: as ONNX, checked against torch, or as a package."""
    from bladenet.cli.display import sanitize_text
    from bladenet.storage.model_directory import export_package

    if out and not package_out:
        _export_onnx(run, out)
    elif package_out and not out:
        export_package(run, package_out)
        print(sanitize_text(f"The model package is in {package_out}"))
    else:
        raise BadInput("give either --out FILE.onnx or --package-out DIR")


def _export_onnx(run: Path, output_path: Path) -> None:
    from bladenet.cli.model_task import require_sensor_model

    require_suffix("--out", output_path, ".onnx")
    require_sensor_model(run, "export is for sensor tasks")

    from bladenet.alarms.detector import Detector
    from bladenet.alarms.onnx_export import export_onnx
    from bladenet.cli.display import sanitize_text
    from bladenet.storage.files import open_user_output

    detector = Detector.load(run)
    content, difference = export_onnx(detector)
    with open_user_output(output_path) as file:
        file.write(content)
    shape = f"(rows, {detector.card.window}, {detector.card.inputs})"
    print(sanitize_text(f"{output_path} maps windows {shape} to a probability each."))
    print(f"ONNX Runtime and torch differ by at most {difference:.1e} on random windows.")
