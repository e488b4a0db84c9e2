"""FedAvg on Flower's simulation engine, doing the work of `bladenet run`. scripts/bench runs it.

It reads the data and tests the model with bladenet's own code, draws as many workers a round, and
evaluates nothing in between.
"""

import argparse
import json
import os
import pickle
import tempfile
import time
from pathlib import Path
from typing import Any, cast

import client
import plain
from flwr.app import Array, ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from bladenet.consensus.membership import RoleCounts
from bladenet.models.loading import load_task
from bladenet.models.sensor.local_training import STATISTICS_FREEZE_PROGRESS
from bladenet.models.sensor.task import SensorTask
from bladenet.models.task import Lesson, create_serial_mapper
from bladenet.settings import Settings, parse_settings

OBJECT_STORE_BYTES = 100 * 2**20  # Near Ray's minimum; its default is far larger.


def _build_config(
    settings: Settings, task: SensorTask, our_step: bool, directory: Path
) -> ConfigRecord:
    if our_step:
        (directory / "task").write_bytes(pickle.dumps(task))
    else:
        for peer, windows in enumerate(task.dataset.training):
            (directory / str(peer)).write_bytes(pickle.dumps(vars(windows)))
    progress = [round_index / settings.rounds for round_index in range(settings.rounds)]
    return ConfigRecord(
        settings.model_dump(include={"steps", "batch_size", "window", "seed"})
        | {
            "directory": str(directory),
            "our_step": our_step,
            "rates": [
                settings.learning_rate * Lesson(0, fraction).rate_share for fraction in progress
            ],
            "learns_statistics": [fraction < STATISTICS_FREEZE_PROGRESS for fraction in progress],
        }
    )


def _run_federation(settings: Settings, task: SensorTask, config: ConfigRecord) -> dict[str, Any]:
    peers, app, result, round_end_times = len(task.participants), ServerApp(), {}, []

    def run_server(grid: Grid, _: Context) -> None:
        workers = RoleCounts.from_peer_count(peers).workers
        strategy = FedAvg(workers / peers, 0.0, workers, min_available_nodes=peers)
        initial = plain.transpose_kernels(task.initial_weights(settings.seed))
        final = strategy.start(
            grid,
            ArrayRecord({name: Array(array) for name, array in initial.items()}),
            settings.rounds,
            train_config=config,
            evaluate_fn=lambda *_: round_end_times.append(time.perf_counter()),
        )
        result.update(
            plain.transpose_kernels({name: array.numpy() for name, array in final.arrays.items()})
        )

    app.main()(run_server)
    cores = len(os.sched_getaffinity(0))
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"num_cpus": cores, "object_store_memory": OBJECT_STORE_BYTES},
    }
    run_simulation(app, client.app, peers, backend_config=backend)
    outcome = task.finish(result, create_serial_mapper(task))
    seconds_per_round = (round_end_times[-1] - round_end_times[1]) / (settings.rounds - 1)
    return {"test": outcome.test, "seconds_per_round": seconds_per_round}


def main() -> None:
    """Run the simulation, and write the test metrics and round time to the summary file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("summary", type=Path)
    parser.add_argument("--our-step", action="store_true")
    options = parser.parse_args()
    settings = parse_settings(options.settings)
    task = cast(SensorTask, load_task(settings))
    with tempfile.TemporaryDirectory() as directory:
        config = _build_config(settings, task, options.our_step, Path(directory))
        options.summary.write_text(json.dumps(_run_federation(settings, task, config)))


if __name__ == "__main__":
    main()
