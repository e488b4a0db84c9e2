"""BLADE's network and local training, in the plain PyTorch of Flower's quick-start.

The tests compare bladenet's own network with this one.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class Attention(nn.Module):
    """BLADE's channel attention."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.zeros(3))

    def forward(self, x: Tensor) -> Tensor:
        """Gate the channels of `x`."""
        pooled = (x.mean(2) + x.amax(2))[:, None]
        return x * torch.conv1d(pooled, self.kernel[None, None], padding=1).sigmoid().mT


class Block(nn.Module):
    """Convolution, attention, batch norm and ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        self.attention = Attention()
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to `x`, shaped (row, channel, time)."""
        return torch.relu(self.norm(self.attention(self.convolution(x))))


class PlainNetwork(nn.Module):
    """BLADE's network with a linear head."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(Block(inputs, 32, 7), Block(32, 64, 5), Block(64, 32, 3))
        self.head = nn.ModuleDict({"linear": nn.Linear(32, 2)})

    def forward(self, windows: Tensor) -> Tensor:
        """Return the class logits of `windows`."""
        logits: Tensor = self.head["linear"](self.blocks(windows.mT).mean(2))
        return logits


def transpose_kernels(weights: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Convert the kernels in `weights` between bladenet's layout and torch's, either way."""
    return {name: np.array(a.T if a.ndim == 3 else a, order="C") for name, a in weights.items()}


def train_network(
    net: PlainNetwork,
    batches: Iterable[tuple[Tensor, Tensor]],
    learning_rate: float,
    learns_statistics: bool,
) -> None:
    """Train `net` on `batches` with Adam; batch norm is frozen unless `learns_statistics`."""
    criterion = nn.CrossEntropyLoss()
    optimiser = torch.optim.Adam(net.parameters(), lr=learning_rate)
    net.train(learns_statistics)
    for windows, labels in batches:
        optimiser.zero_grad()
        criterion(net(windows), labels).backward()
        optimiser.step()
