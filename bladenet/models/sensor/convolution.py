"""A convolution along time, on (copy, time, row, channel).

A short window is convolved through its Fourier transform. That takes three matrix products, with
as little as half the multiplications, and autograd derives them at no further cost.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

MAX_SPECTRAL_WINDOW = 32  # The transform's cost grows with the square of the window.


class TimeConvolution(nn.Module):
    """A convolution with zero padding and no bias. The weight is shaped (tap, input, output).

    It multiplies in `matmul_dtype`, if that is given, and returns the dtype of its input.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: int, matmul_dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self._matmul_dtype = matmul_dtype
        default_weight = nn.Conv1d(inputs, outputs, kernel, bias=False).weight.detach()
        self.weight = nn.Parameter(default_weight.permute(2, 1, 0).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `x` along time."""
        weights = self.weight.view(-1, *self.weight.shape[-3:])
        if self._matmul_dtype is None and x.shape[1] <= MAX_SPECTRAL_WINDOW:
            return _convolve_spectrally(x, weights)
        dtype = self._matmul_dtype or x.dtype
        return torch.stack(
            list(map(_convolve_directly, x.to(dtype), weights.to(dtype), strict=True))
        ).to(x.dtype)


def _convolve_directly(x: Tensor, weight: Tensor) -> Tensor:
    # Only a two-dimensional convolution has kernels for this layout.
    image, kernel = x[None].permute(0, 3, 1, 2), weight[:, None].permute(3, 2, 0, 1)
    return torch.conv2d(image, kernel, padding=(len(weight) // 2, 0))[0].permute(1, 2, 0)


def _convolve_spectrally(x: Tensor, weights: Tensor) -> Tensor:
    copies, steps, rows, inputs = x.shape
    _, taps, _, outputs = weights.shape
    signal_transform, kernel_transform, inverse_transform = (
        torch.as_tensor(matrix, device=x.device).expand(copies, -1, -1)
        for matrix in _build_transforms(steps, taps, x.dtype)
    )
    parts = copies * signal_transform.shape[1]
    signal = signal_transform.bmm(x.flatten(2)).view(parts, rows, inputs)
    response = kernel_transform.bmm(weights.flatten(2)).view(parts, inputs, outputs)
    products = signal.bmm(response).view(copies, -1, rows * outputs)
    return inverse_transform.bmm(products).view(copies, steps, rows, outputs)


@cache
def _build_transforms(steps: int, taps: int, dtype: torch.dtype) -> list[np.ndarray]:
    """Return the forward transforms of the signal and the kernel, and the inverse transform.

    Gauss's rule computes a complex product from three real ones: of the real parts, of the
    imaginary parts, and of their sums. Frequency 0 and the highest of an even period need only the
    first.
    """
    period = steps + taps // 2  # So that only the padding wraps around.
    parts = []
    for frequency in range(period // 2 + 1):
        phase_step = 2j * np.pi * frequency / period
        wave = np.exp(-phase_step * np.arange(steps))
        kernel = np.exp(phase_step * (np.arange(taps) - taps // 2))
        cos, sin = 2 * wave.real / period, -2 * wave.imag / period
        if 2 * frequency % period:
            parts.append((wave.real, kernel.real, cos + sin))
            parts.append((wave.imag, kernel.imag, sin - cos))
            parts.append((wave.real + wave.imag, kernel.real + kernel.imag, -sin))
        else:
            parts.append((wave.real, kernel.real, cos / 2))
    signal_transform, kernel_transform, inverse_transform = map(np.array, zip(*parts, strict=True))
    # As arrays: a tensor made while scoring could not be trained through later.
    return [
        matrix.astype(f"f{dtype.itemsize}")
        for matrix in (signal_transform, kernel_transform, inverse_transform.T)
    ]
