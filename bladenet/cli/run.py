"""The `bladenet run` command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from bladenet.cli import options, passwords
from bladenet.cli.report import Port, Serve, serve_live_report
from bladenet.errors import BadInput

Consensus = Annotated[
    str | None,
    Option(
        metavar="pos|pow",
        help="Pick each block's miner by proof of stake or of work. Default: pos.",
    ),
]
Difficulty = Annotated[
    int | None, Option(metavar="BITS", help="The leading zero bits that pow asks for. Default: 12.")
]
Threshold = Annotated[
    float | None,
    Option(
        metavar="POINTS",
        help="The percentage points of quality that an update may cost a validator. "
        "Default: 15, or 30 for images.",
    ),
]
Attack = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="What hostile peers do, such as noise or sign-flip, or your own module:object.",
    ),
]
Attackers = Annotated[
    float | None, Option(metavar="SHARE", help="The share of peers that are hostile: 0.4 is 40%.")
]
Chain = Annotated[
    str | None,
    Option(
        metavar="NAME|URL",
        help="Where pay is settled: ganache, anvil, none (in memory) or an RPC URL. "
        "Default: ganache.",
    ),
]
Keystore = Annotated[
    Path | None,
    Option(metavar="FILE", help=f"The key that pays, with --chain URL. {passwords.HELP}"),
]
Transport = Annotated[
    str | None,
    Option(
        metavar="local|grpc",
        help="grpc runs each peer as a node of its own, on loopback. Default: local.",
    ),
]
Resume = Annotated[
    bool, Option("--resume", help="Go on with an interrupted run, from its last final block.")
]


def run(
    context: typer.Context,
    out: Annotated[Path, Option(metavar="RUN", help="A new directory for the run.")],
    config: options.Config = None,
    data: options.Data = None,
    test: options.Test = None,
    label: options.Label = None,
    ignore: options.Ignore = None,
    events: options.Events = None,
    mapping: options.Mapping = None,
    task: options.TaskName = None,
    peers: options.Peers = None,
    rounds: options.Rounds = None,
    seed: options.Seed = None,
    roles: options.Roles = None,
    consensus: Consensus = None,
    difficulty: Difficulty = None,
    threshold: Threshold = None,
    defence: options.DefenceName = None,
    attack: Attack = None,
    attackers: Attackers = None,
    chain: Chain = None,
    keystore: Keystore = None,
    transport: Transport = None,
    incentive: options.Incentive = None,
    budget: options.Budget = None,
    processes: options.Processes = None,
    engine: options.Engine = None,
    device: options.Device = None,
    assignments: options.Assignments = None,
    resume: Resume = False,
    serve: Serve = False,
    port: Port = 0,
) -> None:
    """Train with N peers on this machine, and pay them."""
    from bladenet.api.plugin_names import extract_plugins
    from bladenet.api.running import check_final_model, get_chain_url, run_from_settings
    from bladenet.cli.display import create_console, sanitize_text
    from bladenet.cli.live_view import LiveView
    from bladenet.cli.run_view import show_summary

    raw_settings = options.collect_raw_settings(context)
    _, allowed_plugins = extract_plugins(raw_settings)
    buyer = partial(passwords.prompt_and_unlock, keystore) if keystore else None
    with (
        serve_live_report(out, raw_settings, serve, port),
        _warn_about_locked_funds(out, get_chain_url(raw_settings)),
        LiveView(create_console()) as view,
    ):
        summary = run_from_settings(
            raw_settings, allowed_plugins, out, resume=resume, load_buyer_key=buyer, observer=view
        )
    show_summary(summary, out)
    if warning := check_final_model(summary, out):
        print(f"bladenet: warning: {sanitize_text(warning)}", file=sys.stderr)


@contextmanager
def _warn_about_locked_funds(output_directory: Path, url: str | None) -> Iterator[None]:
    """On failure of a run on the chain at `url`, tell the user how to recover its ether."""
    from bladenet.storage.run_directory import RunDirectory

    try:
        yield
    except BaseException as error:
        if (
            url
            and not isinstance(error, BadInput)
            and RunDirectory(output_directory).store.read_genesis()
        ):
            print(
                f"The run may still hold your ether, so keep {output_directory}. "
                "`run --resume` finishes it, and `withdraw --rpc` gives it up; "
                "both return what is left.",
                file=sys.stderr,
            )
        raise
