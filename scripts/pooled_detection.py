"""Compares a `detect` run with one owner who holds all of its training images.

That owner takes as many steps as all the run's workers together, in one training call.
"""

import argparse
import dataclasses
import json
from itertools import chain
from pathlib import Path

from bladenet.data.images.dataset import load_partitioned_images
from bladenet.models.detection.task import DetectionTask
from bladenet.models.task import Lesson, create_serial_mapper
from bladenet.storage.files import read_json
from bladenet.storage.run_directory import RunDirectory

# One long training call needs a lower rate than many short, averaged ones. On validation data,
# this and 0.001 did equally well.
LEARNING_RATE = 0.002


def main() -> None:
    """Train on the pooled images, and print its test metrics beside those of the run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--learning-rate", type=float, default=LEARNING_RATE)
    arguments = parser.parse_args()
    run_directory = RunDirectory(arguments.run)
    summary, settings = read_json(run_directory.summary), run_directory.read_settings()
    dataset = load_partitioned_images(settings)
    pooled = dataclasses.replace(dataset, names=["all"], training=[[*chain(*dataset.training)]])
    settings = settings.model_copy(update={"learning_rate": arguments.learning_rate})
    task = DetectionTask(settings, pooled)
    config = Lesson(settings.seed, progress=0, effort=summary["updates"]["honest"])
    weights = task.train(0, task.initial_weights(settings.seed), config)
    outcome = task.finish(weights, create_serial_mapper(task))
    print(json.dumps({"federated": summary["test"], "pooled": outcome.test}, indent=2))


if __name__ == "__main__":
    main()
