"""The write-ahead log, the replay of stored blocks, pruning and a full disk."""

import os

import pytest

from bladenet.audit.ledger import audit_ledger
from bladenet.consensus.membership import MembershipChange
from bladenet.errors import BadInput
from bladenet.node.disk_storage import BlockHistory, DiskStorage
from bladenet.primitives.tensors import Tensors
from bladenet.roles.effects import TrainedModel
from bladenet.storage.block_store import BlockStore
from bladenet.storage.database import open_transaction
from bladenet.storage.files import StorageWriteError
from tests.support.federation import ToyFederation

ROUNDS = 12


@pytest.fixture(scope="module")
def finished_run():
    federation = ToyFederation(rounds=ROUNDS)
    federation.genesis_state = federation.ledger
    federation.final_blocks = [federation.run_rounds() for _ in range(ROUNDS)]
    return federation


def create_storage(finished_run, path, block_count=ROUNDS):
    BlockStore(path).write_genesis(
        finished_run.genesis, finished_run.domain, finished_run.setup.model
    )
    storage = DiskStorage(path)
    for finalised in finished_run.final_blocks[:block_count]:
        storage.append_block(finalised.final.proposal, finalised.tensors, MembershipChange())
    return storage


def test_wal_survives_a_restart_and_rejects_earlier_attempts(finished_run, tmp_path):
    storage, finalised = create_storage(finished_run, tmp_path, 0), finished_run.final_blocks[0]
    trained = TrainedModel(finished_run.model, bytes(32))
    assert storage.enter_attempt(1, 1)
    for _ in range(2):
        storage.append_to_wal(finalised.final.proposal, finalised.tensors)
    storage.save_trained_model(trained)
    restarted = DiskStorage(tmp_path)
    assert not restarted.enter_attempt(1, 0) and restarted.enter_attempt(1, 1)
    assert (list(restarted.read_wal()), restarted.load_trained_model()) == (
        [finalised.final.proposal],
        trained,
    )
    for digest, tensors in finalised.tensors.items():
        assert restarted.read_chunk(digest, 3, 10) == (
            len(tensors.to_bytes()),
            tensors.to_bytes()[3:13],
        )
    assert (
        restarted.enter_attempt(1, 2)
        and not restarted.read_wal()
        and not restarted.load_trained_model()
    )
    assert not any((tmp_path / "drafts").iterdir())


def test_a_journal_of_a_later_release_is_refused(finished_run, tmp_path):
    create_storage(finished_run, tmp_path, 0)
    with open_transaction(tmp_path / "journal.sqlite") as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(BadInput, match="upgrade bladenet"):
        DiskStorage(tmp_path)


def test_pruning_keeps_the_head_and_the_audit_says_what_it_could_not_replay(finished_run, tmp_path):
    create_storage(finished_run, tmp_path)
    store = BlockStore(tmp_path)
    BlockHistory(store).prune(3)
    BlockHistory(store).prune(4)
    assert BlockHistory(store).replay_to_head().model == finished_run.model
    assert (
        BlockHistory(store).replay_to_head().recent_updates
        == finished_run.peers[0].state.recent_updates
    )
    held = [
        all(store.get_tensor_path(d).exists() for d in finalised.tensors)
        for finalised in finished_run.final_blocks
    ]
    assert held == [False] * 4 + [True] * (ROUNDS - 4)
    updates = sum(len(finalised.tensors) for finalised in finished_run.final_blocks[4:])
    assert len(list((tmp_path / "tensors").iterdir())) == updates + 2  # And two models.
    audit = audit_ledger(store, finished_run.genesis_state, endorsed=False)
    assert (audit.findings, audit.pruned_height, audit.reaggregated_count) == ([], 4, ROUNDS - 4)

    store.get_tensor_path(next(iter(finished_run.final_blocks[4].tensors))).unlink()
    [finding] = audit_ledger(store, finished_run.genesis_state, endorsed=False).findings
    assert (finding.height, finding.rule) == (5, "MissingTensors")


def test_pruning_keeps_tensors_that_a_later_block_references(finished_run, tmp_path):
    storage, first, second = (
        create_storage(finished_run, tmp_path, 1),
        *finished_run.final_blocks[:2],
    )
    storage.append_block(
        second.final.proposal, {**second.tensors, **first.tensors}, MembershipChange()
    )
    BlockHistory(BlockStore(tmp_path)).prune(1)
    assert all(storage.get_tensors(digest) for digest in first.tensors)


@pytest.mark.parametrize("pages_left", range(0, 30, 3))
def test_a_disk_may_fill_at_any_write_and_the_store_still_opens(
    finished_run, tmpfs_mounter, tmp_path, pages_left
):
    small_disk = tmpfs_mounter(tmp_path, 512)
    storage, stored = create_storage(finished_run, small_disk, 1), 1
    free = os.statvfs(small_disk)
    (small_disk / "ballast").write_bytes(bytes((free.f_bavail - pages_left) * free.f_bsize))
    with pytest.raises(StorageWriteError, match=r"No space left on device|disk is full"):
        for height, finalised in enumerate(finished_run.final_blocks[1:], start=2):
            storage.enter_attempt(height, 0)
            storage.save_trained_model(TrainedModel(Tensors(finished_run.model), bytes(32)))
            storage.append_to_wal(finalised.final.proposal, finalised.tensors)
            storage.append_block(finalised.final.proposal, finalised.tensors, MembershipChange())
            stored = height
    assert not list(small_disk.rglob("*.partial"))
    DiskStorage(small_disk)
    assert BlockHistory(BlockStore(small_disk)).replay_to_head().ledger.height == stored


def test_an_update_is_written_once_for_the_journal_and_the_store(finished_run, tmp_path):
    storage, finalised = create_storage(finished_run, tmp_path, 0), finished_run.final_blocks[0]
    storage.append_to_wal(finalised.final.proposal, finalised.tensors)
    storage.append_block(finalised.final.proposal, finalised.tensors, MembershipChange())
    assert {
        BlockStore(tmp_path).get_tensor_path(digest).stat().st_nlink for digest in finalised.tensors
    } == {2}
    assert (
        storage.enter_attempt(2, 0)
        and BlockStore(tmp_path).load_block_tensors(finalised.final) == finalised.tensors
    )
