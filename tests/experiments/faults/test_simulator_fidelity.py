"""The simulated contract and storage behave like the real ones on the calls of real runs."""

import itertools
from collections import Counter
from dataclasses import replace
from functools import partial

from msgspec import structs

from bladenet.audit.transactions import group_events_by_call
from bladenet.chain import withdrawals
from bladenet.chain.dev_chain import GAS_PRICE, DevChainClient
from bladenet.chain.federation import FederationContract
from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient
from bladenet.chain.sender import TransactionSender
from bladenet.experiments.faults.schedule import (
    Crash,
    FaultSchedule,
    NetworkConditions,
    NetworkPartition,
    OwnerConfig,
)
from bladenet.experiments.faults.simulation import Simulation
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.node.disk_storage import DiskStorage
from bladenet.settings import Settings
from bladenet.storage.block_store import BlockStore

HONEST = OwnerConfig(100)
SCHEDULE_WITH_ALL_EVENTS = FaultSchedule(
    Settings(rounds=4, round_seconds=120, pause_seconds=5, round_cap="0.002"),
    (HONEST, OwnerConfig(90, fault="Equivocator", advances_early=True), *[HONEST] * 4),
    heals_at=9,
    conditions=NetworkConditions(mining_delay=0.1, confirmation_delay=0.1, training_duration=0.9),
    crashes=tuple(Crash(at / 3, 0, "amid actions", 0, 0.01, True) for at in range(6)),
    # No side has a majority, so an attempt fails.
    partitions=tuple(
        NetworkPartition(1, 1, frozenset({i, i + 1}), True, False, True) for i in (0, 2)
    ),
    joins_at=0.1,
    resigns=(1.5, 4),
)


def add_invalid_calls(contract, transaction):
    """Yield invalid variants of `transaction` that nodes never send, and then the call twice."""
    call = transaction if isinstance(transaction, partial) else partial(transaction)
    keywords = call.keywords
    if signatures := keywords.get("endorsements"):
        yield partial(call, endorsements=signatures[:1])
        yield partial(call, endorsements=signatures[::-1])
        yield partial(contract.close)
    if "second" in keywords:
        yield partial(call, second=keywords["first"])
    if "signatures" in keywords:
        yield partial(call, profile=b"another")
    if "stake" in keywords:
        yield partial(contract.advance)
    yield from (call, call)


def get_revert_name(call, *arguments):
    try:
        call(*arguments)
    except ContractRevertError as error:
        return error.name


def normalise_history(history, start):
    def normalise_event(event):
        shifted = {"unbonds_at": event.unbonds_at - start} if event.name == "Left" else {}
        return structs.replace(event, block=0, transaction=b"", **shifted)

    return [
        (
            *map(normalise_event, (step.event, *step.following_events)),
            replace(
                step.transaction,
                hash=b"",
                gas=0,
                gas_price=0,
                creation=None,
                time=step.transaction.time - start,
            ),
        )
        for step in history
    ]


def test_simulated_contract_matches_the_real_one_on_anvil():
    simulation, made = Simulation(SCHEDULE_WITH_ALL_EVENTS), []
    environment, mine = simulation.environment, simulation.environment.mine_transaction

    def record_call(call, context):
        made.append((context, call, get_revert_name(call, context)))

    def mine_all(sender, transaction):
        for call in add_invalid_calls(environment.contract, transaction):
            mine(sender, partial(record_call, call))

    environment.mine_transaction = mine_all
    assert not simulation.run().findings
    deployment, keys = (
        environment.setup.to_deployment_arguments(),
        {key.address: key for key in simulation.keys},
    )
    with LocalChain("anvil", None) as chain:
        rpc = RpcClient(chain.url)
        start = rpc.get_timestamp() + 10**4
        for key in (deployment.buyer, *simulation.keys):
            DevChainClient(rpc).fund_account(key.address, 10**20)
        rpc.request("evm_setNextBlockTimestamp", start)
        real = FederationContract.deploy_contract(
            TransactionSender(rpc, gas_price=GAS_PRICE), deployment
        )
        for context, call, revert_name in made:
            rpc.request("evm_mine", start + context.time)  # A rehearsal sees the last block's time.
            rpc.request("evm_setNextBlockTimestamp", start + context.time)
            name, key = call.func.__name__, keys[context.sender]
            method = partial(getattr(real, name), **call.keywords)
            if name == "close":
                method = (
                    partial(real.close, debtors=())
                    if revert_name
                    else partial(withdrawals.close_federation, real)
                )
            assert get_revert_name(method, key) == revert_name, name
        assert normalise_history(
            group_events_by_call(real, real.read_events()), start
        ) == normalise_history(environment.contract.steps, 0)
    assert {step.event.name for step in environment.contract.steps} >= {
        *("Admitted", "Begun", "Left", "Slashed", "Advanced", "Finalised", "Closed")
    }
    assert {revert_name for *_, revert_name in made} >= {
        *("TooEarly", "NotCurrent", "NoMajority", "SignersOutOfOrder", "NotAnOffence"),
        *("NothingAtStake", "FoundersAwaited", "AlreadyKnown", "AlreadyClosed", "NotAdmitted"),
    }


class MirroredStorage:
    """Makes each call on the storage in memory, and on one on disk that is often reopened."""

    def __init__(self, memory, directory):
        self.take_snapshot, self._memory, self._directory = memory.take_snapshot, memory, directory
        self._disk, self.calls = DiskStorage(directory), Counter()
        self.signer_id = self._disk.signer_id

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            if self.calls.total() % 3 == 0:
                self._disk = DiskStorage(self._directory)
                assert self._disk.signer_id == self.signer_id
            answer = getattr(self._memory, name)(*arguments)
            assert getattr(self._disk, name)(*arguments) == answer, name
            return answer

        return call


def test_memory_storage_matches_disk_storage(tmp_path):
    simulation, store = Simulation(SCHEDULE_WITH_ALL_EVENTS), BlockStore(tmp_path)
    setup, node = simulation.environment.setup, simulation.nodes[0]
    store.write_genesis(setup.genesis, setup.domain, setup.model)
    node.storage = both = MirroredStorage(node.storage, tmp_path)
    assert not simulation.run().findings
    snapshot = both.take_snapshot()
    assert list(store.iter_blocks()) == list(snapshot.iter_blocks())
    heights = [final.proposal.height for final in snapshot.iter_blocks()]
    assert [*map(store.read_membership_change, heights)] == [
        *map(snapshot.read_membership_change, heights)
    ]
    assert any(map(store.read_membership_change, heights))
    for final in snapshot.iter_blocks():
        assert store.load_block_tensors(final) == snapshot.load_block_tensors(final)
        assert both.get_block(final.proposal.height) == final.proposal
    assert not both.enter_attempt(1, 0)
    for digest, offset in itertools.product((setup.model.digest, bytes(32)), (0, 9, 10**6)):
        both.read_chunk(digest, offset, 20)
    assert both.calls.keys() >= {
        "append_to_wal",
        "read_wal",
        "save_trained_model",
        "load_trained_model",
        "get_tensors",
        "append_block",
    }
