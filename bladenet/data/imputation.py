"""Imputes a turbine's missing inputs from its other inputs, by ridge regression.

The network would read a zero as normal operation, and so miss most ice without a rotor speed.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from bladenet.data.conforming import select_channels
from bladenet.data.features import INPUT_LIMIT, calibrate_turbine
from bladenet.data.simulator import simulate_farm
from bladenet.data.windows import Windows

# Ice is weighted above its frequency, which keeps the threshold where it is for complete data.
CLASS_WEIGHTS = (0.8, 0.2)
RIDGE_PENALTY = 0.005
MIN_ROWS = 200  # Per class.
SAMPLE_ROWS = 4096  # Per peer and class.
CHUNK_ROWS = 65_536
CALM_WIND_THRESHOLD = -0.7  # Standardised wind speed at about the cut-in speed.


class Imputer(Struct, frozen=True):
    """The second moments of the training terms, which give a regression for any missing pattern."""

    moments: list[list[float]]

    def fill_missing(self, inputs: NDArray[np.float32], channels: Sequence[str]) -> None:
        """Impute the NaNs of `inputs`, which were built from `channels`, in place."""
        moments = np.array(self.moments)
        incomplete = np.flatnonzero(np.isnan(inputs).any(axis=1))
        for start in range(0, len(incomplete), CHUNK_ROWS):
            rows = incomplete[start : start + CHUNK_ROWS]
            terms = _build_regression_terms(inputs[rows], channels)
            for pattern_rows in _group_by_missing_pattern(np.isnan(terms)):
                is_missing = np.isnan(terms[pattern_rows[0]])
                observed_moments = moments[~is_missing]
                regularized = observed_moments[:, ~is_missing] + RIDGE_PENALTY * np.eye(
                    len(observed_moments)
                )
                weights = np.linalg.solve(regularized, observed_moments[:, is_missing])
                terms[np.ix_(pattern_rows, is_missing)] = (
                    terms[np.ix_(pattern_rows, ~is_missing)] @ weights
                )
            inputs[rows] = terms[:, : inputs.shape[1]].clip(-INPUT_LIMIT, INPUT_LIMIT)


def fit_imputer(training: Sequence[Windows], channels: tuple[str, ...]) -> Imputer:
    """Fit on the complete rows of `training`, or on simulated rows if a class has too few."""
    moments = []
    for label, weight in enumerate(CLASS_WEIGHTS):
        sample = _sample_complete_rows(training, label)
        if len(sample) < MIN_ROWS:
            sample = _sample_complete_rows(_simulate_windows(channels), label)
        terms = _build_regression_terms(sample, channels)
        moments.append(weight * terms.T @ terms / len(terms))
    return Imputer(np.round(np.sum(moments, axis=0), 8).tolist())


def _sample_complete_rows(training: Sequence[Windows], label: int) -> NDArray[np.float32]:
    samples = []
    for windows in training:
        rows = np.flatnonzero((windows.labels == label) & ~np.isnan(windows.inputs).any(axis=1))
        samples.append(windows.inputs[rows[:: len(rows) // SAMPLE_ROWS + 1]])
    return np.concatenate(samples)


@lru_cache(maxsize=1)
def _simulate_windows(channels: tuple[str, ...]) -> list[Windows]:
    """A channel that the simulator lacks is all zero, so it is neither target nor predictor."""
    records = (
        select_channels(record, channels) for record in simulate_farm(turbines=4, days=90, seed=0)
    )
    return [
        Windows.from_record(record, np.nan_to_num(calibrate_turbine(record).build_inputs(record)))
        for record in records
    ]


def _build_regression_terms(
    inputs: NDArray[np.float32], channels: Sequence[str]
) -> NDArray[np.float64]:
    """Return `inputs` and nonlinear terms that separate ice from calm and from other losses."""
    wind = inputs[:, channels.index("wind_speed")]
    cold = np.clip(1 - inputs[:, channels.index("ambient_temp")], 0, 1)
    shortfall = np.minimum(inputs[:, len(channels)], 0)  # The first residual is the power's.
    nonlinear_terms = (
        cold,
        shortfall,
        cold * shortfall,
        np.abs(wind),
        np.maximum(CALM_WIND_THRESHOLD - wind, 0),
    )
    return np.column_stack([inputs, np.ones(len(inputs)), *nonlinear_terms])


def _group_by_missing_pattern(is_missing: NDArray[np.bool_]) -> list[NDArray[np.intp]]:
    packed = np.packbits(is_missing, axis=1)
    order = np.lexsort(packed.T)
    return np.split(order, np.flatnonzero(np.diff(packed[order], axis=0).any(axis=1)) + 1)
