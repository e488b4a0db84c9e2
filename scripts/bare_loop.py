"""Federated averaging in two processes and nothing else: the baseline for `bladenet run`.

It has bladenet's own model, data, training step and final test, and as many workers per round.
It has no votes, signatures, ledger or chain.
"""

import argparse
import json
import multiprocessing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bladenet.consensus.membership import RoleCounts
from bladenet.models.loading import load_task
from bladenet.models.task import Lesson, Task
from bladenet.settings import Settings

task: Task


def call_task_method(method: str, arguments: tuple[Any, ...]) -> Any:
    """Call `method` of the task that this process inherited, with `arguments`."""
    return getattr(task, method)(*arguments)


def main() -> None:
    """Train by federated averaging, and write the test metrics to the summary file."""
    global task
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("summary", type=Path)
    options = parser.parse_args()
    settings = Settings(**options.settings)
    task = load_task(settings)
    samples = np.array([participant.samples for participant in task.participants])
    rng = np.random.default_rng(settings.seed)
    with multiprocessing.get_context("fork").Pool(2) as pool:

        def map_method(method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
            return pool.starmap(
                call_task_method,
                [(method, call_arguments) for call_arguments in arguments],
                chunksize=1,
            )

        model = task.initial_weights(settings.seed)
        for round_index in range(settings.rounds):
            workers = rng.permutation(len(samples))[
                : RoleCounts.from_peer_count(len(samples)).workers
            ]
            configs = (
                Lesson(int(rng.integers(2**63)), round_index / settings.rounds) for _ in workers
            )
            requests = [(worker, model, next(configs)) for worker in workers]
            halves = [(requests[: len(requests) // 2],), (requests[len(requests) // 2 :],)]
            trained = [weights for half in map_method("train_batched", halves) for weights in half]
            model = {
                name: np.average(
                    [weights[name] for weights in trained], 0, samples[workers]
                ).astype(old.dtype)
                for name, old in model.items()
            }
        options.summary.write_text(json.dumps({"test": task.finish(model, map_method).test}))


if __name__ == "__main__":
    main()
