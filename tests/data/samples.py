"""Small records and files for the tests of data and models."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from bladenet.data.records import UNLABELLED, SensorRecord

START = datetime(2024, 1, 13, tzinfo=UTC)


def make_series(name="pump", rows=300, seed=0, start=0):
    """Return a record whose flow drops with label 1, in two periods after the first third."""
    rng = np.random.default_rng(seed)
    position = np.arange(rows) / max(rows, 1)
    labels = (((position > 0.45) & (position < 0.6)) | (position > 0.9)).astype(np.int8)
    values = rng.normal(size=(rows, 2)).astype(np.float32)
    values[:, 0] -= 3 * labels
    return SensorRecord(
        name, ("flow", "heat"), start + np.arange(rows, dtype=float), values, labels
    )


def replace_channel(record, name, column):
    values = record.values.copy()
    values[:, record.channels.index(name)] = column
    return replace(record, values=values)


def clear_channels(record, *names):
    for name in names:
        record = replace_channel(record, name, np.nan)
    return record


def unlabel_positives(record):
    return replace(record, labels=np.where(record.labels == 1, np.int8(UNLABELLED), record.labels))


def save_records(directory, *records):
    directory.mkdir(exist_ok=True)
    for record in records:
        labels = pl.Series(record.labels).replace(UNLABELLED, None)
        channels = dict(zip(record.channels, record.values.T, strict=True))
        table = pl.DataFrame({"time": record.seconds, **channels, "icing": labels})
        table.write_parquet(directory / f"{record.name}.parquet")
    return directory


def make_export(columns, start=START):
    """Return `columns` as a table with a time column at ten-minute steps from `start`."""
    table = pl.DataFrame(columns)
    times = [start.replace(tzinfo=None) + timedelta(minutes=10 * row) for row in range(len(table))]
    return table.insert_column(0, pl.Series("time", times))


def write_csv_file(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else content.write_csv(), encoding="utf-8")
    return file
