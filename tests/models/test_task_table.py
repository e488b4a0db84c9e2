"""One entry in `TASKS` is enough for a built-in task."""

from pkgutil import resolve_name

import numpy as np
import pytest
import torch

from bladenet.cli.main import app
from bladenet.errors import BadInput
from bladenet.models.custom.loading import CustomTaskLoader
from bladenet.models.loading import load_task
from bladenet.models.sensor.card import decode_card
from bladenet.models.training import set_weights
from bladenet.settings import parse_settings
from bladenet.tasks import TASKS, TaskSpec
from tests.support.own import FEATURES, QUADRANT_LABELS, build_network, sides
from tests.support.sensors import finish_task

LOADER = CustomTaskLoader(sides)


def predict_quadrants(weights, card, path, on_drawing):
    set_weights(network := build_network(), weights)
    outputs = network(torch.from_numpy(np.load(path)).float())
    return ["quadrant"], outputs.argmax(1, keepdim=True).tolist()


@pytest.mark.parametrize("spec", TASKS.values(), ids=TASKS)
def test_each_entry_names_a_loader_and_a_way_to_predict(spec):
    loader = resolve_name(spec.loader)
    assert callable(loader.load_task)
    assert callable(loader.load_local_task)
    assert spec.has_sensor_data or callable(resolve_name(spec.predictor))


def test_a_new_entry_is_validated_trained_and_used_by_predict(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="choose from icing, series"):
        parse_settings({"task": "quadrants"})
    defaults = {"rounds": 3, "peers": 3, "learning_rate": 0.02}
    spec = TaskSpec(f"{__name__}:LOADER", None, f"{__name__}:predict_quadrants", defaults)
    monkeypatch.setitem(TASKS, "quadrants", spec)
    assert parse_settings({"task": "quadrants"}).rounds == 3

    run, features, output = tmp_path / "run", tmp_path / "features.npy", tmp_path / "out.csv"
    np.save(features, FEATURES)
    options = ["--task=quadrants", "--chain=none", "--processes=1", f"--out={run}"]
    app(["run", *options], standalone_mode=False)
    app(["predict", str(run), str(features), f"--out={output}"], standalone_mode=False)
    assert (np.loadtxt(output, skiprows=1) == QUADRANT_LABELS).mean() > 0.7


def test_a_new_sensor_entry_gets_the_sensor_model_under_its_own_name(monkeypatch):
    spec = TaskSpec(TASKS["series"].loader, "series", defaults={"window": 4})
    monkeypatch.setitem(TASKS, "pumps", spec)
    task = load_task(parse_settings({"task": "pumps", "peers": 3, "simulated_days": 30}))
    card = decode_card(finish_task(task, task.initial_weights(0)).card)
    assert (card.task, card.window) == ("pumps", 4)
