"""Names the tasks, attacks and defences that a script passes as objects."""

from collections.abc import Mapping
from typing import Any

from bladenet.models.custom.torch_task import TorchTask
from bladenet.plugins import INLINE_PREFIX, InlinePlugin

PLUGIN_KEYS = ("task", "attack", "defence")


def extract_plugins(raw_settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[object]]:
    """Return `raw_settings` with a name for each plug-in object, and the allowed plug-ins."""
    settings, allowed_plugins = dict(raw_settings), list[object]()
    for key in PLUGIN_KEYS:
        if isinstance(value := raw_settings.get(key), str):
            allowed_plugins.append(value)
        elif value is not None:
            settings[key] = name = INLINE_PREFIX + _get_plugin_label(value)
            allowed_plugins.append(InlinePlugin(name, value))
    return settings, allowed_plugins


def _get_plugin_label(value: object) -> str:
    """Return a name that is stable across processes: a run is resumed and audited under it."""
    value = value.model if isinstance(value, TorchTask) else value
    return str(getattr(value, "__name__", type(value).__name__))
