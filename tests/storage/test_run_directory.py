import os

from bladenet.primitives.signing import Domain, SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings
from bladenet.storage.json_signing import DocumentSigner
from bladenet.storage.model_directory import write_model
from bladenet.storage.run_directory import RunDirectory


def test_the_chain_is_on_disk_before_the_run_counts_as_finished(tmp_path, monkeypatch):
    run_directory, synced = RunDirectory(tmp_path), []
    with run_directory.create_and_lock(Settings()):
        write_model(run_directory.model, Tensors({}), {})
    signer = DocumentSigner(SigningKey.from_seed(0, "peer"), Domain(1, bytes(20)))
    run_directory.chain.mkdir()
    (state := run_directory.chain / "state.json").touch()
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    assert (
        run_directory.write_results({"rounds": 2}, signer)
        == run_directory.read_summary()
        == {"format": 2, "rounds": 2}
    )
    in_order = (
        state,
        run_directory.chain,
        run_directory.attestation,
        tmp_path,
        run_directory.summary,
        tmp_path,
    )
    assert synced == [path.stat().st_ino for path in in_order]
