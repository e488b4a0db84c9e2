"""The `bladenet node` commands."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from bladenet.cli import options, passwords
from bladenet.cli.display import build_table, create_console, format_ether, sanitize_text
from bladenet.cli.report import Currency, RatePerEther, parse_exchange_rate
from bladenet.errors import BadInput, BladenetError

if TYPE_CHECKING:
    from bladenet.node.federation_directory import FederationFile
from bladenet.tasks import TASKS

node = typer.Typer(no_args_is_help=True, help="Take part in a federation from your own host.")

NodeArgument = Annotated[Path, Argument(metavar="NODE", help="Your node's directory.")]
ChainUrlOption = Annotated[str, Option("--rpc", metavar="URL", help="The RPC URL of the chain.")]
HOST_AND_PORT = "HOST:PORT"


@node.command(epilog=passwords.HELP)
def init(
    context: typer.Context,
    path: NodeArgument,
    name: Annotated[str, Option(metavar="NAME", help="What the other members will call you.")],
    data: Annotated[
        Path | None,
        Option(
            metavar="PATH", help="Your files. They stay on this host. Your own task may need none."
        ),
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar=HOST_AND_PORT, help="Where to take links. Default: only dial out."),
    ] = None,
    advertise: Annotated[
        str | None, Option(metavar=HOST_AND_PORT, help="Where others dial. Default: as --listen.")
    ] = None,
    monitor: Annotated[
        str | None,
        Option(
            metavar=HOST_AND_PORT,
            help="Where to serve health, metrics and the report. Default: 127.0.0.1:7446.",
        ),
    ] = None,
    task: options.TaskName = None,
    label: options.Label = None,
    ignore: options.Ignore = None,
    events: options.Events = None,
    mapping: options.Mapping = None,
    config: options.Config = None,
    assignments: options.ReaderAssignments = None,
) -> None:
    """Make a key, and an application to hand to the other members."""
    from bladenet.node.config import parse_config
    from bladenet.node.membership.enrolment import create_node
    from bladenet.node.membership_request import COUNTING_KEYS
    from bladenet.node.node_directory import NodeDirectory
    from bladenet.settings import READER_KEYS, parse_settings

    raw_settings = options.collect_raw_settings(context)
    images = raw_settings["images"] if isinstance(raw_settings.get("images"), dict) else ()
    keys = raw_settings.keys() - {"images"} | {f"images.{key}" for key in images}
    if unsupported_keys := keys - {*READER_KEYS, *COUNTING_KEYS, "channels"}:
        raise BadInput(
            f"'{min(unsupported_keys)}' does not say how to read your files. The federation's "
            "settings go to `bladenet federation create`, and the node's own into node.toml"
        )
    settings, node_directory = parse_settings(raw_settings), NodeDirectory(path)
    reader_settings = settings.model_dump(
        mode="json", include={*READER_KEYS}, exclude_defaults=True
    )
    addresses = {"listen": listen, "advertise": advertise, "monitor": monitor}
    overrides = {key: address for key, address in addresses.items() if address is not None}
    if settings.task not in TASKS:
        # Pin the directory: a later working directory may hold an untrusted file of that name.
        overrides |= {"task": settings.task, "task_folder": str(Path.cwd())}
    node_config = parse_config({"name": name, "reading": reader_settings, **overrides})
    membership_request = create_node(
        node_directory, node_config, settings, lambda: passwords.read_password(new=True)
    )
    print(f"address {membership_request.address}")
    print(sanitize_text(f"{name} has {membership_request.profile.samples} labelled samples."))
    print(
        f"Hand {node_directory.membership_request} to the other members; it holds no secret and no "
        "row."
    )
    print(
        f"Back up {node_directory.keystore}, and send the address ether for the stake and for gas."
    )


@node.command()
def join(
    path: NodeArgument,
    federation: Annotated[Path, Argument(metavar="FEDERATION", help="The federation's directory.")],
    rpc: ChainUrlOption,
) -> None:
    """Check a federation against its contract, and agree to its terms."""
    from bladenet.audit.node import require_matching_contract
    from bladenet.node.federation_directory import read_federation_file
    from bladenet.node.membership import enrolment
    from bladenet.node.membership.overview import list_next_steps
    from bladenet.node.membership_request import read_membership_request
    from bladenet.node.node_directory import NodeDirectory

    node_directory = NodeDirectory(path)
    node_directory.read_config()
    federation_file = read_federation_file(federation)
    require_matching_contract(federation_file, rpc)
    steps = list_next_steps(
        federation_file,
        rpc,
        read_membership_request(node_directory.membership_request).member_address,
    )
    enrolment.join_federation(node_directory, federation, rpc)
    show_parameters(federation_file)
    print(*steps, sep="\n")


@node.command(epilog=passwords.HELP)
def run(path: NodeArgument, rate: RatePerEther = None, currency: Currency = None) -> None:
    """Train, vote, seal and watch for ice until stopped. The log is JSON lines, on stderr."""
    # Otherwise gRPC logs a plain-text line per failed handshake, which any client can cause.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    import structlog

    from bladenet.node.monitoring.status import configure_json_logging
    from bladenet.node.node_directory import NodeDirectory
    from bladenet.node.service import run_node
    from bladenet.report.live import LivePage
    from bladenet.report.request import ReportRequest

    configure_json_logging()
    node_directory = NodeDirectory(path)
    request = ReportRequest(str(path), parse_exchange_rate(rate, currency))
    node_directory.read_federation_file()  # Fail before the password prompt.
    try:
        with LivePage(request) as live:
            run_node(
                node_directory,
                passwords.prompt_and_unlock(node_directory.keystore),
                report=live.handle_request,
            )
    except BladenetError as error:
        structlog.get_logger().error("stopped", cause=str(error))
        raise typer.Exit(2 if isinstance(error, BadInput) else 1) from error


def show_parameters(federation_file: FederationFile) -> None:
    """Print the contract address, founders and contract parameters of `federation_file`."""
    genesis, domain = federation_file.genesis, federation_file.domain
    parameters, terminal = genesis.terms, create_console()
    terminal.print(f"contract 0x{domain.contract.hex()} on chain {domain.chain_id}", soft_wrap=True)
    founders = ((m.name, f"0x{m.address.hex()}", m.samples) for m in genesis.members)
    clients = [(p.name, f"0x{p.address.hex()}", p.samples) for p in genesis.parties]
    heading = "Steward" if clients else "Founder"
    terminal.print(build_table((heading, "Address", "Samples"), founders, text_columns=2))
    if clients:
        terminal.print("", build_table(("Party", "Address", "Samples"), clients, text_columns=2))
        terminal.print(
            f"Parties are paid in models, by {genesis.rules.measure} contribution, and "
            "need no ether. Stewards see every update and model, and stake and earn as follows."
        )
    terminal.print(
        f"{parameters.rounds} rounds of up to {parameters.round_seconds} s, "
        f"{parameters.min_interval_seconds} s apart, paid by {parameters.rule.name.lower()} with "
        f"at most {format_ether(parameters.round_cap)} ETH each. The stake is "
        f"{format_ether(parameters.min_stake)} ETH."
    )
