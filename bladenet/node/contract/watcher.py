"""Reads a federation's events from any RPC server, once they have their confirmations."""

from dataclasses import dataclass

from msgspec.structs import asdict, replace

from bladenet.chain.confirmed_events import ConfirmedEventReader, ReorganisationError
from bladenet.chain.contract_state import ChainMismatchError, ContractState
from bladenet.chain.events import OPENING_EVENTS, ContractEvent
from bladenet.chain.rpc import RpcClient
from bladenet.node.federation_directory import FederationFile


@dataclass(frozen=True)
class EventBatch:
    """The `events` and `age_seconds` that `Replica.handle_chain_events` takes."""

    events: list[ContractEvent]
    age_seconds: float = 0


class ContractWatcher:
    """Reads the events of the contract in `federation_file` after `confirmations` blocks."""

    def __init__(self, rpc: RpcClient, federation_file: FederationFile, confirmations: int) -> None:
        self._rpc, self._domain = rpc, federation_file.domain
        self._confirmed = ConfirmedEventReader(
            rpc, federation_file.domain.contract, federation_file.founded_in_block, confirmations
        )
        self._events: list[ContractEvent] = []
        self._attempt_opened_block: int | None = None

    def read(self) -> EventBatch:
        """Return all new events, with their arrays emptied.

        Events that were read before an error are returned by the next successful call.
        """
        rpc, confirmed = self._rpc, self._confirmed
        if rpc.get_chain_id() != self._domain.chain_id:
            raise ChainMismatchError(
                f"the RPC URL is that of chain {rpc.get_chain_id()}, not {self._domain.chain_id}"
            )
        try:
            for event in confirmed.read():
                if isinstance(event, OPENING_EVENTS):
                    self._attempt_opened_block = event.block
                # Nodes use no claims or credits, which would make a long history large.
                emptied = {key: () for key, v in asdict(event).items() if isinstance(v, tuple)}
                self._events.append(replace(event, **emptied))
        except ReorganisationError as error:
            raise ChainMismatchError(
                f"{error}; raise 'confirmations' and start the node again"
            ) from error
        age_seconds = 0
        if confirmed.tip and self._attempt_opened_block is not None:
            age_seconds = max(
                confirmed.tip.timestamp - rpc.get_timestamp(self._attempt_opened_block), 0
            )
        events, self._events, self._attempt_opened_block = self._events, [], None
        return EventBatch(events, age_seconds)


def read_contract_state(rpc: RpcClient, federation_file: FederationFile) -> ContractState:
    """Return the contract state at the latest block, ignoring `confirmations`."""
    contract_state = ContractState.from_genesis(federation_file.genesis)
    contract_state.apply_events(ContractWatcher(rpc, federation_file, 0).read().events)
    return contract_state
