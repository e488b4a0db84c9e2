"""The local training loop that every task uses, and helpers for any torch model."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from bladenet.errors import BadInput
from bladenet.models.task import Weights
from bladenet.models.threads import use_single_thread


class Optimiser(Protocol):
    """The part of `torch.optim.Optimizer` that `run_training_loop` uses."""

    def step(self, closure: Callable[[], Any], /) -> object:
        """Call `closure`, which sets each parameter's `grad`, and update the parameters."""


@use_single_thread()
@torch.enable_grad()
def run_training_loop[Batch](
    parameters: Iterable[nn.Parameter],
    optimiser: Optimiser,
    batches: Iterable[Batch],
    calculate_loss: Callable[[Batch], Tensor],
) -> None:
    """Take one step of `optimiser` on `calculate_loss` for each of `batches`.

    The gradients of `parameters` are cleared before each backward pass, and at the end.
    """
    parameters = list(parameters)

    def clear_gradients() -> None:
        for parameter in parameters:
            parameter.grad = None

    def calculate_gradients(batch: Batch) -> Tensor:  # L-BFGS calls it several times per step.
        clear_gradients()
        torch.autograd.backward(loss := calculate_loss(batch))
        return loss

    for batch in batches:
        optimiser.step(partial(calculate_gradients, batch))
    clear_gradients()


def get_gradients(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    """Return the `grad` of each of `parameters`, which must all have taken part in the loss."""
    return [cast(Tensor, parameter.grad) for parameter in parameters]


def get_weights(model: nn.Module) -> Weights:
    """Return a copy of the state dict of `model`, as numpy arrays."""
    return {name: tensor.numpy(force=True).copy() for name, tensor in model.state_dict().items()}


def set_weights(model: nn.Module, weights: Weights) -> None:
    """Copy `weights` into `model`."""
    copy_into_state(model.state_dict(), weights)


def copy_into_state(state: Mapping[str, Tensor], weights: Weights) -> None:
    """Copy `weights` into the tensors of `state`.

    `load_state_dict` would take a fifth of the time that scoring a small model does.
    """
    for name, tensor in state.items():
        if tensor.is_cpu:
            tensor.numpy()[...] = weights[name]
        else:
            tensor.copy_(torch.tensor(weights[name]))


def raise_mmap_threshold() -> None:
    """Free a large block, so that glibc reuses heap memory instead of mapping each batch."""
    torch.empty(2**24, dtype=torch.uint8)


@cache
def select_device(setting: str) -> torch.device:
    """Return the device for `setting`. Call it in the training process: CUDA is not fork-safe."""
    if setting == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "cuda":
        raise BadInput("device = cuda, but torch finds no GPU; its CPU build never does")
    return torch.device("cpu")


def select_matmul_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    """Return bfloat16 if `precision` selects it on `device`, or None for full precision.

    `auto` selects it only on a CPU that computes it natively; emulation is slower.
    """
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if precision == "bfloat16" or (precision == "auto" and native) else None


class FusedAdam:
    """torch's fused Adam kernel. Its `Optimizer` class imports the compiler, for over a second.

    The parameters may be stacks of `copies` models. Each model is passed to the kernel separately,
    since the kernel rounds the end of a tensor differently from the rest.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], learning_rate: float, copies: int = 1
    ) -> None:
        self._stacks, self._copies = list(parameters), copies
        self._parameters = self._split_stacks(stack.detach() for stack in self._stacks)
        self._learning_rate = learning_rate
        self._first_moments = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._second_moments = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._steps = [torch.zeros((), device=parameter.device) for parameter in self._parameters]

    def step(self, closure: Callable[[], Any], /) -> None:
        """Take one optimisation step on the gradients that `closure` sets."""
        closure()
        # The fused kernel reads raw memory; autograd gives `grad` the strides of its parameter.
        gradients = self._split_stacks(get_gradients(self._stacks))
        with torch.no_grad():
            adam(
                self._parameters, gradients, self._first_moments, self._second_moments, [],
                self._steps, lr=self._learning_rate, beta1=0.9, beta2=0.999, weight_decay=0.0,
                eps=1e-8, amsgrad=False, maximize=False, fused=True,
            )  # fmt: skip

    def _split_stacks(self, stacks: Iterable[Tensor]) -> list[Tensor]:
        return [part for stack in stacks for part in stack.chunk(self._copies)]
