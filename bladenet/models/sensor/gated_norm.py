"""BLADE's attention, batch norm and ReLU as one step, with its derivative written out.

Both the gate and the norm only rescale a row's channel, so they merge into one pass over the data.
Left to autograd, this step would cost as much as the convolutions.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TIME_AXIS, ROW_AXIS = 1, 2  # Of (copy, time, row, channel).


class ChannelGate(nn.Module):
    """The gate is sigmoid(conv(mean) + conv(max)) over time, one kernel along the channel axis."""

    bands: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.empty(3).uniform_(-(3**-0.5), 3**-0.5))
        # kernel @ bands is the convolution, as a matrix.
        bands = [torch.ones(channels - abs(offset)).diag(offset) for offset in (1, 0, -1)]
        self.register_buffer("bands", torch.stack(bands).flatten(1), persistent=False)

    def forward(self, x: Tensor, norm: nn.BatchNorm1d) -> Tensor:
        """Return relu(norm(x * gate))."""
        if not torch.is_grad_enabled():
            return _compute_forward_pass(x, x.amax(TIME_AXIS), self.kernel, self.bands, norm)[0]
        inputs = (x, self.kernel, norm.weight, norm.bias, self.bands, norm)
        out: Tensor = _GatedNorm.apply(*inputs)
        return out


def _sum_over_rows(values: Tensor) -> Tensor:
    """Sum `values`, shaped (copy, row, channel), over rows."""
    return values.sum(1, keepdim=True)


def _compute_forward_pass(
    x: Tensor, maxima: Tensor, kernel: Tensor, bands: Tensor, norm: Any
) -> tuple[Tensor, tuple[Any, ...]]:
    """Return the output, and the intermediate values that the backward pass needs."""
    copies, steps, rows, channels = x.shape
    sums, squares = x.sum(TIME_AXIS), None
    pooled = maxima.add(sums, alpha=1 / steps)  # The convolution is linear, so it runs once.
    banded = kernel.view(copies, -1).mm(bands).view(copies, channels, channels)
    gate = pooled.bmm(banded).sigmoid_()
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        count, squares = steps * rows, x.square().sum(TIME_AXIS)
        mean = _sum_over_rows(gate * sums) / count
        variance = (_sum_over_rows(gate.square() * squares) / count - mean.square()).clamp_(min=0)
        shape = norm.running_mean.shape
        norm.running_mean.lerp_(mean.view(shape), norm.momentum)
        norm.running_var.lerp_(variance.view(shape) * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked += 1
    precision = (variance + norm.eps).rsqrt_()
    scale = norm.weight * precision
    factor, shift = gate * scale, norm.bias.addcmul(mean, scale, value=-1)
    out = shift.view(copies, 1, 1, channels).addcmul(x, factor.unsqueeze(TIME_AXIS)).relu_()
    return out, (sums, squares, pooled, banded, gate, mean, precision, scale, factor)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        kernel: Tensor,
        _weight: Tensor,
        _bias: Tensor,
        bands: Tensor,
        norm: nn.BatchNorm1d,
    ) -> Tensor:
        copies, steps, rows, channels = x.shape
        # Pooling finds the indices ten times as fast as `max` does.
        column = x.view(copies, steps, 1, -1).permute(0, 3, 1, 2)
        maxima, max_indices = functional.max_pool2d_with_indices(column, (steps, 1))
        out, parts = _compute_forward_pass(
            x, maxima.view(copies, rows, channels), kernel, bands, norm
        )
        context.save_for_backward(
            x, out, bands, max_indices.view(copies, 1, rows, channels), *parts
        )
        return out

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, out, bands, max_indices, *parts = context.saved_tensors
        sums, squares, pooled, banded, gate, mean, precision, scale, factor = parts
        copies, steps, rows, _ = x.shape
        # `out` is a ReLU's output, so its sign is the derivative.
        grad_output = out.sign().mul_(grad_output)
        grad_bias = grad_output.sum((TIME_AXIS, ROW_AXIS)).unsqueeze(1)
        grad_factor = (grad_output * x).sum(TIME_AXIS)
        grad_weight = (
            _sum_over_rows(grad_factor * gate).addcmul_(mean, grad_bias, value=-1).mul_(precision)
        )
        grad_gate = grad_factor.mul_(scale)
        if squares is not None:
            # Through the batch's statistics, each gated value u gets a slope of level + tilt · u.
            tilt = grad_weight * scale * precision / -(steps * rows)
            level = grad_bias * scale / -(steps * rows) - tilt * mean
            grad_gate.addcmul_(sums, level).addcmul_(squares, gate * tilt)
        grad_logits = grad_gate.mul_(1 - gate).mul_(gate)
        grad_pooled = grad_logits.bmm(banded.mT)
        grad_kernel = (
            pooled.mT.bmm(grad_logits).view(copies, 1, -1).bmm(bands.T.expand(copies, -1, -1))
        )
        grad_sums = grad_pooled / steps
        if squares is not None:
            grad_sums.addcmul_(gate, level)
        grad_x = torch.addcmul(
            grad_sums.unsqueeze(TIME_AXIS),
            grad_output,
            factor.unsqueeze(TIME_AXIS),
            out=grad_output,
        )
        grad_x.scatter_add_(TIME_AXIS, max_indices, grad_pooled.unsqueeze(TIME_AXIS))
        if squares is not None:
            grad_x.addcmul_(x, (gate.square() * tilt).unsqueeze(TIME_AXIS))
        return grad_x, grad_kernel, grad_weight, grad_bias, None, None
