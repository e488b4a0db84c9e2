"""Rebuilds a network from a stored model: parses its card, and checks the weights against it."""

from collections.abc import Mapping
from typing import Any

import msgspec
from torch import nn

from bladenet.errors import BadInput
from bladenet.models.task import Weights
from bladenet.models.training import copy_into_state


def parse_card[Card: msgspec.Struct](
    stored: Mapping[str, Any], card_type: type[Card], description: str
) -> Card:
    """Convert `stored` to `card_type`; `description` names the model type in the error."""
    try:
        return msgspec.convert(stored, card_type)
    except msgspec.ValidationError as error:
        raise BadInput(f"the model's card is not that of {description}: {error}") from error


def load_checked_weights[Network: nn.Module](network: Network, weights: Weights) -> Network:
    """Copy `weights` into `network` and return it. Raise `BadInput` if the shapes differ."""
    state = network.state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    if shapes != {name: array.shape for name, array in weights.items()}:
        raise BadInput("the model's weights are not those that its card describes")
    copy_into_state(state, weights)
    return network
