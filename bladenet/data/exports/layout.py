"""Assigns each column of a signal table its role: time, machine, label or channel."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

import polars as pl

from bladenet.data.channels import (
    CHANNELS,
    CORE_CHANNELS,
    ESSENTIAL_CHANNELS,
    PATH_SEPARATOR,
    are_redundant_sensors,
    match_channels,
)
from bladenet.data.exports import cells
from bladenet.data.exports.keys import (
    TimeColumns,
    find_machine_column,
    find_time_columns,
    infer_cell_type,
)
from bladenet.data.exports.parse_report import ParseReport
from bladenet.data.exports.tables import RawTable, normalize_column_name
from bladenet.data.vocabulary import parse_name
from bladenet.errors import BadInput
from bladenet.settings import Settings

KEY_ROLES = ("time", "turbine")
DEFAULT_LABEL = Settings.model_fields["label"].default
LABEL_WORDS = {"ice", "state", "blade", "rotor", "turbine"}
# Patterns of a turbine name in a column name: `WTG01_Power`, `Kelmarsh 2 Power`, `Power_3`.
TURBINE_TAGS = (
    re.compile(r"(?<![^\W_])[^\W\d_]+\d+(?![^\W_])"),
    re.compile(r"^[^\W\d_]+[ _-]\d+(?![^\W_])"),
    re.compile(r"\d+"),
    # A historian's path: up to its last numbered level, its last level or its last but one.
    re.compile(rf"^.*\d(?={PATH_SEPARATOR})"),
    re.compile(rf"^.*(?={PATH_SEPARATOR})"),
    re.compile(rf"^.*(?={PATH_SEPARATOR}.*{PATH_SEPARATOR})"),
)

ColumnsByChannel = dict[str, tuple[str, ...]]  # For each channel, the columns whose mean it is.


@dataclass(frozen=True)
class TableLayout:
    """The time, machine, signal and label columns of a table, and the unused ones."""

    time: TimeColumns | None
    machine: str | None
    # Keyed by turbine name if each turbine has its own columns, otherwise by None.
    signals: dict[str | None, ColumnsByChannel]
    labels: dict[str | None, str]
    ignored: frozenset[str] = frozenset()
    unused: dict[str, str] = field(default_factory=dict)  # The other columns, with the reason.

    @property
    def signal_columns(self) -> list[str]:
        """The distinct columns of all channels."""
        groups = (signals[name] for signals in self.signals.values() for name in sorted(signals))
        return list(dict.fromkeys(column for group in groups for column in group))

    @property
    def columns(self) -> list[str]:
        """Every column that must be read."""
        keys = (*(self.time.names if self.time else ()), self.machine, *self.labels.values())
        return [*dict.fromkeys([*filter(None, keys), *self.signal_columns])]


def require_known_keys(settings: Settings) -> None:
    """For icing, raise `BadInput` if a key of `settings.columns` is no channel or role."""
    known = [*CHANNELS, *KEY_ROLES, *(settings.channels or ())]
    for key, _ in settings.columns:
        if key not in known and settings.task_spec.has_turbine_data:
            close_matches = difflib.get_close_matches(key, known, n=1, cutoff=0.5)
            hint = (
                f"did you mean '{close_matches[0]}'?"
                if close_matches
                else "add it to the setting 'channels'"
            )
            raise BadInput(f"columns.{key} is not a channel; {hint}")


def get_configured_columns(table: RawTable, settings: Settings) -> ColumnsByChannel:
    """Return the entries of `settings.columns` that `table` has. Other files may have the rest."""
    matched = {
        key: tuple(filter(None, map(table.find_column, names))) for key, names in settings.columns
    }
    return {key: columns for key, columns in matched.items() if columns}


def find_key_columns(
    table: RawTable,
    candidates: list[str],
    configured: ColumnsByChannel,
    machine_meanings: tuple[str, ...],
) -> tuple[TimeColumns | None, str | None]:
    """Return the time and machine columns of `table`: `configured`, or else among `candidates`."""
    time = find_time_columns(table, configured.get("time", candidates))
    if "time" in configured and (time is None or len(time.names) < len(configured["time"])):
        time = TimeColumns(configured["time"][:1], configured["time"][1:])
    if "turbine" in configured:
        return time, configured["turbine"][0]
    return time, find_machine_column(table, candidates, machine_meanings)


def find_layout(table: RawTable, settings: Settings, parse_report: ParseReport) -> TableLayout:
    """Determine the role of each column of `table`; add ambiguities to `parse_report`."""
    configured = get_configured_columns(table, settings)
    label = table.find_column(settings.label)
    ignored_columns = {
        column: name for name in settings.ignore if (column := table.find_column(name))
    }
    assigned_columns = {
        label,
        *ignored_columns,
        *(column for group in configured.values() for column in group),
    }
    # A nameless column is a saved row index, which matters only if it holds the time.
    unassigned_columns = [
        column
        for column, caption in table.captions.items()
        if column not in assigned_columns
        and (normalize_column_name(caption) or infer_cell_type(table, column) == "moment")
    ]
    icing = settings.task_spec.has_turbine_data
    machine_meanings = ("turbine", "asset", "name") if icing else ("turbine",)
    time, machine = find_key_columns(table, unassigned_columns, configured, machine_meanings)
    unassigned_columns = [
        candidate
        for candidate in unassigned_columns
        if candidate != machine and not (time and candidate in time.names)
    ]
    text_columns = {
        column
        for column in unassigned_columns
        if _is_text_column(table, column, scan_all_rows=not icing)
    }
    signals, labels = dict[str | None, ColumnsByChannel](), dict[str | None, str]()
    captions = {column: table.captions[column] for column in unassigned_columns}
    farm = _group_by_turbine(captions) if icing and machine is None else {}
    for tag, turbine_captions in (farm or {None: captions}).items():
        numeric_captions = {
            column: text for column, text in turbine_captions.items() if column not in text_columns
        }
        turbine_columns = _select_turbine_columns(configured, tag, farm)
        detected = (
            _map_turbine_columns(numeric_captions, turbine_columns, settings, parse_report)
            if icing
            else _map_generic_columns(numeric_captions)
        )
        signals[tag] = detected | turbine_columns
        for name in signals[tag].keys() & set(map(normalize_column_name, settings.ignore)):
            ignored_columns |= dict.fromkeys(signals[tag].pop(name), name)
        if own_label := label or _find_label_column(table, turbine_captions, settings):
            labels[tag] = own_label
    layout = TableLayout(
        time,
        machine,
        signals,
        labels,
        frozenset(map(normalize_column_name, ignored_columns.values())),
    )
    reasons = dict.fromkeys(text_columns, "words") | dict.fromkeys(ignored_columns, "ignored")
    unused = {
        column: reasons.get(column, "no channel, or not the best column for one")
        for column in sorted(table.captions.keys() - layout.columns)
        if normalize_column_name(table.captions[column])
    }
    return replace(layout, unused=unused)


def _select_turbine_columns(
    configured: ColumnsByChannel, turbine: str | None, farm: Collection[str | None]
) -> ColumnsByChannel:
    """Return the `configured` columns that name `turbine`, or else those that name none."""

    def has_name(column: str, name: str | None) -> bool:
        return bool(name and re.search(rf"(?<!\d){re.escape(name)}(?!\d)", column))

    turbine_columns = {
        channel: tuple(column for column in group if has_name(column, turbine))
        or tuple(column for column in group if not any(has_name(column, name) for name in farm))
        for channel, group in configured.items()
        if channel not in KEY_ROLES
    }
    return {channel: group for channel, group in turbine_columns.items() if group}


def _is_text_column(table: RawTable, column: str, scan_all_rows: bool) -> bool:
    if re.search(r"\d", "".join(table.first_cells[column][:1])):
        return False
    first = table.sample[column]
    if scan_all_rows and cells.normalize_text(first).is_null().all():
        first = table.read_columns([column]).to_series().drop_nulls()
    if not cells.is_text_only(first):
        return False
    if not (scan_all_rows or match_channels({column: table.captions[column]})):
        return True
    # A column may begin with a long outage, for which a historian writes status text.
    text = table.read_columns([column]).to_series().cast(pl.String).drop_nulls()
    number_count = text.str.contains(r"^\s*[-+]?[\d.,]*\d\s*$").sum()
    return bool(number_count <= text.str.contains(r"\d").sum() / 2)


def _map_generic_columns(captions: Mapping[str, str]) -> ColumnsByChannel:
    keys = {column: normalize_column_name(caption) for column, caption in captions.items()}
    for key, count in Counter(keys.values()).items():
        if count > 1:
            raise BadInput(f"has {count} columns named '{key}'")
    return {key: (column,) for column, key in keys.items()}


def _map_turbine_columns(
    captions: Mapping[str, str],
    turbine_columns: ColumnsByChannel,
    settings: Settings,
    parse_report: ParseReport,
) -> ColumnsByChannel:
    extra = set(settings.channels or ()) - CHANNELS.keys()
    signals = _map_generic_columns(
        {column: text for column, text in captions.items() if normalize_column_name(text) in extra}
    )
    for channel, columns in match_channels(captions).items():
        if (
            channel in turbine_columns
            or channel in settings.ignore
            or len(columns) == 1
            or are_redundant_sensors(channel, [captions[candidate] for candidate in columns])
        ):
            signals[channel] = tuple(columns)
        else:
            listed = " or ".join(f"'{column}'" for column in columns[:6])
            message = (
                f"{channel} may be {listed}; choose with --set columns.{channel}='{columns[0]}'"
            )
            if channel in CORE_CHANNELS:
                raise BadInput(message)
            parse_report.add_note(message)
    return signals


def _group_by_turbine(captions: Mapping[str, str]) -> dict[str | None, dict[str, str]]:
    """Group `captions` by turbine, with its name removed, if several have their own columns.

    Shared columns, such as a mast's temperature, supply the channels that a turbine lacks.
    """
    farms = (farm for pattern in TURBINE_TAGS if (farm := _group_by_tag(captions, pattern)))
    if (first_farm := next(farms, None)) is None:
        return {}
    farm = next(filter(_is_partition, chain([first_farm], farms)), first_farm)
    owned = {column for turbine_captions in farm.values() for column in turbine_captions}
    shared = match_channels(
        {candidate: captions[candidate] for candidate in sorted(captions.keys() - owned)}
    )
    for turbine_captions in farm.values():
        for channel in sorted(shared.keys() - match_channels(turbine_captions).keys()):
            turbine_captions |= {column: captions[column] for column in shared[channel]}
    last_levels = [re.split(PATH_SEPARATOR, tag)[-1] for tag in farm]
    is_distinct = len(set(last_levels)) == len(farm)
    return dict(zip(last_levels if is_distinct else farm, farm.values(), strict=True))


def _group_by_tag(
    captions: Mapping[str, str], pattern: re.Pattern[str]
) -> dict[str, dict[str, str]]:
    """Return the `captions` by the turbine that `pattern` finds in them, if there are several."""
    tagged: dict[str, dict[str, str]] = {}
    for column, caption in captions.items():
        for tag in pattern.finditer(caption):
            rest = f"{caption[: tag.start()]} {caption[tag.end() :]}"
            tagged.setdefault(tag[0], {}).setdefault(column, rest)
    farm = {
        tag: turbine_captions
        for tag, turbine_captions in tagged.items()
        if len(turbine_captions) >= len(ESSENTIAL_CHANNELS)
        and match_channels(turbine_captions).keys() >= set(ESSENTIAL_CHANNELS)
    }
    turbine_tags = [] if farm else list(filter(_is_turbine_tag, tagged))
    if len(turbine_tags) > 1 and not match_channels(captions).keys() >= set(ESSENTIAL_CHANNELS):
        # Other files may hold the other signals, so only the name distinguishes a turbine from a
        # sensor.
        farm = {tag: tagged[tag] for tag in turbine_tags if match_channels(tagged[tag])}
    owned = {column for turbine_captions in farm.values() for column in turbine_captions}
    # A tag that every column has names the site or the turbines' type.
    farm = {
        tag: turbine_captions
        for tag, turbine_captions in farm.items()
        if len(turbine_captions) < len(owned)
    }
    return farm if len(farm) > 1 else {}


def _is_turbine_tag(tag: str) -> bool:
    parsed = parse_name(re.split(PATH_SEPARATOR, tag)[-1])
    is_phase = re.fullmatch(r"(?i)l[123]", tag)
    has_name = parsed.unknown or parsed.meanings or any(map(str.isalpha, parsed.numbers))
    return bool(has_name) and parsed.meanings <= {"turbine", "asset"} and not is_phase


def _is_partition(farm: Mapping[str, Mapping[str, str]]) -> bool:
    """Whether no column in `farm` belongs to two turbines, and no turbine has two powers."""
    columns = [column for turbine_captions in farm.values() for column in turbine_captions]
    has_one_power = all(
        len(match_channels(turbine_captions).get("power", ())) <= 1
        for turbine_captions in farm.values()
    )
    return len(columns) == len(set(columns)) and has_one_power


def _find_label_column(
    table: RawTable, captions: Mapping[str, str], settings: Settings
) -> str | None:
    """Find the column `settings.label`. A sole ice flag column matches the default name too."""
    flag_columns = []
    for column, caption in captions.items():
        parsed = parse_name(caption)
        if normalize_column_name(caption) == normalize_column_name(settings.label):
            return column
        if "ice" in parsed.meanings and parsed.meanings <= LABEL_WORDS and not parsed.unknown:
            try:
                cells.parse_labels(table.sample[column])
            except BadInput:
                continue
            flag_columns.append(column)
    is_default = settings.label == DEFAULT_LABEL and settings.task_spec.has_turbine_data
    return flag_columns[0] if is_default and len(flag_columns) == 1 else None
