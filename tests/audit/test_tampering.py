"""Injects one fault at a time into a finished run, and expects the finding that names it."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from bladenet.audit.run import audit_run
from bladenet.bootstrap.keyring import derive_owner_keys
from bladenet.consensus.ledger import (
    ModelState,
    apply_final_block,
    build_block,
    verify_models,
)
from bladenet.consensus.messages import (
    FinalBlock,
    Verdict,
    encode_record,
    hash_record,
    sign_message,
)
from bladenet.consensus.proof_of_work import compute_puzzle, find_nonce
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.storage.files import write_tensors
from bladenet.storage.run_directory import RunDirectory
from bladenet.strategies.loading import create_genesis_ledger
from tests.support.runs import read_all_files, run_toy_task
from tests.support.toy import ToyTask

RUN_SETTINGS = {"chain": "ganache", "consensus": "pow", "difficulty": 10, "rounds": 3}
TASK = ToyTask([200] * 6)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    run_toy_task(path, TASK, **RUN_SETTINGS)
    return path


class Forger:
    """Has every key, as the operator of a local run does. Modifies block 2 by default."""

    def __init__(self, path):
        self.directory = RunDirectory(path)
        self.store = self.directory.store
        self.genesis_state = create_genesis_ledger(*self.store.read_genesis())
        self.finals = list(self.store.iter_blocks())
        self.final = self.finals[1]
        self.header, self.body = self.final.block.header, self.final.block.body
        keys = derive_owner_keys(
            self.directory.read_settings(), self.genesis_state.genesis
        ).values()
        self.keys = {
            key.address: key for key in keys if key.address in self.genesis_state.reputations
        }
        self.update, self.ballot = self.body.updates[0], self.body.ballots[0]

    def execute_sql(self, statement, *values):
        with closing(sqlite3.connect(self.directory.path / "ledger.sqlite")) as database, database:
            database.execute(statement, values)

    def store_block(self, final, height=2):
        self.execute_sql(
            "UPDATE blocks SET final = ? WHERE height = ?", encode_record(final), height
        )

    def sign_payload(self, payload, sender, height=2):
        return sign_message(self.keys[sender], self.genesis_state.domain, height, 0, payload)

    def forge_block(self, header=None, mine=True, **changes):
        """Store a proposer's forgery, with a new nonce and every member's endorsement."""
        body = replace(self.body, **changes)
        if mine:
            body = replace(body, nonce=find_nonce(compute_puzzle(self.header.parent, 0, body), 10))
        changed = replace(self.header, body=hash_record(body), **(header or {}))
        self.endorse_block(replace(self.final.block, header=changed, body=body))

    def endorse_block(self, block):
        statement, domain = block.header.to_endorsement_statement(), self.genesis_state.domain
        endorsements = tuple(
            self.keys[address].sign(domain, statement) for address in sorted(self.keys)
        )
        self.store_block(FinalBlock(self.sign_payload(block, block.body.proposer), endorsements))

    def get_tensor_path(self, digest):
        return self.directory.path / "tensors" / f"{digest.hex()}.safetensors"

    def update_json(self, name, edit):
        content = json.loads((self.directory.path / name).read_text())
        edit(content)
        (self.directory.path / name).write_text(json.dumps(content))

    def flip_ballot(self):
        first, *rest = self.ballot.payload.votes
        return replace(
            self.ballot.payload, votes=(replace(first, verdict=Verdict.RAISES_LOSS), *rest)
        )


def modify_tensor(forger):
    tensors = forger.store.load_tensors(forger.update.payload.tensors)
    write_tensors(
        forger.get_tensor_path(tensors.digest),
        Tensors(dict(tensors) | {"slopes": -tensors["slopes"]}),
    )
    return "MissingTensors", 2, forger.update.sender


def delete_tensor_file(forger):
    forger.get_tensor_path(forger.update.payload.tensors).unlink()
    return "MissingTensors", 2, forger.update.sender


def truncate_initial_model(forger):
    file = forger.get_tensor_path(forger.genesis_state.model)
    file.write_bytes(file.read_bytes()[:-3])
    return "MissingTensors", 0, None


def modify_ballot(forger):
    forger.forge_block(
        ballots=(replace(forger.ballot, payload=forger.flip_ballot()), *forger.body.ballots[1:])
    )
    return "WrongSignature", 2, forger.ballot.sender


def sign_ballot_as_worker(forger):
    forger.forge_block(ballots=(forger.sign_payload(forger.ballot.payload, forger.update.sender),))
    return "WrongRole", 2, forger.update.sender


def duplicate_ballot(forger):
    forger.forge_block(ballots=(forger.ballot, *forger.body.ballots))
    return "MalformedMessage", 2, forger.body.proposer


def drop_ballots(forger):
    forger.forge_block(ballots=())
    return "WrongClaims", 2, min(forger.ballot.sender, forger.update.sender)


def replay_message(forger):
    old = forger.finals[0].block.body.updates[0]
    forger.forge_block(updates=(old,))
    return "ReplayedMessage", 2, old.sender


def replay_tensors(forger):
    forger.forge_block(
        updates=(
            forger.sign_payload(
                forger.finals[0].block.body.updates[0].payload, forger.update.sender
            ),
        )
    )
    return "ReplayedUpdate", 2, forger.update.sender


def modify_contribution(forger):
    first, *rest = forger.header.claims
    forger.forge_block({"claims": (replace(first, share_ppm=500_000), *rest)})
    return "WrongClaims", 2, first.payee


def modify_aggregate(forger):
    forger.forge_block({"model": forger.genesis_state.model})
    return "WrongAggregate", 2, None


def modify_nonce(forger):
    forger.forge_block(nonce=forger.body.nonce - 1, mine=False)
    return "WrongSeal", 2, forger.body.proposer


def use_unassigned_proposer(forger):
    forger.forge_block(proposer=forger.update.sender)
    return "WrongRole", 2, forger.update.sender


def drop_endorsements(forger):
    forger.store_block(replace(forger.final, endorsements=forger.final.endorsements[:3]))
    return "NoMajority", 2, None


def add_non_member_endorsement(forger):
    signature = SigningKey.from_seed(9, "stranger").sign(
        forger.genesis_state.domain, forger.header.to_endorsement_statement()
    )
    forger.store_block(
        replace(forger.final, endorsements=(*forger.final.endorsements[1:], signature))
    )
    return "WrongSignature", 2, None


def store_valid_conflicting_block(forger):
    before = apply_final_block(forger.genesis_state, forger.finals[0])
    models = verify_models(
        before,
        ModelState.from_storage(forger.genesis_state, forger.store.load_tensors),
        forger.store.load_block_tensors(forger.finals[0]),
    )
    body = replace(forger.body, updates=forger.body.updates[1:])
    body = replace(body, nonce=find_nonce(compute_puzzle(before.head, 0, body), 10))
    forger.endorse_block(
        build_block(before, 0, body, models, forger.store.load_block_tensors(forger.final))
    )
    return "WrongBlock", 2, None


def swap_blocks(forger):
    forger.store_block(forger.finals[2], 2)
    forger.store_block(forger.finals[1], 3)
    return "WrongParent", 2, forger.finals[2].block.body.proposer


def delete_last_block(forger):
    forger.execute_sql("DELETE FROM blocks WHERE height = 3")
    return "MissingBlock", 3, None


def corrupt_block(forger):
    forger.execute_sql("UPDATE blocks SET final = 'garbage' WHERE height = 2")
    return "MalformedMessage", 2, None


def modify_genesis(forger):
    forger.execute_sql(
        "UPDATE founding SET genesis = replace(genesis, '\"samples\":200', '\"samples\":201')"
    )
    return "WrongGenesis", 0, None


def delete_ledger(forger):
    (forger.directory.path / "ledger.sqlite").unlink()
    return "MissingLedger", 0, None


def overwrite_ledger(forger):
    (forger.directory.path / "ledger.sqlite").write_bytes(b"no database" * 100)
    return "DamagedLedger", 0, None


def delete_chain(forger):
    shutil.rmtree(forger.directory.chain)
    return "MissingChain", None, None


def replace_chain(forger):
    other = forger.directory.path.parent / "other"
    run_toy_task(other, TASK, **RUN_SETTINGS, validator_fee="0.5")
    shutil.rmtree(forger.directory.chain)
    shutil.copytree(other / "chain", forger.directory.chain)
    return "WrongGenesis", 0, None


def modify_payout(forger):
    forger.update_json("summary.json", lambda s: s["members"][2].update(update_pay_wei="1"))
    return "WrongSummary", None, list(forger.keys)[2]


def replace_model(forger):
    shutil.copy(
        forger.get_tensor_path(forger.genesis_state.model),
        forger.directory.model / "model.safetensors",
    )
    return "WrongModel", 3, None


def delete_model(forger):
    shutil.rmtree(forger.directory.model)
    return "UnreadableResult", None, None


@pytest.mark.parametrize(
    "tamper",
    [
        *(modify_tensor, delete_tensor_file, truncate_initial_model),
        *(modify_ballot, sign_ballot_as_worker, duplicate_ballot, drop_ballots),
        *(replay_message, replay_tensors, modify_contribution, modify_aggregate),
        *(modify_nonce, use_unassigned_proposer, drop_endorsements, add_non_member_endorsement),
        *(store_valid_conflicting_block, swap_blocks, delete_last_block, corrupt_block),
        *(modify_genesis, delete_ledger, overwrite_ledger, delete_chain),
        *(replace_chain, modify_payout, replace_model, delete_model),
    ],
)
def test_the_audit_names_the_rule_the_block_and_the_peer(original, tmp_path, tamper):
    shutil.copytree(original, tmp_path / "run")
    expected = tamper(Forger(tmp_path / "run"))
    findings = audit_run(RunDirectory(tmp_path / "run")).findings
    assert expected in [(finding.rule, finding.height, finding.peer) for finding in findings]


def test_an_untampered_run_passes_and_its_files_are_unchanged(original):
    before = read_all_files(original)
    report = audit_run(RunDirectory(original))
    assert (report.findings, report.height) == ([], 3)
    assert read_all_files(original) == before


def test_a_run_without_a_chain_is_audited_from_its_ledger(tmp_path):
    run_toy_task(tmp_path, TASK, **RUN_SETTINGS | {"chain": "none"})
    assert audit_run(RunDirectory(tmp_path)).findings == []
    expected = delete_last_block(Forger(tmp_path))
    assert [
        (finding.rule, finding.height, finding.peer)
        for finding in audit_run(RunDirectory(tmp_path)).findings
    ] == [expected]
