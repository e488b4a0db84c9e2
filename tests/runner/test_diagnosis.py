"""A run whose final model is non-finite or at chance level says so."""

import re
from dataclasses import replace

import numpy as np
import pytest
from torch.nn import functional

import bladenet
from bladenet.experiments.sweeps.cell import load_and_run_cell, run_cell
from bladenet.models.skill import Skill, calculate_kappa
from bladenet.settings import parse_settings
from tests.support import own, runs
from tests.support.toy import ToyTask

QUICK = {"peers": 3, "rounds": 4, "chain": "none", "processes": 1, "defence": "none"}
OWN_QUICK = QUICK | {"steps": 15, "learning_rate": 0.02}
SHUFFLED_POINTS = np.random.default_rng(5).permutation(own.FEATURES)


def return_nan(updates, samples):
    return updates[0] * np.nan


def return_huge(updates, samples):
    """The weights stay finite, but a network's outputs overflow."""
    return np.full(updates.shape[1], 1e30)


def reverse_mean(updates, samples):
    return -updates.mean(axis=0)


def calculate_quartic_loss(outputs, targets):
    return functional.mse_loss(outputs.flatten() ** 2, targets**2)


TASKS = {
    "classes": own.sides,
    "regression": replace(own.prices, data=(own.FEATURES, own.FEATURES[:, 0])),
    "own loss": replace(
        own.prices, data=(own.FEATURES, own.FEATURES[:, 0]), loss=calculate_quartic_loss
    ),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_only_a_model_of_unrelated_inputs_gets_a_warning(tmp_path, task):
    assert "model_problem" not in bladenet.run(task, out=tmp_path / "related", **OWN_QUICK)
    unrelated = replace(task, data=(SHUFFLED_POINTS, task.data[1]))
    with pytest.warns(RuntimeWarning, match="chance level: its test"):
        summary = bladenet.run(unrelated, out=tmp_path / "unrelated", **OWN_QUICK)
    assert summary["model_problem"]["kind"] == "chance_level"


def test_a_full_task_is_judged_by_the_peers_loss(tmp_path):
    settings = QUICK | {"peers": 10}
    assert "model_problem" not in bladenet.run(ToyTask(), out=tmp_path / "mean", **settings)
    with pytest.warns(RuntimeWarning, match="chance level: the peers' mean loss went from"):
        bladenet.run(ToyTask(), out=tmp_path / "reversed", **settings | {"defence": reverse_mean})


@pytest.mark.parametrize(("defence", "evidence"), [(return_nan, "tensor"), (return_huge, "loss")])
def test_a_non_finite_model_fails_also_on_resume_and_the_run_is_kept(tmp_path, defence, evidence):
    for resume in (False, True):
        with pytest.raises(bladenet.BladenetError, match=f"not finite: its {evidence}"):
            bladenet.run(own.sides, out=tmp_path, resume=resume, **OWN_QUICK | {"defence": defence})
    assert runs.read_summary(tmp_path)["model_problem"]["kind"] == "non_finite"
    assert not bladenet.audit_folder(tmp_path, defence=defence).findings


@pytest.mark.parametrize(
    ("defence", "status", "message"),
    [("return_nan", 1, "not finite"), ("return_tiny", 0, "warning: .*chance level: its test MCC")],
)
def test_the_command_reports_a_sensor_models_problem(tmp_path, defence, status, message):
    (tmp_path / "broken.py").write_text(
        "return_nan = lambda updates, samples: updates[0] * float('nan')\n"
        "return_tiny = lambda updates, samples: updates[0] * 1e-6\n"
    )
    options = ("--rounds", 1, "--chain", "none", "--processes", 1, "--defence", f"broken:{defence}")
    done = runs.run_bladenet(
        "run", *runs.QUICK_OPTIONS, *options, "--out", "run", cwd=tmp_path, status=status
    )
    assert re.search(message, done.stderr)


def test_a_sweep_records_a_cell_with_a_non_finite_model(tmp_path, monkeypatch):
    (tmp_path / "nan_defence.py").write_text("combine = lambda rows, _: rows[0] * float('nan')\n")
    monkeypatch.syspath_prepend(tmp_path)
    cell = parse_settings(
        OWN_QUICK | {"task": "tests.support.own:sides", "defence": "nan_defence:combine"}
    )
    summary = load_and_run_cell(run_cell, cell)
    assert summary["model_problem"]["kind"] == "non_finite" and summary["test"]["loss"] is None


def test_constant_prediction_is_chance_level_despite_high_accuracy():
    labels = np.arange(1000) % 100 == 0
    assert calculate_kappa(np.zeros(1000), labels).is_chance_level
    assert not calculate_kappa(labels | (np.arange(1000) % 20 == 1), labels).is_chance_level
    assert calculate_kappa(labels, np.zeros(1000)) is None


def test_the_margin_over_chance_grows_as_the_test_set_shrinks():
    levels = [Skill("MCC", 0.2, row_count).is_chance_level for row_count in (50, 5000)]
    assert levels == [True, False]
