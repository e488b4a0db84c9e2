"""Decides whether test scores show a model that is better than guessing."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# On a scale where guessing scores 0 and a perfect model 1.
MIN_SKILL = 0.05
MAX_SAMPLING_MARGIN = 0.5  # So that a good score on very few rows still passes.


@dataclass(frozen=True)
class Skill:
    """A test score called `name`, whose `value` is 0 for guessing and 1 for a perfect model.

    Give `row_count` for a correlation between predictions and labels, which must also exceed
    two standard errors of a guess on that many rows.
    """

    name: str
    value: float
    row_count: int | None = None

    @property
    def is_chance_level(self) -> bool:
        """Whether `value` is below `MIN_SKILL`, or within the sampling margin of a guess."""
        margin = min(2 / math.sqrt(self.row_count), MAX_SAMPLING_MARGIN) if self.row_count else 0
        return self.value < max(MIN_SKILL, margin)


def calculate_kappa(predictions: ArrayLike, labels: ArrayLike) -> Skill | None:
    """Return Cohen's kappa of two arrays of class indices, or None if `labels` hold one class.

    Unlike accuracy, it is 0 for a constant or random answer, whatever the class frequencies.
    """
    predicted, expected = (np.ravel(array).astype(np.intp) for array in (predictions, labels))
    if len(np.unique(expected)) < 2:
        return None
    class_count = max(predicted.max(), expected.max()) + 1
    shares = [
        np.bincount(array, minlength=class_count) / len(array) for array in (predicted, expected)
    ]
    chance_agreement = shares[0] @ shares[1]
    kappa = ((predicted == expected).mean() - chance_agreement) / (1 - chance_agreement)
    return Skill("Cohen's kappa", float(kappa), len(expected))
