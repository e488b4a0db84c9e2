"""Loads one node's local sensor data as a single partition with no test rows."""

from bladenet.data.dataset import SENSOR_TASK_CONFIGS, PartitionedDataset, build_dataset
from bladenet.data.exports.reading import read_records, require_ignored_columns
from bladenet.data.records import SensorRecord
from bladenet.errors import BadInput
from bladenet.settings import Settings


def load_local_dataset(settings: Settings) -> tuple[list[SensorRecord], PartitionedDataset]:
    """Return the records in `settings.data`, and a one-peer dataset that trains on every row."""
    if settings.data is None:
        raise BadInput("name your files with --data")
    records = read_records(settings.data, settings)
    require_ignored_columns(settings, records)
    no_test_rows = [records[0][:0]]
    return records, build_dataset(
        records, no_test_rows, 1, SENSOR_TASK_CONFIGS[settings.task_spec.data_kind]
    )
