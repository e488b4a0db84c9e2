"""The `bladenet withdraw` command."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from bladenet.cli import options, passwords
from bladenet.cli.display import build_table, create_console, format_ether, sanitize_text
from bladenet.errors import BadInput, BladenetError

if TYPE_CHECKING:
    from bladenet.chain.federation import FederationContract
    from bladenet.chain.withdrawals import WithdrawalResult
    from bladenet.primitives.signing import SigningKey


class WithdrawalContext(NamedTuple):
    """The contract, the keys of the owners who withdraw, and an optional relayer's key."""

    federation: FederationContract
    owners: Mapping[str, SigningKey]
    relayer: SigningKey | None = None  # Sends the transactions for all owners, who only sign.


def withdraw(
    run: Annotated[
        Path | None, Argument(metavar="[RUN|NODE]", help="A run's directory, or your node's.")
    ] = None,
    owner: Annotated[
        list[str] | None, Option(metavar="NAME", help="A run's peer or buyer. Default: all.")
    ] = None,
    rpc: options.Rpc = None,
    contract: options.Contract = None,
    keystore: Annotated[
        Path | None, Option(metavar="FILE", help=f"Your key, with --rpc. {passwords.HELP}")
    ] = None,
    to: Annotated[
        str | None, Option(metavar="ADDRESS", help="Where the money goes. Default: to the owner.")
    ] = None,
    leave: Annotated[
        bool, Option("--leave", help="Resign first; the stake is free after the unbonding time.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Leave even if too few members remain to go on.")
    ] = False,
    close: Annotated[
        bool, Option("--close", help="First close a federation that is done or has stalled.")
    ] = False,
) -> None:
    """Take out earnings, a free stake and a refund."""
    from bladenet.chain import withdrawals
    from bladenet.node.node_directory import NodeDirectory

    if run and rpc and not contract:
        if NodeDirectory(run).exists():
            raise BadInput("a node's chain is the one in its node.toml, so it takes no --rpc")
        if owner or to or leave:
            raise BadInput("a run by URL returns all to its buyer; drop --owner, --to and --leave")
        _reclaim_funds(run, rpc, keystore)
        return
    target = options.resolve_target(run, rpc, contract)
    payee = options.parse_address(to, "--to") if to else None
    with _open_target(
        target, owner or [], keystore, relayed=not (to or leave)
    ) as withdrawal_context:
        federation, owners, relayer = withdrawal_context
        if close:
            _close_federation(federation, relayer or next(iter(owners.values())))
        for key in owners.values() if leave else ():
            _leave_federation(federation, key, force=force)
        if relayer:
            payouts = withdrawals.relay_withdrawals(federation, relayer, owners.values())
        else:
            payouts = [
                withdrawals.withdraw_funds(federation, key, payee) for key in owners.values()
            ]
    _show_payouts(dict(zip(owners, payouts, strict=True)))


def _close_federation(federation: FederationContract, caller: SigningKey) -> None:
    from bladenet.chain import withdrawals
    from bladenet.incentives.contract_model import ContractRevertError

    try:
        withdrawals.close_federation(federation, caller)
    except ContractRevertError as error:
        match error.name, error.values:
            case "TooEarly", (int(stalls_at),):
                raise BladenetError(
                    f"rounds remain, and the federation counts as stalled only from "
                    f"{_format_utc(stalls_at)}; until then `bladenet federation close` needs a "
                    "majority"
                ) from error
        raise


def _leave_federation(federation: FederationContract, owner: SigningKey, *, force: bool) -> None:
    from bladenet.incentives.accounts import AccountStatus
    from bladenet.incentives.parameters import MIN_MEMBERS

    if (
        federation.call_view("closed")
        or federation.read_account(owner.address).status != AccountStatus.ACTIVE
    ):
        return
    if not force and federation.call_view("activeMembers") <= MIN_MEMBERS:
        raise BadInput(
            f"rounds need {MIN_MEMBERS} members, and fewer would remain; have a member admitted, "
            "close the federation, or add --force"
        )
    federation.resign(owner)


def _show_payouts(payouts: Mapping[str, WithdrawalResult]) -> None:

    terminal = create_console()
    headings = ("ETH", "Earnings", "Stake", "Refund", "Stake held", "Still owed", "Deposit held")
    rows = (
        (
            name,
            *map(
                format_ether,
                (*payout.withdrawn, payout.stake_held, payout.debt_queued, payout.deposit_held),
            ),
        )
        for name, payout in payouts.items()
    )
    terminal.print(build_table(headings, rows))
    for name, payout in payouts.items():
        if payout.stake_held and payout.unbonds_at:
            release_text = f"after {_format_utc(payout.unbonds_at)}, or at the closing"
            terminal.print(sanitize_text(f"The stake of {name} is free {release_text}."))
    if not any(any(payout.withdrawn) for payout in payouts.values()):
        terminal.print(
            "There was nothing to withdraw. `bladenet audit` shows what each member has earned; "
            "`bladenet run` withdraws it for everyone as it ends.",
            soft_wrap=True,
        )


def _format_utc(timestamp: int) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M} UTC"


def _open_target(
    target: Path | tuple[str, bytes], names: list[str], keystore: Path | None, *, relayed: bool
) -> AbstractContextManager[WithdrawalContext]:
    from bladenet.node.node_directory import NodeDirectory

    if not isinstance(target, Path):
        if names or not keystore:
            raise BadInput("--rpc needs --keystore; keys from a seed are for local chains only")
        return nullcontext(_connect_to_contract(*target, keystore))
    if (node := NodeDirectory(target)).exists():
        if names:
            raise BadInput("--owner is for a run's directory; a node has one owner")
        chain_arguments = (node.get_rpc_url(), node.read_federation_file().domain.contract)
        key_arguments = (keystore, "") if keystore else (node.keystore, node.read_config().name)
        return nullcontext(_connect_to_contract(*chain_arguments, *key_arguments))
    if keystore:
        raise BadInput("--keystore goes with --rpc; a local run's keys come from its seed")
    return _open_run_chain(target, names, relayed=relayed)


def _connect_to_contract(
    url: str, contract: bytes, keystore: Path, name: str = ""
) -> WithdrawalContext:
    from bladenet.chain.federation import FederationContract
    from bladenet.chain.rpc import RpcClient

    federation = FederationContract.from_address(RpcClient(url), contract)
    key = passwords.prompt_and_unlock(keystore)
    return WithdrawalContext(federation, {name or f"0x{key.address.hex()}": key})


@contextmanager
def _open_run_chain(
    run: Path, owner_names: list[str], *, relayed: bool
) -> Iterator[WithdrawalContext]:
    from bladenet.bootstrap.keyring import derive_owner_keys
    from bladenet.chain.dev_chain import DevChainClient
    from bladenet.chain.federation import FederationContract
    from bladenet.chain.rpc import RpcClient
    from bladenet.chain.sender import TransactionSender
    from bladenet.runner.stored_chain import open_stored_chain
    from bladenet.settings import FIRST_BUYER
    from bladenet.storage.run_directory import RunDirectory

    run_directory = RunDirectory(run)
    settings, deployment = run_directory.read_settings(), run_directory.store.read_genesis()
    if deployment is None:
        raise BadInput(f"{run} was interrupted before any money moved")
    keys = derive_owner_keys(settings, deployment[0])
    if unknown := set(owner_names) - keys.keys():
        known = shorten(", ".join(keys), 200, placeholder=" ...")
        raise BadInput(f"{run} has no owner '{min(unknown)}'; it has {known}")
    with (
        run_directory.acquire_lock(),
        open_stored_chain(run_directory, copy=False, fund_members=False) as (chain, contract),
    ):
        rpc = RpcClient(chain.url)
        federation = FederationContract(TransactionSender(rpc), contract)
        if not rpc.get_code(contract) or any(federation.call_view("founder")):
            raise BadInput(f"{run} was interrupted before any money moved")
        rpc.request("evm_mine")  # A call sees the time of the last block, which may be days old.
        owners = {name: keys[name] for name in owner_names or keys}
        for key in () if relayed else owners.values():
            DevChainClient(rpc).fund_account(key.address)
        yield WithdrawalContext(federation, owners, keys[FIRST_BUYER] if relayed else None)


def _reclaim_funds(run: Path, url: str, keystore: Path | None) -> None:
    """Abandon an interrupted `run --chain URL` and return its ether to the buyer."""
    from bladenet.cli.live_view import LiveView
    from bladenet.runner.multiprocess.remote_chain import RemoteChain, probe_endpoint
    from bladenet.storage.run_directory import RunDirectory

    run_directory = RunDirectory(run)
    if (settings := run_directory.read_settings()).chain != "remote":
        raise BadInput(f"{run} did not use a chain by URL, so it takes no --rpc")
    if keystore is None:
        raise BadInput("--rpc needs the --keystore that paid for the run")
    with run_directory.acquire_lock():
        endpoint = probe_endpoint(url, settings)
        buyer = passwords.prompt_and_unlock(keystore)
        chain = RemoteChain(settings, run_directory, endpoint, buyer)
        reclaimed_wei = chain.reclaim_funds(LiveView(create_console()))
        print(f"{format_ether(reclaimed_wei)} ETH went back to the buyer.")
