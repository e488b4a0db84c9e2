"""`TorchTask`: a user's description of a torch model, from which bladenet builds a `Task`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.utils.data import Dataset

type Data = tuple[ArrayLike, ArrayLike] | Dataset[Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class TorchTask:
    """A model and its data, which are `(inputs, targets)` or a `Dataset` of such pairs."""

    model: Callable[[], nn.Module] | nn.Module
    """Makes the module. An instance, such as a pretrained one, is copied."""
    data: Data | Mapping[str, Data] | None = None
    """One dataset to partition among the peers, or one per peer by name."""
    read: Callable[[Path], Data] | None = None
    """Reads one owner's file or directory, for `--data` and `--test`."""
    test: Data | None = None
    """Default: a fifth of each peer's samples."""
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """The mean over outputs and targets. Default: cross-entropy, or squared error for floats."""
    metric: Callable[[Tensor, Tensor], SupportsFloat] | None = None
    """Of outputs and targets: at most 1, and higher is better. Default: accuracy, or R²."""
    optimiser: Callable[[list[nn.Parameter]], Optimizer] | None = None
    """Default: Adam, at the setting `learning_rate`."""
