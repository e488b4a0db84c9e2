"""A user's torch model as a task: what it learns, and what it is paid."""

import random
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import bladenet
from bladenet import BadInput, Participant, TorchTask
from bladenet.models.custom.samples import Samples
from bladenet.models.task import create_serial_mapper
from tests.support import own
from tests.support.own import FEATURES, QUADRANT_LABELS, build_network, load_plugin_task, train_once

QUICK_SETTINGS = {"peers": 4, "rounds": 8, "steps": 12, "learning_rate": 0.02, "chain": "none"}


@pytest.mark.parametrize(("name", "score"), [("sides", "accuracy"), ("prices", "r2")])
def test_an_ordinary_model_learns_and_every_worker_is_paid(tmp_path, name, score):
    summary = bladenet.run(
        getattr(own, name), out=tmp_path, processes=1, **QUICK_SETTINGS | {"rounds": 16}
    )
    assert summary["test"][score] > 0.85 and not summary["updates"]["honest_rejected"]
    assert all(int(member["update_pay_wei"]) > 10**16 for member in summary["members"])
    assert not bladenet.audit_folder(tmp_path).findings


def test_model_with_tied_weights_and_buffers_learns_and_loads_back(tmp_path):
    summary = bladenet.run(own.awkward, out=tmp_path, processes=1, **QUICK_SETTINGS)
    model = bladenet.load_weights(own.EdgeCaseModel(), tmp_path)
    is_correct = model(torch.tensor(own.TOKENS)).argmax(1).numpy() == own.TOKENS[:, 0]
    assert min(summary["test"]["accuracy"], is_correct.mean()) > 0.9
    assert model.back.weight is model.words.weight and model.order.tolist() == [2, 0, 1]
    with pytest.raises(BadInput, match=r"does not fit.*words\.weight"):
        bladenet.load_weights(build_network(), tmp_path)


def test_flipped_labels_neither_degrade_the_model_nor_earn_pay(tmp_path):
    attack = {"attack": "label-flip", "attackers": 0.25, "processes": 1}
    summary = bladenet.run(own.sides, out=tmp_path, **attack, **QUICK_SETTINGS)
    hostile, honest = (int(summary["pay"][f"{side}_mean_wei"]) for side in ("hostile", "honest"))
    assert summary["updates"]["hostile"] and summary["test"]["accuracy"] > 0.85
    assert hostile < honest / 20


def test_the_unit_of_the_loss_does_not_change_a_score():
    def score_with_unit(unit):
        task = load_plugin_task(
            replace(own.sides, loss=lambda *b: unit * nn.functional.cross_entropy(*b))
        )
        return task.score(0, task.initial_weights(0))

    assert score_with_unit(1e6) == pytest.approx(score_with_unit(1e-6)) and score_with_unit(1)[
        1
    ] == pytest.approx(0.7, abs=0.05)


def test_job_depends_only_on_its_arguments_and_preserves_user_state():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, i):
            return FEATURES[i] + random.random() + np.random.rand() + torch.rand(
                1
            ).item(), QUADRANT_LABELS[i]

    class Counting(nn.Linear):
        calls = 0

        def forward(self, inputs):
            self.calls += 1
            return super().forward(inputs) + self.calls % 3 * inputs[:, :4]

    mine = Counting(8, 4)
    before = (torch.get_rng_state().tolist(), random.getstate(), mine.weight.tolist(), mine.calls)
    task = load_plugin_task(TorchTask(model=mine, data=Noisy()), peers=3)
    first, other, again = (train_once(task, seed) for seed in (1, 2, 1))
    assert first == again != other
    assert before == (torch.get_rng_state().tolist(), random.getstate(), mine.weight.tolist(), 0)


def test_the_form_of_the_data_does_not_change_the_result(tmp_path):
    tensors = torch.tensor(FEATURES), torch.tensor(QUADRANT_LABELS)
    forms = (
        (FEATURES, QUADRANT_LABELS),
        (pl.DataFrame(FEATURES), pl.Series(QUADRANT_LABELS, dtype=pl.UInt8)),
        torch.utils.data.TensorDataset(*tensors),
        list(zip(FEATURES, QUADRANT_LABELS.tolist(), strict=True)),
    )
    assert len({train_once(load_plugin_task(replace(own.sides, data=data))) for data in forms}) == 1


def test_each_file_is_a_peer_and_test_data_reach_only_the_score(tmp_path):
    (farms := tmp_path / "farms").mkdir()
    for part, name in enumerate(("north.csv", "south.csv", "west.csv", ".DS_Store", "Thumbs.db")):
        own.write_rows(farms / name, part)
    split = load_plugin_task(own.sides, data=farms)
    rows = split.finish(train_once(split), create_serial_mapper(split))
    assert [participant.name for participant in split.participants] == ["north", "south", "west"]
    assert sum(participant.samples for participant in split.participants) + rows.test["rows"] == 450
    tests = [own.write_rows(tmp_path / f"test{part}.csv", part) for part in (0, 3)]
    tasks = [load_plugin_task(own.sides, data=farms, test=test) for test in tests]
    assert (
        train_once(tasks[0]) == train_once(tasks[1])
        and tasks[0].data_hashes != tasks[1].data_hashes
    )
    assert tasks[0].participants[0] == Participant("north", 150, 4)
    assert load_plugin_task(own.sides, "me", data=farms / "west.csv").participants[0].samples == 150


def test_a_run_does_not_resume_with_another_model(tmp_path):
    bladenet.run(own.sides, out=tmp_path, processes=1, **QUICK_SETTINGS | {"rounds": 1})
    (tmp_path / "summary.json").unlink()

    def build_network():
        return nn.Linear(8, 4)

    with pytest.raises(BadInput, match="'model' is not as it was"):
        bladenet.run(replace(own.sides, model=build_network), out=tmp_path, resume=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_of_any_precision_trains(dtype):
    task = load_plugin_task(replace(own.sides, model=lambda: build_network().to(dtype)), steps=10)
    assert task.score(1, train_once(task))[1] < task.score(1, task.initial_weights(0))[1]


def test_weights_that_make_the_model_raise_score_as_not_finite():
    task = load_plugin_task(own.awkward)
    hostile = {**task.initial_weights(0), "order": np.int32([9, 9, 9])}
    assert np.isnan(task.score(0, hostile)).all()


def test_copy_detection_is_enabled_only_where_honest_updates_differ():
    assert load_plugin_task(own.sides).max_cosine == 0.95
    assert load_plugin_task(own.prices).max_cosine > 1


@pytest.mark.parametrize(
    ("outputs", "loss", "targets"),
    [
        (1, nn.BCEWithLogitsLoss(), (FEATURES[:, :1] > 0) * 1.0),
        (2, nn.CrossEntropyLoss(), np.where(FEATURES[:, 1] > 0, FEATURES[:, 0] > 0, -100)),
    ],
    ids=["one logit", "padding"],
)
def test_perfect_classifier_has_accuracy_one(outputs, loss, targets):
    task = load_plugin_task(
        TorchTask(model=nn.Linear(8, outputs), data=(FEATURES, targets), loss=loss)
    )
    weights = {"weight": np.zeros((outputs, 8), np.float32), "bias": np.zeros(outputs, np.float32)}
    weights["weight"][-1, 0] = 1
    assert (
        task.finish(weights, create_serial_mapper(task)).test["accuracy"]
        == task.score(0, weights)[0]
        == 1
    )


def test_changing_any_one_dataset_sample_changes_the_digest():
    pairs = list(zip(FEATURES, QUADRANT_LABELS.tolist(), strict=True))
    digests = {Samples.from_data(pairs, "").scan_samples(200, 4)[0]}
    for index in (0, 1, 2, 3, 599):
        changed = [
            *pairs[:index],
            (FEATURES[index] + 1, QUADRANT_LABELS[index]),
            *pairs[index + 1 :],
        ]
        digests.add(Samples.from_data(changed, "").scan_samples(200, 4)[0])
    assert len(digests) == 6
