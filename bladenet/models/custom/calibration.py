"""Calibrates the update limits of a custom model from two honest trial updates."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.similarity import calculate_cosine
from bladenet.errors import BadInput
from bladenet.models.task import Weights
from bladenet.primitives.tensors import Tensors

MAX_LENGTH_MULTIPLIER = 3
DEFAULT_MAX_COSINE = 0.95
# Where honest updates are more alike than this, or a few values make up their length, a copy
# cannot be told from them.
MAX_HONEST_COSINE = 0.9
MIN_EFFECTIVE_DIMENSION = 30
NO_COPY_CHECK = 2.0


class UpdateLimits(NamedTuple):
    """The maximum L2 norm of an update, and the cosine above which it counts as a copy."""

    max_length: float
    max_cosine: float


def calibrate_limits(weights: Weights, trained: Iterable[Weights]) -> UpdateLimits:
    """Derive limits from two models, `trained` from `weights` on different samples."""
    model = Tensors(weights)
    first, second = (
        validate_update(calculate_update(Tensors(trained_weights), model))
        for trained_weights in trained
    )
    are_distinguishable = (
        calculate_cosine(first, second) < MAX_HONEST_COSINE
        and _calculate_effective_dimension(first) >= MIN_EFFECTIVE_DIMENSION
    )
    return UpdateLimits(
        MAX_LENGTH_MULTIPLIER * max(first.norm, second.norm),
        DEFAULT_MAX_COSINE if are_distinguishable else NO_COPY_CHECK,
    )


def validate_update(update: Tensors) -> Tensors:
    """Return `update`. Raise `BadInput` if it is non-finite or zero."""
    if not update.is_finite:
        raise BadInput(
            "training gives NaN or infinity; look for them in the data, or lower the learning rate"
        )
    if not update.norm:
        raise BadInput("training leaves the model as it is")
    return update


def _calculate_effective_dimension(update: Tensors) -> float:
    """Return the participation ratio of `update`: how many equal values would spread as evenly."""
    parts = (
        update.get_slice(*block) / np.float64(update.norm) for block in update.iter_float_chunks()
    )
    return 1 / sum(float(np.square(np.square(part)).sum()) for part in parts)
