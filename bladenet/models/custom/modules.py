"""Makes a user's module, runs it, and reads its weights."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy

from bladenet.errors import BadInput
from bladenet.models.custom.placement import call_model
from bladenet.models.custom.samples import Batch, Samples, cast_batch, promote_dtype
from bladenet.models.rng import use_seed
from bladenet.models.task import Weights
from bladenet.models.training import copy_into_state
from bladenet.plugins import wrap_user_errors

HALF_PRECISION = (torch.float16, torch.bfloat16)
AFFINE_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def build_module(
    model: Callable[[], nn.Module] | nn.Module, seed: int, samples: Samples
) -> nn.Module:
    """Return a new module from `model`, seeded with `seed`; never the user's own instance.

    The initial model is public, so only the shape of `samples` may affect it.
    """
    with use_seed(seed), wrap_user_errors("cannot make the task's model"):
        module = model if isinstance(model, nn.Module) else model()
        if not isinstance(module, nn.Module):
            raise BadInput(f"the task's model is a {type(module).__name__}, not a torch module")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise BadInput("the task's model has no parameter to train")
        # torch cannot copy the buffers of a lazy layer.
        lazy = {id(x): UninitializedBuffer(dtype=x.dtype) for x in module.buffers() if is_lazy(x)}  # type: ignore[call-arg]
        module = copy.deepcopy(module, lazy).cpu().eval()
        tensors = [*module.parameters(), *module.buffers()]
        if any(tensor.dtype in HALF_PRECISION for tensor in tensors):
            module.float()  # In float16 Adam divides by zero, and bfloat16 drops small steps.
        if samples and any(map(is_lazy, tensors)):
            predict_batches(module, samples[:2].iter_batches(2))
        return module


def get_shared_weights(module: nn.Module) -> Weights:
    """Return the weights of `module` without a copy, since the model may be large.

    A tied weight appears under each of its names.
    """
    weights = {}
    for name, tensor in _select_tensors(module.state_dict()).items():
        if tensor.is_complex() or tensor.is_sparse:
            raise BadInput(f"the model's '{name}' is not a dense tensor of real numbers")
        weights[name] = tensor.numpy(force=True)
    return weights


def load_shared_weights(module: nn.Module, weights: Weights) -> None:
    """Load `weights`, as `get_shared_weights` returns them, into `module`."""
    state = module.state_dict()
    copy_into_state(_select_tensors(state), weights)
    # `get_extra_state` may return a copy, which only `set_extra_state` puts back.
    if any(name.endswith("_extra_state") for name in state):
        module.load_state_dict(state)


def _select_tensors(state: Mapping[str, object]) -> dict[str, Tensor]:
    """Other entries, from `get_extra_state`, cannot be averaged and stay as they were built."""
    return {name: value.detach() for name, value in state.items() if isinstance(value, Tensor)}


@torch.no_grad()
def predict_batches(module: nn.Module, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
    """Return the outputs of `module` on `batches`, and the targets, both on the CPU."""
    outputs, targets = [], []
    for batch in batches:
        inputs, batch_targets = cast_batch(batch, module)
        if not isinstance(batch_outputs := call_model(module, inputs), Tensor):
            raise BadInput(
                f"the model must return one tensor, not a {type(batch_outputs).__name__}"
            )
        outputs.append(promote_dtype(batch_outputs).cpu())
        targets.append(promote_dtype(batch_targets).cpu())
    return torch.cat(outputs), torch.cat(targets)


def find_output_parameters(module: nn.Module, batch: Batch) -> set[str]:
    """Return the parameter names of the last affine layer, if its output is the model's."""
    last: list[tuple[nn.Module, Tensor]] = []

    def record_output(layer: nn.Module, _inputs: object, outputs: Tensor) -> None:
        last[:] = [(layer, outputs.cpu())]

    with ExitStack() as hooks:
        for submodule in module.modules():
            if isinstance(submodule, AFFINE_LAYERS):
                hooks.enter_context(submodule.register_forward_hook(record_output))
        outputs, _ = predict_batches(module, [batch])
    for layer, layer_outputs in last:
        if torch.equal(layer_outputs.flatten(), outputs.flatten()):
            layer_parameters = set(layer.parameters())
            return {
                name
                for name, parameter in module.named_parameters()
                if parameter in layer_parameters
            }
    return set()
