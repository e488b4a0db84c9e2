"""The settings of a run, from a TOML file, command options and --set.

The docstring under each field is its entry in docs/reference.md; see scripts/build_reference.py.
"""

from bladenet.settings.fields import to_wei
from bladenet.settings.model import (
    FIRST_BUYER,
    MAX_PEERS,
    MIN_PEERS,
    PATH_KEYS,
    READER_KEYS,
    RECORD_KEYS,
    SIMULATED_PEER_COUNT,
    Settings,
)
from bladenet.settings.parsing import (
    apply_mapping_file,
    flatten_settings,
    parse_settings,
    upgrade_run_settings,
)
from bladenet.settings.sources import expand_home, merge_settings, read_raw_settings, set_setting

__all__ = [
    "FIRST_BUYER",
    "MAX_PEERS",
    "MIN_PEERS",
    "PATH_KEYS",
    "READER_KEYS",
    "RECORD_KEYS",
    "SIMULATED_PEER_COUNT",
    "Settings",
    "apply_mapping_file",
    "expand_home",
    "flatten_settings",
    "merge_settings",
    "parse_settings",
    "read_raw_settings",
    "set_setting",
    "to_wei",
    "upgrade_run_settings",
]
