"""The model card of a sensor model. docs/formats.md describes each key."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, convert, to_builtins
from msgspec.structs import replace

from bladenet.data.exports.reader_config import ReaderConfig
from bladenet.data.preprocessing import Preprocessing
from bladenet.tasks import get_task_spec

BoundedCount = Annotated[int, Meta(ge=1, le=10**5)]


class DebounceConfig(Struct, frozen=True):
    """Alarm debounce parameters, in log-odds.

    Evidence for a state change accumulates row by row, and never falls below zero.
    """

    level: float  # A row is evidence for ice by what it has above this, and against it below.
    row_limit: float  # The most that one row adds, so that no single reading raises an alarm.
    to_raise: float
    to_clear: float

    @property
    def clear_level(self) -> float:
        """The log-odds above which a row shows ice, and so cannot end an alarm."""
        return max(self.level, DEFAULT_DEBOUNCE.level)


DEFAULT_DEBOUNCE = DebounceConfig(level=-1, row_limit=4, to_raise=10, to_clear=0.5)
# Light ice gives hours of weak evidence, which a lower level collects and a higher sum filters.
SENSITIVE_DEBOUNCE = DebounceConfig(level=-2.5, row_limit=9.6, to_raise=24, to_clear=0.5)
NORMAL_QUANTILE = 0.9  # Of the normal training rows.


def calibrate_debounce(normal_log_odds: float, is_icing: bool) -> DebounceConfig:
    """Return the default debounce with `level` raised to `normal_log_odds`, but at most 0.

    `normal_log_odds` is the `NORMAL_QUANTILE` of the normal rows. An under-trained model puts them
    all just below its threshold, and they must not accumulate as evidence.
    """
    if is_icing and normal_log_odds < SENSITIVE_DEBOUNCE.level:
        return SENSITIVE_DEBOUNCE
    return replace(DEFAULT_DEBOUNCE, level=min(max(DEFAULT_DEBOUNCE.level, normal_log_odds), 0))


class SensorCard(Struct, frozen=True):
    """The architecture, preprocessing and alarm parameters that a sensor model's weights need."""

    task: str
    head: str
    attention: str
    window: BoundedCount
    channels: tuple[str, ...]
    step_seconds: BoundedCount
    inputs: BoundedCount
    threshold: float  # The network's margin less this is a row's log-odds.
    debounce: DebounceConfig
    recipe: ReaderConfig
    preprocessing: Preprocessing

    def __post_init__(self) -> None:
        if not get_task_spec(self.task).has_sensor_data:
            raise ValueError(f"its task {self.task[:80]!r} is not a sensor task")
        if not self.preprocessing.is_compatible(self.channels, self.inputs):
            raise ValueError("its channels, inputs and preprocessing do not go together")


def encode_card(card: SensorCard) -> dict[str, Any]:
    """Return `card` as a JSON object, with all that describes its owners under "private".

    That is each turbine's name and calibration, and the reader settings, which hold column names.
    """
    fields: dict[str, Any] = to_builtins(card)
    private = {"recipe": fields.pop("recipe")}
    if "calibrations" in fields["preprocessing"]:
        private["calibrations"] = fields["preprocessing"].pop("calibrations")
    return fields | {"private": private}


def decode_card(fields: Mapping[str, Any]) -> SensorCard:
    """Return the card that `fields` encode, with or without their "private" object.

    Format 1 has the private entries inline. Raises `msgspec.ValidationError` for other content.
    """
    private = convert(fields.get("private", {}), dict[str, Any])
    preprocessing = convert(fields.get("preprocessing"), dict[str, Any])
    defaults = {"recipe": private.get("recipe", {"settings": {}, "columns": []})}
    preprocessing = {"calibrations": private.get("calibrations", {})} | preprocessing
    return convert({**defaults, **fields, "preprocessing": preprocessing}, SensorCard)


def upgrade_card(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `stored` card of any format with its private entries under "private"."""
    other_entries = {key: value for key, value in stored.items() if key != "recipe"}
    return other_entries | encode_card(decode_card(stored))
