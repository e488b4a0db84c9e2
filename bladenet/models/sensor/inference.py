"""Runs the network over any number of windows."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bladenet.data.windows import CLASS_COUNT, RowIndices, Windows
from bladenet.models.sensor.network import BladeNetwork
from bladenet.models.task import BatchTransform
from bladenet.models.threads import use_single_thread

INFERENCE_TIME_STEPS = 8192  # Time steps per forward pass: few enough to stay in the CPU's cache.


def predict_logits(
    network: BladeNetwork,
    windows: Windows,
    rows: RowIndices,
    length: int,
    batch_transform: BatchTransform | None = None,
) -> Tensor:
    """Return the class logits of the windows of `length` steps that end at `rows`."""

    def gather_batch(part: slice) -> NDArray[np.float32]:
        batch = windows.build_batch(rows[part], length)
        return batch_transform(batch, windows.labels[rows[part]])[0] if batch_transform else batch

    return _predict_in_batches(network, gather_batch, len(rows), length)


def predict_probabilities(network: BladeNetwork, batch: NDArray[np.float32]) -> Tensor:
    """Return the class probabilities of the windows in `batch`."""
    return _predict_in_batches(network, batch.__getitem__, *batch.shape[:2]).softmax(1)


def _predict_in_batches(
    network: BladeNetwork, gather: Callable[[slice], NDArray[np.float32]], count: int, length: int
) -> Tensor:
    if network.training:
        network.eval()
    device = network.device
    logits = torch.empty(count, CLASS_COUNT)
    batch_size = max(INFERENCE_TIME_STEPS // length, 1)
    with torch.inference_mode(), use_single_thread():
        for start in range(0, count, batch_size):
            part = slice(start, start + batch_size)
            logits[part] = network(torch.from_numpy(gather(part)).to(device))
    return logits


def calculate_margins(logits: Tensor) -> NDArray[np.float32]:
    """Return the logit of class 1 minus that of class 0, for each row of `logits`."""
    return np.asarray((logits[:, 1] - logits[:, 0]).numpy())
