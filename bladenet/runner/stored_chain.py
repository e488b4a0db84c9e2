"""Starts the local chain that is stored in a run directory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from bladenet.bootstrap.keyring import derive_contract_address
from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.local import LocalChain, parse_chain_kind
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.errors import BadInput
from bladenet.primitives.types import Address
from bladenet.settings import Settings
from bladenet.storage.run_directory import ChainHead, RunDirectory


def start_local_chain(
    settings: Settings, run_directory: RunDirectory
) -> AbstractContextManager[LocalChain | None]:
    """Return a context manager that starts `settings.chain`, or yields None if it is not local."""
    kind = parse_chain_kind(settings.chain)
    return LocalChain(kind, run_directory.chain) if kind else nullcontext()


@contextmanager
def open_stored_chain(
    run_directory: RunDirectory, *, copy: bool, port: int = 0, fund_members: bool = True
) -> Iterator[tuple[LocalChain, Address]]:
    """Start the chain of `run_directory`, and yield it with the contract's address.

    Unless `copy` is set, changes persist. With `fund_members`, the members get ether for gas.
    """
    settings = run_directory.read_settings()
    if settings.chain == "none":
        raise BadInput(f"{run_directory.path} was run with --chain none, so it has no chain")
    if not (kind := parse_chain_kind(settings.chain)):
        raise BadInput(f"{run_directory.path} used a chain by URL, which only --rpc URL can reach")
    if not run_directory.chain.is_dir():
        raise BadInput(f"{run_directory.chain} is missing")
    with LocalChain(kind, run_directory.chain, copy=copy, port=port) as chain:
        rpc, contract = RpcClient(chain.url), derive_contract_address(settings)
        # The run relayed its members' calls, so they have no ether for the gas of their own.
        if (
            fund_members
            and rpc.get_balance(contract)
            and (deployment := run_directory.store.read_genesis())
        ):
            for member in deployment[0].by_address:
                DevChainClient(rpc).fund_account(member)
        yield chain, contract


def read_chain_head(chain: LocalChain) -> ChainHead:
    """Return the number and the hash of the latest block of the running `chain`."""
    block = RpcClient(chain.url).get_block()
    return ChainHead(block.number, to_hex(block.hash))
