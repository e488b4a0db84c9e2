"""Gradient boosting on all peers' pooled rows: a centralised baseline without privacy."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits

from bladenet.data.records import UNLABELLED
from bladenet.data.windows import RowIndices, Windows

MAX_ROWS = 500_000  # More rows are subsampled at a fixed stride.
CHUNK_STEPS = 2**18


class PooledBoosting:
    """Boosted trees on the network's windows, fitted to all of `training`.

    The features are a window's last row, and the means of its last quarter and of all of it.
    """

    def __init__(self, training: Sequence[Windows], window: int, seed: int) -> None:
        self._window = window
        labelled = [np.flatnonzero(windows.labels != UNLABELLED) for windows in training]
        stride = sum(map(len, labelled)) // MAX_ROWS + 1
        samples = [
            (windows, rows[::stride]) for windows, rows in zip(training, labelled, strict=True)
        ]
        features = np.concatenate([self._extract_features(*sample) for sample in samples])
        labels = np.concatenate([windows.labels[rows] for windows, rows in samples])
        # Early stopping would hold out random rows, whose neighbours stay in training.
        self._trees = HistGradientBoostingClassifier(
            early_stopping=False, random_state=seed % 2**32
        )
        with threadpool_limits(1):  # Its threads wait for each other, at great cost on a busy core.
            self._trees.fit(features, labels)

    def predict_log_odds(self, windows: Windows, first: int) -> NDArray[np.float32]:
        """Return the log-odds of each row of `windows`, from index `first` on."""
        features = self._extract_features(windows, np.arange(first, len(windows.labels)))
        with threadpool_limits(1):
            return np.asarray(self._trees.decision_function(features), np.float32)

    def _extract_features(self, windows: Windows, rows: RowIndices) -> NDArray[np.float32]:
        spans, parts = (1, max(self._window // 4, 1), self._window), []
        for chunk in np.array_split(rows, len(rows) * self._window // CHUNK_STEPS + 1):
            batch = windows.build_batch(chunk, self._window)
            parts.append(np.hstack([batch[:, -span:].mean(axis=1) for span in spans]))
        return np.concatenate(parts)
