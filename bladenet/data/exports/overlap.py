"""Detects test rows that are also training rows, even under another name or timestamp."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bladenet.data.exports.timestamps import Timestamps
from bladenet.data.records import SensorRecord
from bladenet.errors import BadInput

RUN_ROWS = 8  # This many consecutive varying rows do not match by chance.
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Hashes = NDArray[np.uint64]


def require_no_overlap(test: Sequence[SensorRecord], training: Sequence[SensorRecord]) -> None:
    """Raise `BadInput` if a record in `test` contains rows of a record in `training`."""
    if not test:
        return
    trained = [(record, _hash_rows(record)) for record in training if len(record)]
    runs, counts = np.unique(
        np.concatenate([_hash_runs(rows) for _, rows in trained]), return_counts=True
    )
    for record in filter(len, test):
        rows = _hash_rows(record)
        # A run that repeats within the training data is a periodic pattern, not a copy.
        copied = np.isin(_hash_runs(rows), runs[counts == 1]) & _mask_varying_runs(rows)
        is_overlap = np.zeros(len(record), bool)
        for shift in range(RUN_ROWS):
            is_overlap[shift : shift + len(copied)] |= copied
        for other, other_hashes in trained:
            if np.array_equal(rows, other_hashes):
                is_overlap[:] = True
            elif other.name == record.name and record.has_timestamps:
                other_rows = np.searchsorted(other.seconds, record.seconds).clip(max=len(other) - 1)
                is_overlap |= (other.seconds[other_rows] == record.seconds) & (
                    other_hashes[other_rows] == rows
                )
        if is_overlap.any():
            times = Timestamps(record.seconds, record.has_timestamps)
            overlap_rows = np.flatnonzero(is_overlap).tolist()
            raise BadInput(
                f"test record '{record.name}' is also among the training data, in "
                f"{len(overlap_rows)} of its {len(record)} rows from "
                f"{times.format_row(overlap_rows[0])} to {times.format_row(overlap_rows[-1])}; "
                "remove them from one side"
            )


def _hash_rows(record: SensorRecord) -> Hashes:
    return pl.DataFrame(record.values, orient="row").hash_rows().to_numpy()


def _hash_runs(rows: Hashes) -> Hashes:
    """Return a rolling hash of each run of `RUN_ROWS` consecutive `rows`."""
    runs = np.zeros(max(len(rows) - RUN_ROWS + 1, 0), np.uint64)
    for shift in range(RUN_ROWS):
        runs = runs * MULTIPLIER + rows[shift : shift + len(runs)]
    return runs


def _mask_varying_runs(rows: Hashes) -> NDArray[np.bool_]:
    """Mark the runs whose rows all differ. Stopped machines and empty rows hash identically."""
    if len(rows) < RUN_ROWS:
        return np.zeros(0, bool)
    sorted_runs = np.sort(np.lib.stride_tricks.sliding_window_view(rows, RUN_ROWS), axis=1)
    return np.asarray((sorted_runs[:, 1:] != sorted_runs[:, :-1]).all(axis=1))
