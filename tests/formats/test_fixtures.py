"""Files stored by a release open in every later one, and an earlier one rejects them by name.

`make_fixtures.py` creates the archives. If a test fails here, fix the code, not the
archive.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

from bladenet.alarms.live import LiveAlarms
from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient
from bladenet.cli.main import app
from bladenet.errors import UnsupportedFormatVersionError
from bladenet.node.disk_storage import BlockHistory, DiskStorage
from bladenet.node.node_directory import NodeDirectory
from bladenet.storage.database import open_transaction
from tests.support.nodes import PASSWORD

ARCHIVES = sorted(Path(__file__).parent.glob("fixture-*.tar.xz"))
NEWER_VERSION = 1000
SECONDS_PER_YEAR = 365 * 86_400
PROBABILITY_TOLERANCE = (
    1e-3  # Floats differ between processors. A changed feature or layer moves far more.
)

PREDICT, EXPORT = "predict {} new.csv --out out.csv", "export {} --out out.onnx"
ADMIT = "federation admit south application.json --petition petition.json"
RUN_READERS = ["audit run", "report run", "run --resume --out run"]
MODEL_READERS = [PREDICT, EXPORT]
NODE_READERS = ["audit north", "report north", "withdraw north", "federation status north"]
READERS = {
    "run/run.json": [*RUN_READERS, "evaluate run", "withdraw run", "chain run"],
    "run/ledger.sqlite": ["audit run", "report run", "withdraw run"],
    "run/summary.json": RUN_READERS,
    "run/evaluation.json": ["report run"],
    "run/model/card.json": [
        *(template.format("run") for template in MODEL_READERS),
        "audit run",
        "report run",
        "evaluate run",
    ],
    "north/node.toml": [*NODE_READERS, "node join north federation --rpc URL"],
    "north/federation/federation.json": NODE_READERS,
    "north/ledger.sqlite": ["audit north", "report north"],
    "north/model/card.json": [PREDICT.format("north"), "report north"],
    "federation/federation.json": [
        "federation status federation --rpc URL",
        "node join north federation --rpc URL",
    ],
    "application.json": [ADMIT, "chain --rpc URL --fund application.json"],
    "petition.json": [ADMIT],
}


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.name)
def unpacked(request, tmp_path_factory):
    """The directory of the unpacked archive, and the URL of the federation's chain."""
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(request.param, directory, filter="data")
    with LocalChain("anvil", directory / "practice", copy=True) as chain:
        yield directory, chain.url


@pytest.fixture
def url(unpacked, tmp_path, monkeypatch):
    """The chain's URL, with a copy of the archive's files as the working directory."""
    monkeypatch.setenv("BLADENET_PASSWORD", PASSWORD)
    monkeypatch.chdir(shutil.copytree(unpacked[0], tmp_path / "moved here #1?"))
    configure_rpc_url(unpacked[1])
    return unpacked[1]


def configure_rpc_url(url):
    for name in ("north", "south"):
        node = NodeDirectory(Path(name))
        node.write_config(node.read_config().model_copy(update={"rpc": url}))


def run_line(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_audit_passes(directory):
    audit = json.loads(run_line(f"audit {directory} --json"))
    assert audit["ok"] and int(audit["credited"]) > 0
    return audit


def set_newer_format(path):
    if path.suffix == ".sqlite":
        with open_transaction(path) as database:
            database.execute(f"PRAGMA user_version = {NEWER_VERSION}")
    else:
        path.write_text(
            re.sub(r'(format"? ?[:=] ?)\d+', rf"\g<1>{NEWER_VERSION}", path.read_text(), count=1)
        )


def test_at_least_one_fixture_archive_exists():
    assert ARCHIVES


def test_a_stored_run_passes_its_audit(url):
    summary = json.loads(Path("run/summary.json").read_text())
    assert assert_audit_passes("run")["model_digest"] == summary["model_digest"]


@pytest.mark.parametrize("folder", ["run", "north"])
def test_a_stored_model_reproduces_its_predictions(url, folder):
    run_line(PREDICT.format(folder))
    actual, expected = (
        pl.read_csv(file, columns=["time", "probability"])
        for file in ("out.csv", f"predicted/{folder}.csv")
    )
    assert expected["probability"].std() > 10 * PROBABILITY_TOLERANCE
    assert_frame_equal(actual, expected, abs_tol=PROBABILITY_TOLERANCE)


@pytest.mark.parametrize("folder", ["run", "north"])
def test_a_stored_directory_can_be_reported(url, folder):
    assert "no alarms" not in run_line(f"report {folder}")


def test_a_stored_node_restores_its_ledger_state(url):
    node = NodeDirectory(Path("north"))
    assert BlockHistory(node.store).replay_to_head().ledger.height >= 2
    assert not DiskStorage(node.path).enter_attempt(1, 0)


def test_a_stored_federation_still_admits_closes_and_pays(url):
    with LocalChain("anvil", Path("practice")) as chain:
        configure_rpc_url(chain.url)
        DevChainClient(rpc := RpcClient(chain.url)).advance_time(
            SECONDS_PER_YEAR
        )  # Stalled, whenever this test runs.
        rpc.request("evm_mine")
        assert "Done" in run_line(ADMIT)
        run_line("withdraw north --close")
        assert int(assert_audit_passes("north")["refunded"]) > 0


@pytest.mark.parametrize(
    ("file", "line"), [(file, line) for file, lines in READERS.items() for line in lines]
)
def test_a_command_rejects_a_newer_format(url, file, line):
    set_newer_format(Path(file))
    with pytest.raises(
        UnsupportedFormatVersionError, match=f"{file} has format {NEWER_VERSION}; upgrade bladenet"
    ):
        run_line(line.replace("URL", url))


def test_a_node_rejects_alarm_state_of_a_newer_format(url):
    node = NodeDirectory(Path("north"))
    (node.path / "alarms.state.json").write_text(json.dumps({"format": NEWER_VERSION}))
    with pytest.raises(UnsupportedFormatVersionError):
        LiveAlarms(node.path, node.read_settings()).update_alarms()
