"""BLADE's network: three blocks of convolution, channel attention and batch norm, and a head.

Its layers work on a stack of copies, each with its own weights and rows. A plain network is a stack
of one. Every product is computed per copy, so results are bit-identical for any number of copies.
"""

import copy
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bladenet.data.windows import CLASS_COUNT
from bladenet.models.sensor.attention import ATTENTIONS
from bladenet.models.sensor.convolution import TimeConvolution
from bladenet.models.sensor.gated_norm import TIME_AXIS, ChannelGate
from bladenet.models.task import Weights
from bladenet.models.training import get_weights, set_weights

WIDTHS = (32, 64, 32)
KERNELS = (7, 5, 3)
# About an untrained block's output variance. From torch's 1, the statistics alone would make the
# first update ten times as long as a later one.
INITIAL_VARIANCE = 0.05


class ConvolutionBlock(nn.Module):
    """Convolution, attention, batch norm and ReLU on (copy, time, row, channel).

    Sums over time are fastest in that layout.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        attention: str,
        matmul_dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.convolution = TimeConvolution(inputs, outputs, kernel, matmul_dtype)
        self.attention = (ChannelGate if attention == "blade" else ATTENTIONS[attention])(outputs)
        self.norm = nn.BatchNorm1d(outputs)
        nn.init.constant_(self.norm.get_buffer("running_var"), INITIAL_VARIANCE)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to `x`."""
        x = self.convolution(x)
        if isinstance(self.attention, ChannelGate):
            return self.attention.forward(x, self.norm)
        return torch.relu(self.norm(self.attention(x[0]).flatten(0, 1))).view_as(x)


class LinearHead(nn.Module):
    """A linear classifier on the pooled features."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, CLASS_COUNT)

    def forward(self, features: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the class logits of `features`; `labels` is unused."""
        weights = self.linear.weight.view(len(features), CLASS_COUNT, -1)
        return features.bmm(weights.mT) + self.linear.bias


class ClusterHead(nn.Module):
    """Logits are negative squared distances to each class's mean feature.

    Training uses the batch's own means and keeps a running mean of them. That is part of the
    model, so validators judge the centres that predictions use.
    """

    MOMENTUM = 0.1
    centres: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(CLASS_COUNT, features))

    def forward(self, features: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the class logits of `features`. With `labels`, also update the centres."""
        centres = self.centres.view(len(features), CLASS_COUNT, -1)
        if labels is not None:
            members = functional.one_hot(labels, CLASS_COUNT).mT.to(features.dtype)
            counts = members.sum(2, keepdim=True)
            centres = torch.where(counts > 0, members.bmm(features) / counts.clamp(min=1), centres)
            self.centres.lerp_(centres.detach().view_as(self.centres), self.MOMENTUM)
        return -(features[:, :, None] - centres[:, None]).square().sum(3)


HEADS = {"linear": LinearHead, "cluster": ClusterHead}


class BladeNetwork(nn.Module):
    """Maps windows shaped (row, time, input) to a logit per class. A stack takes copy first."""

    def __init__(
        self,
        inputs: int,
        head: str,
        attention: str = "blade",
        matmul_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = zip(pairwise((inputs, *WIDTHS)), KERNELS, strict=True)
        self.blocks = nn.Sequential(
            *(
                ConvolutionBlock(*widths, kernel, attention, matmul_dtype)
                for widths, kernel in sizes
            )
        )
        self.head: nn.Module = HEADS[head](WIDTHS[-1])
        self.is_stackable = attention == "blade"

    def stack_models(self, models: Sequence[Weights]) -> BladeNetwork:
        """Return a new network of this architecture that holds a copy for each of `models`."""
        stack = copy.deepcopy(self)
        if len(models) == 1:
            set_weights(stack, models[0])
            return stack
        for name, tensor in stack.state_dict(keep_vars=True).items():
            # A vector becomes one row, and so broadcasts over the rows of its copy.
            values = np.stack([np.atleast_2d(model[name]) for model in models])
            tensor.data = tensor.new_tensor(values)
        return stack

    def unstack_models(self, stack: BladeNetwork) -> list[Weights]:
        """Return the weights of each copy in `stack`."""
        weights, templates = get_weights(stack), self.state_dict()
        columns = [
            weights[name].reshape(-1, *template.shape) for name, template in templates.items()
        ]
        return [
            dict(zip(templates, map(np.asarray, model), strict=True))
            for model in zip(*columns, strict=True)
        ]

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.get_parameter("blocks.0.convolution.weight").device

    def calculate_input_norms(self) -> Tensor:
        """Return, for each input, the L2 norm of the first-layer weights that read it."""
        weights = self.blocks.get_parameter("0.convolution.weight")
        norms: Tensor = torch.linalg.vector_norm(weights, dim=(-3, -1))
        return norms

    def forward(self, windows: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the class logits of `windows`. `labels` is passed in training only."""
        if windows.ndim == 3:
            return self.forward(windows[None], None if labels is None else labels[None])[0]
        steps = self.blocks(windows.transpose(1, 2).contiguous())
        # Faster than `mean`, whose backward pass divides every time step.
        features = steps.sum(TIME_AXIS) / steps.shape[TIME_AXIS]
        logits: Tensor = self.head(features, labels)
        return logits
