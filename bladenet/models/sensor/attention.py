"""The attention modules that BLADE's paper compares its own with, on (time, row, channel)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

REDUCTION = 4  # Of a bottleneck. The usual 16 would leave two of 32 channels.


def _build_bottleneck(channels: int, normalised: bool = False) -> nn.Sequential:
    hidden_channels = channels // REDUCTION
    norm = nn.LayerNorm(hidden_channels) if normalised else nn.Identity()
    return nn.Sequential(
        nn.Linear(channels, hidden_channels), norm, nn.ReLU(), nn.Linear(hidden_channels, channels)
    )


class EfficientAttention(nn.Module):
    """ECA: BLADE's attention without the maximum."""

    def __init__(self, _channels: int) -> None:
        super().__init__()
        self.across = nn.Conv1d(1, 1, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Gate the channels of `x`."""
        gate: Tensor = self.across(x.mean(0)[:, None])[:, 0]
        return x * gate.sigmoid()


class SqueezeExcitation(nn.Module):
    """SE: gates channels by a bottleneck network on their means over time."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.excite = _build_bottleneck(channels)

    def forward(self, x: Tensor) -> Tensor:
        """Gate the channels of `x`."""
        return x * torch.sigmoid(self.excite(x.mean(0)))


class BlockAttention(nn.Module):
    """CBAM: a gate on channels, then one on time steps."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.excite = _build_bottleneck(channels)
        self.over_time = nn.Conv1d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Gate the channels of `x`, and then its time steps."""
        x = x * torch.sigmoid(self.excite(x.mean(0)) + self.excite(x.amax(0)))
        gate: Tensor = self.over_time(torch.stack((x.mean(2).T, x.amax(2).T), 1))
        return x * gate.permute(2, 0, 1).contiguous().sigmoid()


class GlobalContext(nn.Module):
    """GC: adds a transform of the attention-weighted mean to every time step."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weigh = nn.Linear(channels, 1, bias=False)
        self.transform = _build_bottleneck(channels, normalised=True)

    def forward(self, x: Tensor) -> Tensor:
        """Add the global context to `x`."""
        context: Tensor = self.transform((self.weigh(x).softmax(0) * x).sum(0))
        return x + context


# By the value of `Settings.attention`; each takes the channel count.
ATTENTIONS: dict[str, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "se": SqueezeExcitation,
    "eca": EfficientAttention,
    "cbam": BlockAttention,
    "gc": GlobalContext,
}
