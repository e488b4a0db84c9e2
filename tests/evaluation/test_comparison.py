import json
from dataclasses import replace

import pytest

import bladenet
from bladenet.data.simulator import simulate_farm
from bladenet.errors import BadInput
from bladenet.evaluation.comparison import evaluate_run
from bladenet.storage.run_directory import RunDirectory
from tests.alarms.trained import UNSEEN_TURBINE, calculate_mcc
from tests.data.samples import save_records
from tests.support import runs


def test_run_is_compared_with_baselines_on_known_and_new_turbines(tmp_path):
    farm = simulate_farm(3, 60, seed=0)
    data = save_records(tmp_path / "data", *(record[:5000] for record in farm))
    test = save_records(tmp_path / "test", farm[0][5000:], UNSEEN_TURBINE)
    run = tmp_path / "run"
    options = "--rounds 4 --chain none --processes 1 --set steps=15 --set batch_size=32"
    runs.run_bladenet("run", "--data", data, "--test", test, "--out", run, *options.split())
    output = runs.run_bladenet("evaluate", run).stdout
    assert "stranger (never trained)" in output
    evaluation = json.loads((run / "evaluation.json").read_text())
    known, unseen = evaluation["turbines"]
    assert known.keys() - unseen.keys() == {"alone"}
    assert evaluation["federated_beats"]["alone"]["of"] == 1
    overall = evaluation["overall"]
    assert overall["federated"]["rows"] == runs.read_summary(run)["test"]["rows"]
    assert overall["pooled_boosting"]["mcc"] > overall["task19"]["mcc"] > 0
    predicted = bladenet.load(run).score_record(UNSEEN_TURBINE)
    assert unseen["federated"]["alarm_mcc"] == pytest.approx(
        calculate_mcc(predicted.alarm, UNSEEN_TURBINE.labels)
    )

    save_records(test, replace(UNSEEN_TURBINE, labels=1 - UNSEEN_TURBINE.labels))
    with pytest.raises(BadInput, match="'test/stranger' is not as it was"):
        evaluate_run(RunDirectory(run), {}, print)
