import csv
import json

import pytest
import typer
from matplotlib.image import imread
from typer.testing import CliRunner

from bladenet.cli.reproduce import reproduce
from bladenet.errors import BadInput
from bladenet.experiments.papers.registry import EXPERIMENTS, Experiment
from bladenet.experiments.papers.results import ExperimentResult


def invoke_reproduce(*arguments):
    app = typer.Typer()
    app.command()(reproduce)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_reproduce_without_a_name_lists_the_experiments():
    result = invoke_reproduce()
    assert result.exit_code == 0
    assert set(EXPERIMENTS) <= set(result.output.split())


@pytest.mark.parametrize("name", ["fli", "crowd-game", "compute-game"])
def test_an_experiment_prints_and_writes_its_results(name, tmp_path):
    out = tmp_path / "new" / "directory"
    result = invoke_reproduce(name, "--out", out, "--chain", "none", "--seed", 3)
    assert result.exit_code == 0
    summary = json.loads((out / "result.json").read_text())
    assert (summary["experiment"], summary["seed"]) == (name, 3)
    assert result.output.split().count("NO") == sum(not c["held"] for c in summary["checks"])
    assert "…" not in result.output, "no figure is cut short on 80 columns"
    assert {path.stem for path in out.glob("*.csv")} == set(summary["tables"])
    for stem, table in summary["tables"].items():
        rows = list(csv.reader((out / f"{stem}.csv").read_text().splitlines()))
        assert rows == [table["columns"], *(list(map(str, row)) for row in table["rows"])]
    assert imread(out / f"{name}.png").std() > 0


def test_an_unknown_experiment_is_rejected_before_any_directory_is_created(tmp_path):
    with pytest.raises(BadInput, match=r"no experiment is called 'fly'; choose from .*fli, "):
        invoke_reproduce("fly", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_experiment_requires_an_output_directory():
    with pytest.raises(BadInput, match="give --out"):
        invoke_reproduce("crowd-game")


def test_reproduce_never_overwrites_existing_files(tmp_path):
    earlier = tmp_path / "result.json"
    earlier.write_text("earlier")
    with pytest.raises(BadInput, match="is not empty"):
        invoke_reproduce("crowd-game", "--out", tmp_path)
    with pytest.raises(BadInput, match="as a directory"):
        invoke_reproduce("crowd-game", "--out", earlier)
    assert list(tmp_path.iterdir()) == [earlier]
    assert earlier.read_text() == "earlier"


def test_only_a_scaled_down_experiment_accepts_the_full_option(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="has one size, so it takes no --full"):
        invoke_reproduce("crowd-game", "--out", tmp_path, "--full")
    full_flags = []

    def record_options(_, options):
        full_flags.append(options.full)
        return ExperimentResult([], {}, {}, [], [])

    monkeypatch.setattr(Experiment, "run", record_options)
    invoke_reproduce("gant", "--out", tmp_path / "small")
    invoke_reproduce("gant", "--out", tmp_path / "full", "--full")
    assert full_flags == [False, True]
