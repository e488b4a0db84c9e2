"""Cosine similarity of updates. The least significant bits depend on the machine."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from bladenet.primitives.tensors import Tensors

TILE_ROWS = 128  # Rows per operand in one product, which bounds the memory.

_get_threadpool_controller = cache(ThreadpoolController)


def calculate_cosine(first: Tensors, second: Tensors) -> float:
    """Return the cosine similarity of `first` and `second`, or 0 if either is zero."""
    return float(calculate_cosine_matrix([first], [second])[0, 0])


def calculate_cosine_matrix(
    left: Sequence[Tensors], right: Sequence[Tensors]
) -> NDArray[np.float64]:
    """Return the cosine similarity of each update in `left` with each in `right`.

    An entry is 0 where either update is zero.
    """
    matrix = np.zeros((len(left), len(right)))
    if not matrix.size:
        return matrix
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):  # Other cores train.
        for block in left[0].iter_float_chunks():
            for i in range(0, len(left), TILE_ROWS):
                left_tile = _stack_unit_vectors(left[i : i + TILE_ROWS], *block)
                for j in range(0, len(right), TILE_ROWS):
                    right_tile = _stack_unit_vectors(right[j : j + TILE_ROWS], *block)
                    matrix[i : i + TILE_ROWS, j : j + TILE_ROWS] += left_tile @ right_tile.T
    return matrix


def _stack_unit_vectors(
    updates: Sequence[Tensors], buffer: str, part: slice
) -> NDArray[np.float32]:
    rows = np.empty((len(updates), part.stop - part.start), np.float32)
    for row, update in zip(rows, updates, strict=True):
        # In float64, since a norm may exceed float32's range.
        np.multiply(update.get_slice(buffer, part), np.float64(1 / (update.norm or 1)), out=row)
    return rows
