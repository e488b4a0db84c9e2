"""Where each named array lies in the few flat buffers that hold a model or an update.

All floats of one type share a buffer, in name order, so that arithmetic takes a few calls however
many layers there are. Each counter or flag has its own, since its update is of another type.
"""

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

CHUNK_SIZE = 2**15  # Values at a time: their float64 temporaries stay in the CPU's cache.
LARGE_MODEL_BYTES = 2**23  # From this size, tensors are lazy or memory-mapped to save memory.

LayoutEntry = tuple[str, np.dtype[Any], tuple[int, ...]]


class Slot(NamedTuple):
    """The position, type and shape of one named array within a flat buffer."""

    buffer: str
    start: int
    stop: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    label: bytes  # What the digest covers beside the values.


class TensorLayout:
    """Maps array names to slots in flat buffers. Create one with `get_layout`.

    `buffers` has the dtype and the size of each buffer.
    """

    def __init__(self, entries: tuple[LayoutEntry, ...]) -> None:
        self._entries = entries
        self.slots: dict[str, Slot] = {}
        self.buffers: dict[str, tuple[np.dtype[Any], int]] = {}
        for name, dtype, shape in entries:
            buffer = dtype.str if dtype.kind == "f" else f"/{name}"
            _, start = self.buffers.get(buffer, (dtype, 0))
            stop = start + math.prod(shape)
            label = f"{name}|{dtype.str}|{','.join(map(str, shape))}".encode()
            self.slots[name] = Slot(
                buffer, start, stop, dtype, shape, len(label).to_bytes(4) + label
            )
            self.buffers[buffer] = dtype, stop
        self.float_buffers = [key for key, (dtype, _) in self.buffers.items() if dtype.kind == "f"]
        self.byte_count = sum(dtype.itemsize * size for dtype, size in self.buffers.values())

    @cached_property
    def update_layout(self) -> TensorLayout:
        """An update's layout: counters and flags are signed, since they may decrease."""
        signed = np.dtype("<i8")
        return get_layout(
            tuple((n, t if t.kind == "f" else signed, s) for n, t, s in self._entries)
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, TensorLayout) and self._entries == other._entries
        )

    def __hash__(self) -> int:
        return hash(self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_layout, (self._entries,)


@lru_cache(maxsize=8)
def get_layout(entries: tuple[LayoutEntry, ...]) -> TensorLayout:
    """Return the cached layout of `entries`."""
    return TensorLayout(entries)


def iter_chunks(start: int, stop: int) -> Iterator[slice]:
    """Yield slices of at most `CHUNK_SIZE` values that cover `start` to `stop`."""
    return (
        slice(offset, min(offset + CHUNK_SIZE, stop)) for offset in range(start, stop, CHUNK_SIZE)
    )
