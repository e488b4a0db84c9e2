"""Pivots a historian's long table, with one row per tag and value, to one column per tag."""

import re

import polars as pl

from bladenet.data.channels import ESSENTIAL_CHANNELS, match_channels
from bladenet.data.exports.layout import find_key_columns, get_configured_columns
from bladenet.data.exports.tables import (
    MAX_COLUMNS,
    RawTable,
    build_raw_table,
    normalize_column_name,
)
from bladenet.errors import BadInput
from bladenet.settings import Settings

MAX_CELLS = 2**28  # Tags with distinct timestamps each take a whole row.
TAG = r"(tag|signal|variable|parameter|channel|sensor|point|measurement|metric)_?(name|id)?|name"
VALUE = r"(tag_?|signal_?)?(value|val|reading|avg|average|mean)|wert|valeur|valor"
UNIT = r"(eng(ineering)?_?)?units?|uom"
QUALITY = r"quality|status"
BAD_QUALITY = r"(?i)bad|invalid|error|fail"
OCCURRENCE_COLUMN = "\0repeat"


def pivot_tag_table(table: RawTable, settings: Settings) -> RawTable:
    """Return `table` with one column per tag, or unchanged if it is not a tag table."""
    tag, value = _find_column(table, TAG), _find_column(table, VALUE)
    if not (tag and value) or match_channels(table.captions).keys() >= set(ESSENTIAL_CHANNELS):
        return table
    unit, quality = _find_column(table, UNIT), _find_column(table, QUALITY)
    others = [column for column in table.captions if column not in (tag, value, quality)]
    configured = get_configured_columns(table, settings)
    time, machine = find_key_columns(table, others, configured, ("turbine", "asset"))
    if time is None:
        return table
    unit = None if unit == machine else unit
    keys = [*time.names, *filter(None, [machine])]
    rows = table.read_columns([*keys, tag, value, *filter(None, [unit, quality])])
    rows = rows.with_columns(pl.col(tag).cast(pl.String).str.strip_chars())
    rows = rows.filter(pl.col(tag) != "")
    captions = _build_tag_captions(rows, tag, unit)
    mapped = {normalize_column_name(name) for _, names in settings.columns for name in names}
    matched_channels, has_only_keys = match_channels(captions).keys(), {*keys, unit} >= set(others)
    # A log may have names and values too, but then it has codes or messages beside them.
    if not (
        matched_channels >= set(ESSENTIAL_CHANNELS)
        or (matched_channels and has_only_keys)
        or mapped & set(map(normalize_column_name, captions))
    ):
        return table
    if quality:
        is_bad_quality = pl.col(quality).cast(pl.String).str.contains(BAD_QUALITY)
        rows = rows.with_columns(pl.when(is_bad_quality).then(None).otherwise(value).alias(value))
    # Times repeat when DST ends, and the reader distinguishes such rows by their order.
    rows = rows.with_columns(pl.int_range(pl.len()).over(*keys, tag).alias(OCCURRENCE_COLUMN))
    if rows.n_unique([*keys, OCCURRENCE_COLUMN]) * len(captions) > MAX_CELLS:
        raise BadInput(f"has over {MAX_CELLS} cells with a column per tag; split it by month")
    pivot_names = {
        name: f"{OCCURRENCE_COLUMN}{column_index}" for column_index, name in enumerate(captions)
    }
    wide = rows.with_columns(pl.col(tag).replace_strict(pivot_names)).pivot(
        tag, index=[*keys, OCCURRENCE_COLUMN], values=value
    )
    described = [*(table.captions[key] for key in keys), *captions.values()]
    ordered = wide.lazy().select(*keys, *pivot_names.values())
    return build_raw_table(ordered, [*keys, *captions], described, table.title, table.sheet)


def _find_column(table: RawTable, pattern: str) -> str | None:
    return next(
        (
            column
            for column in table.captions
            if re.fullmatch(pattern, normalize_column_name(column))
        ),
        None,
    )


def _build_tag_captions(rows: pl.DataFrame, tag: str, unit: str | None) -> dict[str, str]:
    """Return a caption for each tag in `rows`: its name with its unit."""
    stated = rows.select(
        tag, (pl.col(unit) if unit else pl.lit(None)).cast(pl.String).alias(OCCURRENCE_COLUMN)
    )
    tags = stated.group_by(tag, maintain_order=True).agg(
        pl.col(OCCURRENCE_COLUMN).drop_nulls().unique()
    )
    if len(tags) > MAX_COLUMNS:
        raise BadInput(f"has more than {MAX_COLUMNS} tags")
    captions = {}
    for name, units in tags.iter_rows():
        if len(units) > 1:
            raise BadInput(f"the tag '{name}' has several units: {', '.join(sorted(units)[:3])}")
        captions[name] = f"{name} [{units[0]}]" if units else name
    return captions
