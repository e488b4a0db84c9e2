"""The labelled sensor time series of one machine."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bladenet.errors import BadInput

UNLABELLED = -1
SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class SourceRows:
    """The times and labels of a record's rows before resampling to `step_seconds`."""

    seconds: NDArray[np.float64]
    labels: NDArray[np.int8]
    step_seconds: int


@dataclass(frozen=True)
class SensorRecord:
    """One machine's rows in time order. `values` has a column per channel, with NaN if missing."""

    name: str
    channels: tuple[str, ...]
    seconds: NDArray[np.float64]
    values: NDArray[np.float32]
    labels: NDArray[np.int8]
    ignored: frozenset[str] = frozenset()  # Columns of the file that the user excluded.
    has_timestamps: bool = True  # False if `seconds` is a counter with an unknown unit.
    has_power_in_kw: bool = True  # False if power is scaled, or a fraction of rated power.
    source_rows: SourceRows | None = None  # A slice keeps those of the whole record.
    notices: tuple[str, ...] = ()  # Parsing warnings that every command must show.

    @staticmethod
    def create_empty(name: str) -> SensorRecord:
        """Return a record called `name` with no rows and no channels."""
        return SensorRecord(
            name, (), np.zeros(0), np.zeros((0, 0), np.float32), np.zeros(0, np.int8)
        )

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> SensorRecord:
        return replace(
            self, seconds=self.seconds[rows], values=self.values[rows], labels=self.labels[rows]
        )

    @property
    def supports_energy_estimate(self) -> bool:
        """Whether the record has timestamps and power in kW, which lost energy needs."""
        return self.has_timestamps and self.has_power_in_kw

    def copy_with_name(self, name: str) -> SensorRecord:
        """Return this record with the name `name`."""
        return replace(self, name=name)

    def get_channel(self, name: str) -> NDArray[np.float32]:
        """Return the column of the channel `name`."""
        return self.values[:, self.channels.index(name)]

    def hash_content(self) -> str:
        """Return the hex SHA-256 of the channels and rows, independent of the file format."""
        hasher = hashlib.sha256(repr(self.channels).encode())
        for array in (self.seconds, self.values, self.labels):
            hasher.update(np.ascontiguousarray(array).data)
        return hasher.hexdigest()


def collect_notices(records: Sequence[SensorRecord]) -> list[str]:
    """Return the distinct `notices` of `records`, in order."""
    return list(dict.fromkeys(notice for record in records for notice in record.notices))


def format_piece_name(name: str, number: int) -> str:
    """Return the name of piece `number`, from 1, of the record `name` when it is split by time."""
    return f"{name}#{number}"


def require_same_channels(records: Sequence[SensorRecord]) -> None:
    """Raise `BadInput` unless all `records` have the same channels."""
    for record in records:
        if unshared_channels := set(record.channels) ^ set(records[0].channels):
            raise BadInput(
                f"only one of '{records[0].name}' and '{record.name}' has the column "
                f"'{min(unshared_channels)}'; add it to both, or pass --ignore "
                f"{min(unshared_channels)}"
            )
