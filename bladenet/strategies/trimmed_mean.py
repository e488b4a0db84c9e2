"""The coordinate-wise trimmed mean (Yin et al., 2018)."""

import numpy as np

from bladenet.strategies.base import Scheme, build_informed_baseline
from bladenet.strategies.vectors import (
    Matrix,
    Vector,
)


def build_scheme(attacker_fraction: float) -> Scheme:
    """Return the baseline that trims `attacker_fraction` of the values at each end."""
    return build_informed_baseline(calculate_trimmed_mean, attacker_fraction)


def calculate_trimmed_mean(updates: Matrix, hostile_count: int) -> Vector:
    """Return the coordinate-wise mean without the `hostile_count` extreme values at each end."""
    return np.asarray(
        np.sort(updates, axis=0)[hostile_count : len(updates) - hostile_count].mean(axis=0)
    )
