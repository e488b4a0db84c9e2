"""A custom task through the commands. Only a name that the user passed is ever imported."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from structlog.testing import capture_logs

from bladenet.errors import BadInput
from bladenet.node.federation_directory import read_initial_model
from bladenet.node.learning.trainer import Trainer
from bladenet.node.node_directory import NodeDirectory
from bladenet.primitives.tensors import Tensors
from bladenet.roles.effects import TrainModel
from tests.cli.test_federation_input import _working_directory, assert_rejected, run_line  # noqa: F401 (a fixture)
from tests.support import own
from tests.support.nodes import ENVIRONMENT
from tests.support.runs import read_summary
from tests.support.runs import run_bladenet as in_a_process

ROOT = Path(__file__).parents[2]
MODULE = "from tests.support.own import sides as task\n"
QUICK = "--peers 3 --rounds 2 --set steps=3 --processes 1"
OWNERS = ("north", "south", "east")


@pytest.fixture(autouse=True)
def _task_module(monkeypatch, _working_directory):  # noqa: F811
    Path("mine.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("mine", None)


def unload_task_module():
    """Remove the module from the import state, as in a new process."""
    del sys.modules["mine"]
    sys.path.remove(str(Path.cwd()))


def init_funded_node(name, part):
    data = own.write_rows(Path(f"{name}.csv"), part)
    run_line(f"node init {name} --name {name} --task mine:task --data {data}")
    run_line(f"chain --rpc URL --fund {name}")


def test_a_task_name_stored_in_a_run_directory_is_never_imported():
    assert "accuracy" in run_line(f"run --task mine:task {QUICK} --chain none --out run")
    digest = read_summary(Path("run"))["model_digest"]
    unload_task_module()
    run_line("audit run")
    run_line("report run")
    for line in ("evaluate run", "predict run mine.py --out rows.csv"):
        assert_rejected(line, "task|model")
    Path("run/summary.json").unlink()
    assert_rejected("run --resume --out run", "if you trust it, pass --task mine:task")
    run_line("report run")
    assert "mine" not in sys.modules
    run_line("run --resume --task mine:task --out run")
    assert read_summary(Path("run"))["model_digest"] == digest


def test_a_node_imports_only_the_task_and_directory_that_its_owner_configured(monkeypatch):
    for part, name in enumerate(OWNERS):
        init_funded_node(name, part)
    run_line(
        "federation create north south east --rpc URL --out federation --budget 1 --set steps=3"
    )
    run_line("node join south federation --rpc URL")
    unload_task_module()

    Path("rows.csv").write_text("time,level,icing\n" + "".join(f"{t},{t},0\n" for t in range(99)))
    run_line("node init other --name other --task series --data rows.csv")
    assert_rejected(
        "node join other federation --rpc URL", "only the code that its owner has named"
    )
    assert_rejected(
        "federation create other south east --rpc URL --out f --budget 1", "applied with task"
    )
    shutil.copytree("federation", "other/federation")
    other = NodeDirectory(Path("other"))
    genesis = other.read_federation_file().genesis
    model = read_initial_model(other.federation, other.read_federation_file())
    with pytest.raises(BadInput, match="only the code that its owner has named"):
        Trainer(other, genesis, model)
    run_line("audit south")
    run_line("report south")
    assert "mine" not in sys.modules

    south = NodeDirectory(Path("south").resolve())
    Path("federation/mine.py").write_text("raise SystemExit('not the owner')")
    monkeypatch.chdir("federation")
    trainer = Trainer(south, genesis, model)
    assert trainer.sample_count == 150
    with monkeypatch.context() as patch, capture_logs() as logs:
        patch.setattr(
            "bladenet.node.learning.trainer.time", Mock(monotonic=iter([0, 301]).__next__)
        )
        trainer.run_job(TrainModel(model, 0, 0, 1, 1, 1))
    assert [entry["event"] for entry in logs] == ["training is too slow"]
    with pytest.raises(BadInput, match=r"they differ in '0\.bias'"):
        Trainer(south, genesis, Tensors({**model, "0.bias": model["0.bias"][1:]}))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mine.py:task", "as in folder.file:task"),
        ("./mine:task", "as in folder.file:task"),
        ("mine:tusk", "has no attribute 'tusk'"),
        ("absent:task", "No module named 'absent'"),
        ("random:task", r"a library is called 'random'; rename .*random\.py"),
        ("script:task", r"SystemExit: 2 .*script\.py, line 1"),
    ],
)
def test_an_invalid_task_name_is_rejected_and_creates_no_file(name, cause):
    Path("random.py").write_text(MODULE)
    Path("script.py").write_text("raise SystemExit(2)")
    assert_rejected(f"run --task {name} --chain none --out run", cause)
    assert_rejected(f"node init north --name north --task {name}", cause)


def test_a_run_without_aggregated_updates_prints_a_warning():
    line = f"run --task mine:task {QUICK} --chain none --out"
    assert "no update entered" in run_line(f"{line} stuck --set learning_rate=1e-7")
    assert "no update entered" not in run_line(f"{line} moving --set learning_rate=0.03")


def test_quote_accepts_a_custom_task():
    assert len(json.loads(run_line("quote --task mine:task --peers 4 --json"))["members"]) == 4


@pytest.mark.full
def test_a_sweep_uses_the_custom_tasks_metric():
    grid = "--attack noise free-rider --attackers 0.4 --defence default none --seeds 1"
    options = f"--task mine:task --peers 5 --rounds 8 --processes 1 {grid} --out sweep"
    in_a_process("robustness", *options.split(), env=ENVIRONMENT | {"PYTHONPATH": str(ROOT)})
    rows = json.loads(Path("sweep/results.json").read_text())["results"]
    gap = {row["defence"]: row["below_ceiling"] for row in rows if row["attack"] == "noise"}
    assert gap["default"] < 0.02 and gap["none"] > 0.2 and Path("sweep/accuracy.png").exists()
