"""Small sensor tasks, and plain averaging on them."""

import numpy as np

from bladenet.models.loading import load_task
from bladenet.models.task import Lesson, create_serial_mapper
from bladenet.settings import Settings
from tests.data.samples import make_series, save_records

PUMPS = [make_series(name, seed=seed) for seed, name in enumerate("abc")]


def make_sensor_task(directory, records=PUMPS, **options):
    quick = {"task": "series", "steps": 4, "batch_size": 16, "precision": "float32"}
    return load_task(Settings(data=save_records(directory, *records), **quick | options))


def finish_task(task, weights):
    return task.finish(weights, create_serial_mapper(task))


def run_federated_averaging(task, rounds, peers):
    weights = task.initial_weights(0)
    for number in range(rounds):
        trained = [task.train(peer, weights, Lesson(number, number / rounds)) for peer in peers]
        weights = {
            name: np.mean([peer_weights[name] for peer_weights in trained], axis=0).astype(
                array.dtype
            )
            for name, array in weights.items()
        }
    return weights
