"""Builds a task from a user's object."""

import inspect
from functools import partial
from types import FunctionType, MethodType
from typing import cast

from bladenet.errors import BadInput
from bladenet.models.custom.torch_task import TorchTask
from bladenet.models.custom.validation import (
    find_missing_members,
    validate_task,
    validate_task_attributes,
)
from bladenet.models.task import Task
from bladenet.plugins import wrap_user_errors
from bladenet.settings import MAX_PEERS, MIN_PEERS, Settings
from bladenet.settings.parsing import reject_sensor_settings


class CustomTaskLoader:
    """Loads `plugin`: a `TorchTask`, a `Task`, or a class or function that makes either."""

    def __init__(self, plugin: object, is_validated: bool = False) -> None:
        self._plugin, self._is_validated = plugin, is_validated

    def load_task(self, settings: Settings) -> Task:
        """Build and validate the task with every peer's data."""
        task = self._build_task(settings, None)
        if not MIN_PEERS <= (peer_count := len(task.participants)) <= MAX_PEERS:
            raise BadInput(
                f"the task has data for {peer_count} peer(s); "
                f"a run needs {MIN_PEERS} to {MAX_PEERS}"
            )
        if settings.peers not in (None, peer_count):
            raise BadInput(f"the task has data for {peer_count} peers, not {settings.peers}")
        return self._validate_if_needed(task, settings)

    def load_local_task(self, settings: Settings, name: str) -> Task:
        """Build and validate the task with the one participant `name`."""
        task = self._build_task(settings, name)
        if (peer_count := len(task.participants)) != 1:
            raise BadInput(f"on a node the task must have data for one peer, not for {peer_count}")
        return self._validate_if_needed(task, settings)

    def _validate_if_needed(self, task: Task, settings: Settings) -> Task:
        if not self._is_validated:
            validate_task(task, settings)
        return task

    def _build_task(self, settings: Settings, owner: str | None) -> Task:
        candidate = self._plugin
        if isinstance(candidate, type | FunctionType | MethodType | partial):
            with wrap_user_errors(f"cannot make the task {settings.task}"):
                accepts_settings = "settings" in inspect.signature(candidate).parameters
                candidate = candidate(settings=settings) if accepts_settings else candidate()
        if isinstance(candidate, TorchTask):
            return _build_from_torch_task(candidate, settings, owner)
        if missing := find_missing_members(candidate):
            raise BadInput(
                f"the task {settings.task} is a {type(candidate).__name__}, which is neither a "
                f"bladenet.TorchTask nor a Task: it lacks {', '.join(missing)}"
            )
        validate_task_attributes(task := cast(Task, candidate))
        return task


def _build_from_torch_task(torch_task: TorchTask, settings: Settings, owner: str | None) -> Task:
    from bladenet.models.custom.partitions import load_local_partition, load_partitions
    from bladenet.models.custom.task import CustomTask

    reject_sensor_settings(settings)
    for field in ("model", "read", "loss", "metric", "optimiser"):
        if not callable(value := getattr(torch_task, field)) and (value or field == "model"):
            raise BadInput(f"the task's `{field}` must be a function, not a {type(value).__name__}")
    with wrap_user_errors("cannot use the task's data"):
        partitions = (
            load_partitions(torch_task, settings)
            if owner is None
            else load_local_partition(torch_task, settings, owner)
        )
    return CustomTask(torch_task, partitions, settings)
