"""Sliding windows over a record's rows, stored as index ranges until a batch is built."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bladenet.data.counts import count_available_samples
from bladenet.data.records import UNLABELLED, SensorRecord

GAP_STEPS = 3  # An interval longer than this many steps starts a new segment.
STEP_SAMPLE_SIZE = 1000
CLASS_COUNT = 2

RowIndices = NDArray[np.intp]


def estimate_step(seconds: NDArray[np.float64]) -> float:
    """Return the median of the first positive intervals in `seconds`.

    Later rows are ignored, so that they cannot change how earlier rows are interpreted.
    """
    intervals = np.diff(seconds)
    first_intervals = intervals[intervals > 0][:STEP_SAMPLE_SIZE]
    return float(np.median(first_intervals)) if len(first_intervals) else 0.0


def find_segment_starts(seconds: NDArray[np.float64]) -> RowIndices:
    """Return, for each of `seconds`, the index of the first row of its gap-free segment."""
    # The margin keeps rounding error from deciding an interval of exactly `GAP_STEPS`.
    after_gap = np.flatnonzero(np.diff(seconds) > 1.001 * GAP_STEPS * estimate_step(seconds)) + 1
    starts = np.zeros(len(seconds), dtype=np.intp)
    starts[after_gap] = after_gap
    return np.maximum.accumulate(starts)


def find_runs(mask: NDArray[np.bool_], max_gap_rows: int = 0) -> list[RowIndices]:
    """Group the true indices of `mask` into runs, split at more than `max_gap_rows` false rows."""
    rows = np.flatnonzero(mask)
    breaks = np.flatnonzero(np.diff(rows) > max_gap_rows + 1) + 1
    return np.split(rows, breaks) if len(rows) else []


@dataclass(frozen=True)
class Windows:
    """Model inputs in which each row identifies the causal window that ends at it."""

    inputs: NDArray[np.float32]
    labels: NDArray[np.int8]
    seconds: NDArray[np.float64]
    starts: RowIndices

    @staticmethod
    def from_record(record: SensorRecord, inputs: NDArray[np.float32]) -> Windows:
        """Wrap `inputs` with the labels, times and segment starts of `record`."""
        return Windows(inputs, record.labels, record.seconds, find_segment_starts(record.seconds))

    @staticmethod
    def concatenate_parts(parts: Sequence[Windows]) -> Windows:
        """Concatenate `parts`, so that no window spans two of them."""
        if len(parts) == 1:
            return parts[0]
        offsets = np.cumsum([0, *(len(part.labels) for part in parts[:-1])])
        return Windows(
            np.concatenate([part.inputs for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.seconds for part in parts]),
            np.concatenate(
                [part.starts + offset for part, offset in zip(parts, offsets, strict=True)]
            ),
        )

    def build_batch(self, rows: RowIndices, length: int) -> NDArray[np.float32]:
        """Return the windows of `length` that end at `rows`, shaped (row, time, input).

        A short history is padded with its first row.
        """
        steps = rows[:, None] + np.arange(1 - length, 1)
        return np.asarray(self.inputs.take(np.maximum(steps, self.starts[rows, None]), axis=0))

    def mask_oldest_rows(self, fraction: float) -> NDArray[np.bool_]:
        """Mark all rows up to the time that covers `fraction` of the labelled rows."""
        times = np.sort(self.seconds[self.labels != UNLABELLED])
        count = count_available_samples(len(times), fraction)
        return self.seconds <= float(times[:count].max(initial=-np.inf))

    def hash_rows(self, rows: RowIndices) -> bytes:
        """Return the SHA-256 of the inputs, labels and segment offsets of `rows`."""
        hasher = hashlib.sha256()
        for array in (self.inputs[rows], self.labels[rows], rows - self.starts[rows]):
            hasher.update(array.tobytes())
        return hasher.digest()

    def group_rows_by_class(self) -> list[RowIndices]:
        """Return the row indices of each class."""
        return [np.flatnonzero(self.labels == label) for label in range(CLASS_COUNT)]
