"""Loads each peer's samples, and the test samples, for a user's torch model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bladenet.errors import BadInput
from bladenet.models.custom.samples import Samples
from bladenet.models.custom.torch_task import TorchTask
from bladenet.plugins import wrap_user_errors
from bladenet.settings import Settings

DEFAULT_PEER_COUNT = 10
TEST_FRACTION = 0.2
# Files whose names begin with one of these are not peers' data.
IGNORED_NAME_PREFIXES = (".", "__", "~$", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class PartitionedSamples:
    """Each peer's `training` samples by name, the `test` samples, and their `source`."""

    training: dict[str, Samples]
    test: list[Samples]
    source: str


def load_partitions(torch_task: TorchTask, settings: Settings) -> PartitionedSamples:
    """Return every peer's samples and the test samples of `torch_task`, for a local run."""
    partitions = (
        _read_partitions(torch_task, settings.data)
        if settings.data
        else _wrap_in_memory_data(torch_task)
    )
    source = str(settings.data or settings.task)
    test = []
    if settings.test:
        test = list(_read_partitions(torch_task, settings.test).values())
    elif torch_task.test is not None:
        test = [Samples.from_data(torch_task.test, "the task's test")]
    else:
        for name, samples in partitions.items():
            # Appending samples does not move earlier ones to the other split.
            is_test = np.random.default_rng(0).random(len(samples)) < TEST_FRACTION
            partitions[name] = samples[~is_test]
            test.append(samples[is_test])
    if len(partitions) == 1:
        partitions = _partition_randomly(next(iter(partitions.values())), settings, source)
    return PartitionedSamples(partitions, list(filter(len, test)), source)


def load_local_partition(
    torch_task: TorchTask, settings: Settings, name: str
) -> PartitionedSamples:
    """Return the samples of the one owner `name`, all of them for training."""
    if settings.data:
        return PartitionedSamples(
            {name: _read_samples(torch_task, settings.data)}, [], str(settings.data)
        )
    partitions = _wrap_in_memory_data(torch_task)
    if isinstance(torch_task.data, Mapping) and name not in partitions:
        raise BadInput(f"the task has no data for '{name}', only for {sorted(partitions)[:8]}")
    return PartitionedSamples(
        {name: partitions[name if name in partitions else ""]}, [], settings.task
    )


def _wrap_in_memory_data(torch_task: TorchTask) -> dict[str, Samples]:
    if torch_task.data is None:
        missing = "name your files with --data" if torch_task.read else "give it `data` or `read`"
        raise BadInput(f"the task has no data; {missing}")
    if not isinstance(torch_task.data, Mapping):
        return {"": Samples.from_data(torch_task.data, "the task's data")}
    return {
        str(name): Samples.from_data(data, f"'{name}'") for name, data in torch_task.data.items()
    }


def _read_partitions(torch_task: TorchTask, path: Path) -> dict[str, Samples]:
    """Read `path` as one partition or, if it is a directory, as one partition per entry."""
    if not path.is_dir():
        return {path.stem: _read_samples(torch_task, path)}
    entries = sorted(
        entry for entry in path.iterdir() if not entry.name.startswith(IGNORED_NAME_PREFIXES)
    )
    if not entries:
        raise BadInput(f"{path} is empty")
    stems = {entry.stem for entry in entries}
    return {
        e.stem if len(stems) == len(entries) else e.name: _read_samples(torch_task, e)
        for e in entries
    }


def _read_samples(torch_task: TorchTask, path: Path) -> Samples:
    if torch_task.read is None:
        raise BadInput(f"the task has no `read` function, so it cannot take {path}")
    if not path.exists():
        raise BadInput(f"{path} does not exist")
    with wrap_user_errors(f"cannot read {path}"):
        return Samples.from_data(torch_task.read(path), str(path))


def _partition_randomly(samples: Samples, settings: Settings, source: str) -> dict[str, Samples]:
    peer_count = settings.peers or DEFAULT_PEER_COUNT
    if len(samples) < peer_count:
        raise BadInput(
            f"{source} holds {len(samples)} training samples, too few for {peer_count} peers"
        )
    index_groups = np.array_split(
        np.random.default_rng(settings.seed).permutation(len(samples)), peer_count
    )
    digits = len(str(peer_count))
    return {
        f"peer_{n:0{digits}}": samples[np.sort(indices)]
        for n, indices in enumerate(index_groups, 1)
    }
