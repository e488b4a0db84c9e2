"""Immutable named arrays, identified by a digest of their content."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from bladenet.primitives.layout import Slot, TensorLayout, get_layout, iter_chunks
from bladenet.primitives.protocol_errors import MalformedMessage
from bladenet.primitives.types import Digest

Buffers = dict[str, NDArray[Any]]


class Tensors(Mapping[str, NDArray[Any]]):
    """A model or an update. Iterates in name order."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._set_buffers(*_pack_arrays({name: np.asarray(arrays[name]) for name in arrays}))

    @staticmethod
    def from_buffers(layout: TensorLayout, buffers: Buffers) -> Tensors:
        """Wrap `buffers`, which follow `layout`, without copying them."""
        tensors = Tensors.__new__(Tensors)
        tensors._set_buffers(layout, buffers)
        return tensors

    def get_slice(self, buffer: str, part: slice = slice(None)) -> NDArray[Any]:
        """Return the `part` of the flat buffer named `buffer`."""
        return self._buffers[buffer][part]

    def share_memory_with(self, other: Tensors) -> None:
        """Free the buffers and use those of `other`, which must have the same content."""
        self._set_buffers(self.layout, other._buffers)

    @cached_property
    def digest(self) -> Digest:
        """The SHA-256 of the content, independent of any library's file format."""
        content = hashlib.sha256()
        for slot in self.layout.slots.values():
            content.update(slot.label)
            for part in iter_chunks(slot.start, slot.stop):
                content.update(self.get_slice(slot.buffer, part).data)
        return content.digest()

    @cached_property
    def norm(self) -> float:
        """The Euclidean norm of the floating-point values, bit-reproducible on every machine."""
        floats = (slot for slot in self.layout.slots.values() if slot.dtype.kind == "f")
        return math.sqrt(math.fsum(map(self._sum_squares, floats)))

    @cached_property
    def is_finite(self) -> bool:
        """Whether no value is NaN or infinite."""
        return all(np.isfinite(self.get_slice(*chunk)).all() for chunk in self.iter_float_chunks())

    def iter_float_chunks(self) -> Iterator[tuple[str, slice]]:
        """Yield arguments to `get_slice` that cover every floating-point value."""
        for buffer in self.layout.float_buffers:
            yield from ((buffer, part) for part in iter_chunks(0, self.layout.buffers[buffer][1]))

    def to_vector(self) -> NDArray[np.float64]:
        """Return all floating-point values as one vector."""
        parts = (array.reshape(-1) for array in self.values() if array.dtype.kind == "f")
        return np.concatenate([np.zeros(0), *parts])

    def to_bytes(self) -> bytes:
        """Return the safetensors encoding."""
        return safetensors.numpy.save(dict(self))

    @staticmethod
    def from_bytes(raw: bytes) -> Tensors:
        """Decode the safetensors data `raw`. Raise `MalformedMessage` if it is invalid."""
        try:
            return Tensors.from_buffers(*_pack_arrays(safetensors.numpy.load(raw)))
        # numpy lacks some of the format's types (KeyError) and shapes (ValueError).
        except (KeyError, ValueError, safetensors.SafetensorError) as error:
            raise MalformedMessage(f"not tensors: {str(error)[:200]}") from error

    def _set_buffers(self, layout: TensorLayout, buffers: Buffers) -> None:
        for buffer in buffers.values():
            buffer.flags.writeable = False
        self.layout, self._buffers = layout, buffers

    def _sum_squares(self, slot: Slot) -> float:
        """`accumulate` adds in order; `sum` and `dot` vary with the CPU."""
        total = 0.0
        for part in iter_chunks(slot.start, slot.stop):
            squares = np.square(self.get_slice(slot.buffer, part), dtype=np.float64)
            if total:
                squares[0] += total
            total = np.add.accumulate(squares)[-1]
        return total

    def __getitem__(self, name: str) -> NDArray[Any]:
        slot = self.layout.slots[name]
        return self.get_slice(slot.buffer, slice(slot.start, slot.stop)).reshape(slot.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.layout.slots

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.slots)

    def __len__(self) -> int:
        return len(self.layout.slots)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensors) and self.digest == other.digest

    def __reduce__(self) -> tuple[Callable[..., Tensors], tuple[Any, ...], dict[str, Any]]:
        buffers = {buffer: self.get_slice(buffer) for buffer in self.layout.buffers}
        cached = {key: value for key, value in vars(self).items() if key == "digest"}
        return Tensors.from_buffers, (self.layout, buffers), cached


def _pack_arrays(arrays: dict[str, NDArray[Any]]) -> tuple[TensorLayout, Buffers]:
    """Copy `arrays` into flat buffers, removing each so that its memory can be freed."""
    layout = get_layout(
        tuple((name, a.dtype.newbyteorder("<"), a.shape) for name, a in sorted(arrays.items()))
    )
    buffers = {key: np.empty(size, dtype) for key, (dtype, size) in layout.buffers.items()}
    for name, slot in layout.slots.items():
        buffers[slot.buffer][slot.start : slot.stop].reshape(slot.shape)[...] = arrays.pop(name)
    return layout, buffers
