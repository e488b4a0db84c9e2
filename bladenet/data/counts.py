"""Converts fractions to sample counts."""

import math


def round_up(product: float) -> int:
    """Return the ceiling of `product`, ignoring floating-point error below 1e-6."""
    return math.ceil(round(product, 6))  # Without `round`, 100 × 0.07 would give 8.


def count_available_samples(sample_count: int, available_fraction: float) -> int:
    """Return how many of `sample_count` samples `available_fraction` covers, at least one."""
    return max(round_up(sample_count * available_fraction), 1)
