import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import bladenet
from bladenet.cli.main import app
from bladenet.data.simulator import simulate_farm
from bladenet.errors import BadInput, BladenetError
from bladenet.models.loading import load_local_task
from bladenet.models.sensor.card import decode_card, upgrade_card
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings, parse_settings
from bladenet.storage.model_directory import write_model
from tests.alarms.trained import UNSEEN_TURBINE, calculate_mcc, train_model, write_signals
from tests.data.samples import clear_channels, make_series, replace_channel, save_records
from tests.support.sensors import finish_task, make_sensor_task, run_federated_averaging

EDP = Path(__file__).parents[3] / "shared/data/edp"
CORE = ("wind_speed", "power", "ambient_temp")


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_an_unseen_turbine_gets_alarms_and_events(node, tmp_path):
    signals = write_signals(tmp_path / "signals.csv", UNSEEN_TURBINE)
    output = run_command("predict", node, signals, "--out", tmp_path / "new/rows.csv")
    assert "its first 2,016 rows" in output
    rows = pl.read_csv(tmp_path / "new/rows.csv", try_parse_dates=True)
    assert rows.columns == ["time", "probability", "alarm", "state", "reason"]
    assert rows["time"].dt.epoch("s").to_list() == UNSEEN_TURBINE.seconds.tolist()
    assert (
        min(
            calculate_mcc(rows["probability"], UNSEEN_TURBINE.labels),
            calculate_mcc(rows["alarm"], UNSEEN_TURBINE.labels),
        )
        > 0.5
    )
    events = pl.read_csv(tmp_path / "new/rows.events.csv", try_parse_dates=True)
    assert events["start"].to_list() == rows.filter(pl.col("alarm").diff() == 1)["time"].to_list()
    assert events["hours"].sum() == pytest.approx(rows["alarm"].sum() / 6, abs=0.1)


def test_lost_energy_is_the_power_shortfall_of_the_alarm_rows(detector):
    is_running = (UNSEEN_TURBINE.get_channel("pitch_angle") < 1) | (
        UNSEEN_TURBINE.get_channel("power") > 1950
    )
    is_calm = UNSEEN_TURBINE.get_channel("wind_speed") < 3
    ice_free = UNSEEN_TURBINE[np.flatnonzero((UNSEEN_TURBINE.labels == 0) & (is_running | is_calm))]
    ice_free_curve = np.polynomial.Polynomial.fit(
        *(np.float64(ice_free.get_channel(name)) for name in CORE[:2]), 6
    )
    prediction = detector.score_record(UNSEEN_TURBINE)
    iced = UNSEEN_TURBINE[np.flatnonzero(prediction.alarm)]
    expected_kwh = (
        ice_free_curve(iced.get_channel("wind_speed")) - iced.get_channel("power")
    ).sum() / 6
    assert sum(event.lost_kwh for event in prediction.events) == pytest.approx(
        expected_kwh, rel=0.3
    )


@pytest.mark.parametrize("name", ["stranger", "simulated_01"])
def test_later_rows_change_no_earlier_prediction(detector, tmp_path, name):
    record = UNSEEN_TURBINE if name == "stranger" else simulate_farm(1, 90, 0)[0][:5000]
    holes = np.random.default_rng(0).random(record.values.shape) < 0.01
    record = replace(record, values=np.where(holes, np.nan, record.values))
    whole = detector.predict(write_signals(tmp_path / "whole.parquet", record)).rows
    assert whole["alarm"].sum()
    for rows in (2016, 2449, 4500):
        part = detector.predict(write_signals(tmp_path / "part.parquet", record[:rows])).rows
        assert part["alarm"].equals(whole["alarm"][:rows])
        np.testing.assert_allclose(part["probability"], whole["probability"][:rows], atol=1e-6)


def test_each_fine_row_gets_the_prediction_of_the_last_complete_step(detector, tmp_path):
    coarse = UNSEEN_TURBINE[:2500]
    seconds = (coarse.seconds[:, None] + [-400, -200, 0]).ravel()
    fine = replace(coarse[np.arange(len(coarse)).repeat(3)], seconds=seconds)[:-1]
    rows = detector.predict(write_signals(tmp_path / "fine.parquet", fine)).rows
    assert len(rows) == len(fine)
    expected = np.concatenate([[0, 0], detector.score_record(coarse).probability[:-1].repeat(3)])
    np.testing.assert_allclose(rows["probability"], expected, atol=1e-4)


def test_rated_power_changes_the_energy_and_not_the_alarms(detector):
    original = detector.score_record(UNSEEN_TURBINE)
    larger = detector.score_record(
        replace_channel(UNSEEN_TURBINE, "power", 2 * UNSEEN_TURBINE.get_channel("power"))
    )
    np.testing.assert_array_equal(larger.alarm, original.alarm)
    assert larger.events[0].lost_kwh == pytest.approx(2 * original.events[0].lost_kwh)


@pytest.mark.parametrize(
    ("kept", "least"), [((), 0.5), (("generator_speed", "pitch_angle"), 0.7)], ids=["three", "five"]
)
def test_ice_is_detected_with_few_channels(detector, kept, least):
    sparse = clear_channels(UNSEEN_TURBINE, *set(UNSEEN_TURBINE.channels) - {*CORE, *kept})
    assert calculate_mcc(detector.score_record(sparse).probability, UNSEEN_TURBINE.labels) > least


def test_an_owner_without_ice_or_a_rotor_sensor_still_gets_a_useful_model(tmp_path):
    sparse = clear_channels(UNSEEN_TURBINE, *set(UNSEEN_TURBINE.channels) - {*CORE})
    data = save_records(tmp_path / "own", replace(sparse, labels=np.where(sparse.labels, -1, 0)))
    task = load_local_task(Settings(data=data, channels=sparse.channels), "owner")
    weights, _ = train_model()
    write_model(tmp_path / "model", weights, card := finish_task(task, weights).card)
    assert card["threshold"] == 2.5
    assert (
        calculate_mcc(bladenet.load(tmp_path).score_record(sparse).probability, sparse.labels) > 0.4
    )


def test_no_alarm_is_raised_while_the_temperature_is_unknown(detector, tmp_path):
    assert detector.score_record(UNSEEN_TURBINE).alarm[3040:].any()
    ambient = np.where(
        np.arange(len(UNSEEN_TURBINE)) < 3000, UNSEEN_TURBINE.get_channel("ambient_temp"), np.nan
    )
    prediction = detector.score_record(replace_channel(UNSEEN_TURBINE, "ambient_temp", ambient))
    assert not prediction.alarm[3040:].any()
    assert np.isfinite(prediction.probability).all()
    never = write_signals(
        tmp_path / "never.csv", clear_channels(UNSEEN_TURBINE[:300], "ambient_temp")
    )
    with pytest.raises(BadInput, match="no readings of ambient_temp"):
        detector.predict(never)


def test_rows_of_several_turbines_carry_their_escaped_names(node, tmp_path):
    farm = write_signals(
        tmp_path / "farm.csv",
        UNSEEN_TURBINE.copy_with_name("=1+1"),
        UNSEEN_TURBINE[:1].copy_with_name("B"),
    )
    output = run_command("predict", node / "model", farm, "--out", tmp_path / "rows.csv")
    assert "too few for an alarm" in output
    rows, events = (pl.read_csv(tmp_path / name) for name in ("rows.csv", "rows.events.csv"))
    assert rows["turbine"].unique().sort().to_list() == ["'=1+1", "B"]
    assert set(events["turbine"]) == {"'=1+1"}


def test_reader_settings_are_inherited_only_by_files_with_the_same_columns(tmp_path):
    same_columns_file = write_signals(tmp_path / "ours.csv", UNSEEN_TURBINE[:200])
    table = pl.read_csv(same_columns_file).with_columns(pl.col("time").str.head(19), icing=0)
    table.write_csv(same_columns_file)
    other_columns_file = tmp_path / "theirs.csv"
    table.rename(lambda name: name if name == "time" else f"{name} avg").write_csv(
        other_columns_file
    )
    (mapping := tmp_path / "mapping.toml").write_text("time_zone = 'Europe/Oslo'")
    task = load_local_task(parse_settings({"data": same_columns_file, "mapping": mapping}), "owner")
    write_model(tmp_path / "model", train_model()[0], finish_task(task, train_model()[0]).card)
    mapping.unlink()
    detector = bladenet.load(tmp_path)
    readings = (
        detector.read_records(same_columns_file),
        detector.read_records(other_columns_file),
        detector.read_records(same_columns_file, time_zone="UTC"),
    )
    assert [record.seconds[0] - UNSEEN_TURBINE.seconds[0] for (record,) in readings] == [
        -3600,
        0,
        0,
    ]


def test_later_files_may_have_fewer_or_more_columns_than_the_training_settings_name(tmp_path):
    file = write_signals(tmp_path / "T1.csv", UNSEEN_TURBINE[:200])
    table = pl.read_csv(file).rename({"power": "X1", "pitch_angle": "X2"}).with_columns(icing=0)
    table.write_csv(file)
    reader_settings = {"columns": {"power": "X1", "pitch_angle": "X2"}, "units": {"X2": "deg"}}
    task = load_local_task(parse_settings({"data": file, **reader_settings}), "owner")
    write_model(tmp_path / "model", train_model()[0], finish_task(task, train_model()[0]).card)
    detector = bladenet.load(tmp_path)
    for later, reading in (
        (table.drop("X2"), {}),
        (table.with_columns(a=1, b=2, c=3), {}),
        (table.rename({"wind_speed": "X3"}), {"columns": {"wind_speed": "X3"}}),
    ):
        later.write_csv(file)
        (record,) = detector.read_records(file, **reading)
        np.testing.assert_allclose(
            record.get_channel("power"), UNSEEN_TURBINE[:200].get_channel("power")
        )
    with pytest.raises(BadInput, match="no column 'X4'"):
        detector.read_records(file, columns={"pitch_angle": "X4"})


def test_no_energy_is_estimated_from_a_share_of_rated_power(detector, tmp_path):
    shares = replace_channel(UNSEEN_TURBINE, "power", UNSEEN_TURBINE.get_channel("power") / 20)
    results = detector.predict(write_signals(tmp_path / "a.parquet", shares), units={"power": "%"})
    assert results.events["lost_kwh"].null_count() == len(results.events) > 0
    assert results.turbines[0].lost_kwh is None


def test_a_series_model_predicts_alarms_without_lost_energy(tmp_path):
    task = make_sensor_task(tmp_path / "data", steps=15)
    weights = Tensors(run_federated_averaging(task, 3, range(3)))
    write_model(tmp_path / "model", weights, finish_task(task, weights).card)
    pump = make_series("new", seed=9)
    results = bladenet.load(tmp_path).predict(save_records(tmp_path / "new", pump))
    assert calculate_mcc(results.rows["probability"], pump.labels) > 0.7
    assert results.events["lost_kwh"].is_null().all()
    assert results.events["ongoing"].to_list()[-1] == 1


@pytest.mark.skipif(not EDP.exists(), reason="needs ../shared/data/edp")
def test_a_real_turbine_without_frost_raises_no_alarm(detector):
    assert detector.predict(EDP / "T1_test.parquet").events.is_empty()


def test_invalid_predict_options_are_rejected_and_overwrite_nothing(node, tmp_path):
    signals = write_signals(tmp_path / "signals.csv", UNSEEN_TURBINE[:200])
    before, out = signals.read_bytes(), tmp_path / "out.csv"
    for arguments, cause in (
        ((node, signals, "--out", signals), "part of the input"),
        ((node, signals, "--out", out, "--events-out", signals), "part of the input"),
        ((node, signals, "--out", node / "model/card.json"), "part of the input"),
        ((node, signals, "--out", tmp_path / "out.json"), r"ends in \.csv"),
        ((node, signals, "--out", out, "--set", "window=4"), "'window' is no setting for reading"),
        ((tmp_path, signals, "--out", out), "holds no model"),
    ):
        with pytest.raises(BadInput, match=cause):
            run_command("predict", *arguments)
    assert signals.read_bytes() == before
    assert not out.exists()


def test_an_invalid_card_or_non_finite_weights_raise_an_error(node):
    weights, card = train_model()
    for damage in ({"head": "other"}, {"inputs": 3}, {"channels": card["channels"][1:]}):
        write_model(node / "model", weights, card | damage)
        with pytest.raises(BadInput, match="describes no sensor model"):
            bladenet.load(node)
    broken = Tensors({**weights, "head.linear.bias": np.float32([np.nan, 0])})
    write_model(node / "model", broken, card)
    with pytest.raises(BladenetError, match="not numbers"):
        bladenet.load(node).score_record(UNSEEN_TURBINE[:10])


def test_onnx_agrees_with_torch_on_a_real_record(node, detector, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run_command("export", node, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    windows, expected = (
        detector.build_windows(UNSEEN_TURBINE),
        detector.score_record(UNSEEN_TURBINE).probability,
    )
    for rows in (1, len(windows)):
        (answers,) = session.run(None, {"windows": windows[:rows]})
        np.testing.assert_allclose(answers, expected[:rows], atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["card"])["window"] == 16
    assert b"simulated_01" not in (tmp_path / "model.onnx").read_bytes()


def test_the_public_card_names_no_turbine_and_suffices_to_predict(tmp_path):
    weights, card = train_model()
    public_card = {key: value for key, value in card.items() if key != "private"}
    assert "simulated_01" in card["private"]["calibrations"]
    assert not re.search("simulated_01|wind_ms|recipe", json.dumps(public_card))
    write_model(tmp_path / "model", weights, public_card)
    record = simulate_farm(1, 90, 0)[0]
    assert (
        calculate_mcc(bladenet.load(tmp_path).score_record(record).probability, record.labels) > 0.7
    )


def test_private_entries_of_a_format_1_card_are_read_and_separated():
    card = decode_card(train_model()[1])
    assert upgrade_card(msgspec.to_builtins(card)) == train_model()[1]


def test_export_names_a_missing_extra_and_replaces_no_model(node, tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="part of the input"):
        run_command("export", node, "--out", node / "model/model.safetensors")
    monkeypatch.delitem(sys.modules, "bladenet.alarms.onnx_export", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BadInput, match=r"pip install .*onnx"):
        run_command("export", node, "--out", tmp_path / "model.onnx")
