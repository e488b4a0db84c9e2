"""`bladenet.load_weights`."""

from os import PathLike
from pathlib import Path

import torch

from bladenet.errors import BadInput
from bladenet.storage.model_directory import find_model_directory, read_model


def load_weights[Module: torch.nn.Module](module: Module, path: str | PathLike[str]) -> Module:
    """Load the model of the run, node or model directory `path` into `module`.

    Return `module`, in eval mode.
    """
    weights, _ = read_model(find_model_directory(Path(path)))
    # A run stores only tensors, so the module keeps any other extra state.
    state = {
        name: value for name, value in module.state_dict().items() if not torch.is_tensor(value)
    }
    try:
        module.load_state_dict(
            state | {name: torch.tensor(array) for name, array in weights.items()}
        )
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise BadInput(f"the model in {path} does not fit: {cause}") from error
    return module.eval()
