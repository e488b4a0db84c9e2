"""Moves the tensors that user code holds to the device on which they are needed.

`Module.to` reaches only parameters and registered buffers. Class weights may as well be in a
`functools.partial`, a closure, a global or a plain attribute.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from bladenet.models.custom.samples import map_tensors

IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class DeviceMatching(TorchFunctionMode):
    """Repeats a torch call that fails on arguments from two devices, with all on the accelerator.

    It tries the call first, since some require a CPU argument, as `pack_padded_sequence` does.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        _types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            devices: list[torch.device] = []
            map_tensors(lambda tensor: devices.append(tensor.device), (args, kwargs))
            if len(set(devices)) < 2:
                raise
        # An in-place call must still write to its first argument, and not to a copy.
        device = devices[0] if _is_in_place(func) else next(d for d in devices if d.type != "cpu")
        args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        return func(*args, **kwargs or {})


def call_model(module: nn.Module, inputs: Any) -> Any:
    """Return `module(inputs)`. On an accelerator, tensors left on the CPU move as needed."""
    if next(module.parameters()).device.type == "cpu":
        return module(inputs)
    with DeviceMatching():
        return module(inputs)


def _is_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    return name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
