"""A small icing model, trained once per process, and a turbine that it has never seen."""

from functools import cache

import numpy as np
import polars as pl

from bladenet.data.records import UNLABELLED
from bladenet.data.simulator import simulate_farm
from bladenet.models.loading import load_task
from bladenet.models.sensor.metrics import calculate_binary_metrics
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings
from bladenet.storage.model_directory import write_model
from tests.support.sensors import finish_task, run_federated_averaging

(UNSEEN_TURBINE,) = (
    simulated_record.copy_with_name("stranger")
    for simulated_record in simulate_farm(1, 40, seed=11)
)


@cache
def train_model():
    settings = Settings(peers=3, simulated_days=90, steps=25, batch_size=32, precision="float32")
    task = load_task(settings)
    weights = Tensors(run_federated_averaging(task, 4, range(3)))
    return weights, finish_task(task, weights).card


def write_trained_model(directory):
    directory.mkdir(exist_ok=True)
    write_model(directory / "model", *train_model())
    return directory


def write_signals(path, *records):
    """Write `records` to `path`, without labels and without channels that are all NaN."""

    def to_table(record):
        time = pl.Series(1000 * record.seconds).cast(pl.Int64).cast(pl.Datetime("ms", "UTC"))
        channels = dict(zip(record.channels, record.values.T, strict=True))
        known = {name: column for name, column in channels.items() if not np.isnan(column).all()}
        return pl.DataFrame({"time": time, "turbine": record.name, **known})

    whole = pl.concat(map(to_table, records), how="diagonal")
    whole.write_csv(path) if path.suffix == ".csv" else whole.write_parquet(path)
    return path


def calculate_mcc(flags, labels):
    known = labels != UNLABELLED
    return calculate_binary_metrics(np.float32(flags)[known], labels[known], 0.5)["mcc"]
