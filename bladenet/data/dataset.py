"""Partitions records among peers and holds out the test rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median_high

import numpy as np

from bladenet.data.baseline import calibrate_ice_free
from bladenet.data.features import (
    Calibration,
    TurbineCalibration,
    calibrate_series,
    fit_curve,
)
from bladenet.data.imputation import fit_imputer
from bladenet.data.preprocessing import (
    Preprocessing,
    SeriesPreprocessing,
    TurbinePreprocessing,
    matches_power_curve,
)
from bladenet.data.records import UNLABELLED, SensorRecord, format_piece_name
from bladenet.data.windows import Windows, estimate_step
from bladenet.tasks import DataKind

TEST_FRACTION_DIVISOR = 5  # The last fifth of each record is its test data.
OPENING_FRACTION_DIVISOR = 3  # A record's first third may calibrate it.
SHORT_ROWS = 1000
MAX_CONCURRENT_FRACTION = 0.5  # Of the shorter record's rows. Exports may overlap at their ends.


@dataclass(frozen=True)
class SensorTaskConfig:
    """How a sensor task calibrates its records and regularizes training."""

    calibrate: Callable[[SensorRecord], Calibration]
    # A turbine's curves are stable, so they are fitted to all training rows and reused later.
    # A series has no stable reference, so each record is calibrated on its own first rows.
    has_persistent_calibration: bool
    # In a short series some channel correlates with the label by chance. Two regularizers keep
    # training from relying on it, and both decay for peers with more than SHORT_ROWS rows.
    level_shift_scale: float  # The size of random shifts in a channel's level.
    input_weight_penalty: float  # The penalty on the weights that read an input.
    # Label smoothing, so that a peer with one clear fault does not make the model overconfident.
    label_smoothing: float


SENSOR_TASK_CONFIGS: dict[DataKind | None, SensorTaskConfig] = {
    "turbine": SensorTaskConfig(
        calibrate_ice_free,
        has_persistent_calibration=True,
        level_shift_scale=0.0,
        input_weight_penalty=0.0,
        label_smoothing=0.0,
    ),
    "series": SensorTaskConfig(
        calibrate_series,
        has_persistent_calibration=False,
        level_shift_scale=0.5,
        input_weight_penalty=0.1,
        label_smoothing=0.1,
    ),
}


@dataclass(frozen=True)
class HoldoutSource:
    """The record from which test windows were built. Its test rows start at `first_row`."""

    record: SensorRecord
    first_row: int
    peer_index: int | None  # The peer that trained on this machine's earlier rows.
    # The training rows or, for a machine that never trained, the first third of its rows.
    calibration_record: SensorRecord

    def get_inference_record(self) -> SensorRecord:
        """Return the record, unnamed if it never trained, so that no calibration matches it."""
        return self.record.copy_with_name("") if self.peer_index is None else self.record


@dataclass(frozen=True)
class PartitionedDataset:
    """Each peer's training windows, and the test windows, which no peer sees."""

    names: list[str]
    training: list[Windows]
    test: list[Windows]
    test_sources: list[HoldoutSource]  # One for each of `test`.
    preprocessing: Preprocessing
    channels: tuple[str, ...]
    task_config: SensorTaskConfig


def partition_records(records: Sequence[SensorRecord], peer_count: int) -> list[list[SensorRecord]]:
    """Assign `records` round-robin to `peer_count` peers.

    If there are fewer records than peers, the longest are first split by time.
    """
    piece_counts = [1] * len(records)
    for _ in range(peer_count - len(records)):
        piece_counts[max(range(len(records)), key=lambda i: len(records[i]) / piece_counts[i])] += 1
    parts = [
        part
        for record, n in zip(records, piece_counts, strict=True)
        for part in _split_record(record, n)
    ]
    return [parts[peer::peer_count] for peer in range(peer_count)]


def build_dataset(
    records: Sequence[SensorRecord],
    test: Sequence[SensorRecord],
    peer_count: int,
    task_config: SensorTaskConfig,
) -> PartitionedDataset:
    """Partition, calibrate and window `records`. Without `test`, hold out each record's end."""
    partitions = partition_records(records, peer_count)
    training, test_windows, test_sources, calibrations = [], [], [], []
    for peer, partition in enumerate(partitions):
        parts = []
        for record in partition:
            training_record = record[
                : len(record) - (0 if test else len(record) // TEST_FRACTION_DIVISOR)
            ]
            calibration = task_config.calibrate(
                training_record
                if task_config.has_persistent_calibration
                else _get_opening_rows(training_record)
            )
            calibrations.append((training_record, calibration))
            parts.append(
                Windows.from_record(training_record, calibration.build_inputs(training_record))
            )
            if len(training_record) < len(record):
                # A test window may begin in training rows, as it would in deployment.
                labels = record.labels.copy()
                labels[: len(training_record)] = UNLABELLED
                windows = Windows.from_record(record, calibration.build_inputs(record))
                test_windows.append(replace(windows, labels=labels))
                test_sources.append(
                    HoldoutSource(record, len(training_record), peer, training_record)
                )
        training.append(Windows.concatenate_parts(parts))
    preprocessing = _fit_preprocessing(calibrations, training, task_config)
    for record in filter(len, test):
        test_source = _find_holdout_source(record, records, partitions, task_config)
        if task_config.has_persistent_calibration and test_source.peer_index is None:
            inputs = preprocessing.preprocess_record(test_source.get_inference_record()).inputs
        else:
            inputs = task_config.calibrate(test_source.calibration_record).build_inputs(record)
        test_windows.append(Windows.from_record(record, inputs))
        test_sources.append(test_source)
    if isinstance(preprocessing, TurbinePreprocessing):
        for windows in (*training, *test_windows):
            preprocessing.imputer.fill_missing(windows.inputs, records[0].channels)
    names = ["+".join(part.name for part in partition) for partition in partitions]
    return PartitionedDataset(
        names, training, test_windows, test_sources, preprocessing, records[0].channels, task_config
    )


def _fit_preprocessing(
    calibrations: Sequence[tuple[SensorRecord, Calibration]],
    training: Sequence[Windows],
    task_config: SensorTaskConfig,
) -> Preprocessing:
    if not task_config.has_persistent_calibration:
        return SeriesPreprocessing(
            median_high(
                len(_get_opening_rows(training_record)) for training_record, _ in calibrations
            )
        )
    turbines = {
        training_record.name: calibration
        for training_record, calibration in calibrations
        if isinstance(calibration, TurbineCalibration) and len(training_record)
    }
    imputer = fit_imputer(training, calibrations[0][0].channels)
    return TurbinePreprocessing(turbines, imputer, ice_free_calibration=True)


def _find_holdout_source(
    record: SensorRecord,
    records: Sequence[SensorRecord],
    partitions: Sequence[Sequence[SensorRecord]],
    task_config: SensorTaskConfig,
) -> HoldoutSource:
    for training_record in records:
        if task_config.has_persistent_calibration and _is_same_machine(training_record, record):
            names = (training_record.name, format_piece_name(training_record.name, 1))
            peer = next(
                i
                for i, partition in enumerate(partitions)
                if any(r.name in names for r in partition)
            )
            return HoldoutSource(record, 0, peer, training_record)
    return HoldoutSource(record, 0, None, _get_opening_rows(record))


def _get_opening_rows(record: SensorRecord) -> SensorRecord:
    return record[: math.ceil(len(record) / OPENING_FRACTION_DIVISOR)]


def _is_same_machine(one: SensorRecord, other: SensorRecord) -> bool:
    """Compare names and power curves. Records with concurrent rows are of different machines."""
    if one.name != other.name or not len(one) or _are_concurrent(one, other):
        return False
    return matches_power_curve(other, fit_curve(one, "power"))


def _are_concurrent(one: SensorRecord, other: SensorRecord) -> bool:
    """Whether most rows of the shorter record are within a time step of a row of the other.

    The spans do not tell, since a held-out period may lie in a gap of the training rows.
    """
    step_seconds = min(estimate_step(one.seconds), estimate_step(other.seconds))
    following = np.searchsorted(one.seconds, other.seconds - step_seconds, side="right")
    is_near = np.append(one.seconds, np.inf)[following] < other.seconds + step_seconds
    return bool(is_near.sum() > MAX_CONCURRENT_FRACTION * min(len(one), len(other)))


def _split_record(record: SensorRecord, piece_count: int) -> list[SensorRecord]:
    if piece_count == 1:
        return [record]
    edges = [len(record) * piece // piece_count for piece in range(piece_count + 1)]
    return [
        record[start:end].copy_with_name(format_piece_name(record.name, number))
        for number, (start, end) in enumerate(pairwise(edges), start=1)
    ]
