"""Converts between updates and the flat vectors that attacks and robust aggregators use."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from bladenet.errors import BadInput
from bladenet.primitives.tensors import Tensors

Vector = NDArray[np.float64]
Matrix = NDArray[np.float64]  # One update per row.
# From the updates, one per row, and each worker's claimed sample count, to one update.
AggregationFunction = Callable[[Matrix, Vector], Vector]


def stack_updates(updates: Iterable[Tensors]) -> Matrix:
    """Return the float values of `updates` as a matrix with one row per update."""
    return np.stack([update.to_vector() for update in updates])


def unflatten_vector(vector: Vector, template: Tensors) -> Tensors:
    """Return `template` with its float arrays replaced by the values of `vector`."""
    floats = {name: array for name, array in template.items() if array.dtype.kind == "f"}
    sizes = [array.size for array in floats.values()]
    if np.shape(vector) != (sum(sizes),):
        raise BadInput(f"an update has {sum(sizes)} values, not the shape {np.shape(vector)}")
    parts = zip(floats.items(), np.split(np.asarray(vector), np.cumsum(sizes)[:-1]), strict=True)
    with np.errstate(over="ignore"):
        changed = {name: part.reshape(old.shape).astype(old.dtype) for (name, old), part in parts}
    return Tensors({**template, **changed})


def unflatten_parameters(vector: Vector, template: Tensors) -> Tensors:
    """As `unflatten_vector`, but keep the batch-norm statistics of `template`.

    A modified running variance could turn negative.
    """
    statistics = {name: array for name, array in template.items() if "running_" in name}
    return Tensors({**unflatten_vector(vector, template), **statistics})
