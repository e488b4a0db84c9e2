"""Multi-Krum (Blanchard et al., 2017)."""

import numpy as np

from bladenet.strategies.base import Scheme, build_informed_baseline
from bladenet.strategies.vectors import (
    Matrix,
    Vector,
)


def build_scheme(attacker_fraction: float) -> Scheme:
    """Return the baseline that discards `attacker_fraction` of the updates."""
    return build_informed_baseline(calculate_multi_krum, attacker_fraction)


def calculate_multi_krum(updates: Matrix, hostile_count: int) -> Vector:
    """Average `updates` without the `hostile_count` rows furthest from their neighbours."""
    selected_count = len(updates) - hostile_count
    scores = np.sort(calculate_squared_distances(updates), axis=1)[:, :selected_count].sum(axis=1)
    return np.asarray(updates[np.argsort(scores, kind="stable")[:selected_count]].mean(axis=0))


def calculate_squared_distances(updates: Matrix) -> Matrix:
    """Return the matrix of squared Euclidean distances between the rows of `updates`."""
    return np.stack([np.square(updates - update).sum(axis=1) for update in updates])
