"""The state transition carries a strategy's state through a run, a resume and an audit."""

import numpy as np
import pytest

import bladenet
from bladenet.consensus.aggregation import combine_updates
from bladenet.consensus.strategy import AggregationStrategy
from bladenet.lab.defences import Scheme
from bladenet.node.disk_storage import BlockHistory
from bladenet.primitives.tensors import Tensors
from bladenet.storage.files import read_tensors
from bladenet.storage.model_directory import WEIGHTS_FILE
from bladenet.storage.run_directory import RunDirectory
from bladenet.strategies import STRATEGIES
from tests.support.toy import ToyTask

ROUND_COUNT, DECAY = 5, 0.5


class ServerMomentum(AggregationStrategy):
    """FedAvgM: `state` is the velocity."""

    def aggregate(self, genesis, height, worker_count, model, updates, state):
        velocity = Tensors(
            {
                name: DECAY * state.get(name, 0) + np.mean([u.tensors[name] for u in updates], 0)
                for name in model
            }
        )
        return combine_updates(model, ((1.0, velocity),)), velocity


SCHEME = Scheme(ServerMomentum())


class Interrupter(bladenet.Observer):
    def settled(self, report, credited):
        if report.block.header.height == 2:
            raise KeyboardInterrupt


def run_with_momentum(path, **options):
    settings = {"chain": "none", "rounds": ROUND_COUNT, "processes": 1}
    return bladenet.run(ToyTask(), defence=SCHEME, out=path, **settings, **options)


@pytest.fixture(scope="module")
def run_path(tmp_path_factory):
    run_with_momentum(path := tmp_path_factory.mktemp("momentum"))
    return path


def test_final_model_equals_momentum_recomputed_from_the_stored_updates(run_path):
    store = RunDirectory(run_path).store
    initial_model = store.load_tensors(store.read_genesis()[0].model)
    expected, without_momentum, velocity = initial_model.to_vector(), initial_model.to_vector(), 0
    for final in store.iter_blocks():
        step = np.mean([u.to_vector() for u in store.load_block_tensors(final).values()], 0)
        velocity = DECAY * velocity + step
        expected, without_momentum = expected + velocity, without_momentum + step
    actual = read_tensors(run_path / "model" / WEIGHTS_FILE).to_vector()
    assert actual == pytest.approx(expected, abs=1e-5)
    assert actual != pytest.approx(without_momentum, abs=1e-2)


def test_resumed_run_recovers_the_state_and_reaches_the_same_head(run_path, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_with_momentum(tmp_path, observer=Interrupter())
    assert 2 <= len(list(RunDirectory(tmp_path).store.iter_blocks())) < ROUND_COUNT
    expected_head = list(RunDirectory(run_path).store.iter_blocks())[-1].block.header
    summary = run_with_momentum(tmp_path, resume=True)
    assert summary["head"] == f"0x{expected_head.compute_digest().hex()}"


def test_audit_replays_the_state_and_fails_without_it(run_path, monkeypatch):
    assert not bladenet.audit_folder(run_path, defence=SCHEME).findings
    aggregate = ServerMomentum.aggregate
    monkeypatch.setattr(
        ServerMomentum, "aggregate", lambda *arguments: aggregate(*arguments[:-1], Tensors({}))
    )
    finding = bladenet.audit_folder(run_path, defence=SCHEME).findings[0]
    assert (finding.height, finding.rule) == (2, "WrongAggregate")


def test_history_resolves_a_table_entry_from_the_genesis_and_prunes_nothing_with_state(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("bladenet.strategies.base.momentum", lambda _: SCHEME, raising=False)
    monkeypatch.setitem(STRATEGIES, "momentum", "base:momentum")
    summary = bladenet.run(
        ToyTask(), defence="momentum", out=tmp_path, chain="none", rounds=3, processes=1
    )
    store = RunDirectory(tmp_path).store
    BlockHistory(store).prune(2)
    state = BlockHistory(store).replay_to_head()
    assert store.read_pruned_height() == 0
    assert state.strategy_state and f"0x{state.model.digest.hex()}" == summary["model_digest"]
