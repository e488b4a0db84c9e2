"""The known turbine channels, and the matching of column captions to them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from bladenet.data.vocabulary import ParsedName, parse_name

ESSENTIAL_CHANNELS = ("wind_speed", "power")
CORE_CHANNELS = (*ESSENTIAL_CHANNELS, "ambient_temp")
# Used only to derive `yaw_error`.
DIRECTION_CHANNELS = (
    "wind_direction",
    "nacelle_direction",
)
ALWAYS_ALLOWED_MEANINGS = {"mean", "turbine", "asset"}
# Penalties that are added to a name's match cost.
NOT_MEAN_COST, NUMBERED_COST, LOOSE_WORD_COST, VAGUE_FORM_COST, UNKNOWN_WORD_COST = 1, 2, 4, 6, 8
MAX_UNKNOWN_WORDS = 2
STANDARD_WINDOW_SECONDS = 600
# Outside ENGIE's naming scheme, `ot` and `rt` mean operating time and run time.
TEMPERATURE_ABBREVIATIONS = {"ot", "yt", "rt", "dst", "gost"}
PATH_SEPARATOR = r"[.:/\\|](?![^\[(]*[\])])"  # Matches in a historian's tag, but not in a unit.
MAX_SIBLINGS = 6  # Three phases of two windings.


@dataclass(frozen=True)
class ChannelSpec:
    """A channel's physical quantity, valid range and column name patterns.

    A name matches if it has all meanings of one of `forms`, and no others except `free` and `loose`
    ones.
    """

    quantity: str
    low: float
    high: float
    forms: str  # Separated by commas.
    free: str = ""
    loose: str = ""
    vague: str = ""  # Ambiguous forms, used only if no other form matches.

    # A farm's files repeat their columns. The cache retains only channels, which are constants.
    @lru_cache(maxsize=8192)  # noqa: B019
    def calculate_match_cost(self, name: ParsedName, unknown_word_count: int) -> int | None:
        """Return the cost of matching `name` to this channel, or None if it does not match."""
        for forms, loose, cost in (
            (self.forms, self.loose, 0),
            (self.vague, "remote", VAGUE_FORM_COST),
        ):
            for form in (set(form.split()) for form in forms.split(",") if form):
                extra_meanings = (
                    name.meanings
                    - form
                    - {self.quantity, *self.free.split(), *ALWAYS_ALLOWED_MEANINGS}
                )
                if form <= name.meanings and extra_meanings <= set(loose.split()):
                    if cost and unknown_word_count:
                        return None
                    return (
                        cost
                        + LOOSE_WORD_COST * len(extra_meanings)
                        + UNKNOWN_WORD_COST * unknown_word_count
                    )
        return None


def _build_temperature_spec(forms: str, free: str = "", loose: str = "") -> ChannelSpec:
    temperature_forms = ",".join(
        f"{form} {sign}" for form in forms.split(",") for sign in ("temp", "heat")
    )
    # W may name a phase.
    return ChannelSpec("heat", -70, 220, temperature_forms, f"arc watts {free}", loose)


# In m/s, kW, kvar, A, rpm, degrees and °C. A value outside the range is treated as missing.
CHANNELS = {
    "wind_speed": ChannelSpec(
        "velocity", -0.5, 75, "wind speed, wind velocity", "nacelle ambient active",
        "remote hub side", vague="wind, velocity",
    ),
    "power": ChannelSpec(
        "watts", -500, 30_000, "power", "active wind current", "generator remote", vague="watts"
    ),
    "ambient_temp": ChannelSpec(
        "heat", -70, 60, "ambient temp, ambient heat", "arc", "nacelle remote hub",
        vague="temp, ambient",
    ),
    "rotor_speed": ChannelSpec(
        "turns", -5, 500, "rotor speed, rotor turns", "turning shaft wind", "blade",
        vague="turning speed, turns, shaft speed, hub speed",
    ),
    "pitch_angle": ChannelSpec(
        "arc", -30, 120, "pitch, blade angle", "blade angle rotor", "side"
    ),
    "generator_speed": ChannelSpec(
        "turns", -100, 5000, "generator speed, generator turns", "turning shaft"
    ),
    "reactive_power": ChannelSpec("vars", -30_000, 30_000, "reactive, vars", "power", "generator"),
    "current": ChannelSpec("amperes", -20_000, 20_000, "current", "phase watts", "generator"),
    "yaw_error": ChannelSpec(
        "arc", -360, 360, "relative, yaw error", "wind direction ambient angle yaw nacelle error"
    ),
    "wind_direction": ChannelSpec(
        "arc", -360, 720, "wind direction", "ambient absolute angle", "nacelle"
    ),
    "nacelle_direction": ChannelSpec(
        "arc", -1500, 1500, "nacelle direction, nacelle angle, yaw angle, yaw direction",
        "yaw nacelle absolute",
    ),
    "nacelle_temp": _build_temperature_spec("nacelle"),
    "spinner_temp": _build_temperature_spec("spinner"),
    "hub_temp": _build_temperature_spec("hub"),
    "hydraulic_oil_temp": _build_temperature_spec("hydraulic", "oil"),
    "gear_oil_temp": _build_temperature_spec("gear oil"),
    "generator_bearing_temp": _build_temperature_spec("generator bearing", "side"),
    "generator_winding_temp": _build_temperature_spec("winding,generator phase", "generator phase"),
}  # fmt: skip
# A name with an unknown word is accepted only for the main signals.
LENIENT_CHANNELS = (*CORE_CHANNELS, "rotor_speed", "pitch_angle")


def match_channels(captions: Mapping[str, str]) -> dict[str, list[str]]:
    """Return, for each channel, the columns whose `captions` match it at the lowest cost."""
    matches = _match_captions(captions)
    if matches.keys() >= set(ESSENTIAL_CHANNELS):
        return matches
    shortened = _remove_common_path(captions)
    return matches if shortened == captions else max(matches, _match_captions(shortened), key=len)


def is_uncertain_temperature(caption: str) -> bool:
    """Whether `caption` leaves open that its column is a temperature, or where it is taken."""
    parsed = parse_name(caption)
    return bool(
        parsed.abbreviations & TEMPERATURE_ABBREVIATIONS
    ) or parsed.meanings - ALWAYS_ALLOWED_MEANINGS <= {
        "temp",
        "heat",
        "arc",
    }


def _remove_common_path(captions: Mapping[str, str]) -> dict[str, str]:
    """Return `captions` without the leading path, such as `MAIN.stPlant.`, that most share."""
    paths = {column: re.split(PATH_SEPARATOR, caption) for column, caption in captions.items()}
    nested = [path for path in paths.values() if len(path) > 1]
    if len(nested) < 2 or 2 * len(nested) < len(captions):
        return dict(captions)
    depth = len(
        list(
            takewhile(
                lambda level: len(set(level)) == 1,
                zip(*(path[:-1] for path in nested), strict=False),
            )
        )
    )
    return {
        column: " ".join(path[depth:]) if depth and len(path) > 1 else captions[column]
        for column, path in paths.items()
    }


def _match_captions(captions: Mapping[str, str]) -> dict[str, list[str]]:
    phrases = {column: parse_name(caption) for column, caption in captions.items()}
    uses = Counter(word for parsed_name in phrases.values() for word in parsed_name.unknown)
    prefixes = {word for word, count in uses.items() if count > max(len(phrases) / 2, 1)}
    phrases = _remove_ambiguous_temperatures(phrases)
    matches = {}
    for name, channel in CHANNELS.items():
        costs = {}
        for column, parsed in phrases.items():
            unknown = len(parsed.unknown - prefixes)
            cost = channel.calculate_match_cost(parsed, unknown)
            if cost is None or unknown > MAX_UNKNOWN_WORDS * (name in LENIENT_CHANNELS):
                continue
            # "Power 2" is as likely as "Power" to be the one, while "Ws1" is a part of "Ws".
            numbered = bool(parsed.numbers) and name != "power"
            costs[column] = (
                cost + NUMBERED_COST * numbered + NOT_MEAN_COST * ("mean" not in parsed.meanings)
            )
        if costs:
            costs = _remove_moving_averages(costs, phrases)
            matches[name] = [
                column for column, cost in costs.items() if cost == min(costs.values())
            ]
    return matches


def _remove_ambiguous_temperatures(phrases: Mapping[str, ParsedName]) -> dict[str, ParsedName]:
    """Return `phrases` without abbreviations that may be counters, and probes such as `temp_1`."""
    follows_engie = any("ws" in parsed.abbreviations for parsed in phrases.values())
    remaining = {}
    for column, parsed in phrases.items():
        is_counter = parsed.abbreviations & TEMPERATURE_ABBREVIATIONS and not (
            follows_engie or parsed.meanings & {"mean", "heat"}
        )
        # A number with a letter is a height, and one that other signals have is the turbine's.
        is_numbered = parsed.numbers and all(map(str.isdigit, parsed.numbers))
        is_probe = (
            is_numbered
            and parsed.meanings - {"mean", "heat"} == {"temp"}
            and not any(
                other.numbers == parsed.numbers and "power" in other.meanings
                for other in phrases.values()
            )
        )
        if not (is_counter or is_probe):
            remaining[column] = parsed
    return remaining


def _remove_moving_averages(
    costs: dict[str, int], phrases: Mapping[str, ParsedName]
) -> dict[str, int]:
    """Return `costs` without the averages over several windows of a signal that is there itself."""
    windows = {column: phrases[column].window_seconds for column in costs}
    if set(windows.values()) <= {None, STANDARD_WINDOW_SECONDS}:
        return costs
    for preferred in (None, STANDARD_WINDOW_SECONDS):
        chosen = {column: cost for column, cost in costs.items() if windows[column] == preferred}
        if chosen and min(chosen.values()) <= min(costs.values()) + NOT_MEAN_COST:
            return chosen
    return costs


def are_redundant_sensors(channel: str, captions: list[str]) -> bool:
    """Return whether `captions` name equivalent sensors to average, such as three blade angles."""
    phrases = [parse_name(caption) for caption in captions]
    identifiers = [
        (parsed_name.numbers, "side" in parsed_name.meanings and parsed_name.words)
        for parsed_name in phrases
    ]
    # Masts are told apart by their height, and only one of those is the hub's.
    have_same_meanings = len({parsed_name.meanings - {"watts"} for parsed_name in phrases}) == 1
    distinguishing_numbers = {number for parsed_name in phrases for number in parsed_name.numbers}
    distinguishing_numbers -= set.intersection(
        *(set(parsed_name.numbers) for parsed_name in phrases)
    )
    are_small_numbers = all(
        not number.isdigit() or int(number) <= MAX_SIBLINGS for number in distinguishing_numbers
    )
    return (
        channel != "power"
        and have_same_meanings
        and are_small_numbers
        and len(set(identifiers)) == len(identifiers) <= MAX_SIBLINGS
    )
