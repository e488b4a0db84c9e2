"""Builds the task that the settings name, from its entry in `bladenet.tasks.TASKS`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol, cast

from bladenet.models.task import Task, Weights
from bladenet.plugins import find_plugin
from bladenet.settings import Settings
from bladenet.tasks import TASKS

# Takes an image's name and a JPEG of it with its boxes.
DrawingCallback = Callable[[str, bytes], None]
PredictionTable = tuple[Sequence[str], Iterable[Sequence[Any]]]  # The header and the rows.
# Takes a model's weights and card, the input path, and a callback if drawings are requested.
Predictor = Callable[[Weights, Mapping[str, Any], Path, DrawingCallback | None], PredictionTable]


class TaskLoader(Protocol):
    """Builds a task from the settings."""

    def load_task(self, settings: Settings) -> Task:
        """Return the task with every peer's data, for a run on one machine."""

    def load_local_task(self, settings: Settings, name: str) -> Task:
        """Return a node's task: one participant, `name`, with all of `settings.data`."""


def get_task_loader(
    task: str, allowed_plugins: Collection[object] = (), is_validated: bool = False
) -> TaskLoader:
    """Return the loader of `task`. A custom task must be in `allowed_plugins`.

    It is validated first, unless `is_validated` says that another process did so on the same data.
    """
    if task in TASKS:
        return cast(TaskLoader, resolve_name(TASKS[task].loader))
    from bladenet.models.custom.loading import CustomTaskLoader

    return CustomTaskLoader(find_plugin("task", task, allowed_plugins), is_validated)


def load_task(settings: Settings, allowed_plugins: Collection[object] = ()) -> Task:
    """Load `settings.task` with every peer's data."""
    return get_task_loader(settings.task, allowed_plugins).load_task(settings)


def load_local_task(
    settings: Settings, name: str, allowed_plugins: Collection[object] = ()
) -> Task:
    """Load `settings.task` with one participant, `name`, who has all of `settings.data`."""
    return get_task_loader(settings.task, allowed_plugins).load_local_task(settings, name)
