from concurrent.futures import Future
from dataclasses import replace

import pytest

from bladenet.execution.jobs import run_job
from bladenet.execution.pool import BatchingPool
from bladenet.experiments.attacks.base import TaskWrapper
from bladenet.primitives.tensors import Tensors
from bladenet.roles.effects import EvaluateModel, TrainModel
from tests.support.toy import ToyTask


class BatchedToyTask(ToyTask):
    def train_batched(self, requests):
        return [self.train(*request) for request in requests]


def record_submissions(task, requests, cores=2):
    """Run `requests`, check each result, and return the peers of each submission."""
    sent = []

    def submit_inline(work, batch, *arguments):
        sent.append([entry if isinstance(entry, int) else entry[0] for entry in batch])
        future = Future()
        future.set_result(work(task, batch, *arguments))
        return future

    pool = BatchingPool(task, submit_inline, cores)
    started = [pool.start_job(*request) for request in requests]
    results = [pending.result() for pending in reversed(started)][::-1]
    assert results == [run_job(task, *request) for request in requests]
    return sent


def make_training_jobs(task):
    model = Tensors(task.initial_weights(0))
    return [
        (peer, TrainModel(model, peer, 0, 1, 1, 1000)) for peer in range(len(task.participants))
    ]


def test_identical_jobs_of_many_peers_share_one_submission():
    task = ToyTask([30] * 45)
    jobs = [EvaluateModel(Tensors(task.initial_weights(seed))) for seed in (0, 1)]
    sent = record_submissions(task, [(peer, jobs[peer // 7 % 2]) for peer in range(14)])
    assert sent == [[0, 1, 2], [3, 4, 5], [6], [7, 8, 9], [10, 11, 12], [13]]


@pytest.mark.parametrize(
    ("peers", "cores", "sizes"),
    [(5, 2, [2, 3]), (50, 2, [5] * 10), (11, 2, [2, 3, 3, 3]), (3, 8, [1] * 3), (5, 1, [5])],
)
def test_training_jobs_are_split_into_even_batches_per_core(peers, cores, sizes):
    task = BatchedToyTask([30] * peers)
    assert [
        len(group) for group in record_submissions(task, make_training_jobs(task), cores)
    ] == sizes


def test_training_batches_group_peers_by_class_count():
    task = BatchedToyTask([30] * 4)
    task.participants[1::2] = [
        replace(participant, classes=1) for participant in task.participants[1::2]
    ]
    assert record_submissions(task, make_training_jobs(task)) == [[1, 3], [0, 2]]


def test_wrapped_task_is_not_trained_in_batches():
    task = TaskWrapper(BatchedToyTask([30] * 3))
    assert record_submissions(task, make_training_jobs(task), cores=1) == [[0], [1], [2]]
