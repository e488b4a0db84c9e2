"""Federated learning with no server: peers vote on updates, propose blocks and get paid."""

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bladenet.alarms.detector import Detector
    from bladenet.api.auditing import audit_folder as audit_folder
    from bladenet.api.running import Summary as Summary
    from bladenet.api.running import run as run
    from bladenet.api.weights import load_weights as load_weights
    from bladenet.errors import BadInput as BadInput
    from bladenet.errors import BladenetError as BladenetError
    from bladenet.experiments.attacks.base import Attack as Attack
    from bladenet.experiments.attacks.base import Poisoning as Poisoning
    from bladenet.models.custom.torch_task import TorchTask as TorchTask
    from bladenet.models.task import Lesson as Lesson
    from bladenet.models.task import Outcome as Outcome
    from bladenet.models.task import Participant as Participant
    from bladenet.models.task import Task as Task
    from bladenet.runner.observer import Observer as Observer

# Each is imported at its first use, since some take seconds.
_EXPORT_MODULES = {
    "run": "api.running",
    "audit_folder": "api.auditing",
    "load_weights": "api.weights",
    "Summary": "api.running",
    "Observer": "runner.observer",
    "TorchTask": "models.custom.torch_task",
    **dict.fromkeys(("Task", "Participant", "Lesson", "Outcome"), "models.task"),
    **dict.fromkeys(("Attack", "Poisoning"), "experiments.attacks.base"),
    **dict.fromkeys(("BladenetError", "BadInput"), "errors"),
}


def load(path: str | PathLike[str]) -> Detector:
    """Load the sensor model of the run, node or model directory at `path`.

    For example: `load(path).predict("T07.csv").events`.
    """
    from bladenet.alarms.detector import Detector  # Imports torch, which takes seconds.

    return Detector.load(path)


if not TYPE_CHECKING:  # With `__getattr__`, a type checker would accept any name.
    __all__ = ["load", *_EXPORT_MODULES]

    def __getattr__(name: str) -> object:
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module 'bladenet' has no attribute '{name}'")
        return getattr(import_module(f"bladenet.{_EXPORT_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
