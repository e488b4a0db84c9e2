"""Renders the Jinja templates, with every value escaped."""

from base64 import b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from hashlib import sha256

from jinja2 import Environment, PackageLoader, StrictUndefined

from bladenet.report.request import ExchangeRate


def render_template(template: str, values: Mapping[str, object]) -> bytes:
    """Render `template` with `values`, as UTF-8."""
    # A file name may hold undecodable bytes.
    return _get_environment().get_template(template).render(values).encode(errors="replace")


def format_date(seconds: float, date_format: str = "%-d %b %Y") -> str:
    """Format the Unix time `seconds` in UTC with the strftime pattern `date_format`."""
    return datetime.fromtimestamp(seconds, UTC).strftime(date_format)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("bladenet.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "ether": lambda wei: _format_number(Decimal(wei).scaleb(-18), 6),
        "worth": _format_currency,
        "number": _format_number,
        "counted": _format_count,
        "dated": format_date,
    }
    environment.globals["script_hash"] = _hash_script(environment)
    return environment


def _hash_script(environment: Environment) -> str:
    """The page's content security policy lets this script run, and no other."""
    script = environment.get_template("refresh.js").render()
    return b64encode(sha256(script.encode()).digest()).decode()


def _format_currency(wei: int, rate: ExchangeRate) -> str:
    amount = _format_number(Decimal(wei).scaleb(-18) * rate.per_ether, 2)
    return f"{amount} {rate.currency}"


def _format_number(value: Decimal | float, decimals: int = 0) -> str:
    return f"{value:z,.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
