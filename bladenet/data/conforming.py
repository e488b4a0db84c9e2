"""Converts a record to the channels and time step that a model expects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bladenet.data.records import UNLABELLED, SensorRecord, SourceRows
from bladenet.settings import Settings

ANGLE_CHANNELS = ("yaw_error",)  # In degrees, on a circle.
# A record is finer than a step if this fraction of its intervals is clearly shorter. Clock jitter
# and occasional extra rows stay below it.
MIN_SHORT_INTERVAL_FRACTION = 0.01
SHORT_INTERVAL_RATIO = 0.9


def conform_record(record: SensorRecord, settings: Settings) -> SensorRecord:
    """Return `record` with `settings.channels` and, for icing, at `settings.step_seconds`."""
    if settings.task_spec.has_turbine_data:
        record = resample_record(record, settings.step_seconds)
    record = select_channels(record, settings.channels or record.channels)
    return replace(record, values=np.ascontiguousarray(record.values))


def select_channels(record: SensorRecord, channels: Sequence[str]) -> SensorRecord:
    """Return `record` with exactly `channels`, in that order. A missing channel is all NaN."""
    if record.channels == tuple(channels):
        return record
    values = np.full((len(record), len(channels)), np.nan, np.float32, order="F")
    for column_index, name in enumerate(channels):
        if name in record.channels:
            values[:, column_index] = record.get_channel(name)
    return replace(record, channels=tuple(channels), values=values)


def resample_record(record: SensorRecord, step_seconds: int) -> SensorRecord:
    """Average `record` over bins of `step_seconds`, unless it is no finer than that.

    Each bin is timestamped at its end, so that no row contains a later reading.
    """
    short_interval_count = np.count_nonzero(
        np.diff(record.seconds) < SHORT_INTERVAL_RATIO * step_seconds
    )
    if not record.has_timestamps or short_interval_count <= MIN_SHORT_INTERVAL_FRACTION * len(
        record
    ):
        return record
    ends = np.ceil(record.seconds / step_seconds) * step_seconds
    bin_starts = np.flatnonzero(np.diff(ends, prepend=-np.inf))
    values = np.empty((len(bin_starts), len(record.channels)), np.float32)
    for column_index, name in enumerate(record.channels):
        column = record.values[:, column_index]
        if name in ANGLE_CHANNELS:
            radians = np.radians(column)
            mean = np.arctan2(
                _calculate_bin_means(np.sin(radians), bin_starts),
                _calculate_bin_means(np.cos(radians), bin_starts),
            )
            values[:, column_index] = np.degrees(mean)
        else:
            values[:, column_index] = _calculate_bin_means(column, bin_starts)
    iced, clear, unknown = (
        np.add.reduceat(record.labels == label, bin_starts, dtype=np.int32)
        for label in (1, 0, UNLABELLED)
    )
    labels = np.where(unknown > iced + clear, UNLABELLED, iced >= clear).astype(np.int8)
    fine = SourceRows(record.seconds, record.labels, step_seconds)
    return replace(record, seconds=ends[bin_starts], values=values, labels=labels, source_rows=fine)


def find_latest_steps(
    seconds: NDArray[np.float64], resampled_record: SensorRecord
) -> NDArray[np.intp]:
    """Return the last complete row of `resampled_record` at each of `seconds`, or -1 if none."""
    return np.searchsorted(resampled_record.seconds, seconds, side="right") - 1


def align_source_labels(
    resampled_record: SensorRecord, first_step: int
) -> tuple[NDArray[np.intp], NDArray[np.int8]]:
    """Return the step index and label of each labelled source row, from step `first_step` on.

    As in prediction, a finer row maps to the last complete step, or else to the first.
    """
    if (fine := resampled_record.source_rows) is None:
        step_indices = np.arange(first_step, len(resampled_record))
        labels = resampled_record.labels[first_step:]
    else:
        span = (
            resampled_record.seconds[first_step] - fine.step_seconds,
            resampled_record.seconds[-1],
        )
        rows = slice(*np.searchsorted(fine.seconds, span, side="right"))
        step_indices = find_latest_steps(fine.seconds[rows], resampled_record).clip(0)
        labels = fine.labels[rows]
    return step_indices[labels != UNLABELLED], labels[labels != UNLABELLED]


def _calculate_bin_means(
    column: NDArray[np.float32], bin_starts: NDArray[np.intp]
) -> NDArray[np.float64]:
    known = ~np.isnan(column)
    sums = np.add.reduceat(np.where(known, column, 0), bin_starts, dtype=np.float64)
    counts = np.add.reduceat(known, bin_starts, dtype=np.int32)
    return np.asarray(np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0))
