"""What is refused before a run begins, and with which cause."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import bladenet
from bladenet import BadInput, Outcome
from tests.support import own
from tests.support.own import FEATURES, PRICES, QUADRANT_LABELS, build_network, load_plugin_task
from tests.support.toy import ToyTask


def _insert_nans(array):
    return np.where(np.arange(len(array)).reshape(-1, *[1] * (array.ndim - 1)) % 9, array, np.nan)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": 3}, "`model` must be a function"),
        ({"model": lambda: 3}, "not a torch module"),
        ({"model": nn.ReLU}, "no parameter to train"),
        ({"model": lambda: 1 / 0}, r"ZeroDivisionError.*test_loading\.py, line"),
        ({"model": lambda: nn.Linear(7, 4)}, "cannot be multiplied"),
        ({"model": lambda: nn.LSTM(8, 4)}, "one tensor, not a tuple"),
        ({"model": lambda: build_network(3)}, "class numbers outside 0 to 2"),
        ({"model": lambda: build_network(1)}, "give quantities as floats"),
        ({"data": (FEATURES, QUADRANT_LABELS * 1.0)}, "give class numbers as integers"),
        ({"data": None}, "name your files with --data"),
        ({"data": "rows.csv"}, r"is a str; give \(inputs, targets\)"),
        ({"data": [FEATURES, QUADRANT_LABELS]}, r"give \(inputs, targets\) as a tuple"),
        ({"data": (FEATURES, QUADRANT_LABELS[1:])}, "600 inputs and 599 targets"),
        ({"data": (FEATURES, QUADRANT_LABELS.astype(str))}, "must be an array of numbers"),
        ({"data": (FEATURES[:5], QUADRANT_LABELS[:5])}, "too few for 10 peers"),
        ({"data": (_insert_nans(FEATURES), QUADRANT_LABELS)}, "NaN or infinity"),
        ({"data": (FEATURES, _insert_nans(PRICES))}, "targets of the task's data hold NaN"),
        (
            {"data": {"a": (FEATURES, QUADRANT_LABELS), "b": (FEATURES, QUADRANT_LABELS)}},
            r"data for 2 peer\(s\)",
        ),
        (
            {
                "data": dict.fromkeys("ab", (FEATURES, QUADRANT_LABELS))
                | {"c": (FEATURES[:, 1:], QUADRANT_LABELS)}
            },
            "of c",
        ),
        ({"test": (FEATURES[:, 1:], QUADRANT_LABELS)}, "fails on the test data"),
        ({"metric": lambda *_: 87.0}, "must be at most 1"),
        ({"metric": "accuracy"}, "`metric` must be a function"),
        ({"loss": nn.CrossEntropyLoss}, "failed to score"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "failed to score"),
        ({"optimiser": lambda value: torch.optim.SGD(value, 0)}, "leaves the model as it is"),
        ({"optimiser": lambda value: torch.optim.SGD(value, 1e30)}, "lower the learning rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_torch_task_is_rejected_and_leaves_no_run_directory(tmp_path, changes, cause):
    with pytest.raises(BadInput, match=cause):
        bladenet.run(replace(own.sides, **changes), out=tmp_path / "run", chain="none")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("member", "value", "cause"),
    [
        ("participants", ["a", "b", "c"], "list of Participant"),
        ("data_hashes", {"a": b"1"}, "strings to strings"),
        ("max_update_length", np.inf, "float above 0"),
        ("initial_weights", lambda seed: {"w": torch.zeros(1)}, "numpy arrays"),
        ("train", lambda *_: {"slopes": np.zeros(6)}, "'steps' differs"),
        ("train", lambda peer: None, "failed to train: TypeError"),
        ("data_digest", lambda *_: "abc", "32 bytes"),
        ("score", lambda *_: 0.5, "three floats"),
        ("score", lambda *_: (87.0, 0.1, 0.5), "from 0 to 1"),
        ("finish", lambda *_: {}, "an Outcome"),
        ("finish", lambda *_: Outcome({"f1": np.float32(1)}, {}), "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_task_that_violates_the_interface_is_rejected(member, value, cause):
    task = ToyTask()
    assert load_plugin_task(task) is task
    setattr(task, member, value)
    with pytest.raises(BadInput, match=cause):
        load_plugin_task(task)


def test_non_task_objects_and_inapplicable_settings_are_rejected():
    for plugin, raw_settings, cause in (
        (object(), {}, "neither a bladenet.TorchTask nor a Task: it lacks participants"),
        (build_network, {}, "is a Sequential"),
        (build_network(), {}, "is a Sequential"),
        (own.sides, {"label": "y"}, "'label' is for sensor records"),
        (own.prices, {"data": "rows.csv"}, "no `read` function"),
        (ToyTask, {"peers": 4}, "data for 10 peers, not 4"),
        (ToyTask, {"owner": "me"}, "data for one peer"),
    ):
        with pytest.raises(BadInput, match=cause):
            load_plugin_task(plugin, **raw_settings)
    assert (
        len(load_plugin_task(lambda settings: ToyTask([9] * settings.peers), peers=4).participants)
        == 4
    )
