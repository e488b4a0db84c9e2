"""Converts parsed numbers to standard units, and replaces placeholders and outliers with NaN."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from bladenet.data.channels import (
    CHANNELS,
    CORE_CHANNELS,
    DIRECTION_CHANNELS,
    is_uncertain_temperature,
)
from bladenet.data.exports.layout import ColumnsByChannel
from bladenet.data.exports.parse_report import ChannelSource, ParseReport
from bladenet.data.exports.tables import RawTable
from bladenet.data.exports.units import (
    MAX_FARM_KW,
    Column,
    deduce_unit,
    find_fahrenheit_evidence,
    get_stated_unit,
    is_too_hot,
    sample_values,
)
from bladenet.data.vocabulary import UNITS
from bladenet.errors import BadInput
from bladenet.settings import Settings

# Loggers' sentinel values for missing data. 999 is excluded: it is a plausible power.
PLACEHOLDERS = (
    -99.99, -999, -999.9, -999.99, -999.25, -9999, -9999.9, -9999.99, -99_999, -999_999,
    9999, 9999.9, 9999.99, 99_999, 999_999,
)  # fmt: skip
INTEGER_LIMITS = (-32_768, -32_767, 32_767, 65_535)
POWER_PLACEHOLDERS = (-99, -99.9, 3276.7, 6553.5)
MAX_MEGAWATT_POWER = 20
MIN_VARIED_VALUE_COUNT = 10  # A placeholder is one value; a wrong unit or a scaling gives many.
WRONG_UNIT_FRACTION = 0.2
SCALED_FRACTION = 0.05  # Fraction of wind speeds below zero.
SMALL_DIP_MS = 5
PRODUCING_WIND_MS = 5  # Every turbine produces power above this wind speed.


def clean_channels(
    numbers: Mapping[str, Column],
    signals: ColumnsByChannel,
    table: RawTable,
    settings: Settings,
    parse_report: ParseReport,
) -> dict[str, Column]:
    """Return one cleaned array per channel of `signals`, from `numbers`, sorted by channel name."""
    icing = settings.task_spec.has_turbine_data
    is_scaled = icing and any(_is_scaled_wind(numbers[c]) for c in signals.get("wind_speed", ()))
    if is_scaled:
        parse_report.is_scaled = True
        parse_report.add_note(
            "wind speeds fall below zero, so the values are scaled and have no units"
        )
    channel_values, units = {}, dict[str, str | None]()
    max_power = CHANNELS["power"].high
    # Power is cleaned first, because it determines whether farm-level limits apply.
    for channel in sorted(signals, key="power".__ne__):
        source = parse_report.sources.setdefault(channel, ChannelSource())
        source.columns |= dict.fromkeys(signals[channel])
        placeholder_values = settings.missing + PLACEHOLDERS + INTEGER_LIMITS * icing
        placeholder_values += POWER_PLACEHOLDERS * (icing and channel == "power")
        parts = [
            _mask_placeholders(numbers[column], placeholder_values, source)
            for column in signals[channel]
        ]
        if icing and channel in CHANNELS and not is_scaled:
            for index, column in enumerate(signals[channel]):
                is_farm = max_power > CHANNELS["power"].high
                unit = units[channel] = _get_unit(
                    channel, column, parts[index], is_farm, table, settings, parse_report
                )
                source.units[unit or "assumed"] = None
                parts[index] = _convert_unit(parts[index], channel, unit, parse_report)
                if channel == "power":
                    max_power = _get_max_power(parts[index])
        channel_values[channel] = parts
    if icing and not is_scaled:
        _validate_temperatures(channel_values, units, signals, table, settings, parse_report)
        for channel in channel_values.keys() & CHANNELS.keys():
            is_electrical = CHANNELS[channel].quantity in ("watts", "vars", "amperes")
            scale = max_power / CHANNELS["power"].high if is_electrical else 1
            channel_values[channel] = [
                _mask_out_of_range(values, channel, column, scale, parse_report)
                for values, column in zip(channel_values[channel], signals[channel], strict=True)
            ]
    channels = {
        name: parts[0] if len(parts) == 1 else _average_columns(parts)
        for name, parts in channel_values.items()
    }
    if icing:
        has_one_power = not is_scaled and len(signals.get("power", ())) == 1
        if has_one_power and "wind_speed" in channels and units["power"] is None:
            _require_kilowatts(channels["wind_speed"], channels["power"], signals["power"][0])
        _derive_yaw_error(channels, parse_report, is_scaled)
    return dict(sorted(channels.items()))


def _get_value_range(values: Column) -> tuple[float, float]:
    minimum = np.fmin.reduce(values, initial=np.inf)
    return float(minimum), float(np.fmax.reduce(values, initial=-np.inf))


def _mask_invalid(values: Column, is_invalid: NDArray[np.bool_], source: ChannelSource) -> Column:
    count = int(np.count_nonzero(is_invalid))
    source.blanked_count += count
    return np.where(is_invalid, np.float32(np.nan), values) if count else values


def _mask_placeholders(
    values: Column, placeholders: tuple[float, ...], source: ChannelSource
) -> Column:
    low, high = _get_value_range(values)
    placeholder_values = np.array([*placeholders, np.inf, -np.inf], np.float32)
    placeholder_values = placeholder_values[
        (low <= placeholder_values) & (placeholder_values <= high)
    ]
    return (
        _mask_invalid(values, np.isin(values, placeholder_values), source)
        if len(placeholder_values)
        else values
    )


def _is_scaled_wind(wind: Column) -> bool:
    sample = sample_values(wind)
    dips = sample[(sample < 0) & (sample > -SMALL_DIP_MS)]
    varied = len(np.unique(dips)) >= MIN_VARIED_VALUE_COUNT and len(dips) > SCALED_FRACTION * len(
        sample
    )
    # An anemometer's offset also gives small negative speeds, but then the others are of real size.
    return bool(varied and np.percentile(sample, 90) < PRODUCING_WIND_MS)


def _get_unit(
    channel: str,
    column: str,
    values: Column,
    is_farm: bool,
    table: RawTable,
    settings: Settings,
    parse_report: ParseReport,
) -> str | None:
    """Return the stated or deduced unit of `column`, or None for the channel's default."""
    if stated := get_stated_unit(channel, column, table, settings):
        return stated
    if deduced := deduce_unit(channel, column, values, is_farm):
        parse_report.add_notice(
            f"column '{column}' has no unit, and is read as '{deduced}' because its values fit no "
            f"other; --set units.{channel}=UNIT overrides that"
        )
    return deduced


def _convert_unit(
    values: Column, channel: str, unit: str | None, parse_report: ParseReport
) -> Column:
    if unit in ("percent", "pu"):
        parse_report.power_is_fraction = True
        parse_report.add_note("power is a share of rated power, so lost energy is not estimated")
    factor, offset = UNITS[CHANNELS[channel].quantity].get(unit or "", (1, 0))
    if (factor, offset) == (1, 0):
        return values
    return np.asarray((values * np.float64(factor) + offset).astype(np.float32))


def _get_max_power(power: Column) -> float:
    """Return the limit in kW for `power`: that of a turbine, or more if it is a farm's total."""
    turbine_limit = CHANNELS["power"].high
    if _get_value_range(power)[1] <= turbine_limit or not len(
        distinct := np.unique(sample_values(power))
    ):
        return turbine_limit
    # The third highest value, or the 98th percentile, is neither a spike nor a placeholder.
    peak = float(distinct[max(len(distinct) - 3 - len(distinct) // 50, 0)])
    return 2 * peak if turbine_limit * 0.8 < peak <= MAX_FARM_KW else turbine_limit


def _validate_temperatures(
    channel_values: dict[str, list[Column]],
    units: dict[str, str | None],
    signals: ColumnsByChannel,
    table: RawTable,
    settings: Settings,
    parse_report: ParseReport,
) -> None:
    """Drop implausible temperatures from `channel_values`, and reject those that may be in °F."""
    temperatures = {
        name: channel_values[name][0] for name in units if CHANNELS[name].quantity == "heat"
    }
    for channel in [name for name in temperatures if name not in dict(settings.columns)]:
        column = signals[channel][0]
        if is_uncertain_temperature(table.captions[column]) and is_too_hot(
            channel, temperatures[channel]
        ):
            parse_report.add_notice(
                f"column '{column}' is left out, because it is too high for {channel} in °C; if "
                f"it is {channel} in Fahrenheit, pass --set units.{channel}=F"
            )
            parse_report.unused_columns[column] = f"too high for {channel}"
            del temperatures[channel], channel_values[channel]
    for channel, evidence in find_fahrenheit_evidence(temperatures, units).items():
        message = (
            f"column '{signals[channel][0]}' has no unit and may be in Fahrenheit (°F): "
            f"{evidence}; choose with --set units.{channel}=F or C"
        )
        if channel in CORE_CHANNELS:
            raise BadInput(message)
        parse_report.add_notice(f"{message}. Until then it is blank")
        channel_values[channel] = [
            np.full_like(values, np.nan) for values in channel_values[channel]
        ]


def _mask_out_of_range(
    values: Column, channel: str, column: str, scale: float, parse_report: ParseReport
) -> Column:
    """Return `values` with blanks outside the range of `channel`, multiplied by `scale`."""
    spec = CHANNELS[channel]
    low, high = _get_value_range(values)
    if scale * spec.low <= low and high <= scale * spec.high:
        return values
    is_invalid = (values < scale * spec.low) | (values > scale * spec.high)
    if (
        is_invalid.mean() > WRONG_UNIT_FRACTION
        and len(np.unique(sample_values(values[is_invalid]))) >= MIN_VARIED_VALUE_COUNT
    ):
        message = (
            f"column '{column}' runs from {low:g} to {high:g}, which is no {channel}; give its "
            f"unit with --set units.{channel}=UNIT or another column with --set columns.{channel}"
        )
        if channel in CORE_CHANNELS:
            raise BadInput(message)
        parse_report.add_notice(message)
        is_invalid = ~np.isnan(values)
    return _mask_invalid(values, is_invalid, parse_report.sources[channel])


def _require_kilowatts(wind: Column, power: Column, column: str) -> None:
    """Raise `BadInput` if `power` correlates with `wind` but is so small that it may be in MW."""
    if _get_value_range(power)[1] < MAX_MEGAWATT_POWER:
        known = np.isfinite(wind + power)
        wind, power = sample_values(wind[known]), sample_values(power[known])
        windy = power[wind > PRODUCING_WIND_MS]
        if (
            len(np.unique(windy[windy > 0])) >= MIN_VARIED_VALUE_COUNT
            and np.corrcoef(wind, power)[0, 1] > 0.5
        ):
            raise BadInput(
                f"column '{column}' has no unit and reaches only {power.max():g}; "
                "choose with --set units.power=MW, kW or pu"
            )


def _average_columns(parts: list[Column]) -> Column:
    counts = np.sum([~np.isnan(part) for part in parts], axis=0, dtype=np.float32)
    return np.asarray(np.nansum(parts, axis=0) / np.where(counts > 0, counts, np.float32(np.nan)))


def _derive_yaw_error(
    channel_values: dict[str, Column], parse_report: ParseReport, is_scaled: bool
) -> None:
    """Replace compass directions, which do not indicate ice, with `yaw_error` within ±180°."""
    wind, nacelle = (channel_values.pop(name, None) for name in DIRECTION_CHANNELS)
    sources = [
        parse_report.sources.pop(name)
        for name in DIRECTION_CHANNELS
        if name in parse_report.sources
    ]
    columns = [column for source in sources for column in source.columns]
    if "yaw_error" not in channel_values and wind is not None and not is_scaled:
        # Some vendors measure "wind direction" from the nacelle's axis, to either side.
        if _is_centred_on_zero(wind) and (sample_values(wind) < 0).any():
            channel_values["yaw_error"], columns = wind, list(sources[0].columns)
        elif nacelle is not None and _is_centred_on_zero(wind - nacelle):
            channel_values["yaw_error"] = wind - nacelle
        if "yaw_error" in channel_values:
            parse_report.sources.setdefault("yaw_error", ChannelSource()).columns |= dict.fromkeys(
                columns
            )
    for column in (column for source in sources for column in source.columns):
        if (
            "yaw_error" not in channel_values
            or column not in parse_report.sources["yaw_error"].columns
        ):
            parse_report.unused_columns[column] = "a bearing, which serves only to derive yaw_error"
    if (error := channel_values.get("yaw_error")) is not None and max(
        np.abs(_get_value_range(error))
    ) > 180:
        channel_values["yaw_error"] = np.where(
            np.abs(error) > 180, (error + 180) % 360 - 180, error
        )


def _is_centred_on_zero(degrees: Column) -> bool:
    sample = sample_values(degrees)
    return len(sample) > 0 and bool(np.cos(np.radians(sample)).mean() > 0.5)
