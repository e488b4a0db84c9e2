"""Content-addressed tensor files, which never change.

Once stored, large tensors release their memory and read the file through a memory map. The system
then keeps as much of them resident as it can spare, however many updates a round has.
"""

import mmap
import os
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import msgspec
import numpy as np

from bladenet.errors import BadInput
from bladenet.primitives.layout import LARGE_MODEL_BYTES, TensorLayout
from bladenet.primitives.tensors import Buffers, Tensors
from bladenet.storage.files import read_tensors, sync_to_disk, write_tensors

MAX_MEMORY_MAPS = 512  # Each holds a file descriptor, of which a process usually gets 1,024.
_memory_maps: WeakSet[mmap.mmap] = WeakSet()


class _HeaderEntry(msgspec.Struct):
    data_offsets: tuple[int, int]


def store_tensors(path: Path, tensors: Tensors) -> None:
    """Write `tensors` to `path` unless it already holds them, and memory-map large ones."""
    with suppress(BadInput):
        if path.exists() and (memory_map_tensors(path, tensors) or read_tensors(path) == tensors):
            return
    write_tensors(path, tensors)
    memory_map_tensors(path, tensors)


def link_tensor_file(source: Path, path: Path) -> None:
    """Hard-link `source` to `path` if the file system can, so `store_tensors` need not write."""
    with suppress(OSError):
        os.link(source, path)
        try:
            sync_to_disk(path.parent)
        except OSError:
            path.unlink()


def memory_map_tensors(path: Path, tensors: Tensors) -> bool:
    """Back large `tensors` by a memory map of `path`, and return whether that succeeded."""
    if tensors.layout.byte_count < LARGE_MODEL_BYTES or len(_memory_maps) >= MAX_MEMORY_MAPS:
        return False
    with suppress(OSError, ValueError, KeyError, msgspec.DecodeError):
        if (mapped := _map_file(path, tensors.layout)) == tensors:
            tensors.share_memory_with(mapped)
            return True
    return False


def _map_file(path: Path, layout: TensorLayout) -> Tensors:
    """Map `path` without safetensors, which would copy.

    safetensors stores each dtype's arrays in name order, as `layout` does.
    """
    with path.open("rb") as file:
        _memory_maps.add(raw := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    end = 8 + int.from_bytes(raw[:8], "little")
    header, buffers = msgspec.json.decode(raw[8:end], type=dict[str, _HeaderEntry]), Buffers()
    for name, slot in layout.slots.items():
        if slot.buffer not in buffers:
            start = end + header[name].data_offsets[0]
            buffers[slot.buffer] = np.frombuffer(raw, *layout.buffers[slot.buffer], start)
    return Tensors.from_buffers(layout, buffers)
