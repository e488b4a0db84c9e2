"""The parameters of a report, which are also sent to the process that builds a live page."""

from decimal import Decimal
from typing import Any

from msgspec import Struct


class ExchangeRate(Struct, frozen=True):
    """The price of one ether in `currency`."""

    currency: str
    per_ether: Decimal


class ReportRequest(Struct, frozen=True):
    """The run or node `directory` to report on. `path_overrides` locates data that have moved.

    A run's user-defined `defence` is loaded only if it is named here.
    """

    directory: str
    rate: ExchangeRate | None = None
    path_overrides: dict[str, Any] = {}
    defence: str | None = None
    rpc: str | None = None  # A run on a remote chain never stores its URL.
