"""Batches the peers' jobs into few submissions to an engine."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

from bladenet.execution.futures import wait_for_result
from bladenet.execution.jobs import PendingJob, can_train_batched, run_job, run_training_batch
from bladenet.models.task import Task
from bladenet.roles.effects import Job, TrainModel

MAX_TRAINING_BATCH = 5
MAX_PEERS_PER_JOB = 10

# An engine's `submit(function, *arguments)` schedules `function(task, *arguments)`.
SubmitFunction = Callable[..., Future[Any]]


class JobPool(Protocol):
    """Runs peers' jobs and task methods."""

    def start_job(self, peer: int, job: Job) -> PendingJob:
        """Start `job` for the participant at index `peer`."""

    def map_method(self, method: str, arguments: Sequence[tuple[Any, ...]], /) -> list[Any]:
        """Call the task's `method` once per tuple in `arguments`; return the results in order."""


class BatchingPool:
    """A `JobPool` that delays jobs to batch them, but only until any result is awaited."""

    def __init__(self, task: Task, submit: SubmitFunction, core_count: int) -> None:
        self._task, self._submit, self._core_count = task, submit, core_count
        # With few peers, a shared submission would leave cores idle.
        self._max_peers_per_job = min(1 + len(task.participants) // 20, MAX_PEERS_PER_JOB)
        self._queued_identical: list[_QueuedJob] = []  # Consecutive requests for one job.
        self._queued_training: list[_QueuedJob] = []

    def start_job(self, peer: int, job: Job) -> PendingJob:
        """Queue `job` for `peer`, and submit its batch if that is full."""
        queued_job = _QueuedJob(peer, job, self._flush_all)
        if isinstance(job, TrainModel) and can_train_batched(self._task):
            self._queued_training.append(queued_job)
            return queued_job
        if self._queued_identical and self._queued_identical[0].job != job:
            self._flush_identical_jobs()
        self._queued_identical.append(queued_job)
        if len(self._queued_identical) == self._max_peers_per_job:
            self._flush_identical_jobs()
        return queued_job

    def map_method(self, method: str, arguments: Sequence[tuple[Any, ...]], /) -> list[Any]:
        """Call the task's `method` once per tuple in `arguments`, in parallel."""
        futures = [
            self._submit(_call_task_method, method, call_arguments) for call_arguments in arguments
        ]
        return [wait_for_result(future) for future in futures]

    def _flush_all(self) -> None:
        self._flush_training_jobs()
        self._flush_identical_jobs()

    def _flush_identical_jobs(self) -> None:
        queued_jobs, self._queued_identical = self._queued_identical, []
        if queued_jobs:
            self._submit_batch(
                queued_jobs,
                _run_job_for_peers,
                [queued_job.peer for queued_job in queued_jobs],
                queued_jobs[0].job,
            )

    def _flush_training_jobs(self) -> None:
        """Submit the training jobs, grouped by class count: only similar peers can share a pass."""
        queued_jobs, self._queued_training = self._queued_training, []
        queued_jobs.sort(key=lambda queued_job: self._task.participants[queued_job.peer].classes)
        for group in _split_into_batches(queued_jobs, self._core_count):
            self._submit_batch(
                group,
                run_training_batch,
                [(queued_job.peer, queued_job.job) for queued_job in group],
            )

    def _submit_batch(self, queued_jobs: Sequence[_QueuedJob], *call: object) -> None:
        results = self._submit(*call)
        for result_index, queued_job in enumerate(queued_jobs):
            queued_job.results, queued_job.result_index = results, result_index


@dataclass
class _QueuedJob:
    peer: int
    job: Job
    flush_pool: Callable[[], None]
    results: Future[list[Any]] = field(init=False)
    result_index: int = field(init=False)

    def result(self) -> Any:
        self.flush_pool()
        return wait_for_result(self.results)[self.result_index]


def _split_into_batches(queued_jobs: list[_QueuedJob], core_count: int) -> list[list[_QueuedJob]]:
    """Return equally many batches per core. A small one is first, to free a core for scoring."""
    total = len(queued_jobs)
    count = min(core_count * math.ceil(total / (core_count * MAX_TRAINING_BATCH)), total)
    starts = [group * total // count for group in range(count)]
    return [queued_jobs[start:stop] for start, stop in pairwise([*starts, total])]


def _run_job_for_peers(task: Task, peers: Sequence[int], job: Job) -> list[Any]:
    return [run_job(task, peer, job) for peer in peers]


def _call_task_method(task: Task, method: str, arguments: tuple[Any, ...]) -> object:
    return getattr(task, method)(*arguments)
