"""The `bladenet federation` commands."""

import json
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from bladenet.cli import options, passwords
from bladenet.cli.display import build_table, create_console, format_ether, sanitize_text
from bladenet.cli.node import ChainUrlOption, NodeArgument, show_parameters
from bladenet.errors import BadInput

if TYPE_CHECKING:
    from bladenet.node.federation_directory import FederationFile
    from bladenet.node.membership.governance import Governance, SignatureCount
    from bladenet.node.membership_request import MembershipRequest

federation = typer.Typer(no_args_is_help=True, help="Found and govern a federation across hosts.")

DirectoryArgument = Annotated[
    Path,
    Argument(
        metavar="NODE|FEDERATION", help="Your node's directory, or the federation's with --rpc."
    ),
]
RpcOverrideOption = Annotated[
    str | None,
    Option("--rpc", metavar="URL", help="The RPC URL of the chain. Default: the node's."),
]
PROPOSAL_FILE_HELP = "The signatures so far. Hand it on until a majority has signed."
ProposalFileOption = Annotated[Path, Option(metavar="FILE", help=PROPOSAL_FILE_HELP)]
ScoresOption = Annotated[
    list[Path] | None,
    Option(
        metavar="RUN", help="A run scored by GANT, or its scores.json. Refuses whom it flagged."
    ),
]


@federation.command(epilog=passwords.HELP)
def create(
    context: typer.Context,
    path: NodeArgument,
    applications: Annotated[
        list[Path],
        Argument(metavar="APPLICATION...", help="The other founders' application.json files."),
    ],
    rpc: ChainUrlOption,
    out: Annotated[Path, Option(metavar="FEDERATION", help="A new directory, to hand to members.")],
    budget: Annotated[str | None, Option(metavar="ETH", help="What you put in escrow.")] = None,
    task: Annotated[
        str | None,
        Option(metavar="NAME", help="What to learn. Default: what the founders applied with."),
    ] = None,
    rounds: options.Rounds = None,
    incentive: options.Incentive = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    scores: ScoresOption = None,
) -> None:
    """Deploy the contract, with yourself and the applicants as its founders."""
    from bladenet.node.membership.deployment import build_shared_settings, create_federation
    from bladenet.node.membership_request import read_membership_request
    from bladenet.node.node_directory import NodeDirectory

    node_directory = NodeDirectory(path)
    node_directory.read_config()
    local_request = read_membership_request(node_directory.membership_request)
    founders = [
        local_request,
        *(
            request
            for request in map(read_membership_request, applications)
            if request != local_request
        ),
    ]
    settings = build_shared_settings(options.collect_raw_settings(context), founders)
    if settings.contribution == "gant" or settings.gant != type(settings.gant)():
        raise BadInput("GANT scores and pays only in `bladenet run`; --scores checks its flags")
    _check_gant_flags(founders, scores)
    key = passwords.prompt_and_unlock(node_directory.keystore)
    show_parameters(create_federation(node_directory, key, founders, settings, url=rpc, out=out))
    print(f"Hand {out} to every founder. Each, you too, then runs `bladenet node join`.")


@federation.command(epilog=passwords.HELP)
def admit(
    path: NodeArgument,
    application: Annotated[
        Path, Argument(metavar="APPLICATION", help="The newcomer's application.json.")
    ],
    petition: ProposalFileOption,
    scores: ScoresOption = None,
) -> None:
    """Sign for a newcomer. The signature that makes a majority admits it."""
    from bladenet.node.membership_request import read_membership_request

    applicant = read_membership_request(application)
    _check_gant_flags([applicant], scores)
    _show_signature_count(_open_governance(path).admit_member(applicant, petition), petition)


@federation.command(epilog=passwords.HELP)
def remove(
    path: NodeArgument,
    member: Annotated[str, Argument(metavar="MEMBER", help="Its name or its address.")],
    petition: ProposalFileOption,
) -> None:
    """Sign for a member's removal. It keeps its stake and its pay."""
    governance = _open_governance(path)
    # An address comes first: a member could take another's address as its name.
    address = (
        options.parse_address(member, "MEMBER")
        if member[:2] == "0x"
        else governance.find_member(member)
    )
    if address is None:
        raise BadInput(f"no one member is named '{member}'; see `bladenet federation status`")
    _show_signature_count(governance.remove_member(address, petition), petition)


@federation.command(epilog=passwords.HELP)
def close(
    path: NodeArgument,
    petition: Annotated[Path | None, Option(metavar="FILE", help=PROPOSAL_FILE_HELP)] = None,
) -> None:
    """Pay the debts, and free stakes and refunds. While rounds remain, it takes a majority."""
    _show_signature_count(_open_governance(path).close_federation(petition), petition)


@federation.command(epilog=passwords.HELP)
def fund(
    path: DirectoryArgument,
    amount: Annotated[str, Argument(metavar="ETH", help="The amount to add.")],
    rpc: RpcOverrideOption = None,
    keystore: Annotated[
        Path | None, Option(metavar="FILE", help="The key that pays. Default: the node's.")
    ] = None,
) -> None:
    """Add to the escrow. What is left at closing goes back in proportion to deposits."""
    from platformdirs import user_state_path

    from bladenet.chain.federation import FederationContract
    from bladenet.chain.rpc import RpcClient
    from bladenet.node.membership.deposit import deposit_once
    from bladenet.node.node_directory import NodeDirectory

    deposit, (federation_file, url), node = (
        _parse_ether_amount(amount),
        _resolve_federation(path, rpc),
        NodeDirectory(path),
    )
    if keystore is None and not node.exists():
        raise BadInput("name the paying key with --keystore")
    contract = FederationContract.from_address(RpcClient(url), federation_file.domain.contract)
    if contract.call_view("closed"):
        raise BadInput("the federation has closed")
    key = passwords.prompt_and_unlock(keystore or node.keystore)
    directory = node.path if node.exists() else user_state_path("bladenet")
    if not deposit_once(contract, key, deposit, directory):
        print(f"Your interrupted deposit of {amount} ETH was mined, so nothing more was sent.")
    print(f"The escrow now holds {format_ether(contract.call_view('inEscrow'))} ETH.")


@federation.command()
def status(
    path: DirectoryArgument, rpc: RpcOverrideOption = None, as_json: options.AsJson = False
) -> None:
    """Show the round, the escrow and the members, as of the chain's latest block."""
    from bladenet.node.membership.overview import build_overview

    state = build_overview(*_resolve_federation(path, rpc))
    if as_json:
        print(json.dumps(state, indent=2))
    else:
        _show_status(state)


def _check_gant_flags(
    applicants: Sequence[MembershipRequest], scores: Sequence[Path] | None
) -> None:
    """Raise `BadInput` if a score sheet in `scores` flags one of `applicants`."""
    from bladenet.incentives.parameters import PPM
    from bladenet.storage.scoresheet import read_scores

    for source in scores or ():
        sheet = read_scores(source).sheet
        for applicant in applicants:
            name = applicant.profile.name
            member_scores = sheet.find_member_scores(
                applicant.member_address, applicant.profile.name
            )
            for score in filter(lambda score: score.flagged, member_scores):
                reason = score.flaw or f"it scored only {score.score_ppm / PPM:.3f}"
                raise BadInput(
                    f"{source} flags {name}: {reason}. To sign all the same, leave out --scores"
                )
            print(
                sanitize_text(
                    f"{source} {'does not flag' if member_scores else 'did not score'} {name}."
                )
            )


def _resolve_federation(path: Path, rpc: str | None) -> tuple[FederationFile, str]:
    from bladenet.node.federation_directory import read_federation_file
    from bladenet.node.node_directory import NodeDirectory

    if (node := NodeDirectory(path)).exists():
        return node.read_federation_file(), rpc or node.get_rpc_url()
    federation_file = read_federation_file(path)
    if rpc is None:
        raise BadInput("a federation's directory holds no RPC URL; give --rpc")
    return federation_file, rpc


def _open_governance(path: Path) -> Governance:
    from bladenet.node.membership.governance import Governance
    from bladenet.node.node_directory import NodeDirectory

    node = NodeDirectory(path)
    return Governance(
        node.get_rpc_url(), node.read_federation_file(), passwords.prompt_and_unlock(node.keystore)
    )


def _show_signature_count(count: SignatureCount, proposal_path: Path | None) -> None:

    if count.has_majority:
        print(sanitize_text(f"Done: {count.motion}."))
    else:
        print(sanitize_text(f"Signed: {count.motion}."))
        print(
            f"{count.signed} of {count.needed} signatures. Hand {proposal_path} to another member."
        )


def _parse_ether_amount(amount: str) -> int:
    from bladenet.settings import to_wei

    try:
        if 0 < (ether := Decimal(amount)) <= 10**6 and ether == round(ether, 18):
            return to_wei(ether)
    except InvalidOperation:
        pass
    raise BadInput(f"'{amount}' is not an amount of ether, above 0 and up to a million")


def _show_status(state: dict[str, Any]) -> None:
    """Print the round, escrow and members from the federation's `state`."""
    from bladenet.node.membership.overview import DIALS_OUT

    terminal = create_console()
    terminal.print(
        f"{state['contract']} is {state['state']}, after {state['height']} of {state['rounds']} "
        f"rounds. It holds {format_ether(state['in_escrow'])} ETH in escrow, and owes "
        f"{format_ether(state['unpaid_debt'])}."
    )
    members = state["members"]
    # Two tables, because an address leaves little room in 80 columns.
    rows = ((member["name"], member["address"], member["endpoint"]) for member in members)
    terminal.print(build_table(("Member", "Address", "Endpoint"), rows, text_columns=3), "")
    amounts = ("stake", "credit", "balance")
    balance_rows = (
        (member["name"], member["status"], *(format_ether(member[f"{key}_wei"]) for key in amounts))
        for member in members
    )
    headings = ("Member", "Status", *(f"{key.title()} ETH" for key in amounts))
    terminal.print(build_table(headings, balance_rows, text_columns=2))
    if {member["endpoint"] for member in members if member["status"] != "gone"} == {DIALS_OUT}:
        terminal.print("All only dial out, so none can link. Set 'listen' in one node.toml.")
