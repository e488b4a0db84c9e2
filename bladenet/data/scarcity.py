"""Subsamples icing in the training rows, for experiments. Test rows are unchanged."""

from dataclasses import replace

import numpy as np

from bladenet.data.dataset import PartitionedDataset
from bladenet.data.records import UNLABELLED
from bladenet.data.windows import Windows, find_runs


def subsample_icing(
    dataset: PartitionedDataset, imbalance: float | None, ice_free: float, seed: int
) -> PartitionedDataset:
    """Unlabel icing in `dataset` down to `imbalance` normal rows per iced row.

    The fraction `ice_free` of the peers loses all icing.
    """
    rng = np.random.default_rng([seed, len(dataset.training)])
    peers = rng.permutation(len(dataset.training))
    ice_free_peers = set(peers[: round(ice_free * len(peers))].tolist())
    training = [
        _drop_icing_events(windows, np.inf if peer in ice_free_peers else imbalance or 0, rng)
        for peer, windows in enumerate(dataset.training)
    ]
    return replace(dataset, training=training)


def _drop_icing_events(windows: Windows, imbalance: float, rng: np.random.Generator) -> Windows:
    """Drop whole events, because a turbine that rarely ices has fewer events, not sparser ones."""
    normal, iced = windows.group_rows_by_class()
    if len(iced) * min(imbalance, len(normal) + 1) <= len(normal):
        return windows
    events = find_runs(windows.labels == 1)
    shuffled = np.concatenate([events[index] for index in rng.permutation(len(events))])
    labels = windows.labels.copy()
    labels[shuffled[round(len(normal) / imbalance) :]] = UNLABELLED
    return replace(windows, labels=labels)
