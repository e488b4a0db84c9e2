"""The Muon optimiser: momentum that is orthogonalised before each step.

torch's implementation works in bfloat16, which most CPUs emulate slowly, and imports the compiler.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from bladenet.models.training import get_gradients

MOMENTUM = 0.8
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # As in torch.optim.Muon.
ITERATIONS = 5
# The bound on the root mean square of a matrix's row norms. The step size is independent of the
# gradient, so without normalisation layers the weights would grow until training stalls.
MAX_GAIN = 2


class Muon:
    """The Muon optimiser. A step moves each parameter by about the learning rate."""

    def __init__(self, parameters: Iterable[nn.Parameter], learning_rates: Iterable[float]) -> None:
        """`learning_rates` holds one value per step."""
        self._parameters, self._learning_rates = list(parameters), iter(learning_rates)
        self._momenta = [torch.zeros_like(parameter) for parameter in self._parameters]

    def step(self, closure: Callable[[], Any], /) -> None:
        """Take one step on the gradients that `closure` sets, and apply `MAX_GAIN`."""
        closure()
        gradients, learning_rate = get_gradients(self._parameters), next(self._learning_rates)
        with torch.no_grad():
            for parameter, momentum, gradient in zip(
                self._parameters, self._momenta, gradients, strict=True
            ):
                momentum.lerp_(gradient, 1 - MOMENTUM)
                nesterov = gradient.lerp(momentum, MOMENTUM)
                matrix = nesterov.flatten(1) if nesterov.dim() > 1 else nesterov[None]
                step = _orthogonalize_matrix(matrix).reshape(parameter.shape)
                parameter.sub_(step, alpha=learning_rate * math.sqrt(max(matrix.shape)))
                if parameter.dim() > 1:
                    gain = parameter.norm() / math.sqrt(len(parameter))
                    parameter.mul_((MAX_GAIN / gain).clamp(max=1))


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    x: Tensor = matrix / matrix.norm().clamp(min=1e-12)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
