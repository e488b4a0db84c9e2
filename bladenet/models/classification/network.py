"""A convolutional network that is small enough to train on a CPU."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

NORM_GROUPS = 4
POOLED_SIDE = 2  # The side of the pooled feature map, whatever the size of the image.
SCORING_PIXELS = 2**17  # Per batch. More would not fit the CPU's cache.


class Classifier(nn.Module):
    """A small CNN. It uses group norm, as batch norm's statistics would fit only one peer."""

    def __init__(self, classes: int, filters: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(3, filters, 4, stride=2, padding=1), nn.ReLU()]
        stages = pairwise((filters, 2 * filters, 4 * filters, 4 * filters))
        for stage, (in_channels, out_channels) in enumerate(stages):
            layers.append(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False))
            layers += [nn.MaxPool2d(2)] * (stage < 2)
            layers += [nn.GroupNorm(NORM_GROUPS, out_channels), nn.ReLU()]
        self.features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(POOLED_SIDE), nn.Flatten())
        self.head = nn.Linear(4 * filters * POOLED_SIDE**2, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the class logits of `inputs`."""
        logits: Tensor = self.head(self.features(inputs))
        return logits


def to_inputs(pixels: NDArray[np.uint8]) -> Tensor:
    """Convert uint8 `pixels` (image, side, side, 3) to (image, 3, side, side) in [-1, 1]."""
    return torch.from_numpy(pixels.astype(np.float32) / 127.5 - 1).permute(0, 3, 1, 2)


def predict_logits(network: Classifier, pixels: NDArray[np.uint8]) -> Tensor:
    """Return the class logits of `network` for `pixels`, computed in batches."""
    device, batch_size = network.head.weight.device, max(SCORING_PIXELS // pixels.shape[1] ** 2, 1)
    with torch.no_grad():
        batches = (
            pixels[start : start + batch_size] for start in range(0, len(pixels) or 1, batch_size)
        )
        return torch.cat([network(to_inputs(batch).to(device)).cpu() for batch in batches])
