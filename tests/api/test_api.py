"""The Python API and the worked example."""

import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import bladenet
from bladenet.tasks import CUSTOM_TASK
from tests.support.runs import read_summary
from tests.support.toy import ToyTask

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_python_script(script):
    Path("script.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-W", "error::UserWarning", "script.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_bladenet_loads_no_heavy_library():
    loaded = run_python_script(
        "import sys, bladenet; bladenet.TorchTask; print(*sys.modules)"
    ).split()
    assert not {"numpy", "torch", "pydantic", "eth_account"} & {*loaded}


def test_resolving_bladenet_run_does_not_import_torch():
    assert (
        "torch"
        not in run_python_script("import sys, bladenet; bladenet.run; print(*sys.modules)").split()
    )


def test_every_public_name_is_importable_typed_and_documented():
    manual, source = (ROOT / "docs/own-model.md").read_text(), Path(bladenet.__file__).read_text()
    for name in bladenet.__all__:
        assert getattr(bladenet, name) and f"`{name}" in manual
        assert f"import {name} as {name}" in source or f"def {name}(" in source


def test_the_example_is_short_and_learns_on_a_chain(monkeypatch, capsys):
    example = ROOT / "examples/digits.py"
    assert len(example.read_text().splitlines()) < 50
    for key, value in {"chain": "anvil", "processes": 1}.items():
        monkeypatch.setitem(CUSTOM_TASK.defaults, key, value)
    summary = runpy.run_path(str(example), run_name="__main__")["summary"]
    assert summary["test"]["accuracy"] > 0.93 and int(summary["pay"]["honest_mean_wei"]) > 10**16
    assert "Audit findings: []" in capsys.readouterr().out
    assert summary.keys() == bladenet.Summary.__required_keys__


def test_run_of_a_task_object_resumes_only_with_that_object():
    class Interrupting(bladenet.Observer):
        def dealt(self, deal):
            if deal.height == 3:
                raise KeyboardInterrupt

    Path("run.toml").write_text("rounds = 9\nchain = 'none'\n[crowd]\nseconds = 3")
    settings = {"config": "run.toml", "rounds": 4, "crowd": {"published": True}, "processes": 1}
    with pytest.raises(KeyboardInterrupt):
        bladenet.run(ToyTask(), out="run", observer=Interrupting(), **settings)
    with pytest.raises(bladenet.BadInput, match="an object in Python"):
        bladenet.run(out="run", resume=True)
    resumed = bladenet.run(ToyTask(), out="run", resume=True, crowd={"seconds": 3})
    assert resumed["head"] == bladenet.run(ToyTask(), out="whole", **settings)["head"]
    assert resumed == read_summary(Path("run")) and resumed["rounds"] == 4
    with pytest.raises(bladenet.BadInput, match="did you mean 'steps'"):
        bladenet.run(ToyTask(), out="typo", step=3)


def test_a_task_that_cannot_be_pickled_stays_in_this_process():
    task = ToyTask()
    task.lock = threading.Lock()
    with pytest.warns(UserWarning, match="cannot be sent to other processes"):
        assert bladenet.run(task, out="run", rounds=2, chain="none", processes=2)["rounds"] == 2
    with pytest.raises(bladenet.BadInput, match="cannot be sent to the nodes"):
        bladenet.run(task, out="nodes", transport="grpc")


RUN_ALL_VARIANTS_SOURCE = """
print("the script runs")
ways = [{"processes": 2, "chain": "none"}, {"processes": 1, "chain": "none"}, *more]
print(len({bladenet.run(task, rounds=3, out=f"run{n}", **way)["model_digest"] for n, way in enumerate(ways)}))
"""  # noqa: E501


def test_unguarded_script_using_polars_gives_one_result_for_any_process_count():
    script = """
import os, pathlib, polars, bladenet
from tests.support.toy import ToyTask

class Polar(ToyTask):
    def score(self, *arguments):
        polars.DataFrame({"a": range(999)}).group_by("a").len().sort("a")  # Hangs after a fork.
        pathlib.Path(f"{os.getpid()}.pid").touch()
        return super().score(*arguments)

task, more = Polar([50] * 4), []
"""
    assert run_python_script(script + RUN_ALL_VARIANTS_SOURCE).splitlines() == [
        "the script runs",
        "1",
    ]
    assert len(list(Path().glob("*.pid"))) > 1


@pytest.mark.full
def test_unguarded_script_using_torch_threads_gives_one_result_in_processes_and_on_nodes():
    script = """
import dataclasses, torch, bladenet
from tests.support import own

class Mine(own.EdgeCaseModel):
    pass

(torch.randn(2000, 2000, requires_grad=True) * 2).sum().backward()
data = {name: (own.TOKENS[n::4], own.TOKENS[n::4, 0]) for n, name in enumerate("abcd")}
task = dataclasses.replace(own.awkward, model=Mine, data=data)
more = [{"transport": "grpc", "chain": "anvil"}]
bladenet.run(peers=3, rounds=1, steps=2, simulated_days=15, chain="none", processes=2, out="icing")
"""
    ending = "print(torch.get_num_threads(), bladenet.audit_folder('run2').findings)"
    assert run_python_script(script + RUN_ALL_VARIANTS_SOURCE + ending).splitlines() == [
        "the script runs",
        "1",
        "2 []",
    ]
