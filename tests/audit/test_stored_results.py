"""Modifies a run's files, and expects a finding or the key among the trust assumptions."""

import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

from bladenet import audit_folder
from bladenet.audit.contract import audit_contract
from bladenet.audit.packages import check_received_model
from bladenet.audit.report import AuditReport
from bladenet.bootstrap.keyring import derive_peer_keys
from bladenet.chain.local import LocalChain
from bladenet.node.node_directory import NodeDirectory
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.runner.stored_chain import open_stored_chain
from bladenet.settings import PATH_KEYS
from bladenet.storage.json_signing import DocumentSigner
from bladenet.storage.keystore import read_keystore
from bladenet.storage.model_directory import read_model, write_model
from bladenet.storage.run_directory import RunDirectory
from tests.support.nodes import PASSWORD
from tests.support.runs import QUICK_OPTIONS, run_bladenet, run_toy_task
from tests.support.toy import ToyTask

FORMAT_1_ARCHIVE = Path(__file__).parents[1] / "formats" / "fixture-1.tar.xz"
# Valid values, so that the audit has to compare them instead of failing to parse them.
OTHER_VALUES = {
    "format": 1,
    "defence": "median",
    "incentive": "crowd",
    "consensus": "pow",
    "contribution": "size",
    "fli": "published",
    "head": "cluster",
    "attention": "se",
    "loss": "published",
    "transport": "grpc",
    "engine": "ray",
    "device": "cpu",
    "precision": "float32",
    "task": "series",
    "chain": "anvil",
    "peers": 7,
    **dict.fromkeys(PATH_KEYS, "/moved"),
}


@pytest.fixture(scope="module")
def sensor_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("sensor") / "run"
    run_bladenet(
        "run", "--out", path, *QUICK_OPTIONS, "--rounds", 1, "--chain", "none", "--processes", 1
    )
    return path


@pytest.fixture(scope="module")
def chain_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("chain")
    run_toy_task(path, ToyTask([200] * 4), chain="ganache", rounds=2)
    return path


@pytest.fixture(scope="module")
def format_1_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(FORMAT_1_ARCHIVE, directory, filter="data")
    return directory / "run"


@pytest.fixture
def copy_run(tmp_path):
    return lambda path: shutil.copytree(path, tmp_path / "run")


def change_value(value, key=None):
    match value:
        case _ if key in OTHER_VALUES and value != OTHER_VALUES[key]:
            return OTHER_VALUES[key]
        case bool():
            return not value
        case int() | None:
            return (value or 0) + 1
        case float():
            return value / 2 or 0.5
        case str():
            return f"{value}1"
        case list():
            return [change_value(value[0]), *value[1:]] if value else ["other"]
    first_key = next(iter(value), "other")
    return value | {first_key: change_value(value.get(first_key))}


def generate_changes(document):
    """Yield each key with a copy of `document` in which that key is changed."""
    for key, value in document.items():
        if key == "settings":
            yield from ((name, document | {key: table}) for name, table in generate_changes(value))
        else:
            yield key, document | {key: change_value(value, key)}


def update_json(path, **values):
    document = json.loads(path.read_text())
    document.get("settings", document).update(values)
    path.write_text(json.dumps(document))


def get_rules(report):
    return {finding.rule for finding in report.findings}


def check_model(run, model):
    check_received_model(report := audit_folder(run), model)
    return report


def rewrite_card(directory, signer=None, **values):
    """Change the card as a forger would, with every digest computed again."""
    weights, card = read_model(directory)
    write_model(directory, weights, card | values, signer)


def downgrade_card(directory, **values):
    weights, card = read_model(directory)
    removed = ("package_digest", "private_digest", "signature", "private")
    card = {key: value for key, value in card.items() if key not in removed}
    (directory / "card.json").write_text(json.dumps(card | {"format": 1} | values))
    safetensors.numpy.save_file(dict(weights), directory / "model.safetensors")


@pytest.mark.parametrize(
    "name",
    ["run.json", "summary.json", "model/card.json", "model.private.json", "attestation.json"],
)
def test_changing_or_deleting_any_key_of_a_finished_run_is_a_finding(sensor_run, copy_run, name):
    run = copy_run(sensor_run)
    assert not audit_folder(run).findings
    document = json.loads((run / name).read_text())
    changes = [change for change in generate_changes(document) if change[0] != "format"]
    changes += [(key, {k: v for k, v in document.items() if k != key}) for key in document]
    changes += [("format", document | {"format": document.get("format", 1) - 1})]
    changes += [("added", document | {"added": 1})]
    for key, changed_document in changes:
        (run / name).write_text(json.dumps(changed_document))
        assert audit_folder(run).findings or key in PATH_KEYS, key


@pytest.mark.parametrize("deleted", [(), ("summary.json", "attestation.json")])
def test_every_setting_is_checked_or_listed_as_trusted(sensor_run, copy_run, deleted):
    run = copy_run(sensor_run)
    for name in deleted:
        (run / name).unlink()
    assert_checked_or_trusted(run, "run.json")


@pytest.mark.parametrize("name", ["run.json", "summary.json", "model/card.json"])
def test_every_key_of_a_format_1_run_is_checked_or_listed_as_trusted(format_1_run, copy_run, name):
    run = copy_run(format_1_run)
    # Format 1 cannot tell this from a run without a chain, which spares starting one per key.
    shutil.rmtree(run / "chain")
    update_json(run / "run.json", chain="none")
    update_json(run / "summary.json", chain="none", contract=None)
    assert_checked_or_trusted(run, name)


def test_the_incentive_of_a_format_1_run_counts_as_checked(format_1_run, copy_run):
    report = audit_folder(copy_run(format_1_run))
    assert "21 settings in run.json against the genesis" in report.checked
    [trusted_keys] = (item for item in report.trusted if "keys of run.json" in item)
    assert "incentive" not in trusted_keys


def assert_checked_or_trusted(run, name):
    report = audit_folder(run)
    assert not report.findings
    listed = [item.rpartition(": ")[2] for item in report.trusted if Path(name).name in item]
    trusted_keys = set(re.split(r", ", ", ".join(listed)))
    for key, changed_document in generate_changes(json.loads((run / name).read_text())):
        if key not in trusted_keys and key != "format":
            (run / name).write_text(json.dumps(changed_document))
            assert audit_folder(run).findings, key


@pytest.mark.parametrize(
    ("key", "value"),
    [("rounds", 9), ("stake", "2"), ("reward", "1"), ("defence", "median"), ("incentive", "crowd")],
)
def test_the_contract_parameters_of_a_format_1_run_are_checked(format_1_run, copy_run, key, value):
    run = copy_run(format_1_run)
    shutil.rmtree(run / "chain")
    update_json(run / "run.json", **{key: value})
    assert any(f"'{key}' in run.json" in finding.detail for finding in audit_folder(run).findings)


def test_a_deleted_chain_cannot_be_hidden(chain_run, copy_run):
    run = copy_run(chain_run)
    shutil.rmtree(run / "chain")
    update_json(run / "run.json", chain="none")
    update_json(run / "summary.json", chain="none", contract=None)
    assert get_rules(audit_folder(run)) == {"WrongSettings", "WrongSummary"}
    (run / "attestation.json").unlink()
    assert get_rules(audit_folder(run)) == {"UnreadableResult"}


@pytest.mark.parametrize("lost_bytes", [1, 3000])
def test_a_truncated_chain_log_is_a_finding(chain_run, copy_run, lost_bytes):
    run = copy_run(chain_run)
    (log,) = (run / "chain").glob("*.log")
    log.write_bytes(log.read_bytes()[:-lost_bytes])
    assert "DamagedChain" in get_rules(audit_folder(run))


def test_missing_withdrawals_are_a_finding_without_an_attestation(tmp_path):
    run_toy_task(tmp_path, ToyTask([200] * 4), chain="ganache", rounds=1, withdraw=False)
    assert not audit_folder(tmp_path).findings
    update_json(tmp_path / "run.json", withdraw=True)
    (tmp_path / "attestation.json").unlink()
    assert "DamagedChain" in get_rules(audit_folder(tmp_path))


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/card.json"])
def test_a_damaged_model_is_a_finding_without_the_summary(sensor_run, copy_run, name):
    run = copy_run(sensor_run)
    for result in ("summary.json", "attestation.json"):
        (run / result).unlink()
    assert not audit_folder(run).findings
    (run / name).write_bytes((run / name).read_bytes()[:-2] + b"\1\1")
    assert "DamagedModel" in get_rules(audit_folder(run))


def test_a_card_with_recomputed_digests_is_a_finding(sensor_run, copy_run):
    run = copy_run(sensor_run)
    run_directory = RunDirectory(run)
    domain = run_directory.store.read_genesis()[1]
    for key in (
        None,
        SigningKey.from_seed(1, "stranger"),
        derive_peer_keys(run_directory.read_settings(), 1)[0],
    ):
        rewrite_card(run_directory.model, key and DocumentSigner(key, domain), threshold=99)
        assert get_rules(audit_folder(run)) == {"WrongCard"}
        assert get_rules(check_model(sensor_run, run_directory.model)) == {"WrongCard"}


def test_a_downgrade_of_the_whole_run_is_a_finding(sensor_run, copy_run):
    run = copy_run(sensor_run)
    downgrade_card(run / "model", threshold=99)
    assert "DamagedModel" in get_rules(audit_folder(run))
    for name in ("attestation.json", "model.private.json"):
        (run / name).unlink()
    for path in (run / "run.json", run / "summary.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 1}))
    assert get_rules(audit_folder(run)) == {"WrongCard", "UnreadableResult"}
    assert get_rules(check_model(sensor_run, run / "model")) == {"WrongCard"}


def test_a_nodes_model_must_be_final_and_signed_by_its_owner(format_1_run, tmp_path):
    node = NodeDirectory(shutil.copytree(format_1_run.parent / "north", tmp_path / "north"))
    domain = node.read_federation_file().domain
    owner = DocumentSigner(read_keystore(node.keystore, PASSWORD), domain)
    with LocalChain("anvil", format_1_run.parent / "practice", copy=True) as chain:
        node.write_config(node.read_config().model_copy(update={"rpc": chain.url}))
        report = audit_folder(node.path)
        assert not report.findings
        assert any("card.json, which has format 1" in item for item in report.trusted)
        rewrite_card(node.model, owner)
        assert not audit_folder(node.path).findings
        rewrite_card(
            node.model, DocumentSigner(SigningKey.from_seed(1, "stranger"), domain), threshold=99
        )
        assert get_rules(audit_folder(node.path)) == {"WrongCard"}
        write_model(node.model, Tensors({}), {}, owner)
        assert get_rules(audit_folder(node.path)) == {"WrongModel"}
        (node.model / "card.json").unlink()
        assert get_rules(audit_folder(node.path)) == {"DamagedModel"}


def test_a_buyer_checks_a_package_against_the_contract_alone(chain_run, tmp_path):
    package = shutil.copytree(chain_run / "model", tmp_path / "model")
    with open_stored_chain(RunDirectory(chain_run), copy=True, fund_members=False) as (
        chain,
        contract,
    ):
        money = audit_contract(chain.url, contract)

    def check_package():
        (report := AuditReport()).add_money(money)
        check_received_model(report, package)
        return get_rules(report)

    assert check_package() == set()
    rewrite_card(
        package, DocumentSigner(SigningKey.from_seed(1, "stranger"), money.domain), threshold=99
    )
    assert check_package() == {"WrongCard"}
    update_json(package / "card.json", threshold=0)
    assert check_package() == {"DamagedModel"}
    (package / "card.json").unlink()
    assert check_package() == {"DamagedModel"}


def test_a_modified_client_card_is_a_finding(tmp_path):
    summary = run_toy_task(tmp_path, incentive="model-fair", contribution="size", rounds=1)
    assert not audit_folder(tmp_path).findings
    rewrite_card(tmp_path / summary["parties"][0]["model"], threshold=99)
    assert get_rules(audit_folder(tmp_path)) == {"WrongCard"}


def test_predict_rejects_a_modified_card(sensor_run, copy_run, tmp_path):
    update_json((run := copy_run(sensor_run)) / "model/card.json", threshold=99)
    result = run_bladenet(
        "predict", run, tmp_path / "new.csv", "--out", tmp_path / "a.csv", status=2
    )
    assert "card.json was changed after training" in result.stderr


@pytest.mark.parametrize("fixture", ["sensor_run", "format_1_run"])
def test_an_exported_package_has_no_private_data_and_passes_the_audit(request, fixture, tmp_path):
    run, package = request.getfixturevalue(fixture), tmp_path / "package"
    run_bladenet("export", run, "--package-out", package)
    assert [path.name for path in tmp_path.iterdir()] == ["package"]
    text = (package / "card.json").read_text()
    names = [member["name"] for member in json.loads((run / "summary.json").read_text())["members"]]
    assert not [word for word in (*names, "/") if word in text]
    assert not check_model(run, package).findings
    assert "not empty" in run_bladenet("export", run, "--package-out", package, status=2).stderr
