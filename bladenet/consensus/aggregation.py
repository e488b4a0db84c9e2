"""Arithmetic on models and updates that gives the same bits on every machine.

It uses only IEEE 754's exactly rounded operations, on float64, in a fixed order. Peers in one
process share a result for as long as any of them holds it.
"""

import math
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from bladenet.primitives.layout import LARGE_MODEL_BYTES, TensorLayout, iter_chunks
from bladenet.primitives.protocol_errors import MisshapenUpdate, NonFiniteUpdate
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address

WeightedTensors = tuple[tuple[float, Tensors], ...]

MIN_CANDIDATE_WEIGHT = 0.2  # So that a gain means the same in a network of any size.
_MAX_EXACT_INTEGER = 2.0**53
_combined_model_cache: WeakValueDictionary[Hashable, Tensors] = WeakValueDictionary()


def calculate_update(trained: Tensors, model: Tensors) -> Tensors:
    """Return `trained - model`, with `trained` first cast to the layout of `model`."""
    if trained.layout != model.layout:  # A task may return wider dtypes than the model has.
        slots = model.layout.slots.items()
        trained = Tensors({n: trained[n].astype(s.dtype).reshape(s.shape) for n, s in slots})
    return _materialize_tensors(_LazyDifference(trained, model))


def calculate_step(new: Tensors, old: Tensors) -> Tensors:
    """Return `new - old`. For a large model it is lazy, and allocates no third copy."""
    return (_LazyDifference if old.layout.byte_count >= LARGE_MODEL_BYTES else calculate_update)(
        new, old
    )


def check_update(update: Tensors, model: Tensors, worker: Address) -> None:
    """Raise unless `update` is finite and has the names, shapes and types that `model` needs.

    The error names `worker` as the peer at fault.
    """
    expected_layout = model.layout.update_layout
    if update.layout == expected_layout and update.is_finite:
        return
    if unmatched_names := update.keys() ^ model.keys():
        raise MisshapenUpdate(
            f"only one of update and model has {min(unmatched_names)[:80]!r}", worker
        )
    for name, array in update.items():
        shape, dtype = expected_layout.slots[name].shape, expected_layout.slots[name].dtype
        if (array.shape, array.dtype) != (shape, dtype):
            actual = f"{array.dtype}{list(array.shape)}"
            raise MisshapenUpdate(f"'{name}' is {actual}, not {dtype}{list(shape)}", worker)
        if not np.isfinite(array).all():
            raise NonFiniteUpdate(f"'{name}' contains NaN or infinity", worker)


def combine_updates(
    model: Tensors, weighted_updates: WeightedTensors, max_length: float = math.inf
) -> Tensors:
    """Return `model` plus each update times its weight, after clipping its norm to `max_length`."""
    if not weighted_updates:
        return model
    cache_key = (
        model.digest,
        max_length,
        *((weight, update.digest) for weight, update in weighted_updates),
    )
    if (combined := _combined_model_cache.get(cache_key)) is None:
        combined = _combined_model_cache[cache_key] = _materialize_tensors(
            _LazySum(model, weighted_updates, max_length)
        )
    return combined


def calculate_candidate_weight(worker_count: int) -> float:
    """Return the weight at which validators measure an update's gain.

    It is the same for every worker, so that claiming more samples cannot raise it.
    """
    return max(1 / worker_count, MIN_CANDIDATE_WEIGHT)


def build_candidate_model(
    model: Tensors, weight: float, update: Tensors, max_length: float = math.inf
) -> Tensors:
    """Return `model` plus `weight * update`, clipped to `max_length`, for scoring only.

    For a large model the result is lazy, and allocates no copy.
    """
    is_large = model.layout.byte_count >= LARGE_MODEL_BYTES
    return (_LazySum if is_large else combine_updates)(model, ((weight, update),), max_length)


class _LazyDifference(Tensors):
    """The difference of two models, computed slice by slice on access."""

    def __init__(self, new: Tensors, old: Tensors) -> None:
        self.layout, self._new, self._old = old.layout.update_layout, new, old

    def get_slice(self, buffer: str, part: slice = slice(None)) -> NDArray[Any]:
        """Compute the `part` of `buffer`."""
        new, old = self._new.get_slice(buffer, part), self._old.get_slice(buffer, part)
        # An attention mask stays at infinity.
        changed = True if self._old.is_finite else new != old
        values = np.zeros(len(old), self.layout.buffers[buffer][0])
        np.subtract(new, old, out=values, where=changed, dtype=values.dtype)
        return values


class _LazySum(Tensors):
    """A model plus weighted updates, computed slice by slice on access."""

    def __init__(
        self, model: Tensors, weighted_updates: WeightedTensors, max_length: float
    ) -> None:
        self.layout, self._model = model.layout, model
        self._terms = []
        for weight, update in weighted_updates:
            norm = update.norm if max_length < math.inf else 0.0
            clipped_weight = weight * max_length / norm if norm > max_length else weight
            self._terms.append(
                (weight, clipped_weight, _align_tensors(update, model.layout.update_layout))
            )

    def get_slice(self, buffer: str, part: slice = slice(None)) -> NDArray[Any]:
        dtype, size = self.layout.buffers[buffer]
        start, stop, _ = part.indices(size)
        values, is_float = np.empty(stop - start, dtype), dtype.kind == "f"
        for block in iter_chunks(start, stop):
            total = self._model.get_slice(buffer, block).astype(np.float64)
            for weight, clipped_weight, update in self._terms:
                term = update.get_slice(buffer, block).astype(np.float64)
                term *= clipped_weight if is_float else weight
                total += term
            if not is_float:
                total = (
                    np.rint(total).clip(-_MAX_EXACT_INTEGER, _MAX_EXACT_INTEGER).astype(np.int64)
                )
            with np.errstate(over="ignore"):  # A model that overflows scores as non-finite.
                values[block.start - start : block.stop - start] = total
        return values


def _materialize_tensors(tensors: Tensors) -> Tensors:
    return Tensors.from_buffers(
        tensors.layout, {key: tensors.get_slice(key) for key in tensors.layout.buffers}
    )


def _align_tensors(tensors: Tensors, layout: TensorLayout) -> Tensors:
    """Return `tensors` in the buffers of `layout`, for `get_slice`.

    Tensors of other types, or with only some of the names, become float64.
    """
    if tensors.layout == layout:
        return tensors
    buffers = {buffer: np.zeros(size) for buffer, (_, size) in layout.buffers.items()}
    for name, array in tensors.items():
        slot = layout.slots[name]
        buffers[slot.buffer][slot.start : slot.stop].reshape(slot.shape)[...] = array
    return Tensors.from_buffers(layout, buffers)
