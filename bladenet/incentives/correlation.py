"""Correlation coefficients between rewards and contributions or costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import sqrt
from statistics import correlation


@dataclass(frozen=True, slots=True)
class Correlations:
    """The Pearson, Spearman and Kendall coefficients of two sequences."""

    pearson: float
    spearman: float
    kendall: float  # Tau-b, which allows for ties.


def calculate_correlations(xs: Sequence[int], ys: Sequence[int]) -> Correlations | None:
    """Return the correlations of `xs` and `ys`, or None if either is constant.

    Ranks are computed on the integers, since floats would merge nearly equal amounts.
    """
    if len(set(xs)) < 2 or len(set(ys)) < 2:
        return None
    return Correlations(
        correlation(_subtract_minimum(xs), _subtract_minimum(ys)),
        correlation(xs, ys, method="ranked"),
        _calculate_kendall_tau(xs, ys),
    )


def _subtract_minimum(values: Sequence[int]) -> list[float]:
    minimum = min(values)
    return [float(value - minimum) for value in values]


def _calculate_kendall_tau(xs: Sequence[int], ys: Sequence[int]) -> float:
    x_signs, y_signs = ([(a > b) - (a < b) for a, b in combinations(v, 2)] for v in (xs, ys))
    agreement = sum(x * y for x, y in zip(x_signs, y_signs, strict=True))
    return agreement / sqrt(sum(map(abs, x_signs)) * sum(map(abs, y_signs)))
