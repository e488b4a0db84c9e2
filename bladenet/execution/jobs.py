"""Runs the compute jobs that a peer requests, on that peer's data only."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from bladenet.consensus.proof_of_work import find_nonce
from bladenet.consensus.voting import Score
from bladenet.models.task import Lesson, Task, Weights
from bladenet.primitives.tensors import Tensors
from bladenet.roles.effects import EvaluateModel, FindNonce, Job, TrainedModel, TrainModel


class PendingJob(Protocol):
    """A started job."""

    def result(self) -> Any:
        """Block until the job has finished, and return its result."""


JobStarter = Callable[[int, Job], PendingJob]  # Takes the peer's participant index.


def run_job(task: Task, peer: int, job: Job) -> TrainedModel | Score | int:
    """Run a training, evaluation or mining `job` for the participant at index `peer`."""
    match job:
        case TrainModel():
            return _build_training_result(
                task, peer, job, task.train(peer, job.model, _to_training_config(job))
            )
        case EvaluateModel():
            return Score(*task.score(peer, job.model))
        case FindNonce():
            return find_nonce(job.puzzle, job.difficulty)


def can_train_batched(task: Task) -> bool:
    """Return whether `task` can train several peers in one pass, as the sensor task can.

    It inspects the type: an attack's wrapper forwards attributes, yet may override `train`.
    """
    return hasattr(type(task), "train_batched")


def run_training_batch(task: Any, jobs: Sequence[tuple[int, TrainModel]]) -> list[TrainedModel]:
    """Run the training `jobs` in one pass, with results bit-identical to those of `run_job`."""
    models = task.train_batched([(peer, job.model, _to_training_config(job)) for peer, job in jobs])
    return [
        _build_training_result(task, *peer_job, weights)
        for peer_job, weights in zip(jobs, models, strict=True)
    ]


def _to_training_config(job: TrainModel) -> Lesson:
    return Lesson(
        job.seed,
        job.progress,
        job.effort,
        job.available_data_fraction,
        job.batch_transform,
        job.entropy,
    )


def _build_training_result(
    task: Task, peer: int, job: TrainModel, weights: Weights
) -> TrainedModel:
    return TrainedModel(Tensors(weights), task.data_digest(peer, job.available_data_fraction))
