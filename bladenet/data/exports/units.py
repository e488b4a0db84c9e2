"""Determines the unit of a column, and rejects values that contradict the default unit."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from bladenet.data.channels import CHANNELS
from bladenet.data.exports.tables import RawTable
from bladenet.data.vocabulary import UNITS, parse_name
from bladenet.errors import BadInput
from bladenet.settings import Settings

Column = NDArray[np.float32]

MAX_SAMPLE_ROWS = 20_000
MIN_DISTINCT_VALUES = 3  # A placeholder or a stuck sensor gives fewer, and a wrong unit more.
KELVIN_RANGE = (225, 450)  # Nothing in a turbine is that hot in °C or °F.
# Fraction of readings above any turbine's kW, which may be in W or a farm's total.
MIN_LARGE_FRACTION = 0.02
MAX_FARM_KW = 1_000_000
MAX_MEDIAN_WIND_SPEED = 25  # In m/s. Turbines stop above it.
MAX_AMBIENT_CELSIUS = 48
MIN_HOT_FRACTION = 0.05  # Fraction of the readings above that limit.
MAX_MEDIAN_CELSIUS = {
    "ambient_temp": 38, "nacelle_temp": 65, "spinner_temp": 60, "hub_temp": 65,
    "hydraulic_oil_temp": 80, "gear_oil_temp": 95, "generator_bearing_temp": 120,
    "generator_winding_temp": 160,
}  # fmt: skip
ENCLOSURES = ("nacelle_temp", "spinner_temp", "hub_temp")
MAX_AMBIENT_EXCESS = 10  # In K, over an enclosure, which the outdoor air cools.
SCALE_FACTOR = (
    r"(?i)(?<![\w.])(0[.,]0*1|1/10+|[x*\u00d7/] ?10+|10+ ?[x*\u00d7]|10\^-?\d)"
    r"(?![\d.]|\s*m(in)?\b(?!/))"
)
UNSUPPORTED_UNITS = {"kwh", "mwh", "wh", "bft", "beaufort", "rankine", "reaumur", "fpm"}
NOT_UNITS = {"raw", "inst", "calc", "filt", "corr", "new", "old"}
MAX_UNIT_LETTERS = 4


def sample_values(values: Column) -> Column:
    """Return at most about MAX_SAMPLE_ROWS finite `values`, evenly spread."""
    sample = values[:: len(values) // MAX_SAMPLE_ROWS + 1]
    return sample[np.isfinite(sample)]


def get_stated_unit(channel: str, column: str, table: RawTable, settings: Settings) -> str | None:
    """Return the unit of `column` that `settings` or its caption state. Reject an unknown one."""
    quantity = CHANNELS[channel].quantity
    configured_units = {
        table.find_column(key) if key not in CHANNELS else key: unit for key, unit in settings.units
    }
    stated = configured_units.get(column) or configured_units.get(channel)
    caption = f"({stated})" if stated else table.captions[column]
    unit = parse_name(caption).find_unit(quantity)
    choices = ", ".join(UNITS[quantity])
    unsupported = _find_unsupported_unit(caption, has_unit=unit is not None)
    if stated and (unsupported or unit is None):
        raise BadInput(f"'{stated}' is not a unit of {channel}; use {choices}")
    if unsupported:
        raise BadInput(
            f"column '{column}' has the unit '{unsupported}', which cannot be converted; "
            f"convert its values, and give their unit ({choices}) with --set units.{channel}=UNIT"
        )
    return unit


def _find_unsupported_unit(caption: str, has_unit: bool) -> str | None:
    """Return a scale factor in `caption`, or unless it `has_unit`, what looks like a unit."""
    brackets: list[str] = re.findall(r"[\[(]([^\[\]()]+)[\])]", caption)
    for text in brackets:
        if re.search(SCALE_FACTOR, text):
            return text
    if scale := re.search(r"(?i)(?<![a-z\d])x10+$", caption):
        return scale[0]
    if has_unit:
        return None
    for text in brackets:
        parsed = parse_name(f"({text})")
        is_short_word = (
            text.isalpha() and len(text) <= MAX_UNIT_LETTERS and parsed.unknown - NOT_UNITS
        )
        is_compound = re.fullmatch(r"(?i)[^\W\d]{1,6} ?/ ?[^\W\d]{1,3}|° ?[^\W\d]+", text)
        if (is_short_word or is_compound) and text.lower() != "n/a":
            return text
    return next((word for word in parse_name(caption).words if word in UNSUPPORTED_UNITS), None)


def deduce_unit(channel: str, column: str, values: Column, is_farm: bool) -> str | None:
    """Return the only unit in which the `values` of `column` are possible, if not the default.

    `is_farm` says that the power is known to be a total of several turbines.
    Raises `BadInput` where the default unit is implausible and several others are possible.
    """
    spec, sample = CHANNELS[channel], sample_values(values)
    if not len(sample):
        return None
    if spec.quantity == "heat":
        above_low, above_high = (_is_median_above(sample, limit) for limit in KELVIN_RANGE)
        return "kelvin" if above_low and not above_high else None
    if (
        channel == "wind_speed"
        and _is_median_above(sample, MAX_MEDIAN_WIND_SPEED)
        and _is_varied(sample[(sample > MAX_MEDIAN_WIND_SPEED) & (sample < spec.high)])
    ):
        raise BadInput(
            f"column '{column}' has no unit, and its median of {np.median(sample):g} is too high "
            "for m/s; choose with --set units.wind_speed=km/h, mph, knots, ft/s or m/s"
        )
    large = np.abs(sample[np.abs(sample) > spec.high])
    is_large = len(large) > MIN_LARGE_FRACTION * len(sample) and _is_varied(large, len(sample))
    if not is_large or spec.quantity not in ("watts", "vars"):
        return None
    if spec.quantity == "vars":
        return None if is_farm else "var"
    if _is_varied(large[large > MAX_FARM_KW], len(sample)):
        return "w"
    raise BadInput(
        f"column '{column}' has no unit and reaches {large.max():,.0f}, which may be one turbine "
        "in W or a farm in kW; choose with --set units.power=W or kW"
    )


def is_too_hot(channel: str, values: Column) -> bool:
    """Whether the `values` of the temperature `channel` are implausible in °C."""
    limit = MAX_MEDIAN_CELSIUS[channel]
    if np.fmax.reduce(values, initial=-np.inf) <= limit or not _is_varied(
        sample := sample_values(values)
    ):
        return False
    # Weather in °F passes through the values below the limit, where a faulty sensor jumps.
    warm = sample[sample > MAX_MEDIAN_CELSIUS["ambient_temp"]]
    hot = warm[warm > MAX_AMBIENT_CELSIUS]
    is_continuous = _is_varied(hot) and len(warm) > len(hot) > MIN_HOT_FRACTION * len(sample)
    has_hot_spells = channel == "ambient_temp" and is_continuous
    return bool(has_hot_spells or _is_median_above(sample, limit))


def find_fahrenheit_evidence(
    temperatures: Mapping[str, Column], units: Mapping[str, str | None]
) -> dict[str, str]:
    """Return for each temperature channel that has no unit and may be in °F, the reason.

    `temperatures` holds one turbine's values before any range check, and `units` their units.
    """
    unmarked = {name: values for name, values in temperatures.items() if units[name] is None}
    peaks = {
        name: np.nanmax(values) for name, values in unmarked.items() if is_too_hot(name, values)
    }
    evidence = {name: f"values up to {peak:g} are too high for °C" for name, peak in peaks.items()}
    if stated := [name for name in temperatures if units[name] == "fahrenheit"]:
        return dict.fromkeys(unmarked, f"{stated[0]} is in °F") | evidence
    if (ambient := unmarked.get("ambient_temp")) is None:
        return evidence
    reasons = [f"{name} is too high for °C" for name in peaks if peaks[name] < KELVIN_RANGE[1]]
    for name in filter(temperatures.__contains__, ENCLOSURES):
        is_warmer = _is_median_above(
            sample_values(ambient - temperatures[name]), MAX_AMBIENT_EXCESS
        )
        if is_warmer and _is_varied(sample_values(temperatures[name])):
            reasons.append(f"in °C it would be far warmer than {name}")
    return dict.fromkeys(["ambient_temp"] if reasons else [], next(iter(reasons), "")) | evidence


def _is_median_above(sample: Column, limit: float) -> bool:
    """Whether the median of `sample` is above `limit`."""
    return bool(2 * np.count_nonzero(sample > limit) > len(sample))


def _is_varied(sample: Column, row_count: int = MIN_DISTINCT_VALUES) -> bool:
    """Whether `sample`, out of `row_count` rows, has too many values to be a placeholder."""
    return len(np.unique(sample)) >= min(row_count, MIN_DISTINCT_VALUES)
