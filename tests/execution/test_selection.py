import os
import sys

import pytest
import torch

from bladenet.errors import BadInput
from bladenet.execution.selection import open_pool
from bladenet.models.training import select_device
from bladenet.settings import Settings
from tests.support.toy import ToyTask


class ProcessIdTask(ToyTask):
    def get_process_id(self):
        return os.getpid()


@pytest.fixture(autouse=True)
def cleared_device_cache():
    select_device.cache_clear()
    yield
    select_device.cache_clear()


@pytest.mark.parametrize(
    ("device", "gpus", "forks"),
    [("auto", 0, True), ("cpu", 1, True), ("auto", 1, False), ("cuda", 1, False)],
)
def test_the_pool_forks_only_if_cuda_was_never_started(monkeypatch, device, gpus, forks):
    started = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: started.append(True) or bool(gpus))
    with open_pool(ProcessIdTask(), Settings(processes=1, device=device)) as pool:
        assert (pool.map_method("get_process_id", [()]) != [os.getpid()]) == forks
    assert bool(started) != forks


def test_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BadInput, match="finds no GPU"):
        open_pool(ProcessIdTask(), Settings(device="cuda"))


@pytest.mark.parametrize(
    ("given", "platform", "forks"),
    [
        ({"attack": "noise"}, "linux", True),
        ({"attack": "mine:Attack"}, "linux", False),
        ({"task": "mine:task"}, "linux", False),
        ({}, "darwin", False),
    ],
)
def test_pool_does_not_fork_for_plugins_or_on_macos(monkeypatch, given, platform, forks):
    monkeypatch.setattr(sys, "platform", platform)
    with open_pool(ProcessIdTask(), Settings(processes=1, device="cpu", **given)) as pool:
        assert (pool.map_method("get_process_id", [()]) != [os.getpid()]) == forks
