"""Builds the `icing` and `series` tasks."""

from dataclasses import replace
from pathlib import Path

from bladenet.data.conforming import conform_record, select_channels
from bladenet.data.dataset import SENSOR_TASK_CONFIGS, PartitionedDataset, build_dataset
from bladenet.data.exports.overlap import require_no_overlap
from bladenet.data.exports.reading import read_records, require_ignored_columns
from bladenet.data.images.recognition import is_image_dataset
from bladenet.data.local import load_local_dataset
from bladenet.data.records import SensorRecord, collect_notices, require_same_channels
from bladenet.data.scarcity import subsample_icing
from bladenet.data.simulator import simulate_farm
from bladenet.data.task19 import WEAK_LABELS_DESCRIPTION
from bladenet.errors import BadInput
from bladenet.models.sensor.task import SensorTask
from bladenet.models.task import Task
from bladenet.settings import (
    MAX_PEERS,
    MIN_PEERS,
    READER_KEYS,
    SIMULATED_PEER_COUNT,
    Settings,
    apply_mapping_file,
)


def load_task(settings: Settings) -> Task:
    """Load or simulate the sensor records, and partition them among the peers."""
    if settings.data is None:
        records, test = _simulate_records(settings), list[SensorRecord]()
        source = "simulated turbines with simulated icing"
    else:
        records, source = _read_records(settings.data, settings), _describe_source(settings)
        test = read_records(settings.test, settings) if settings.test else []
        require_ignored_columns(settings, [*records, *test])
        if settings.task_spec.has_turbine_data:
            test = [select_channels(record, records[0].channels) for record in test]
        require_same_channels([records[0].copy_with_name(source), *test])
    # Fewer than `MIN_PEERS` records are split by time.
    peer_count, row_count = settings.peers or max(len(records), MIN_PEERS), sum(map(len, records))
    if peer_count > MAX_PEERS:
        raise BadInput(
            f"{source} holds {peer_count} records, and a run has at most {MAX_PEERS} peers; "
            "partition the records among fewer with --peers"
        )
    if row_count < peer_count:
        raise BadInput(f"{source} holds {row_count} row(s), too few for {peer_count} peers")
    hashes = {f"data/{record.name}": record.hash_content() for record in records}
    hashes |= {f"test/{record.name}": record.hash_content() for record in filter(len, test)}
    require_no_overlap(test, records)
    dataset = build_dataset(
        records, test, peer_count, SENSOR_TASK_CONFIGS[settings.task_spec.data_kind]
    )
    dataset = subsample_icing(dataset, settings.imbalance, settings.ice_free, settings.seed)
    notices = collect_notices([*records, *test])
    if not all(
        any(label in partition.labels for partition in dataset.training) for label in (0, 1)
    ):
        message = f"the labels of the training rows of {source} need both 0 and 1"
        raise BadInput("; ".join([message, *notices]))
    return SensorTask(settings, dataset, source, hashes, notices)


def load_local_task(settings: Settings, name: str) -> Task:
    """Load all of `settings.data` as the training data of the one participant `name`."""
    return _create_owner_task(settings, name, *load_local_dataset(settings), [])


def load_node_task(settings: Settings, name: str) -> Task:
    """Return the task of the running node `name`, from whichever of its files can be trained on.

    The task's `notices` name each file that was left out. It has no rows if that is all of them.
    """
    failures: dict[str, str] = {}
    try:
        if settings.data is None:
            raise BadInput("name your files with --data")
        records = read_records(settings.data, settings, failures=failures)
    except BadInput as error:
        failures, settings = {name: str(error)}, settings.model_copy(update={"data": None})
        records = [select_channels(SensorRecord.create_empty(name), settings.channels or ())]
    dataset = build_dataset(
        records, [records[0][:0]], 1, SENSOR_TASK_CONFIGS[settings.task_spec.data_kind]
    )
    errors = [f"not used for training: {message}" for message in failures.values()]
    return _create_owner_task(settings, name, records, dataset, errors)


def _create_owner_task(
    settings: Settings,
    name: str,
    records: list[SensorRecord],
    dataset: PartitionedDataset,
    errors: list[str],
) -> Task:
    hashes = {f"data/{record.name}": record.hash_content() for record in records}
    dataset, notices = replace(dataset, names=[name]), [*errors, *collect_notices(records)]
    return SensorTask(settings, dataset, _describe_source(settings), hashes, notices)


def _read_records(path: Path, settings: Settings) -> list[SensorRecord]:
    try:
        return read_records(path, settings)
    except BadInput as error:
        if is_image_dataset(path):
            raise BadInput(f"{path} holds images; add --task detect or --task classify") from error
        raise


def _describe_source(settings: Settings) -> str:
    return (
        f"{settings.data} with {WEAK_LABELS_DESCRIPTION}"
        if apply_mapping_file(settings).weak_labels
        else str(settings.data)
    )


def _simulate_records(settings: Settings) -> list[SensorRecord]:
    for key in READER_KEYS:
        if getattr(settings, key) != Settings.model_fields[key].default:
            name = f"--{key}" if key in ("test", "label", "ignore") else f"the setting '{key}'"
            raise BadInput(f"{name} is for your own files; name the training files with --data")
    farm = simulate_farm(
        settings.peers or SIMULATED_PEER_COUNT, settings.simulated_days, settings.seed
    )
    return [conform_record(record, settings) for record in farm]
