"""Finds out whether a run's final model is non-finite, or no better than guessing."""

import math
from statistics import fmean
from typing import Literal, TypedDict

import numpy as np

from bladenet.models.skill import Skill
from bladenet.models.task import Outcome, Task, TaskMapper
from bladenet.primitives.tensors import Tensors

MAX_SCORED_PEERS = 16  # Bounds the cost in a large federation.
MIN_LOSS_REDUCTION = 0.02  # Relative to the initial model's loss.
UNTRAINED = (
    "no update entered the model, so it is untrained; "
    "try more 'steps', another 'learning_rate' or a lower 'proving_gain'"
)


class ModelProblem(TypedDict):
    """Why a final model is unusable: the `kind` of problem, and a `message` with the evidence."""

    kind: Literal["non_finite", "chance_level"]
    message: str


def diagnose_model(
    task: Task, initial: Tensors, final: Tensors, outcome: Outcome, run_all: TaskMapper
) -> ModelProblem | None:
    """Return the problem of the `final` model of `task`, whose test result is `outcome`, if any.

    Where `outcome` has no score with a known chance level, the peers' loss is compared with that
    of the `initial` model.
    """
    if final.digest == initial.digest:
        return {"kind": "chance_level", "message": UNTRAINED}
    if name := _find_non_finite_tensor(initial, final):
        return _report_non_finite(f"its tensor '{name}' holds NaN or infinity")
    losses = _score_losses(task, final, run_all)
    if names := [name for name, loss in losses.items() if not math.isfinite(loss)]:
        return _report_non_finite(f"its loss is NaN or infinite on the data of {names[0]}")
    if skill := outcome.skill or _read_skill(outcome):
        evidence = f"its test {skill.name} is {skill.value:.3f}, where guessing scores 0"
        return _report_chance_level(evidence) if skill.is_chance_level else None
    before, after = fmean(_score_losses(task, initial, run_all).values()), fmean(losses.values())
    if after > before - MIN_LOSS_REDUCTION * abs(before):
        return _report_chance_level(f"the peers' mean loss went from {before:.3g} to {after:.3g}")
    return None


def _find_non_finite_tensor(initial: Tensors, final: Tensors) -> str | None:
    """Values that were already infinite in `initial`, as in an attention mask, do not count."""
    for name, values in final.items():
        if not (np.isfinite(values) | ~np.isfinite(initial[name])).all():
            return name
    return None


def _score_losses(task: Task, model: Tensors, run_all: TaskMapper) -> dict[str, float]:
    indices = [index for index, peer in enumerate(task.participants) if peer.samples]
    indices = indices[:: math.ceil(len(indices) / MAX_SCORED_PEERS)]
    scores = run_all("score", [(index, model) for index in indices])
    return {
        task.participants[index].name: loss
        for index, (_, loss, _) in zip(indices, scores, strict=True)
    }


def _read_skill(outcome: Outcome) -> Skill | None:
    """Return the skill from a metric in `outcome.test` whose chance level is 0 by definition."""
    if (mcc := outcome.test.get("mcc")) is not None:
        return Skill("MCC", mcc, int(outcome.test.get("rows") or 0))
    for key, name in (("map50", "mAP@0.5"), ("r2", "R²")):
        if (value := outcome.test.get(key)) is not None:
            return Skill(name, value)
    return None


def _report_non_finite(evidence: str) -> ModelProblem:
    advice = "try a lower 'learning_rate', or the default defence"
    return {"kind": "non_finite", "message": f"the final model is not finite: {evidence}; {advice}"}


def _report_chance_level(evidence: str) -> ModelProblem:
    message = f"the final model is at or near chance level: {evidence}"
    return {"kind": "chance_level", "message": message}
