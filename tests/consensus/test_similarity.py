import numpy as np

from bladenet.consensus.similarity import TILE_ROWS, calculate_cosine_matrix
from bladenet.primitives.tensors import Tensors


def test_cosine_matrix_is_correct_across_tiles():
    values = np.random.default_rng(0).standard_normal((TILE_ROWS + 3, 6)).astype(np.float32)
    updates = [Tensors({"a": row[:4], "b": row[4:]}) for row in values]
    directions = values / np.linalg.norm(values, axis=1, keepdims=True)
    assert np.allclose(
        calculate_cosine_matrix(updates, updates[1:]), directions @ directions[1:].T, atol=1e-5
    )
