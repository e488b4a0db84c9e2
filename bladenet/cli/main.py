"""The `bladenet` command. It exits with 0 on success, 1 on a failure and 2 on bad input."""

import atexit
import gc
import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from bladenet.cli.audit import audit
from bladenet.cli.chain import chain
from bladenet.cli.data import data
from bladenet.cli.display import sanitize_text
from bladenet.cli.evaluate import evaluate
from bladenet.cli.export import export
from bladenet.cli.federation import federation
from bladenet.cli.node import node
from bladenet.cli.outputs import guard_commands
from bladenet.cli.predict import predict
from bladenet.cli.quote import quote
from bladenet.cli.report import report
from bladenet.cli.reproduce import reproduce
from bladenet.cli.robustness import MultiValueCommand, robustness
from bladenet.cli.run import run
from bladenet.cli.withdraw import withdraw
from bladenet.errors import BadInput, BladenetError

MODELS_PANEL = "Train and use a model"
MONEY_PANEL = "Money"
EXPERIMENTS_PANEL = "Experiments"
HOSTS_PANEL = "Across hosts"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for model_command in (run, predict, evaluate, report, export):
    app.command(rich_help_panel=MODELS_PANEL)(model_command)
for money_command in (quote, audit, withdraw, chain):
    app.command(rich_help_panel=MONEY_PANEL)(money_command)
app.command(cls=MultiValueCommand, rich_help_panel=EXPERIMENTS_PANEL)(robustness)
app.command(rich_help_panel=EXPERIMENTS_PANEL)(reproduce)
app.add_typer(data, name="data", rich_help_panel=MODELS_PANEL)
app.add_typer(node, name="node", rich_help_panel=HOSTS_PANEL)
app.add_typer(federation, name="federation", rich_help_panel=HOSTS_PANEL)
guard_commands(app)


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"bladenet {version('bladenet')}")
        raise typer.Exit


@app.callback()
def _bladenet(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Federated learning with no server: peers vote on updates, seal blocks and get paid.

    Start with `bladenet run --out runs/first`, which trains on simulated turbines.
    """


def _skip_final_collection() -> None:
    """Triton, which torch's optimisers import, would print each uncollected object as a leak."""
    if "triton" not in sys.modules:
        gc.freeze()


def _handle_sigterm(signal_number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + signal_number)


def main() -> None:
    """Run the command line, and map expected errors to a one-line message and an exit status."""
    # As an exception, SIGTERM unwinds the stack and so stops every child process.
    signal.signal(signal.SIGTERM, _handle_sigterm)
    # Importing torch creates millions of long-lived objects, which the collector would rescan.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    try:
        app()
    except (BladenetError, OSError) as error:  # A full disk is no bug, so it needs no traceback.
        print(f"bladenet: {sanitize_text(' '.join(str(error).splitlines()))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
