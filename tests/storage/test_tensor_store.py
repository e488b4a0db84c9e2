"""Large tensors are written once, and then read from their file."""

import gc
import tracemalloc

import numpy as np
import pytest

from bladenet.primitives.layout import LARGE_MODEL_BYTES
from bladenet.primitives.tensors import Tensors
from bladenet.storage import tensor_store
from bladenet.storage.files import read_tensors
from bladenet.storage.tensor_store import link_tensor_file, memory_map_tensors, store_tensors


def make_arrays(values=LARGE_MODEL_BYTES // 4):
    mixed = {"a": np.float64([1, 2]), "b": np.array(7), "c": np.float32([]), "é": np.array([True])}
    return mixed | {"Z": np.arange(values, dtype=np.float32), "z": np.float32([[5], [6]])}


def test_large_tensors_are_memory_mapped_and_survive_deletion_of_their_file(tmp_path):
    tracemalloc.start()
    try:
        store_tensors(tmp_path / "file", tensors := Tensors(make_arrays()))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < LARGE_MODEL_BYTES / 10
    finally:
        tracemalloc.stop()
    (tmp_path / "file").unlink()
    assert Tensors(dict(tensors)) == Tensors(make_arrays())


@pytest.mark.parametrize("values", [5, LARGE_MODEL_BYTES // 4])
def test_hard_linked_file_is_not_rewritten_and_a_corrupt_one_is(tmp_path, values):
    draft, stored, damaged = (tmp_path / name for name in ("draft", "stored", "damaged"))
    store_tensors(draft, tensors := Tensors(make_arrays(values)))
    link_tensor_file(draft, stored)
    store_tensors(stored, tensors)
    assert stored.samefile(draft)
    for content in (b"", draft.read_bytes()[:-9], draft.read_bytes()[:-9] + b"\1" * 9):
        (damaged := damaged.with_stem(damaged.stem + "x")).write_bytes(content)
        fresh = Tensors(make_arrays(values))
        assert not memory_map_tensors(damaged, fresh)
        store_tensors(damaged, fresh)
        assert read_tensors(damaged) == Tensors(dict(fresh)) == tensors


def test_memory_map_count_is_limited(tmp_path, monkeypatch):
    store_tensors(tmp_path / "file", held := Tensors(make_arrays()))
    gc.collect()
    monkeypatch.setattr(tensor_store, "MAX_MEMORY_MAPS", len(tensor_store._memory_maps))
    assert not memory_map_tensors(tmp_path / "file", Tensors(make_arrays()))
    del held
    assert memory_map_tensors(tmp_path / "file", Tensors(make_arrays()))
