"""The frozen part of the detector: timm's MobileNetV3, pretrained on ImageNet."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bladenet.extras import require_extra

ARCHITECTURE = "mobilenetv3_large_100"
CHANNELS_BY_STRIDE = {8: 40, 16: 112, 32: 160}  # Channels, by stride.
QUANTIZATION_SCALE = 24  # Features are stored as int8, which then reaches five deviations.
IMAGENET_MEAN, IMAGENET_DEVIATION = (124, 116, 104), (58.4, 57.1, 57.4)  # Of 255.

_LEVEL_STAGES = (2, 4, 5)  # The indices of the stages whose outputs are the `CHANNELS_BY_STRIDE`.


class Backbone:
    """Computes feature maps on `device`, from the state dict `weights` of timm's model."""

    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        with require_extra("images"):
            import timm

        with torch.device("meta"):  # Random initial weights would advance the caller's generator.
            network: Any = timm.create_model(ARCHITECTURE)
        network.load_state_dict(weights, assign=True)
        network.eval().requires_grad_(False).to(device)
        self._statistics = [_estimate_statistics(network.blocks[i]) for i in _LEVEL_STAGES]
        _fuse_batch_norms(network)
        self._network = network.to(memory_format=torch.channels_last)

    @torch.no_grad()
    def extract_features(self, pixels: Tensor) -> list[Tensor]:
        """Map uint8 RGB `pixels` to an int8 feature map per stride; both are channels-last."""
        # Row by row, since torch is slow to repeat three values along a row by itself.
        mean, deviation = (
            torch.tensor(values, device=pixels.device).float().repeat(pixels.shape[1], 1)
            for values in (IMAGENET_MEAN, IMAGENET_DEVIATION)
        )
        x = pixels.float().sub_(mean).div_(deviation)[None].permute(0, 3, 1, 2)
        outputs = self._network.forward_intermediates(
            x,
            [stage + 1 for stage in _LEVEL_STAGES],  # Index 0 is the stem.
            stop_early=True,
            intermediates_only=True,
            extra_blocks=True,
        )
        levels = []
        for output, (mean, deviation) in zip(outputs, self._statistics, strict=True):
            quantized = (output[0].permute(1, 2, 0) - mean) / deviation * QUANTIZATION_SCALE
            levels.append(quantized.round_().clamp_(-127, 127).to(torch.int8))
        return levels


def _estimate_statistics(stage: Any) -> tuple[Tensor, Tensor]:
    """Estimate the output mean and deviation of `stage` from the batch norms that it sums."""
    shifts = torch.stack([block.bn3.bias for block in stage])
    scales = torch.stack([block.bn3.weight for block in stage])
    return shifts.sum(0), scales.square().sum(0).sqrt()


def _fuse_batch_norms(network: nn.Module) -> None:
    """Fold each batch norm into the convolution before it. timm's norms hold the activations."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                parent.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
                parent.set_submodule(norm_name, norm.get_submodule("act"))
