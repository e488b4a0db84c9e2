"""Writes a table of predictions or events atomically."""

from pathlib import Path

import polars as pl

from bladenet.spreadsheets import escape_formula
from bladenet.storage.files import open_user_output


def write_csv(table: pl.DataFrame, path: Path) -> None:
    """Write `table` to `path`, with formulas in turbine names escaped and probabilities rounded."""
    if "turbine" in table.columns:
        names = {name: escape_formula(name) for name in table["turbine"].unique()}
        table = table.with_columns(pl.col("turbine").cast(pl.String).replace(names))
    table = table.with_columns(pl.col("^.*probability$").cast(pl.Float64).round(6))
    with open_user_output(path) as file:
        table.write_csv(file, datetime_format="%Y-%m-%dT%H:%M:%S%.fZ", float_scientific=False)
