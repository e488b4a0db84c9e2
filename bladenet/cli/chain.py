"""The `bladenet chain` command."""

from enum import StrEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from bladenet.cli import options
from bladenet.cli.display import format_ether
from bladenet.errors import BadInput

if TYPE_CHECKING:
    from bladenet.chain.local import ChainKind, LocalChain

# A call sees the last block's timestamp, so an idle chain must keep mining.
IDLE_BLOCK_SECONDS = 60
PRACTICE_ONLY_OPTIONS = ("kind", "host", "block_seconds")


class ChainKindOption(StrEnum):
    """The values of `--kind`."""

    GANACHE = "ganache"
    ANVIL = "anvil"


def chain(
    context: typer.Context,
    run: options.OptionalRun = None,
    practice: Annotated[
        Path | None,
        Option(metavar="DIR", help="Start a practice chain in this directory, or resume it."),
    ] = None,
    fund: Annotated[
        list[str] | None,
        Option(metavar="WHO", help="An address, application or node to give play money."),
    ] = None,
    rpc: Annotated[
        str | None, Option(metavar="URL", help="A running practice chain, on which to --fund.")
    ] = None,
    kind: Annotated[
        ChainKindOption | None,
        Option(metavar="ganache|anvil", help="The program. Default: the directory's, or ganache."),
    ] = None,
    host: Annotated[
        str | None,
        Option(
            metavar="IPV4",
            help="Where to listen; whoever reaches it can rewrite the chain. Default: loopback.",
        ),
    ] = None,
    port: Annotated[
        int | None,
        Option(
            metavar="PORT",
            min=0,
            max=65535,
            help="The port. Default: 8545, or a free one for a RUN.",
        ),
    ] = None,
    block_seconds: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            min=0.1,
            max=3600,
            help="The time between chain blocks. Default: mine each transaction at once.",
        ),
    ] = None,
) -> None:
    """Serve a copy of a run's chain, or a practice chain for a federation, until Ctrl-C."""
    if [run, practice, rpc].count(None) != 2:
        raise BadInput("give one of a RUN directory, --practice DIR, and --rpc URL with --fund")
    disallowed_options = () if practice else (*PRACTICE_ONLY_OPTIONS, "fund" if run else "port")
    for name in disallowed_options:
        if context.params[name] not in (None, (), []):
            raise BadInput(f"--{name.replace('_', '-')} goes with --practice")
    owners = [_resolve_address(recipient) for recipient in fund or ()]
    if run:
        _serve_chain_copy(run, port or 0)
    elif practice:
        from bladenet.chain.local import LocalChain

        local_chain = LocalChain(
            _resolve_chain_kind(practice, kind),
            practice,
            host=_parse_host(host),
            port=8545 if port is None else port,
            block_seconds=block_seconds or 0,
        )
        _serve_practice_chain(local_chain, owners)
    elif rpc and owners:
        _fund_accounts(rpc, owners)
    else:
        raise BadInput("--rpc needs --fund")


def _resolve_chain_kind(directory: Path, requested: ChainKindOption | None) -> ChainKind:
    from bladenet.chain.local import detect_chain_kind

    stored = detect_chain_kind(directory)
    if stored and requested and requested != stored:
        raise BadInput(f"{directory} holds a chain of kind {stored}, not {requested}")
    return stored or ("anvil" if requested is ChainKindOption.ANVIL else "ganache")


def _serve_chain_copy(run: Path, port: int) -> None:
    from bladenet.runner.stored_chain import open_stored_chain
    from bladenet.storage.run_directory import RunDirectory

    with open_stored_chain(RunDirectory(run), copy=True, port=port) as (local_chain, contract):
        print(f"rpc {local_chain.url}\ncontract 0x{contract.hex()}", flush=True)
        local_chain.monitor_process(None)


def _serve_practice_chain(local_chain: LocalChain, owners: list[bytes]) -> None:
    with local_chain:
        from bladenet.chain.rpc import RpcClient

        _fund_accounts(local_chain.url, owners)
        rpc = RpcClient(local_chain.url)
        rpc.request("evm_mine")
        print(f"rpc {local_chain.url}", flush=True)
        while True:
            local_chain.monitor_process(None if local_chain.block_seconds else IDLE_BLOCK_SECONDS)
            rpc.request("evm_mine")


def _fund_accounts(url: str, owners: list[bytes]) -> None:
    from bladenet.chain.dev_chain import DevChainClient
    from bladenet.chain.local_domain import LOCAL_CHAIN_ID
    from bladenet.chain.rpc import RpcClient

    rpc = RpcClient(url)
    if rpc.get_chain_id() != LOCAL_CHAIN_ID:
        raise BadInput(f"chain {rpc.get_chain_id()} is no practice chain, and has no play money")
    for owner in owners:
        DevChainClient(rpc).fund_account(owner, 1)
        print(f"0x{owner.hex()} holds {format_ether(rpc.get_balance(owner), 0)} ETH of play money")


def _resolve_address(recipient: str) -> bytes:
    from bladenet.node.membership_request import read_membership_request

    if recipient.startswith("0x") and not Path(recipient).exists():
        return options.parse_address(recipient, "--fund")
    return read_membership_request(Path(recipient)).member_address


def _parse_host(host: str | None) -> IPv4Address:
    try:
        return IPv4Address("127.0.0.1" if host in (None, "localhost") else host)
    except ValueError as error:
        raise BadInput(f"--host takes an IPv4 address, not '{host}'") from error
