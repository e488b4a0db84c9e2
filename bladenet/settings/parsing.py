"""Validates raw settings and reports the first invalid value."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import ValidationError

from bladenet.errors import BadInput
from bladenet.settings.fields import ONGOING, SettingsTable
from bladenet.settings.model import READER_KEYS, Settings
from bladenet.settings.sources import merge_settings, read_config
from bladenet.tasks import DEFAULT_TASK, get_task_spec

MAPPING_KEYS = tuple(key for key in READER_KEYS if key not in ("data", "test", "mapping"))


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Validate `values`; raise `BadInput` that names the first unknown, missing or invalid key."""
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] == "missing":
            raise BadInput(f"the setting '{key}' is missing") from error
        if problem["type"] == "extra_forbidden":
            close_matches = difflib.get_close_matches(key, flatten_settings(Settings()), n=1)
            hint = f"; did you mean '{close_matches[0]}'?" if close_matches else ""
            raise BadInput(f"there is no setting '{key}'{hint}") from error
        cause = problem["msg"].removeprefix("Value error, ").lower()
        raise BadInput(f"{key} = {problem['input']!s:.200}: {cause}") from error


def upgrade_run_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `recorded` settings of a run, with the labelling rules that it began with.

    Format 1 has no `events_until`. Such a run may name its event list in `events` or `mapping`.
    """
    may_have_events = recorded.get("events") or recorded.get("mapping")
    is_sensor_task = get_task_spec(recorded.get("task", DEFAULT_TASK)).has_sensor_data
    if "events_until" in recorded or not (may_have_events and is_sensor_task):
        return dict(recorded)
    return {**recorded, "events_until": ONGOING, "blank_turbine": "all"}


def apply_mapping_file(settings: Settings) -> Settings:
    """Return `settings` merged with its mapping file. Non-default settings override the file."""
    if settings.mapping is None:
        return settings
    mapped = read_config(settings.mapping)
    if unsupported_keys := mapped.keys() - {*MAPPING_KEYS}:
        raise BadInput(
            f"{settings.mapping}: '{min(unsupported_keys)}' is none of {', '.join(MAPPING_KEYS)}"
        )
    explicit = settings.model_dump(include={*MAPPING_KEYS}, exclude_defaults=True)
    return parse_settings(
        settings.model_dump(exclude={"mapping"}) | merge_settings(mapped, explicit)
    )


def flatten_settings(settings: Settings) -> dict[str, Any]:
    """Return every value of `settings` under the dotted key that `--set` accepts."""
    flat = {}
    for key, value in settings:
        entries = (
            {f"{key}.{k}": v for k, v in value}
            if isinstance(value, SettingsTable)
            else {key: value}
        )
        flat.update(entries)
    return flat


def reject_sensor_settings(settings: Settings, allowed_keys: Collection[str] = ()) -> None:
    """Raise `BadInput` if `settings` changes a sensor-only key that is not in `allowed_keys`.

    Other tasks would silently ignore it.
    """
    for key in (*READER_KEYS, "imbalance", "ice_free"):
        changed = getattr(settings, key) != Settings.model_fields[key].default
        if changed and key not in ("data", "test", *allowed_keys):
            raise BadInput(f"the setting '{key}' is for sensor records, not for {settings.task}")
