"""Parses a column of times into Unix seconds, and rejects ambiguous formats."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bladenet.data.exports.cells import InvalidCellError
from bladenet.data.records import SECONDS_PER_DAY
from bladenet.errors import BadInput

RARE_DATE_FORMATS = ("%m.%d.%Y", "%y.%m.%d")  # Accepted only on evidence from the rows.
DATE_FORMATS = (
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y %m %d", "%Y%m%d", "%Y年%m月%d日", "%Y-%B-%d",
    "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %m %Y", "%m %d %Y",
    "%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d",
    "%d %B %Y", "%d-%B-%Y", "%d/%B/%Y", "%d. %B %Y", "%d%B%Y", "%d-%B-%y", "%d %B %y",
    "%B %d, %Y", "%B %d %Y", "%A, %B %d, %Y", "%A, %d %B %Y", "%A %d %B %Y",
    *RARE_DATE_FORMATS,
)  # fmt: skip
# The pattern of each date directive. Any other matches one or two digits.
DATE_FIELDS = {"%Y": r"\d{4}", "%B": "[A-Za-z]+", "%A": "[A-Za-z]+"}
TIME_OF_DAY_PATTERN = re.compile(
    r"((?P<joint>[ ,Tt_:-]{0,2})\d\d?(?P<mark>[:.]?)\d\d?"
    r"(?P<second>(?P=mark)\d\d?(?P<fraction>\.\d+)?)?((?P<space> ?)(?P<half>[AaPp][Mm]))?)?"
    r"(?P<zone>[Zz]| UTC| GMT| ?)(?P<offset>[-+][\d:]+)?"
)
END_OF_DAY = r"([ T])24:00"
FRACTION_AFTER_COLON = r"([ T]\d\d?:\d\d:\d\d)[:,](\d)"
MAX_TIMESTAMP_LENGTH = 60
# Per column. Spreadsheets omit midnight, and loggers omit a zero fraction.
MAX_FORMATS_PER_COLUMN = 8
# `%Y` also matches a two-digit year, which then falls far outside this range.
PLAUSIBLE_RANGE_SECONDS = (-2.2e9, 7.3e9)
# Swapping day and month turns each midnight into a jump of a month.
MAX_SPAN_RATIO = 8
UNIX_RANGE_SECONDS = (3e8, 4e9)  # From 1979 to 2096.
EXCEL_RANGE_DAYS = (29_000, 70_000)
EXCEL_UNIX_EPOCH_DAY = 25_569
UTC_OFFSET_PATTERN = re.compile(r"(?i)(?:utc|gmt)? ?(?:([-+])([01]?\d)(?::?([0-5]\d))?)?")


@dataclass(frozen=True)
class Timestamps:
    """The times of a column in seconds, with the time zone needed to format them."""

    seconds: NDArray[np.float64]
    has_timestamps: bool = True  # False if the values are a counter with an unknown unit.
    zone: tzinfo | None = None  # None if unspecified.
    text: pl.Series | None = None  # Kept where each cell has its own offset.

    def format_row(self, row: int) -> str | float:
        """Return the time of `row` in ISO 8601 in the file's zone, or a counter's value."""
        if not self.has_timestamps:
            return float(self.seconds[row])
        zone = self.zone
        if self.text is not None and (offset := re.search(r"[-+][\d:]+$", self.text[row])):
            zone = parse_time_zone(offset[0])
        moment = datetime.fromtimestamp(self.seconds[row], zone or UTC)
        return (moment if zone else moment.replace(tzinfo=None)).isoformat()


def parse_time_zone(name: str) -> tzinfo:
    """Parse `name` as a UTC offset or an IANA time zone."""
    if name and (offset := UTC_OFFSET_PATTERN.fullmatch(name)):
        utc_offset = timedelta(hours=int(offset[2] or 0), minutes=int(offset[3] or 0))
        return timezone(-utc_offset if offset[1] == "-" else utc_offset)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError) as error:
        raise BadInput(f"time_zone '{name}' is not like Europe/Oslo or UTC+01:00") from error


def find_declared_zone(caption: str, title: str) -> tzinfo | None:
    """Return the zone in a `caption` like `Time (UTC+1)` or a `title` like `Time zone: UTC`."""
    name = r"((?:utc|gmt)(?: ?[-+][01]?\d(?::?[0-5]\d)?)?(?![a-z\d])|[a-z]+/[a-z_]+)"
    in_caption = re.search(rf"(?i)(?<![a-z])(?=utc|gmt){name}", caption)
    if zone_match := in_caption or re.search(rf"(?i)time[ _]?zone\W+{name}", title):
        try:
            return parse_time_zone(zone_match[1].title())
        except BadInput:
            return None
    return None


def parse_timestamps(
    column: pl.Series,
    date_format: str | None,
    zone: tzinfo | None,
    machines: pl.Series | None = None,
    is_regular: bool = True,
) -> Timestamps:
    """Parse `column` as dates, Unix times, spreadsheet days or a plain counter.

    `zone` applies to times without one. `is_regular` says that rows come at a fixed step, unlike
    events. `machines` separates the rows of each machine when a daylight saving hour repeats.
    """
    if column.is_empty():
        return Timestamps(np.zeros(0))
    if column.dtype in (pl.Datetime, pl.Date):
        if column_zone := getattr(column.dtype, "time_zone", None):
            return Timestamps(_to_unix_seconds(column), zone=parse_time_zone(column_zone))
        local_seconds = _to_unix_seconds(column)
    else:
        numeric_values = _parse_numeric_times(column) if date_format is None else None
        if numeric_values is None:
            text = column.cast(pl.String)
            local_seconds, time_format = _parse_text_times(text, date_format, is_regular)
            if re.search("[zZ]|UTC|GMT", time_format):
                return Timestamps(
                    local_seconds, zone=UTC, text=text if "#z" in time_format else None
                )
        elif _are_spreadsheet_days(numeric_values, is_regular):
            local_seconds = np.round((numeric_values - EXCEL_UNIX_EPOCH_DAY) * SECONDS_PER_DAY)
        else:
            per_second = (
                n
                for n in (1, 1e3, 1e6, 1e9)
                if _are_within_range(numeric_values / n, *UNIX_RANGE_SECONDS)
            )
            unit = next(per_second, None)
            return (
                Timestamps(numeric_values / unit, zone=UTC)
                if unit
                else Timestamps(numeric_values, has_timestamps=False)
            )
    return Timestamps(
        _convert_to_utc(local_seconds, zone, machines) if zone else local_seconds, zone=zone
    )


def _to_unix_seconds(moments: pl.Series) -> NDArray[np.float64]:
    return (moments.dt.epoch("us") / 1e6).to_numpy(writable=True)


def _are_within_range(numbers: NDArray[np.float64], low: float, high: float) -> bool:
    return bool(low <= numbers.min() and numbers.max() <= high)


def _are_spreadsheet_days(numbers: NDArray[np.float64], is_regular: bool) -> bool:
    """Signals have many rows a day, which distinguishes serial days from a counter."""
    dense = np.ptp(numbers) < len(numbers) / 4
    return _are_within_range(numbers, *EXCEL_RANGE_DAYS) and bool(
        not is_regular or (dense and (numbers % 1).any())
    )


def _parse_numeric_times(column: pl.Series) -> NDArray[np.float64] | None:
    """Return `column` as numbers, or None if it holds dates."""
    first = str(column[0]).strip()
    compact_date = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(([0-2]\d[0-5]\d)([0-5]\d)?)?"
    if re.fullmatch(compact_date, first) or not re.fullmatch(r"[-+\d.,e]+", first):
        return None
    if not column.dtype.is_numeric():
        column = column.cast(pl.String).str.strip_chars().str.replace(",", ".")
    numeric_values = column.cast(pl.Float64, strict=False).to_numpy()
    return numeric_values if np.isfinite(numeric_values).all() else None


def _parse_text_times(
    text: pl.Series, date_format: str | None, is_regular: bool
) -> tuple[NDArray[np.float64], str]:
    """Return the seconds of `text` in the file's local time, and the format of its first cell."""
    expected_format = "a time in a known spelling; give one with --set date_format='%d/%m/%Y %H:%M'"
    if date_format and not np.isnan(_parse_with_variants(text[:1], "", date_format)[0]):
        candidates = {date_format: _parse_with_variants(text, "", date_format)}
    else:
        # An owner's logs and exports format times differently, but share the day-month order.
        full_formats = {
            date_part_format: candidate
            for date_part_format in DATE_FORMATS
            if (candidate := _infer_format(text[0], date_part_format))
        }
        agreeing = [
            date_part_format
            for date_part_format in full_formats
            if _get_field_order(date_part_format) == _get_field_order(date_format or "")
        ]
        candidates = {
            full_formats[date_part_format]: _parse_with_variants(
                text, date_part_format, full_formats[date_part_format]
            )
            for date_part_format in agreeing or full_formats
        }
    if not candidates:
        raise InvalidCellError(text, 0, expected_format)
    complete = {
        time_format: candidate
        for time_format, candidate in candidates.items()
        if not np.isnan(candidate).any()
    }
    if not complete:
        raise InvalidCellError(
            text,
            max(int(np.isnan(candidate).argmax()) for candidate in candidates.values()),
            expected_format,
        )
    spans = {time_format: np.ptp(candidate) for time_format, candidate in complete.items()}
    max_span = MAX_SPAN_RATIO * min(spans.values()) if is_regular else np.inf
    likely = [time_format for time_format in complete if spans[time_format] <= max_span]
    chosen, *others = [
        candidate for candidate in likely if not candidate.startswith(RARE_DATE_FORMATS)
    ] or likely
    for time_format in others:
        if not np.array_equal(complete[time_format], complete[chosen]):
            raise BadInput(
                f"column '{text.name}': '{text[0]}' may have the day or the month first; "
                f"choose with --set date_format='{chosen}' or '{time_format}'"
            )
    return complete[chosen], chosen


def _get_field_order(time_format: str) -> list[str]:
    return re.findall("%([dmy])", time_format.replace("%Y", "%y"))


def _parse_with_variants(
    text: pl.Series, date_part_format: str, time_format: str
) -> NDArray[np.float64]:
    """Parse `text`, allowing other time-of-day formats. Another date or zone format gives NaN."""
    seconds = _parse_with_format(text, time_format)
    if len(unparsed_rows := np.flatnonzero(np.isnan(seconds))):
        seconds[unparsed_rows] = _parse_nonstandard(text.gather(unparsed_rows), time_format)
    for _ in range(MAX_FORMATS_PER_COLUMN):
        unparsed_rows = np.flatnonzero(np.isnan(seconds))
        other = (
            _infer_format(text[int(unparsed_rows[0])], date_part_format)
            if len(unparsed_rows) and date_part_format
            else None
        )
        if other is None or ("z" in other.lower()) != ("z" in time_format.lower()):
            break
        seconds[unparsed_rows] = _parse_nonstandard(text.gather(unparsed_rows), other)
    return seconds


def _parse_nonstandard(text: pl.Series, time_format: str) -> NDArray[np.float64]:
    """Like `_parse_with_format`, but also accept `24:00` and a fraction after a colon or comma."""
    standard = text.str.replace(END_OF_DAY, "${1}00:00").str.replace(FRACTION_AFTER_COLON, "$1.$2")
    return np.asarray(
        _parse_with_format(standard, time_format)
        + SECONDS_PER_DAY * text.str.contains(END_OF_DAY).to_numpy()
    )


def _infer_format(cell: str, date_part_format: str) -> str | None:
    """Return the format of `cell` if it starts with `date_part_format`; polars infers too few."""
    cell = re.sub(FRACTION_AFTER_COLON, r"\1.\2", cell.strip()[:MAX_TIMESTAMP_LENGTH])
    date_match = re.match(_build_date_pattern(date_part_format), cell)
    if not (time_match := date_match and TIME_OF_DAY_PATTERN.fullmatch(cell, date_match.end())):
        return None
    time_format = date_part_format
    if time_match["joint"] is not None:
        fields = [
            "%I" if time_match["half"] else "%H",
            "%M",
            *(["%S"] if time_match["second"] else []),
        ]
        time_format += (
            time_match["joint"]
            + time_match["mark"].join(fields)
            + "%.f" * bool(time_match["fraction"])
        )
        time_format += f"{time_match['space']}%p" if time_match["half"] else ""
    time_format += time_match["zone"] + "%#z" * bool(time_match["offset"])
    return None if np.isnan(_parse_nonstandard(pl.Series([cell]), time_format)[0]) else time_format


@cache
def _build_date_pattern(date_part_format: str) -> str:
    return re.sub(
        r"%\w", lambda field: DATE_FIELDS.get(field[0], r"\d\d?"), re.escape(date_part_format)
    )


def _parse_with_format(text: pl.Series, time_format: str) -> NDArray[np.float64]:
    try:
        parsed = text.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
    except pl.exceptions.PolarsError as error:
        raise BadInput(
            f"date_format '{time_format}' is not a strftime pattern for a time"
        ) from error
    seconds = _to_unix_seconds(parsed)
    seconds[(seconds < PLAUSIBLE_RANGE_SECONDS[0]) | (seconds > PLAUSIBLE_RANGE_SECONDS[1])] = (
        np.nan
    )
    return seconds


def _convert_to_utc(
    local_seconds: NDArray[np.float64], zone: tzinfo, machines: pl.Series | None
) -> NDArray[np.float64]:
    if not isinstance(zone, ZoneInfo):
        return local_seconds - (zone.utcoffset(None) or timedelta()).total_seconds()
    earlier = _localize_times(local_seconds, zone, "earliest")
    # A logger that stamps each interval at its end writes the instant of the DST transition.
    skipped = np.flatnonzero(np.isnan(earlier))
    earlier[skipped] = _localize_times(local_seconds[skipped] - 1, zone, "earliest") + 1
    for row in np.flatnonzero(np.isnan(earlier))[:1]:
        raise BadInput(
            f"{Timestamps(local_seconds).format_row(int(row))} does not exist in {zone.key}; if "
            "the clock ignores summer time, give its offset, as in --set time_zone=UTC+1"
        )
    # When DST ends an hour repeats. The repeat begins where a machine's timestamps decrease.
    later = _localize_times(local_seconds, zone, "latest")
    ambiguous_rows = np.flatnonzero(later > earlier)[
        :: -1 if local_seconds[-1] < local_seconds[0] else 1
    ]
    rows = pl.DataFrame(
        {
            "clock": local_seconds[ambiguous_rows],
            "day": local_seconds[ambiguous_rows] // SECONDS_PER_DAY,
        }
    ).with_columns(machine=pl.lit("") if machines is None else machines.gather(ambiguous_rows))
    stepped_back = (pl.col("clock") <= pl.col("clock").cum_max().shift()).over("machine", "day")
    second_pass = ambiguous_rows[rows.select(stepped_back.fill_null(False)).to_series().to_numpy()]
    earlier[second_pass] = later[second_pass]
    return earlier


def _localize_times(
    local_seconds: NDArray[np.float64], zone: ZoneInfo, ambiguity_policy: str
) -> NDArray[np.float64]:
    naive = pl.Series(np.round(local_seconds * 1e6).astype(np.int64)).cast(pl.Datetime("us"))
    ambiguous = pl.Series([ambiguity_policy])
    return _to_unix_seconds(
        naive.dt.replace_time_zone(zone.key, ambiguous=ambiguous, non_existent="null")
    )
