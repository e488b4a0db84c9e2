"""Scores a finished run's model and three baselines on the run's test rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from bladenet.alarms.detector import Detector
from bladenet.data.dataset import HoldoutSource
from bladenet.data.records import UNLABELLED
from bladenet.data.task19 import detect_task19_alarms
from bladenet.data.windows import Windows, estimate_step
from bladenet.errors import BadInput
from bladenet.evaluation.boosting import PooledBoosting
from bladenet.evaluation.scores import AlarmMetrics, MachinePredictions, calculate_alarm_metrics
from bladenet.evaluation.stored import EVALUATION_FILE, FORMAT_VERSION
from bladenet.execution.selection import open_pool
from bladenet.models.loading import load_task
from bladenet.models.sensor.task import SensorTask
from bladenet.settings import Settings
from bladenet.storage.files import write_json
from bladenet.storage.run_directory import RunDirectory
from bladenet.tasks import get_task_spec


def evaluate_run(
    run_directory: RunDirectory, raw_settings: Mapping[str, Any], on_progress: Callable[[str], None]
) -> dict[str, Any]:
    """Compare the run's model with the baselines, and write the result to `run_directory`.

    `raw_settings` may give the data's current location. `on_progress` receives each stage's name.
    """
    settings = run_directory.read_settings(raw_settings)
    federated = Detector.load(run_directory.path)
    with run_directory.acquire_lock():
        on_progress("Reading the data")
        task = load_task(settings)
        run_directory.pin_data(task.data_hashes)
        if not isinstance(task, SensorTask):
            raise BadInput(f"evaluate compares models of sensors, not of '{settings.task}'")
        origins = [origin for origin in task.dataset.test_sources if _has_test_labels(origin)]
        if not origins:
            raise BadInput(f"{run_directory.path} has no labelled test rows")
        on_progress("Training each peer alone")
        standalone_detectors = _train_standalone_detectors(task, origins, federated, settings)
        on_progress("Training gradient boosting on the pooled rows")
        boosting = PooledBoosting(task.dataset.training, settings.window, settings.seed)
        on_progress("Scoring")
        predictions = [
            _predict_with_all_models(
                origin, federated, standalone_detectors.get(origin.peer_index), boosting
            )
            for origin in origins
        ]
        result = {"format": FORMAT_VERSION, "source": task.source, "model_digest": federated.digest}
        evaluation = result | _compare_predictions(origins, predictions)
        write_json(run_directory.path / EVALUATION_FILE, evaluation)
    return evaluation


def _has_test_labels(origin: HoldoutSource) -> bool:
    return bool((origin.record.labels[origin.first_row :] != UNLABELLED).any())


def _train_standalone_detectors(
    task: SensorTask, origins: list[HoldoutSource], federated: Detector, settings: Settings
) -> dict[int | None, Detector]:
    tested = {origin.peer_index for origin in origins}
    peers = [
        peer
        for peer, participant in enumerate(task.participants)
        if participant.samples and peer in tested
    ]
    with open_pool(task, settings.model_copy(update={"engine": "local"})) as pool:
        models = pool.map_method("train_standalone", [(peer,) for peer in peers])
    return {
        peer: Detector(weights, replace(federated.card, threshold=threshold))
        for peer, (weights, threshold) in zip(peers, models, strict=True)
    }


def _predict_with_all_models(
    origin: HoldoutSource,
    federated: Detector,
    standalone: Detector | None,
    boosting: PooledBoosting,
) -> dict[str, MachinePredictions]:
    """Predict with each model, on the inputs and with the debounce that `bladenet predict` uses."""
    record, first, card = origin.get_inference_record(), origin.first_row, federated.card
    reading = card.preprocessing.preprocess_record(record, first - card.window)
    windows = Windows.from_record(record, reading.inputs)
    step_seconds = estimate_step(record.seconds)
    seconds, labels = record.seconds[first:], record.labels[first:]

    def apply_debounce(log_odds: NDArray[np.float32]) -> MachinePredictions:
        alarm, _ = federated.debounce_rows(record, reading, log_odds)
        return MachinePredictions(seconds, step_seconds, labels, log_odds, alarm)

    predictions = {"federated": apply_debounce(federated.compute_log_odds(windows, first))}
    if standalone:
        predictions["alone"] = apply_debounce(standalone.compute_log_odds(windows, first))
    if get_task_spec(card.task).has_turbine_data:
        alarm = detect_task19_alarms(record, origin.calibration_record)[first:]
        predictions["task19"] = MachinePredictions(
            seconds, step_seconds, labels, alarm - np.float32(0.5), alarm
        )
    predictions["pooled_boosting"] = apply_debounce(boosting.predict_log_odds(windows, first))
    return predictions


def _compare_predictions(
    origins: list[HoldoutSource], predictions: list[dict[str, MachinePredictions]]
) -> dict[str, Any]:
    has_timestamps = all(origin.record.has_timestamps for origin in origins)
    pooled, turbines, wins = defaultdict(list), [], defaultdict(list)
    for origin, by_model in zip(origins, predictions, strict=True):
        turbine_scores: dict[str, AlarmMetrics] = {
            name: calculate_alarm_metrics([model_predictions], has_timestamps)
            for name, model_predictions in by_model.items()
        }
        turbines.append(
            {"name": origin.record.name, "trained": origin.peer_index is not None, **turbine_scores}
        )
        for name, model_predictions in by_model.items():
            pooled[name].append(model_predictions)
            federated_mcc = turbine_scores["federated"]["mcc"]
            baseline_mcc = turbine_scores[name]["mcc"]
            if name != "federated" and federated_mcc is not None and baseline_mcc is not None:
                wins[name].append(federated_mcc > baseline_mcc)
    return {
        "overall": {
            name: calculate_alarm_metrics(model_predictions, has_timestamps)
            for name, model_predictions in pooled.items()
        },
        "federated_beats": {name: {"on": sum(won), "of": len(won)} for name, won in wins.items()},
        "turbines": turbines,
    }
