"""Field types for settings, which accept the forms that TOML and --set produce."""

from datetime import date, datetime
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

ONGOING = "ongoing"  # The value of `events_until` for an event list that is kept up to date.

Ether = Annotated[Decimal, Field(ge=0, le=10**6, decimal_places=18)]


def to_wei(ether: Decimal) -> int:
    """Convert `ether` to wei exactly, rounding down."""
    numerator, denominator = ether.as_integer_ratio()
    return numerator * 10**18 // denominator


def _coerce_list(value: object) -> object:
    """Accept `--set key=1,2` and `key = 1` as lists."""
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, list | tuple) else [value]


def _coerce_string_list(value: object) -> object:
    """Convert the items of `value` to strings, since codes and names may parse as numbers."""
    items = _coerce_list(value)
    return [str(item).strip() for item in items] if isinstance(items, list | tuple) else items


def _coerce_pairs(value: object) -> object:
    return sorted(value.items()) if isinstance(value, dict) else value


def _wrap_single_string(value: object) -> object:
    """Do not split on commas, which a column name may contain; several names need a TOML list."""
    return [value] if isinstance(value, str) else value


def _validate_coverage_end(value: object) -> str:
    """Return `value`, which may be a TOML date, as ONGOING or ISO 8601 text."""
    text = value.isoformat() if isinstance(value, date) else str(value)
    if text != ONGOING:
        try:
            datetime.fromisoformat(text)
        except ValueError:
            raise ValueError(f"expected 2024-03-31, 2024-03-31 18:00 or {ONGOING}") from None
    return text


def _validate_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("expected the name of a text encoding, such as cp1257") from None
    return name


CoverageEnd = Annotated[str, BeforeValidator(_validate_coverage_end)]
Encoding = Annotated[str, AfterValidator(_validate_encoding)]
NumberList = Annotated[tuple[float, ...], BeforeValidator(_coerce_list)]
StringList = Annotated[tuple[str, ...], BeforeValidator(_coerce_string_list)]
# Tables with free keys are held as pairs, so that settings can be hashed.
ColumnNames = Annotated[
    tuple[tuple[str, Annotated[tuple[str, ...], BeforeValidator(_wrap_single_string)]], ...],
    BeforeValidator(_coerce_pairs),
    PlainSerializer(dict),
]
Units = Annotated[
    tuple[tuple[str, str], ...], BeforeValidator(_coerce_pairs), PlainSerializer(dict)
]
GameValue = Annotated[float, Field(ge=0, le=10**4)]
# One value per peer, in the order of the data; a shorter list is repeated.
PerPeerValues = Annotated[
    tuple[Annotated[float, Field(ge=0.001, le=10**4)], ...],
    BeforeValidator(_coerce_list),
    Field(min_length=1),
]


class SettingsTable(BaseModel):
    """A frozen TOML table of settings that rejects unknown keys, infinity and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
