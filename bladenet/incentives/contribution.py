"""Zhong & Liu's contribution measures. Each returns shares that add up to 1, or all zeros.

The ledger depends on these, so they use no floats and give the same bits on every machine.
"""

import math
from collections.abc import Sequence
from decimal import ROUND_HALF_EVEN, Context
from fractions import Fraction

from bladenet.incentives.parameters import PPM

ExactNumber = int | Fraction

SIZE_WEIGHT = Fraction(7, 10)  # the paper's gamma
SMOOTHING_FACTOR = Fraction(1, 2)  # the paper's eta

# Keeps the leader's argument of sinh where the curve is still mild, for any number of workers.
_MAX_SINH_ARGUMENT = 2
# Part of the ledger's rules: other digits give other shares.
_SINH_DIGITS = 40


def calculate_proportional_shares(values: Sequence[ExactNumber]) -> list[Fraction]:
    """Return shares in proportion to `values`. A negative value counts as zero."""
    floored = [max(value, 0) for value in values]
    total = sum(floored)
    return [Fraction(value, total or 1) for value in floored]


def calculate_blended_shares(
    samples: Sequence[int], classes: Sequence[int], gamma: Fraction = SIZE_WEIGHT
) -> list[Fraction]:
    """Return the shares of `samples` at weight `gamma` plus those of `classes` at the rest."""
    pairs = zip(
        calculate_proportional_shares(samples), calculate_proportional_shares(classes), strict=True
    )
    return [gamma * size + (1 - gamma) * variety for size, variety in pairs]


def smooth_score(
    previous: Fraction | None, score: Fraction, smoothing_factor: Fraction = SMOOTHING_FACTOR
) -> Fraction:
    """Return the exponential moving average of `previous` and `score`.

    `previous` is None for a worker's first score.
    """
    return (
        score if previous is None else smoothing_factor * previous + (1 - smoothing_factor) * score
    )


def calculate_dynamic_shares(smoothed_scores: Sequence[ExactNumber]) -> list[Fraction]:
    """Return shares that favour the higher `smoothed_scores`.

    The paper feeds the shares back through sinh, so that a slight lead grows to the whole share.
    Here they are never fed back.
    """
    linear = calculate_proportional_shares(smoothed_scores)
    if not any(linear):
        return linear
    steepness = min(Fraction(len(linear)), _MAX_SINH_ARGUMENT / max(linear))
    return calculate_proportional_shares([_compute_sinh(steepness * share) for share in linear])


def to_ppm(share: Fraction) -> int:
    """Return `share` in ppm, rounded down so that shares never sum to more than a million."""
    return math.floor(share * PPM)


def _compute_sinh(x: Fraction) -> Fraction:
    # Decimal's exp is correctly rounded; the C library's differs between platforms.
    context = Context(prec=_SINH_DIGITS, rounding=ROUND_HALF_EVEN, Emin=-999_999, Emax=999_999)
    exponential = context.exp(context.divide(x.numerator, x.denominator))
    return Fraction(context.subtract(exponential, context.divide(1, exponential))) / 2
