"""The reader settings of the training files, stored so that similar files need no settings."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from bladenet.data.exports.directories import list_export_files
from bladenet.data.exports.tables import normalize_column_name, open_tables, wrap_read_errors
from bladenet.errors import BadInput
from bladenet.settings import Settings, apply_mapping_file

# The settings that control how signals are read. Prediction uses no labels.
SIGNAL_READER_KEYS = (
    "ignore",
    "columns",
    "units",
    "missing",
    "date_format",
    "time_zone",
    "encoding",
)
SAMPLE_FILES = 4
# Fraction of the shorter column list. Stored units and date formats must not apply to another
# vendor's files.
MIN_SHARED_COLUMN_FRACTION = 0.9


class ReaderConfig(Struct, frozen=True):
    """The non-default reader `settings` of a model's training files, and their `columns`."""

    settings: dict[str, Any]
    columns: list[str]

    def get_settings_for(self, path: Path) -> dict[str, Any]:
        """Return `settings` if the columns at `path` mostly match `columns`, else {}."""
        if not self.settings:
            return {}
        file_columns = _sample_column_names(path, self.settings.get("encoding"))
        min_column_count = min(len(file_columns), len(self.columns))
        is_similar = (
            len(file_columns.intersection(self.columns))
            >= MIN_SHARED_COLUMN_FRACTION * min_column_count
        )
        return self.settings if is_similar else {}


def build_reader_config(settings: Settings) -> ReaderConfig:
    """Collect the non-default reader keys of `settings`, including those of its mapping file."""
    merged = apply_mapping_file(settings)
    reader_settings = merged.model_dump(
        mode="json", include={*SIGNAL_READER_KEYS}, exclude_defaults=True
    )
    return ReaderConfig(
        reader_settings,
        sorted(_sample_column_names(settings.data, merged.encoding))
        if reader_settings and settings.data
        else [],
    )


def _sample_column_names(path: Path, encoding: str | None) -> set[str]:
    files, columns = list_export_files(path, recursive=True), set[str]()
    for file in files[:: len(files) // SAMPLE_FILES + 1]:
        with suppress(BadInput), wrap_read_errors(file):  # Reading the rows reports the error.
            for table in open_tables(file, encoding):
                columns |= set(map(normalize_column_name, table.captions.values()))
    return columns
