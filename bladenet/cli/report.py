"""The `bladenet report` command."""

import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from bladenet.cli import options
from bladenet.cli.display import sanitize_text
from bladenet.cli.outputs import require_suffix
from bladenet.errors import BadInput

if TYPE_CHECKING:
    from bladenet.report.request import ExchangeRate, ReportRequest

MAX_PRICE_PER_ETHER = 10**15
MAX_CURRENCY_LENGTH = 12

RatePerEther = Annotated[
    float | None, Option("--rate", metavar="PRICE", help="The price of one ether, in --currency.")
]
Currency = Annotated[
    str | None, Option(metavar="NAME", help="A currency, such as EUR, to show earnings in too.")
]
Serve = Annotated[bool, Option("--serve", help="Serve a live report on loopback.")]
Port = Annotated[
    int, Option(min=0, max=65535, metavar="PORT", help="The port for --serve. 0 takes a free one.")
]


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="The directory of a run or a node.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The page to write. Default: RUN/report.html.")
    ] = None,
    rate: RatePerEther = None,
    currency: Currency = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Where the data lie now, if they have moved.")
    ] = None,
    assignments: options.PathAssignments = None,
    defence: Annotated[
        str | None, Option(metavar="module:object", help="Your own defence, if the run used one.")
    ] = None,
    rpc: Annotated[
        str | None, Option(metavar="URL", help="The chain's RPC URL, if the run had --chain URL.")
    ] = None,
    serve: Serve = False,
    port: Port = 0,
) -> None:
    """Make one HTML page of a run or a node: alarms, learning, votes, pay and the audit."""
    from bladenet.report.request import ReportRequest
    from bladenet.settings import PATH_KEYS, read_raw_settings

    path_overrides = read_raw_settings(None, {"data": data}, assignments or ())
    if unsupported_keys := path_overrides.keys() - {*PATH_KEYS}:
        raise BadInput(
            f"--set takes only {', '.join(PATH_KEYS)} here, not '{min(unsupported_keys)}'"
        )
    paths = {key: str(path) for key, path in path_overrides.items()}
    request = ReportRequest(str(run), parse_exchange_rate(rate, currency), paths, defence, rpc)
    if serve and out:
        raise BadInput("--serve writes no file; give either it or --out")
    if serve:
        _serve_report(request, port)
    else:
        _require_no_port(port)
        _write_report(request, out or run / "report.html")


def parse_exchange_rate(rate: float | None, currency: str | None) -> ExchangeRate | None:
    """Validate `rate` and `currency`; return None if neither was given."""
    from bladenet.report.request import ExchangeRate

    if rate is None and currency is None:
        return None
    if rate is None or not currency:
        raise BadInput("--rate and --currency go together, as in --rate 2500 --currency EUR")
    if not 0 < rate <= MAX_PRICE_PER_ETHER:
        raise BadInput(
            f"--rate is the price of one ether, above 0 and up to {MAX_PRICE_PER_ETHER:.0e}, "
            f"not {rate:g}"
        )
    if len(currency) > MAX_CURRENCY_LENGTH or not currency.isprintable():
        raise BadInput(
            f"--currency takes a name of up to {MAX_CURRENCY_LENGTH} letters, such as EUR, "
            f"not {currency!r}"
        )
    return ExchangeRate(currency, Decimal(str(rate)))


@contextmanager
def serve_live_report(
    run: Path, raw_settings: Mapping[str, Any], serve: bool, port: int
) -> Iterator[None]:
    """If `serve` is set, serve the live report of `run` on `port` while the context is open."""
    if not serve:
        _require_no_port(port)
        yield
        return
    from bladenet.report.live import LivePage
    from bladenet.report.request import ReportRequest

    request = ReportRequest(str(run), defence=raw_settings.get("defence"))
    with LivePage(request) as live, live.serve_on_loopback(port) as url:
        print(f"The report is at {url} until the run ends.", flush=True)
        yield


def _require_no_port(port: int) -> None:
    if port:
        raise BadInput(f"--port {port} goes with --serve")


def _serve_report(request: ReportRequest, port: int) -> None:
    from bladenet.report.live import LivePage

    with LivePage(request) as live, live.serve_on_loopback(port) as url:
        live.wait_until_built()
        print(f"The report is at {url} until Ctrl-C.", flush=True)
        signal.pause()


def _write_report(request: ReportRequest, output_path: Path) -> None:
    require_suffix("--out", output_path, ".html", ".htm")

    from bladenet.report.page import build_page
    from bladenet.storage.files import open_user_output

    page = build_page(request)
    with open_user_output(output_path) as file:
        file.write(page.html)
    if page.no_alarms_reason:
        print(
            sanitize_text(
                f"It shows no alarms: {page.no_alarms_reason}. --data names data that have moved."
            )
        )
    print(sanitize_text(f"The report is in {output_path}"))
    if page.findings:
        print(f"Audit failed: {len(page.findings)} finding(s).")
        raise typer.Exit(1)
