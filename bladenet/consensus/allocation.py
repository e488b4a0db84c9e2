"""Zhong & Liu's largest-values allocation: the part of a step that enters a client's model.

Like aggregation, it is bit-reproducible on every machine.
"""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bladenet.primitives.tensors import Tensors

# torch's names for batch-norm running statistics. They are averaged as values, not as deltas:
# adding another model's delta can make a variance negative.
BATCH_NORM_SUFFIXES = ("running_mean", "running_var", "num_batches_tracked")


class AllocationInput(NamedTuple):
    """A client's model before the round, and the fraction of the step that it receives.

    `own_update` supplies the entries that the client is not allocated.
    """

    model: Tensors
    allocation_ratio: Fraction
    own_update: Tensors | None = None


@lru_cache(maxsize=1)  # The members in one process share the result.
def allocate_step(
    old: Tensors, new: Tensors, inputs: tuple[AllocationInput, ...]
) -> tuple[Tensors, ...]:
    """Return one client model for each of `inputs`, after the joint `old` became `new`."""
    return tuple(map(_JointStep(old, new).build_client_model, inputs))


def rebase_update(update: Tensors, worker_model: Tensors, joint_model: Tensors) -> Tensors:
    """Rebase the batch norm statistics of `update` from `worker_model` onto `joint_model`."""
    if worker_model is joint_model or not (
        names := [name for name in update if name.endswith(BATCH_NORM_SUFFIXES)]
    ):
        return update
    with np.errstate(over="ignore"):
        return Tensors(
            {**update, **{n: update[n] + (worker_model[n] - joint_model[n]) for n in names}}
        )


class _JointStep:
    """The change of the joint model. Unchanged arrays count as frozen, and are not allocated."""

    def __init__(self, old: Tensors, new: Tensors) -> None:
        self._new = new
        deltas = (
            (n, _calculate_delta(old[n], new[n]))
            for n in new
            if not n.endswith(BATCH_NORM_SUFFIXES)
        )
        self._deltas = {name: delta for name, delta in deltas if delta.any()}
        self._magnitudes = np.concatenate(
            [np.zeros(0), *(abs(m).ravel() for m in self._deltas.values())]
        )
        self._sorted_magnitudes = np.sort(self._magnitudes)[::-1]

    def build_client_model(self, allocation: AllocationInput) -> Tensors:
        masks = self._select_largest(
            math.floor(allocation.allocation_ratio * len(self._magnitudes))
        )
        arrays = {}
        own_update = allocation.own_update if allocation.allocation_ratio < 1 else None
        for name, array in allocation.model.items():
            delta = (
                np.zeros(array.shape) if own_update is None else own_update[name].astype(np.float64)
            )
            if name in masks:
                delta = np.where(masks[name], self._deltas[name], delta)
            elif name.endswith(BATCH_NORM_SUFFIXES):
                joint_delta = _calculate_delta(array, self._new[name])
                delta = (
                    float(allocation.allocation_ratio) * joint_delta
                    + float(1 - allocation.allocation_ratio) * delta
                )
            arrays[name] = _apply_delta(array, delta)
        return Tensors(arrays)

    def _select_largest(self, count: int) -> dict[str, NDArray[np.bool_]]:
        """Return masks of the `count` entries of largest magnitude. Ties go to the lower index."""
        if not count:
            return {}
        threshold = self._sorted_magnitudes[count - 1]
        selected = self._magnitudes > threshold
        selected[
            np.flatnonzero(self._magnitudes == threshold)[: count - np.count_nonzero(selected)]
        ] = True
        parts = np.split(selected, np.cumsum([delta.size for delta in self._deltas.values()])[:-1])
        deltas = zip(self._deltas.items(), parts, strict=True)
        return {name: part.reshape(delta.shape) for (name, delta), part in deltas}


def _calculate_delta(old: NDArray[Any], new: NDArray[Any]) -> NDArray[np.float64]:
    """Return `new - old` in float64, so that the full step gives exactly the joint model.

    An unchanged infinity has a delta of 0.
    """
    delta = np.zeros(old.shape)
    np.subtract(new, old, out=delta, where=new != old, dtype=np.float64)
    return delta


def _apply_delta(array: NDArray[Any], delta: NDArray[np.float64]) -> NDArray[Any]:
    with np.errstate(over="ignore"):  # A model that overflows scores as non-finite.
        typed_delta = delta if array.dtype.kind == "f" else delta.astype(np.int64)
        return np.asarray(array + typed_delta).astype(array.dtype)
