"""The time and memory of a whole process, for the benchmarks."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

BLADENET = Path(sys.executable).with_name("bladenet")
SAMPLE_INTERVAL_SECONDS = 1  # Reading memory costs CPU, and the peak is a plateau.


@dataclass(frozen=True)
class ProcessCost:
    """A process tree's wall time and peak memory, and the summary that it wrote."""

    seconds: float
    peak_bytes: int
    summary: dict[str, Any]


def measure_process(command: Sequence[object], summary: Path) -> ProcessCost:
    """Run `command`, and return its cost with the JSON file `summary`.

    Memory is the proportional set size of the whole process tree, so shared pages count once.
    """
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process:
            root = psutil.Process(process.pid)
            while process.poll() is None:
                with suppress(psutil.Error):
                    tree = [root, *root.children(recursive=True)]
                    peak = max(
                        peak, sum(member_process.memory_full_info().pss for member_process in tree)
                    )
                with suppress(subprocess.TimeoutExpired):
                    process.wait(SAMPLE_INTERVAL_SECONDS)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()[-3000:]}")
    return ProcessCost(seconds, peak, json.loads(summary.read_text()))


def measure_run(settings: Mapping[str, object], output_directory: Path) -> ProcessCost:
    """Return the cost of `bladenet run` with `settings`, writing to `output_directory`."""
    assignments = [f"--set={key}={value}" for key, value in settings.items()]
    return measure_process(
        [BLADENET, "run", "--out", output_directory, *assignments],
        output_directory / "summary.json",
    )
