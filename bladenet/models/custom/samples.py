"""One owner's samples, whether they came as arrays or as a torch `Dataset`."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate

from bladenet.errors import BadInput
from bladenet.models.rng import sample_validation_indices, use_seed

Indices = NDArray[np.intp]
Batch = tuple[Any, Tensor]  # Inputs may be tensors in a list or a dict.

# Of one peer's Dataset, which may be too large to read whole. Three updates read about as many.
MAX_SCANNED_SAMPLES = 4096
DEFAULT_IGNORE_INDEX = -100  # The target that torch's cross-entropy skips, as for padding.


@dataclass(frozen=True)
class _ArraySource:
    inputs: NDArray[Any]
    targets: NDArray[Any]

    def get_batch(self, indices: Indices) -> Batch:
        return torch.from_numpy(self.inputs[indices]), torch.from_numpy(self.targets[indices])


@dataclass(frozen=True)
class _DatasetSource:
    dataset: Any
    owner: str

    def get_batch(self, indices: Indices) -> Batch:
        pairs = [self.dataset[index] for index in indices.tolist()]
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise BadInput(f"each sample of {self.owner} must be a pair of an input and a target")
        inputs, targets = default_collate(pairs)
        if not isinstance(targets, Tensor):
            raise BadInput(f"each target of {self.owner} must be a number or a tensor")
        return inputs, targets


@dataclass(frozen=True, eq=False)
class Samples:
    """The samples of `source` at `indices`, in that order."""

    source: _ArraySource | _DatasetSource
    indices: Indices

    @staticmethod
    def from_data(data: Any, owner: str) -> Samples:
        """Wrap `data`, a tuple of arrays or a `Dataset`. `owner` names the data in errors."""
        if type(data) is TensorDataset and len(data.tensors) == 2:
            data = data.tensors
        if isinstance(data, tuple) and len(data) == 2:
            inputs = _to_array(data[0], "inputs", owner)
            targets = _to_array(data[1], "targets", owner)
            if len(inputs) != len(targets):
                raise BadInput(f"{owner} has {len(inputs)} inputs and {len(targets)} targets")
            return Samples(_ArraySource(inputs, targets), np.arange(len(inputs)))
        if isinstance(data, list) and len(data) == 2 and all(hasattr(x, "shape") for x in data):
            raise BadInput(f"{owner} is a list of two arrays; give (inputs, targets) as a tuple")
        if isinstance(data, str | Mapping) or not (
            hasattr(data, "__len__") and hasattr(data, "__getitem__")
        ):
            raise BadInput(
                f"{owner} is a {type(data).__name__}; give (inputs, targets), "
                "or a Dataset of such pairs that has a length"
            )
        return Samples(_DatasetSource(data, owner), np.arange(len(data)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: NDArray[Any] | slice) -> Samples:
        return replace(self, indices=self.indices[selection])

    def to_batch(self) -> Batch:
        """Return all these samples as one batch."""
        return self.source.get_batch(self.indices)

    def iter_batches(self, batch_size: int) -> Iterator[Batch]:
        """Yield these samples in order, in batches of `batch_size`."""
        return (
            self[start : start + batch_size].to_batch() for start in range(0, len(self), batch_size)
        )

    def scan_samples(
        self, batch_size: int, class_count: int, ignore_index: int = DEFAULT_IGNORE_INDEX
    ) -> tuple[bytes, Tensor]:
        """Return the samples' digest and, if `class_count` is not 0, the target count of each
        class.

        The last count is of targets that are neither a class index nor `ignore_index`. Of a large
        `Dataset` it reads only `MAX_SCANNED_SAMPLES`.
        """
        max_count = len(self) if isinstance(self.source, _ArraySource) else MAX_SCANNED_SAMPLES
        subset = self[sample_validation_indices(len(self), max_count)]
        inputs, targets = hashlib.sha256(len(self).to_bytes(8)), hashlib.sha256()
        counts = torch.zeros(class_count + 1)
        with use_seed(0):
            for batch in subset.iter_batches(batch_size):
                map_tensors(lambda tensor: inputs.update(_get_raw_bytes(tensor)), batch[0])
                targets.update(_get_raw_bytes(batch[1]))
                if class_count:
                    labels = batch[1].long().flatten().cpu()
                    numbers = labels[labels != ignore_index].clamp(-1, class_count) % (
                        class_count + 1
                    )
                    counts += numbers.bincount(minlength=class_count + 1)
        # Each sample that was read represents several, and the unread ones may hold other classes.
        scale = len(self) / len(subset) if subset else 1
        counts[:-1] = counts[:-1] * scale + scale - 1
        return hashlib.sha256(inputs.digest() + targets.digest()).digest(), counts


def cast_batch(batch: Batch, module: nn.Module) -> Batch:
    """Move `batch` to the device and float type of `module`; numpy's floats are often double."""
    parameter = next(module.parameters())

    def cast_tensor(tensor: Tensor) -> Tensor:
        return tensor.to(parameter.device, parameter.dtype if tensor.is_floating_point() else None)

    return map_tensors(cast_tensor, batch[0]), cast_tensor(promote_dtype(batch[1]))


def promote_dtype(tensor: Tensor) -> Tensor:
    """Convert `tensor` to int64, float32 or float64: the types that losses and numpy accept."""
    if not tensor.is_floating_point():
        return tensor.long()
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Return `value` with `change` applied to each tensor in it, at any depth."""
    if isinstance(value, Mapping):
        return {key: map_tensors(change, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [map_tensors(change, part) for part in value]
        return tuple(parts) if isinstance(value, tuple) else parts
    return change(value) if isinstance(value, Tensor) else value


def _get_raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.flatten().contiguous().view(torch.uint8).numpy(force=True).data


def _to_array(values: Any, field_name: str, owner: str) -> NDArray[Any]:
    if isinstance(values, Tensor):  # numpy has no bfloat16.
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    if not array.ndim or array.dtype.kind not in "biuf":
        raise BadInput(
            f"the {field_name} of {owner} must be an array of numbers, not of {array.dtype}"
        )
    # A model may take NaN among its inputs as a missing value.
    if field_name == "targets" and not np.isfinite(array).all():
        raise BadInput(f"the targets of {owner} hold NaN or infinity")
    return array
