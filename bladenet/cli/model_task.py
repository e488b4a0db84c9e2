"""Reads the task of a stored model, since most commands support only some tasks."""

from pathlib import Path

from bladenet.errors import BadInput
from bladenet.storage.model_directory import WEIGHTS_FILE, find_model_directory, read_card
from bladenet.tasks import DEFAULT_TASK, get_task_spec


def read_model_task(path: Path) -> str:
    """Return the task in the card of the model at `path`.

    A card without one counts as a sensor model's, so that the sensor loader reports the error.
    """
    return str(read_card(find_model_directory(path)).get("task", DEFAULT_TASK))


def require_sensor_model(path: Path, error_message: str) -> None:
    """Raise `BadInput`, starting with `error_message`, unless `path` holds a sensor model."""
    if (spec := get_task_spec(task := read_model_task(path))).has_sensor_data:
        return
    hint = f"load {find_model_directory(path) / WEIGHTS_FILE} in your own code"
    if spec.predictor:
        hint = "`bladenet predict` applies it, and `bladenet report` shows its scores"
    raise BadInput(f"{error_message}, and this model is for '{task[:80]}'; {hint}")
