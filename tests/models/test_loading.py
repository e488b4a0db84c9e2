from dataclasses import replace

import numpy as np
import pytest

from bladenet.data.local import load_local_dataset
from bladenet.data.simulator import simulate_farm
from bladenet.errors import BadInput
from bladenet.models.loading import load_local_task, load_task
from bladenet.models.task import Participant
from bladenet.settings import Settings
from tests.data.samples import make_series, save_records, unlabel_positives

PUMPS = [make_series(name, seed=seed) for seed, name in enumerate("abc")]


@pytest.mark.parametrize("task", ["icing", "series"])
def test_without_data_the_simulator_is_used_and_named(task):
    loaded = load_task(Settings(task=task, peers=4, simulated_days=20))
    assert "simulated" in loaded.source
    assert [participant.samples for participant in loaded.participants] == [2304] * 4


@pytest.mark.parametrize("option", [{"test": "later"}, {"label": "fault"}, {"ignore": ["power"]}])
def test_options_for_files_are_refused_without_data(option):
    with pytest.raises(BadInput, match=rf"--{next(iter(option))} is for your own files.*--data"):
        load_task(Settings(**option))


@pytest.mark.parametrize(
    ("records", "options", "cause"),
    [
        ([make_series(rows=5)], {"peers": 6}, r"5 row\(s\), too few for 6 peers"),
        (list(map(unlabel_positives, PUMPS)), {}, "need both 0 and 1"),
        (PUMPS, {"ignore": ["haet"]}, "no column 'haet' to ignore"),
        (PUMPS, {"ignore": ["Icing"]}, "is the label column"),
        (PUMPS, {"task": "icing"}, "no column 'wind_speed'"),
    ],
)
def test_unusable_data_are_refused(tmp_path, records, options, cause):
    with pytest.raises(BadInput, match=cause):
        load_task(
            Settings(**{"task": "series", "data": save_records(tmp_path, *records)} | options)
        )


def test_fewer_than_three_records_are_split_by_time(tmp_path):
    task = load_task(
        Settings(task="series", data=save_records(tmp_path, make_series("a"), make_series("b", 90)))
    )
    assert [participant.name for participant in task.participants] == ["a#1", "a#2", "b"]


def test_every_labelled_row_of_finer_test_files_is_scored(tmp_path):
    *farm, later = simulate_farm(4, 20, seed=0)
    later = later[np.arange(200).repeat(3)]
    later = replace(later, seconds=later.seconds + np.tile([-400, -200, 0], 200))
    data, test = save_records(tmp_path / "data", *farm), save_records(tmp_path / "test", later)
    task = load_task(Settings(data=data, test=test))
    logits, labels = task.predict_test_logits(0, task.initial_weights(0))
    assert (len(logits), labels.tolist()) == (600, later.labels.tolist())


def test_a_renamed_training_file_is_refused_as_test_data(tmp_path):
    data, test = (
        save_records(tmp_path / "data", *PUMPS),
        save_records(tmp_path / "test", PUMPS[1].copy_with_name("z")),
    )
    with pytest.raises(BadInput, match="'z' is also among the training data"):
        load_task(Settings(task="series", data=data, test=test))


def test_an_ignored_column_need_not_be_in_the_test_files(tmp_path):
    (tmp_path / "test.csv").write_text("flow,icing\n1,0\n2,1\n")
    files = {
        "task": "series",
        "data": save_records(tmp_path / "d", *PUMPS),
        "test": tmp_path / "test.csv",
    }
    assert "test/test" in load_task(Settings(**files, ignore=["heat"])).data_hashes
    with pytest.raises(BadInput, match="has the column 'heat'"):
        load_task(Settings(**files))


def test_one_record_is_split_among_the_peers(tmp_path):
    task = load_task(Settings(task="series", data=save_records(tmp_path, make_series()), peers=3))
    assert [(participant.name, participant.samples) for participant in task.participants] == [
        ("pump#1", 80),
        ("pump#2", 80),
        ("pump#3", 80),
    ]


def test_an_owner_trains_on_every_row_with_the_federations_channels(tmp_path):
    data = save_records(tmp_path, *map(unlabel_positives, PUMPS))
    settings = Settings(task="series", data=data)
    assert load_local_dataset(settings)[1].channels == ("flow", "heat")
    task = load_local_task(settings.model_copy(update={"channels": ("noise", "flow")}), "me")
    rows = sum((pump.labels == 0).sum() for pump in PUMPS)
    assert task.participants == [Participant("me", rows, 1)]


@pytest.mark.parametrize(
    ("test", "rows"),
    [
        (replace(PUMPS[1][280:].copy_with_name("z"), seconds=np.arange(20.0)), "20 of its 20"),
        (make_series("a", start=1.7e9 + 299)[:5], "1 of its 5"),
    ],
    ids=["a part under another name and clock", "one row of the same machine"],
)
def test_test_rows_that_are_also_training_rows_are_refused(tmp_path, test, rows):
    first = make_series("a", start=1.7e9)
    first.values[-1] = first.values[0]
    data = save_records(tmp_path / "data", first, *PUMPS[1:])
    with pytest.raises(BadInput, match=f"also among the training data, in {rows} rows"):
        load_task(Settings(task="series", data=data, test=save_records(tmp_path / "test", test)))
