"""Loads a node's task, and detects changes to its data files.

It runs only code that the node's owner has named, whatever the federation's settings say.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from bladenet.errors import BadInput
from bladenet.models.loading import get_task_loader, load_local_task
from bladenet.models.task import Task
from bladenet.node.config import NodeConfig
from bladenet.node.node_directory import NodeDirectory
from bladenet.plugins import InlinePlugin, import_plugin
from bladenet.primitives.tensors import Tensors
from bladenet.settings import PATH_KEYS, Settings
from bladenet.tasks import TASKS

FileFingerprint = list[tuple[Path, int, int]]


class ManagedNodeDirectory(NodeDirectory):
    """The directory of a daemon of `bladenet run`.

    The launcher passes `url` and `allowed_plugins`, which must not come from the disk.
    """

    def __init__(self, path: Path, url: str, allowed_plugins: Collection[object]) -> None:
        super().__init__(path)
        self._url, self.allowed_plugins = url, allowed_plugins

    def get_rpc_url(self) -> str:
        """Return the URL that the launcher passed."""
        return self._url


def load_node_task(directory: NodeDirectory, settings: Settings) -> Task:
    """Load the task of the node in `directory`: its owner's, or the run's under `bladenet run`."""
    if (config := directory.read_config()).participant is None:
        if settings.task_spec.has_sensor_data and config.task is None:
            from bladenet.models.sensor.loading import load_node_task  # It imports torch.

            return load_node_task(settings, config.name)
        return load_owner_task(config, settings)
    allowed_plugins = (
        directory.allowed_plugins if isinstance(directory, ManagedNodeDirectory) else ()
    )
    return get_task_loader(settings.task, allowed_plugins, is_validated=True).load_task(settings)


def load_owner_task(config: NodeConfig, settings: Settings) -> Task:
    """Load the task in `settings` with the owner in `config` as its only participant."""
    if config.task != (None if settings.task in TASKS else settings.task):
        raise BadInput(
            f"the federation's task is {settings.task!r}, which is not this node's. "
            "A node runs only the code that its owner has named with `bladenet node init --task`"
        )
    allowed_plugins = []
    if config.task:
        allowed_plugins.append(
            InlinePlugin(config.task, import_plugin("task", config.task, config.task_folder))
        )
    return load_local_task(settings, config.name, allowed_plugins)


def require_same_model(task: Task, seed: int, model: Tensors) -> None:
    """Raise `BadInput` unless the federation's `model` has the layout of the model of `task`."""
    local_model = Tensors(task.initial_weights(seed))
    federation_slots, local_slots = (
        {(n, slot.label) for n, slot in x.layout.slots.items()} for x in (model, local_model)
    )
    if mismatched := federation_slots ^ local_slots:
        raise BadInput(
            "the federation's model does not fit this node's network and data: "
            f"they differ in {min(mismatched)[0][:80]!r}"
        )


def fingerprint_files(settings: Settings) -> FileFingerprint:
    """Return the path, size and modification time of every data file that `settings` name."""
    data_paths = filter(None, (getattr(settings, key) for key in PATH_KEYS))
    fingerprint = []
    for file in (file for path in data_paths for file in (path, *sorted(path.rglob("*")))):
        with suppress(OSError):  # An export that is being moved into place.
            status = file.stat()
            fingerprint.append((file, status.st_size, status.st_mtime_ns))
    return fingerprint
