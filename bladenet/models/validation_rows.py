"""Selects validation rows: publicly in a seeded run, and from a secret on a node.

The secret is state of the process, because a node is one process with one key, and it must apply
to every task that the node loads or reloads.
"""

import numpy as np
from numpy.typing import NDArray

_entropy: int | None = None


def set_validation_entropy(entropy: int | None) -> None:
    """Make later selections in this process depend on `entropy`. None restores the public ones."""
    global _entropy
    _entropy = entropy


def create_validation_rng() -> np.random.Generator:
    """Return a generator that yields the same stream on every call."""
    return np.random.default_rng(_entropy or 0)


def select_spread_indices(row_count: int, sample_count: int) -> NDArray[np.intp]:
    """Return up to `sample_count` ascending indices, spread evenly over `row_count` rows.

    With entropy, each index is drawn from its own stratum.
    """
    if row_count <= sample_count:
        return np.arange(row_count)
    if _entropy is None:
        return np.linspace(0, row_count - 1, sample_count).astype(np.intp)
    bounds = np.arange(sample_count + 1) * row_count // sample_count
    return create_validation_rng().integers(bounds[:-1], bounds[1:], dtype=np.intp)


def order_candidate_indices(row_count: int) -> NDArray[np.intp]:
    """Return the indices of `row_count` rows: ascending, or permuted if entropy is set."""
    indices = np.arange(row_count)
    return indices if _entropy is None else create_validation_rng().permutation(indices)
