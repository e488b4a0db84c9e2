"""Runs a custom task through each step of a run, so that errors surface before funds move."""

import json
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from bladenet.consensus.aggregation import calculate_update
from bladenet.errors import BadInput
from bladenet.models.custom.calibration import validate_update
from bladenet.models.task import Lesson, Outcome, Participant, Task, create_serial_mapper
from bladenet.plugins import wrap_user_errors
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings

TRIAL_EFFORT = 0.1
TASK_MEMBERS = tuple(name for name in vars(Task) if not name.startswith("_"))


def find_missing_members(candidate: object) -> list[str]:
    """Return the `Task` members that `candidate` lacks, without evaluating slow properties."""
    return [n for n in TASK_MEMBERS if not (hasattr(type(candidate), n) or hasattr(candidate, n))]


def validate_task_attributes(task: Task) -> None:
    """Raise `BadInput` if an attribute of `task` has the wrong type or range."""
    with wrap_user_errors("the task cannot describe itself"):
        participants, hashes = task.participants, task.data_hashes
        _require_condition(
            isinstance(participants, Sequence) and all(map(_is_participant, participants)),
            "`participants` must be a list of Participant(name, samples, classes)",
        )
        _require_condition(isinstance(task.source, str), "`source` must be a string")
        _require_condition(
            isinstance(hashes, Mapping)
            and all(type(x) is str for x in (*hashes, *hashes.values())),
            "`data_hashes` must map strings to strings",
        )
        for name in ("max_update_length", "max_cosine"):
            limit = getattr(task, name)
            _require_condition(
                type(limit) in (int, float) and 0 < limit < math.inf,
                f"`{name}` must be a float above 0",
            )


def validate_task(task: Task, settings: Settings) -> None:
    """Call each method of `task` briefly, and raise `BadInput` on a failure or invalid result."""
    with wrap_user_errors("the task's initial_weights failed"):
        model = _validate_weights(task.initial_weights(settings.seed), "initial_weights")
    data_owners = [
        peer for peer, participant in enumerate(task.participants) if participant.samples
    ]
    for peer in data_owners:
        with wrap_user_errors(
            f"the task failed to score on the data of {task.participants[peer].name}"
        ):
            _check_score(task.score(peer, model), task.participants[peer].name)
    for peer in data_owners[:1]:
        with wrap_user_errors("the task failed to train"):
            trained = _validate_weights(
                task.train(peer, model, Lesson(0, 0.0, TRIAL_EFFORT)), "train"
            )
            digest = task.data_digest(peer, 1.0)
        _require_condition(
            type(digest) is bytes and len(digest) == 32, "`data_digest` must return 32 bytes"
        )
        for name in sorted({*model, *trained}):
            has_same_shape = (
                name in model and name in trained and model[name].shape == trained[name].shape
            )
            _require_condition(
                has_same_shape,
                f"`train` must return the weights that it gets, but '{name}' differs",
            )
        validate_update(calculate_update(trained, model))
    with wrap_user_errors("the task failed on the test data"):
        outcome = task.finish(model, create_serial_mapper(task))
    _require_condition(isinstance(outcome, Outcome), "`finish` must return an Outcome")
    with wrap_user_errors("the task's Outcome cannot be stored as JSON"):
        json.dumps([dict(outcome.test), dict(outcome.card)], allow_nan=False)


def _validate_weights(weights: Any, method: str) -> Tensors:
    _require_condition(
        isinstance(weights, Mapping)
        and bool(weights)
        and all(type(name) is str and _is_array(array) for name, array in weights.items()),
        f"`{method}` must return numpy arrays of real numbers, by name",
    )
    return Tensors(weights)


def _check_score(score: Any, owner: str) -> None:
    _require_condition(
        isinstance(score, tuple) and len(score) == 3 and all(isinstance(x, Real) for x in score),
        "`score` must return three floats: quality, loss and accuracy",
    )
    quality, loss, _ = score
    if not math.isfinite(loss):
        raise BadInput(
            f"the untrained model has a loss of {loss} on the data of {owner}; "
            "look for NaN or infinity in them"
        )
    _require_condition(0 <= quality <= 1, f"`score` must give a quality from 0 to 1, not {quality}")


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _is_participant(value: object) -> bool:
    if not isinstance(value, Participant) or not isinstance(value.name, str):
        return False
    return all(type(count) is int and count >= 0 for count in (value.samples, value.classes))


def _require_condition(condition: bool, rule: str) -> None:
    if not condition:
        raise BadInput(f"the task's {rule}")
