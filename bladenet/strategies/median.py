"""The coordinate-wise median (Yin et al., 2018)."""

import numpy as np

from bladenet.strategies.base import FunctionStrategy, Scheme, build_baseline
from bladenet.strategies.vectors import (
    Matrix,
    Vector,
)


def build_scheme(attacker_fraction: float) -> Scheme:
    """Return the median baseline. `attacker_fraction` is unused."""
    return build_baseline(FunctionStrategy(lambda updates, _: calculate_median(updates)))


def calculate_median(updates: Matrix) -> Vector:
    """Return the coordinate-wise median of the rows of `updates`."""
    return np.asarray(np.median(updates, axis=0))
