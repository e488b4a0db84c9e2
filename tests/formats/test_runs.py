"""Each kind of run directory that a release has stored opens in every later release.

`make_runs.py` creates the archives. If a test fails here, fix the code, not the archive.
"""

import json
import shutil
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import bladenet
from tests.formats.make_runs import PREDICTION_INPUTS, RUN_OPTIONS, SWEEP_OPTIONS
from tests.support.nodes import invoke_cli
from tests.support.runs import read_summary
from tests.support.runs import run_bladenet as run_command
from tests.support.scenes import require_backbone

ARCHIVES = sorted(Path(__file__).parent.glob("runs-*.tar.xz"))
PROBABILITY_TOLERANCE = 1e-3  # Floats differ between processors.
# The detector's features are rounded to int8, so a rounding difference can move one by a step.
CONFIDENCE_TOLERANCE, PIXEL_TOLERANCE = 0.01, 0.3


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda archive: archive.name)
def _unpack_archive(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "custom_task", raising=False)


def audit_directory(name):
    report = bladenet.audit_folder(name)
    assert not report.findings
    return report


@pytest.mark.parametrize("name", RUN_OPTIONS)
def test_a_stored_run_passes_its_audit_and_can_be_reported(name):
    assert audit_directory(name).totals.credited > 0
    Path(name, "report.html").unlink(missing_ok=True)
    invoke_cli("report", name)
    assert read_summary(Path(name))["model_digest"][:10] in Path(name, "report.html").read_text()


@pytest.mark.parametrize(("model", "images"), PREDICTION_INPUTS.items())
def test_a_stored_image_model_reproduces_its_predictions(model, images):
    if model == "detection":
        require_backbone()
    invoke_cli("predict", model, images, "--out", "out.csv")
    expected = pl.read_csv(f"predicted/{Path(model).name}.csv")
    actual = pl.read_csv("out.csv", columns=expected.columns)
    assert len(expected) >= 40
    if model == "detection":
        actual, expected = (rows.sort("file", "class") for rows in (actual, expected))
        assert_frame_equal(actual, expected, abs_tol=PIXEL_TOLERANCE)
        assert (actual["confidence"] - expected["confidence"]).abs().max() < CONFIDENCE_TOLERANCE
    else:
        assert_frame_equal(actual, expected, abs_tol=PROBABILITY_TOLERANCE)


def test_a_stored_custom_model_loads_into_its_module():
    module = bladenet.load_weights(torch.nn.Linear(8, 2), "custom")
    inputs = torch.randn(500, 8, generator=torch.Generator().manual_seed(1))
    accuracy = (module(inputs).argmax(1) == (inputs[:, 0] > 0)).float().mean().item()
    assert accuracy > 0.9


def test_a_stored_interrupted_run_resumes_and_passes_its_audit():
    audit_directory("interrupted")
    stored_tensors = {*Path("interrupted/tensors").iterdir()}
    invoke_cli(
        "run", "--resume", "--out", "interrupted", "--data", "exports", "--events", "events.csv"
    )
    assert read_summary(Path("interrupted"))["rounds"] == 6
    assert stored_tensors < {*Path("interrupted/tensors").iterdir()}
    assert audit_directory("interrupted").money.balance == 0


def test_a_stored_sweep_is_accepted_as_an_output_directory_and_keeps_its_cells():
    stored_cells = {path: path.read_bytes() for path in Path("sweep/cells").iterdir()}
    run_count = len(json.loads(Path("sweep/results.json").read_text())["runs"])
    run_command("robustness", *SWEEP_OPTIONS.split(), "--out=sweep")
    assert len(json.loads(Path("sweep/results.json").read_text())["runs"]) == run_count > 1
    assert all(path.read_bytes() == content for path, content in stored_cells.items())
