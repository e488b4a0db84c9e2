"""Runs that GANT scores, runs that it pays, and their audits."""

import json
import shutil
from dataclasses import replace as changed

import numpy as np
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from bladenet.audit.run import audit_run
from bladenet.bootstrap.keyring import derive_peer_keys
from bladenet.cli.main import app
from bladenet.consensus.aggregation import calculate_update
from bladenet.errors import BadInput
from bladenet.gant import scoring
from bladenet.gant.entries import (
    BROKEN_COMMITMENT,
    INVALID_MODEL,
    NO_REVEAL,
    GantDirectory,
    GantEntry,
    sign_reveal,
)
from bladenet.models.classification.task import ClassificationTask, LabelledImages
from bladenet.models.gant.evaluator import GantEvaluator
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings
from bladenet.storage.files import read_tensors, write_tensors
from bladenet.storage.json_signing import DocumentSigner
from bladenet.storage.model_directory import read_weights
from bladenet.storage.run_directory import RunDirectory
from bladenet.storage.scoresheet import read_scores
from tests.support.images import write_colour_dataset
from tests.support.runs import launch_run, read_summary

OWNERS = ("east", "north", "south", "west")  # West has its labels mixed up.
KEYS = dict(zip(OWNERS, derive_peer_keys(Settings(), 4), strict=True))
SMALL_SETTINGS = {
    "task": "classify",
    "classify": {"side": 16, "filters": 4},
    "batch_size": 8,
    "steps": 15,
}
SMALL_SETTINGS |= {"chain": "none", "processes": 1, "rounds": 4}
# The generator keeps its default `steps`. With 90, it has missed a colour for about 40% of random
# states; the joint model then labels other images as that colour, and wrong labels can score.
GANT_SETTINGS = {"score": True, "consent": ["east", "north"], "turns": 2, "per_class": 30}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for seed, owner in enumerate(OWNERS):
        names = ("green", "blue", "red") if owner == "west" else ("red", "green", "blue")
        write_colour_dataset(root / owner, 12, names, seed)
    return root


def run_classification(data, out, **overrides):
    return launch_run(SMALL_SETTINGS | {"data": data} | overrides, out)


@pytest.fixture(scope="module")
def scored_run(data, tmp_path_factory):
    run_classification(data, out := tmp_path_factory.mktemp("scored"), gant=GANT_SETTINGS)
    return out


@pytest.fixture
def run_copy(scored_run, tmp_path, monkeypatch):
    """A copy of the scored run. Other seeds return half its images, to skip GAN training."""
    stored = LabelledImages(**read_tensors(GantDirectory(scored_run).test_set_path))
    recorded = read_scores(scored_run).sheet.random_state

    def get_stub_test_set(examiner, samples, joint, state):
        return stored if state == recorded else stored[state % 2 :: 2]

    monkeypatch.setattr(GantEvaluator, "generate_test_set", get_stub_test_set)
    return shutil.copytree(scored_run, tmp_path / "copy")


def get_members_by_name(summary, key="gant"):
    return {entry["name"]: entry for entry in summary[key]["members"]}


def list_audit_findings(run):
    report = audit_run(RunDirectory(run))
    return [(finding.rule, report.names.get(finding.peer)) for finding in report.findings]


def forge_scores(run, owner=None, **changes):
    """As a majority of the members could, with the summary to match."""
    sheet = read_scores(run).sheet
    if owner:
        marks = (replace(m, **changes) if m.name == owner else m for m in sheet.marks)
        changes = {"marks": tuple(marks)}
    sheet = replace(sheet, **changes)
    sheet.sign_with(list(KEYS.values())).write(run / "gant" / "scores.json")
    write_signed_summary(run, read_summary(run) | {"gant": sheet.build_summary()})


def write_signed_summary(run, summary):
    """As a member could, so that only a comparison with the scores can detect the change."""
    RunDirectory(run).write_results(
        summary, DocumentSigner(KEYS["east"], read_scores(run).sheet.domain)
    )


def test_owner_with_wrong_labels_is_flagged_and_the_audit_reproduces_it(scored_run):
    scores_by_name = get_members_by_name(read_summary(scored_run))
    assert [name for name, entry in scores_by_name.items() if entry["flagged"]] == ["west"]
    assert (
        scores_by_name["west"]["score"]
        < 0.1
        < 0.3
        < min(scores_by_name[name]["score"] for name in OWNERS[:3])
    )
    report = audit_run(RunDirectory(scored_run))
    assert report.findings == []
    assert "bit for bit" in report.checked[-1]


def test_only_consenting_owners_samples_are_shared(scored_run):
    samples = read_tensors(scored_run / "gant" / "samples.safetensors")
    assert {owner: images.shape for owner, images in samples.items()} == {
        f"0x{KEYS[name].address.hex()}": (5, 32, 32, 3) for name in ("east", "north")
    }
    entered = json.loads((scored_run / "gant" / "entries.json").read_text())
    assert [entry["declared"] for entry in entered["entries"]] == [[]] * 4


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"gant": {"score": True}}, "no owner with data has opted in. No image has left"),
        ({"gant": {"score": True, "consent": "east,esat"}}, "no owner is named 'esat'"),
        ({"gant": {"score": True, "consent": "east,all"}}, "no owner is named 'all'"),
        ({"gant": {"consent": "all"}}, "no use without gant.score"),
        ({"gant": GANT_SETTINGS, "incentive": "model-fair", "peers": 6}, "must keep apart"),
        ({"contribution": "gant"}, "scores of an earlier run"),
        ({"gant": {"scores_from": "."}}, "no use without contribution"),
        ({"gant": {"scores_from": "."}, "contribution": "gant"}, "holds no GANT scores"),
        (
            {"gant": {"scores_from": "."}, "contribution": "gant", "incentive": "compute"},
            "give --budget",
        ),
    ],
)
def test_invalid_gant_settings_leave_no_directory_and_read_no_image(
    data, tmp_path, monkeypatch, overrides, cause
):
    monkeypatch.delattr(ClassificationTask, "get_images")
    with pytest.raises(BadInput, match=cause):
        run_classification(data, tmp_path / "run", **overrides)
    assert not (tmp_path / "run").exists()


def test_a_node_that_copies_the_joint_model_gains_nothing(scored_run, run_copy):
    """The run is resumed at the point where nodes reveal, when the joint model is public."""
    run, gant_directory = RunDirectory(run_copy), GantDirectory(run_copy)
    initial = run.store.load_tensors(run.store.read_genesis()[0].model)
    write_tensors(
        gant_directory.get_model_path(KEYS["west"].address),
        calculate_update(read_weights(run.model), initial),
    )
    gant_directory.get_model_path(KEYS["south"].address).unlink()
    assert list_audit_findings(run_copy)[:2] == [("WrongEntry", "south"), ("WrongEntry", "west")]
    run.summary.unlink()
    shown = CliRunner().invoke(app, ["run", "--resume", "--out", str(run_copy)]).output
    scores_by_name, before = (
        get_members_by_name(read_summary(run_copy)),
        get_members_by_name(read_summary(scored_run)),
    )
    assert [(scores_by_name[name]["score"], scores_by_name[name]["flaw"]) for name in OWNERS] == [
        (before["east"]["score"], None),
        (before["north"]["score"], None),
        (0, NO_REVEAL),
        (0, BROKEN_COMMITMENT),
    ]
    assert scores_by_name["west"]["flagged"] and BROKEN_COMMITMENT in shown
    assert list_audit_findings(run_copy) == []


def test_entry_accepts_only_its_own_signers_valid_reveal():
    key, other, domain, data = KEYS["east"], KEYS["west"], Domain(1, bytes(20)), bytes(32)
    initial, update = Tensors({"w": np.ones(2)}), Tensors({"w": np.full(2, 0.5)})

    def commit_and_reveal(committed, by=key):
        reveal = sign_reveal(by, domain, committed, data)
        return GantEntry.from_update(key, domain, committed, data).verify_reveal(
            domain, reveal, committed, initial
        )

    assert commit_and_reveal(update)["w"].tolist() == [1.5, 1.5]
    assert commit_and_reveal(update, by=other) == BROKEN_COMMITMENT
    assert (
        commit_and_reveal(Tensors({"w": np.full(2, np.nan)}))
        == commit_and_reveal(Tensors({"v": [1.0]}))
        == INVALID_MODEL
    )
    # Nor can a node take another's commitment for its own.
    entry = GantEntry.from_update(key, domain, update, data)
    taken = replace(entry, commitment=replace(entry.commitment, sender=other.address))
    assert taken.verify_reveal(domain, sign_reveal(key, domain, update, data), update, initial) == (
        BROKEN_COMMITMENT
    )


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("scores.json", b'"flagged": true', b'"flagged": false'),
        ("entries.json", b'"per_class": 30', b'"per_class": 31'),
        ("samples.safetensors", b"\x3c", b"\x3d"),
        ("test_set.safetensors", b"\x80", b"\x81"),
        ("scores.json", b"{", b"["),
    ],
)
def test_changed_gant_file_is_an_audit_finding(run_copy, file, old, new):
    path = run_copy / "gant" / file
    path.write_bytes(new.join(path.read_bytes().rsplit(old, 1)))
    assert list_audit_findings(run_copy) == [("DamagedScores", None)]


def test_changed_gant_summary_is_an_audit_finding(run_copy):
    summary = read_summary(run_copy)
    summary["gant"]["members"][3]["flagged"] = False
    write_signed_summary(run_copy, summary)
    assert list_audit_findings(run_copy) == [("WrongSummary", None)]


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"owner": "west", "score_ppm": 100_001}, ("WrongScore", "west")),
        ({"owner": "west", "flagged": False}, ("WrongScoresheet", "west")),
        ({"random_state": 7}, ("WrongScoresheet", None)),
    ],
)
def test_falsified_but_endorsed_scores_are_audit_findings(run_copy, changes, finding):
    forge_scores(run_copy, **changes)
    assert list_audit_findings(run_copy) == [finding]


def rescore_run(run, monkeypatch, transform):
    """Score `run` again on the images of another seed, after applying `transform` to them."""
    with monkeypatch.context() as patch:
        generate = scoring.GantScorer.generate_test_set
        patch.setattr(
            scoring.GantScorer,
            "generate_test_set",
            lambda s, _: transform(generate(s, s.derive_seed(9))),
        )
        (run / "summary.json").unlink()
        launch_run({}, run, resume=True)


def test_different_test_images_pass_the_audit_only_for_another_platform(run_copy, monkeypatch):
    rescore_run(run_copy, monkeypatch, lambda test_set: test_set)
    assert list_audit_findings(run_copy) == [("WrongTestSet", None)]
    forge_scores(run_copy, platform={"cpu": "another"})
    report = audit_run(RunDirectory(run_copy))
    assert report.findings == []
    assert "round differently" in report.trusted[-1]


def test_biased_test_set_is_a_finding_even_for_another_platform(run_copy, monkeypatch):
    rescore_run(
        run_copy, monkeypatch, lambda honest: changed(honest, labels=(honest.labels + 2) % 3)
    )
    forge_scores(run_copy, platform={"cpu": "another"})
    assert {("WrongTestSet", None), ("UnlikelyScore", "west")} <= set(list_audit_findings(run_copy))


@pytest.mark.parametrize("overrides", [{}, {"incentive": "compute", "budget": "0.04"}])
def test_a_later_run_pays_by_the_scores(data, scored_run, tmp_path, overrides):
    file = shutil.copy(scored_run / "gant" / "scores.json", tmp_path)
    gant = {"contribution": "gant", "gant": {"scores_from": file}}
    summary = run_classification(data, out := tmp_path / "run", **gant, **overrides)
    genesis, _ = RunDirectory(out).store.read_genesis()
    earlier = get_members_by_name(read_summary(scored_run))
    assert get_members_by_name(summary, "gant_earlier") == earlier
    total = sum(member.assessed_ppm for member in genesis.members)
    budgets = sum(member.offer.turn_budget for member in genesis.members)
    for member in genesis.members:
        share = earlier[member.name]["share"]
        assert member.assessed_ppm / total == pytest.approx(share)
        assert member.offer.turn_budget == pytest.approx(budgets * share, abs=budgets / 20)
    pay = {entry["name"]: int(entry["update_pay_wei"]) for entry in summary["members"]}
    assert 10 * pay["west"] < max(pay.values())
    assert list_audit_findings(out) == []
    sheet = read_scores(scored_run).sheet
    marks = (replace(sheet.marks[0], score_ppm=1), *sheet.marks[1:])
    replace(sheet, marks=marks).sign_with(list(KEYS.values())).write(
        out / "gant" / "earlier_scores.json"
    )
    assert ("WrongScore", "east") in list_audit_findings(out)


def test_earlier_scores_require_the_same_owners_and_data(data, scored_run, tmp_path):
    def run_with_earlier_scores(data, **gant):
        overrides = {
            "contribution": "gant",
            "gant": {"scores_from": scored_run, **gant},
            "rounds": 1,
        }
        return run_classification(data, tmp_path / "run", **overrides)

    later = shutil.copytree(data, tmp_path / "data")
    write_colour_dataset(later / "newcomer", 12, seed=8)
    with pytest.raises(BadInput, match="has no score for newcomer"):
        run_with_earlier_scores(later)
    shutil.rmtree(later / "west")
    (later / "newcomer").rename(later / "west")
    with pytest.raises(BadInput, match=r"scored other data than .*west"):
        run_with_earlier_scores(later)
    assert get_members_by_name(run_with_earlier_scores(later, same_data=False), "gant_earlier")[
        "west"
    ]["flagged"]


def test_a_minority_cannot_endorse_scores(scored_run, tmp_path):
    signers = [KEYS["west"], KEYS["east"], SigningKey.from_seed(1, "stranger")]
    for count in (2, 3):
        read_scores(scored_run).sheet.sign_with(signers[:count]).write(file := tmp_path / "s.json")
        with pytest.raises(BadInput, match="changed since its members endorsed it"):
            read_scores(file)


def test_the_published_variants_take_declared_labels_and_pass_the_audit(data, tmp_path):
    gant = {"generator": "published", "formula": "published", "consent": "all", "steps": 2}
    summary = run_classification(data, tmp_path, gant=GANT_SETTINGS | gant, rounds=1)
    genesis, _ = RunDirectory(tmp_path).store.read_genesis()
    for entry in GantDirectory(tmp_path).read_entries(genesis.entries).entries:
        assert sum(entry.declared) == genesis.by_address[entry.peer].samples
    assert (summary["gant"]["samples"], list_audit_findings(tmp_path)) == (20, [])
