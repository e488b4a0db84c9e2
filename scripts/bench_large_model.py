"""Node processes train a model of 25 million parameters over gRPC. From the repository's root:

python -m scripts.bench_large_model [PEERS [ROUNDS]]

It exits with 1 unless every round moved the model at the first attempt, and the audit passes.
"""

import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil
from sklearn.datasets import load_digits
from torch import nn

import bladenet
from bladenet.consensus.voting import UpdateStatus
from bladenet.runner.observer import RoundReport

WIDTH = 3520
SAMPLE_INTERVAL_SECONDS = 0.1
# Little training and scoring, so that the figures are mostly the network's.
SETTINGS: dict[str, Any] = {"steps": 5, "learning_rate": 0.0002, "validation_rows": 64}


def build_network() -> nn.Module:
    """Return a multilayer perceptron of about 25 million parameters."""
    layers = [nn.Linear(inputs, WIDTH) for inputs in (64, WIDTH, WIDTH)]
    return nn.Sequential(
        *(nn.Sequential(layer, nn.ReLU()) for layer in layers), nn.Linear(WIDTH, 10)
    )


class ResourceMonitor(bladenet.Observer):
    """Tracks each node's CPU time and peak memory, and prints a line per round.

    `anonymous_bytes` excludes file-backed pages, which the system can reclaim.
    """

    def __init__(self, peers: int) -> None:
        self._peers = peers
        self.cpu_seconds, self.anonymous_bytes, self.resident_bytes = (
            dict[int, float]() for _ in range(3)
        )
        self.successful_rounds, self._last = 0, (time.monotonic(), 0.0)

    def sample_forever(self) -> None:
        """Sample the node processes every `SAMPLE_INTERVAL_SECONDS`; it never returns."""
        nodes: list[psutil.Process] = []
        while True:
            if len(nodes) < self._peers:  # They are the children of a fork server.
                nodes = [
                    node for child in psutil.Process().children() for node in _list_children(child)
                ]
                time.sleep(1)
            for node in nodes:
                with suppress(psutil.Error):
                    memory, pid = node.memory_info(), node.pid
                    self.cpu_seconds[pid] = sum(node.cpu_times()[:2])
                    self.anonymous_bytes[pid] = max(
                        self.anonymous_bytes.get(pid, 0), memory.rss - memory.shared
                    )
                    self.resident_bytes[pid] = max(self.resident_bytes.get(pid, 0), memory.rss)
            time.sleep(SAMPLE_INTERVAL_SECONDS)

    def noticed(self, news: str) -> None:
        """Print `news`."""
        print(news)

    def settled(self, report: RoundReport, credited: Mapping[bytes, int]) -> None:
        """Print the round's aggregated update count, time and peak memory."""
        aggregated = sum(decision.fate is UpdateStatus.AGGREGATED for decision in report.rulings)
        self.successful_rounds += bool(aggregated) and not report.deal.attempt
        (began, used), self._last = self._last, (time.monotonic(), sum(self.cpu_seconds.values()))
        wall_seconds = self._last[0] - began
        cpu_seconds = (self._last[1] - used) / len(self.cpu_seconds)
        peaks = (
            f"{max(bytes_by_pid.values()) / 10**6:7.0f}"
            for bytes_by_pid in (self.anonymous_bytes, self.resident_bytes)
        )
        print(
            f"{report.deal.height:5} {aggregated:10} {wall_seconds:7.1f} {cpu_seconds:15.1f}",
            *peaks,
        )


def _list_children(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return process.children()
    return []


def main(peers: int = 5, rounds: int = 6) -> bool:
    """Run `peers` nodes for `rounds` rounds; return whether every round and the audit passed."""
    pixels, digits = load_digits(return_X_y=True)
    task = bladenet.TorchTask(model=build_network, data=(pixels / 16, digits))
    monitor = ResourceMonitor(peers)
    threading.Thread(target=monitor.sample_forever, daemon=True).start()
    print(f"{sum(parameter.numel() for parameter in build_network().parameters()):,} parameters")
    print("round aggregated  wall s  CPU s per node  own MB  all MB  (peaks of any node so far)")
    with tempfile.TemporaryDirectory() as out:
        summary = bladenet.run(
            task,
            out=out,
            observer=monitor,
            peers=peers,
            rounds=rounds,
            transport="grpc",
            processes=1,
            **SETTINGS,
        )
        findings = bladenet.audit_folder(out).findings
    print(f"test accuracy {summary['test']['accuracy']:.3f}; audit findings: {findings}")
    return monitor.successful_rounds == rounds and not findings


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
