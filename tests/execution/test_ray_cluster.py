"""`--engine ray` on real Ray hosts, which can see neither the user's data nor the user's code."""

import json
import socket
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import cloudpickle
import pytest
import yaml

from bladenet.errors import BadInput
from bladenet.experiments.sweeps.cell import load_and_run_cell, run_cell
from bladenet.models.loading import load_task
from bladenet.settings import parse_settings
from tests.support import cluster
from tests.support.cluster import HEAD, IsolatedMachine, kill_host, wait_until_while_running
from tests.support.runs import build_command, read_summary, run_toy_task, write_peers

ROOT = Path(__file__).parents[2]
SERIES = {"data": "data", "task": "series", "label": "broken", "rounds": 4, "chain": "none"}
ON_RAY = (*(f"--set={k}={v}" for k, v in SERIES.items()), "--set=steps=2", "--engine=ray")
# Halfway through, every job waits for a flag. So the second of a round must go to the other host.
STALLING_ATTACK_SOURCE = """
import os, time
from pathlib import Path
from bladenet.experiments.attacks.base import Attack, TaskWrapper

class Stalling(Attack):
    def task(self, task, coalition):
        return Stalled(task)

class Stalled(TaskWrapper):
    def __setstate__(self, state):
        vars(self).update(state)
        with Path(os.environ["FLAGS"], "unpacked").open("a") as log:
            print(os.getpid(), file=log)

    def train(self, peer, weights, lesson):
        if "HOST" in os.environ and lesson.progress >= 0.5:
            Path(os.environ["FLAGS"], os.environ["HOST"]).touch()
            while not Path(os.environ["FLAGS"], "go on").exists():
                time.sleep(0.1)
        return self._task.train(peer, weights, lesson)
"""
TOY_RUN_SOURCE = """
from pathlib import Path
from tests.support.runs import run_toy_task
run_toy_task(Path({!r}), **{!r})
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    if missing := cluster.find_skip_reason():
        pytest.skip(missing)
    home = tmp_path_factory.mktemp("home")
    write_peers(home / "data", "abcde")
    (home / "stalling.py").write_text(STALLING_ATTACK_SOURCE)
    (home / "reversing.py").write_text("def craft(updates, rng): return -5 * updates.mean(axis=0)")
    with IsolatedMachine(home) as machine:
        machine.env["FLAGS"] = str(tmp_path_factory.mktemp("flags"))
        machine.add_host(HOST="head")
        yield machine


def build_toy_command(out, **settings):
    return [sys.executable, "-c", TOY_RUN_SOURCE.format(out, settings)]


def start_on_machine(machine, arguments):
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return machine.start_process(
        *arguments, env={"PYTHONPATH": str(ROOT), "RAY_ADDRESS": HEAD}, **streams
    )


def wait_for_stderr(process, status=0):
    _, errors = process.communicate(timeout=2 * cluster.TIMEOUT_SECONDS)
    assert process.returncode == status, errors
    return errors


def drop_timings(summary):
    return {key: value for key, value in summary.items() if not key.startswith("seconds")}


def run_with_host_failure(machine, arguments):
    flags = Path(machine.env["FLAGS"])
    for flag in flags.iterdir():
        flag.unlink()
    failing_host = machine.add_host(HOST="doomed")
    run = start_on_machine(machine, arguments)
    wait_until_while_running((flags / "doomed").exists, run)
    kill_host(failing_host)
    (flags / "go on").touch()
    wait_for_stderr(run)
    unpacked = (flags / "unpacked").read_text().split()
    assert len(unpacked) == len({*unpacked}) >= 2  # Once in each process, and not for each job.


@pytest.mark.parametrize("address", ["", "auto", "local", "ray://a:10001", "a", "a:99999", ":1"])
def test_only_a_cluster_that_the_user_names_is_joined(tmp_path, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(BadInput, match=r"(starts no cluster|is not a HOST:PORT); set RAY_ADDRESS"):
        run_toy_task(tmp_path / "run", engine="ray")
    assert not any(tmp_path.iterdir())


def test_unreachable_head_address_is_rejected_immediately(tmp_path, monkeypatch):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "RAY_ADDRESS", address := f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        )
        with pytest.raises(BadInput, match=f"no Ray cluster answers at {address}"):
            run_toy_task(tmp_path, engine="ray")


def test_ray_engine_requires_its_extra_and_local_transport(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "bladenet.execution.ray_cluster", raising=False)
    with pytest.raises(BadInput, match="'ray' extra"):
        run_toy_task(tmp_path, engine="ray")
    with pytest.raises(BadInput, match="needs --transport local"):
        run_toy_task(tmp_path, engine="ray", transport="grpc")


def test_ray_run_that_loses_a_host_matches_a_local_run(machine, tmp_path, monkeypatch):
    attacked = {"attack": "stalling:Stalling", "attackers": 0.2, "consensus": "pow"}
    run_with_host_failure(machine, build_toy_command("toy", engine="ray", **attacked))
    monkeypatch.syspath_prepend(machine.home)
    assert drop_timings(read_summary(machine.home / "toy")) == drop_timings(
        run_toy_task(tmp_path, **attacked)
    )


@pytest.mark.filterwarnings("error:.*not writable")
def test_cell_result_is_unchanged_by_pickling_the_task():
    """As Ray's store hands it out, with read-only arrays."""
    small = {"peers": 3, "rounds": 2, "steps": 2, "simulated_days": 10, "chain": "none"}
    cell, buffers = parse_settings(small), []
    task = load_task(cell)
    packed = cloudpickle.dumps(task, protocol=5, buffer_callback=buffers.append)
    sent = cloudpickle.loads(packed, buffers=[buffer.raw().tobytes() for buffer in buffers])
    remote, local = (
        drop_timings(run_cell((cell_task, OrderedDict()), cell)) for cell_task in (sent, task)
    )
    assert buffers
    assert remote == local


@pytest.mark.full
def test_ray_sweep_matches_a_local_sweep(machine, monkeypatch):
    grid = ("--attack=reversing:craft", "--attackers=0.4", "--defence=none", "--seeds=2")
    wait_for_stderr(
        start_on_machine(machine, build_command("robustness", *ON_RAY, *grid, "--out=sweep"))
    )
    monkeypatch.syspath_prepend(machine.home)
    cells = [json.loads(path.read_text()) for path in machine.home.glob("sweep/cells/*")]
    assert len({cell["summary"]["model_digest"] for cell in cells}) == 4
    for cell in cells:
        local = load_and_run_cell(run_cell, parse_settings(cell["settings"]))
        assert drop_timings(cell["summary"]) == drop_timings(local)


@pytest.mark.full
def test_ray_sensor_run_that_loses_a_host_matches_a_local_run(machine):
    run = ("run", *ON_RAY, "--attack=stalling:Stalling", "--attackers=0.2")
    run_with_host_failure(machine, build_command(*run, "--out=there"))
    wait_for_stderr(
        start_on_machine(machine, build_command(*run, "--set=engine=local", "--out=here"))
    )
    remote, local = (drop_timings(read_summary(machine.home / name)) for name in ("there", "here"))
    assert remote == local


CLUSTER_CLIENT_SOURCE = """
import os, ray
from bladenet.errors import BladenetError
from bladenet.execution.ray_cluster import connect_cluster

def refuse(_):
    raise BladenetError("as it was said")

def outcome(device, work):
    try:
        with connect_cluster(device) as cluster:
            shared = cluster.put_object(None)
            return {cluster.submit(shared, work).result() for _ in range(3)}
    except BladenetError as error:
        return str(error)
"""
ON_CPUS = """
assert "has no GPU" in outcome("cuda", id)
assert outcome("auto", refuse) == "as it was said"
assert "could not finish a job" in outcome("auto", lambda _: os._exit(1))
"""
ON_A_GPU = """
[(gpus, _)] = outcome("auto", lambda _: (len(ray.get_gpu_ids()), os.getpid()))
assert gpus == 1
assert outcome("cpu", lambda _: len(ray.get_gpu_ids())) == {0}
"""


@pytest.mark.full
def test_ray_job_failures_report_their_cause_and_gpu_jobs_reuse_one_process(machine):
    """Ray only counts GPUs, so a host can claim one that it lacks."""
    wait_for_stderr(
        start_on_machine(machine, [sys.executable, "-c", CLUSTER_CLIENT_SOURCE + ON_CPUS])
    )
    with_gpu = machine.add_host("--num-gpus=1")
    wait_for_stderr(
        start_on_machine(machine, [sys.executable, "-c", CLUSTER_CLIENT_SOURCE + ON_A_GPU])
    )
    kill_host(with_gpu)


def test_ray_accepts_the_cluster_file():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "deploy/ray-cluster.yaml").read_text()))
    validate_config(config)
    [hosts] = config["available_node_types"].values()
    assert hosts["min_workers"] == len(config["provider"]["worker_ips"])
    for role in ("head", "worker"):
        start = config[f"{role}_start_ray_commands"][-1]
        assert start.startswith("RAY_USAGE_STATS_ENABLED=0 ray start")
    assert config["auth_mode"] == "token"
