"""Times each command against a minimal baseline for its job, and prints the ratios as JSON.

Times are CPU seconds of whole processes, children included. Each baseline is described beside its
result. The records are simulated, with 16 channels.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

BLADENET = str(Path(sys.executable).with_name("bladenet"))
# Turbines, days, and how the farm is run. The time of training is not measured here.
FARMS = {
    "10 turbines": (10, 120, ("--rounds", 20)),
    "256 turbines": (256, 40, ("--rounds", 2, "--chain", "none")),
}
SMALL_ROWS = 10_000
FILES: dict[str, dict[str, Any]] = {
    "small.csv": {},
    "large.csv": {},
    "large.parquet": {},
    "large-continental.csv": {"separator": ";", "decimal_comma": True},
}
ONE_ROUND = ("--rounds", 1, "--set", "steps=1", "--set", "simulated_days=15")
PRECOMPUTED_WINDOW_COUNT = 16_384
BATCH_SIZES = (128, 256, 512)
FAST_COMMAND_SECONDS = 0.5  # A command this quick is timed five times as often.

type Measurement = Callable[[], CommandCost]
# A name, the command, its baseline, and the baseline's description.
BenchmarkCase = tuple[str, Measurement, Measurement, str]


@dataclass(frozen=True)
class CommandCost:
    """The CPU time, wall time and peak memory of one command."""

    cpu_s: float
    wall_s: float = 0
    peak_gb: float = 0  # Of the largest process.


class CommandBenchmarks:
    """Yields the cases. It imports nothing heavy: a child's peak memory starts at its parent's."""

    def __init__(self, directory: Path, rows: int, step_seconds: int) -> None:
        self._directory, self._rows, self._step_seconds = directory, rows, step_seconds

    def iter_help_cases(self) -> Iterator[BenchmarkCase]:
        """Yield the case for `--help`."""
        yield (
            "--help",
            _build_cli_measurement("--help"),
            _build_python_measurement("import typer, rich"),
            "import typer, rich",
        )

    def iter_predict_cases(self) -> Iterator[BenchmarkCase]:
        """Yield the cases for `predict`, on large and small files."""
        run, out = self._ensure_run("10 turbines"), self._directory / "out.csv"
        description = "polars' read, and the forward pass on ready windows"
        for name in ("large.csv", "large.parquet"):
            command = _build_cli_measurement("predict", run, self._ensure_file(name), "--out", out)
            windows = self._rows * min(self._step_seconds, 600) // 600  # One per ten minutes.
            baseline: Measurement = partial(
                _measure_without_imports, self._ensure_file(name), run, windows
            )
            yield f"predict {name}", command, baseline, f"{description}; no start-up or imports"
        small = self._ensure_file("small.csv")
        baseline = _build_call_measurement(
            (time_file_read, small), (time_forward_pass, run, SMALL_ROWS)
        )
        yield (
            "predict small.csv",
            _build_cli_measurement("predict", run, small, "--out", out),
            baseline,
            description,
        )

    def iter_check_cases(self) -> Iterator[BenchmarkCase]:
        """Yield a case for `data check` on each of `FILES`."""
        for file in map(self._ensure_file, FILES):
            command = _build_cli_measurement("data", "check", file, "--json")
            yield (
                f"data check {file.name}",
                command,
                _build_call_measurement((time_file_read, file)),
                "polars' read",
            )

    def iter_audit_cases(self) -> Iterator[BenchmarkCase]:
        """Yield a case for `audit` on the run of each of `FARMS`."""
        description = "hash the stored bytes, recover each signature, start the run's chain if any"
        for farm in FARMS:
            run = self._ensure_run(farm)
            yield (
                f"audit {farm}",
                _build_cli_measurement("audit", run, "--json"),
                _build_call_measurement((verify_run_minimally, run)),
                description,
            )

    def iter_report_cases(self) -> Iterator[BenchmarkCase]:
        """Yield a case for `report` on the run of each of `FARMS`."""
        description = "the audit's floor, polars' read, and the forward pass on the test rows"
        for farm, (turbines, days, _) in FARMS.items():
            run, tested = self._ensure_run(farm), turbines * days * 144 // 5
            baseline = _build_call_measurement(
                (verify_run_minimally, run),
                (time_file_read, self._ensure_farm(farm)),
                (time_forward_pass, run, tested),
            )
            command = _build_cli_measurement(
                "report", run, "--out", self._directory / "report.html"
            )
            yield f"report {farm}", command, baseline, description

    def iter_quote_cases(self) -> Iterator[BenchmarkCase]:
        """Yield a case for `quote` on each of `FARMS`."""
        for name in FARMS:
            farm, description = self._ensure_farm(name), "polars' read, and torch's import"
            baseline = _build_call_measurement((time_file_read, farm), (import_torch,))
            yield (
                f"quote {name}",
                _build_cli_measurement("quote", "--data", farm, "--json"),
                baseline,
                description,
            )

    def iter_robustness_cases(self) -> Iterator[BenchmarkCase]:
        """Yield the cases for `robustness`: one short cell, and the start-up of large grids."""
        one = ("robustness", *ONE_ROUND, "--attackers", 0, "--defence", "default", "--seeds", 1)
        alone = self._build_measurement_with_output("run", *ONE_ROUND, "--chain", "none")
        yield (
            "robustness, one short cell",
            self._build_measurement_with_output(*one),
            alone,
            "`run` of that cell",
        )
        for name, grid in (("the usual", ()), ("about 10,000", ("--attack", "all", "--seeds", 65))):
            start = self._build_measurement_with_output("robustness", *grid, until_first_line=True)
            case = f"robustness, until the first of {name} cells starts"
            yield case, start, _build_call_measurement((import_torch,)), "torch's import"

    def _build_measurement_with_output(
        self, *arguments: object, until_first_line: bool = False
    ) -> Measurement:
        def measure_once() -> CommandCost:
            shutil.rmtree(out := self._directory / "out", ignore_errors=True)
            return measure_command(
                BLADENET, *arguments, "--out", out, until_first_line=until_first_line
            )

        return measure_once

    def _ensure_file(self, name: str) -> Path:
        size = (SMALL_ROWS, 600) if name.startswith("small") else (self._rows, self._step_seconds)
        if not (file := self._directory / "{}x{}s".format(*size) / name).exists():
            file.parent.mkdir(exist_ok=True)
            _build_call_measurement((write_turbine, file, *size))()
        return file

    def _ensure_farm(self, name: str) -> Path:
        if not (farm := self._directory / name).exists():
            _build_call_measurement((write_farm, farm, *FARMS[name][:2]))()
        return farm

    def _ensure_run(self, farm: str) -> Path:
        if not (run := self._directory / f"run of {farm}").exists():
            options = ("--data", self._ensure_farm(farm), "--set", "steps=10", *FARMS[farm][2])
            measure_command(BLADENET, "run", *options, "--out", run)
        return run


def measure_command(*command: object, until_first_line: bool = False) -> CommandCost:
    """Run `command` and return its cost. With `until_first_line`, end it at its first output."""
    started = time.perf_counter()
    output = subprocess.PIPE if until_first_line else subprocess.DEVNULL
    child = subprocess.Popen(list(map(str, command)), stdout=output)
    if stopped := child.stdout and child.stdout.readline():
        child.terminate()
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode and not stopped:
        sys.exit(f"{command} failed")
    wall_seconds = time.perf_counter() - started
    return CommandCost(usage.ru_utime + usage.ru_stime, wall_seconds, usage.ru_maxrss / 1e6)


def compare_with_baseline(
    command: Measurement, baseline: Measurement, repeats: int
) -> dict[str, float]:
    """Return the median costs of `command` and `baseline`, over `repeats` alternating runs."""
    pairs = [(baseline(), command())]
    repeats *= 5 if pairs[0][1].cpu_s < FAST_COMMAND_SECONDS else 1
    pairs += [(baseline(), command()) for _ in range(repeats - 1)]
    metrics = {"ratio": median(cost.cpu_s / baseline_cost.cpu_s for baseline_cost, cost in pairs)}
    metrics["floor_cpu_s"] = median(baseline_cost.cpu_s for baseline_cost, _ in pairs)
    for key in ("cpu_s", "wall_s", "peak_gb"):
        metrics[key] = median(getattr(cost, key) for _, cost in pairs)
    return {key: round(value, 2) for key, value in metrics.items()}


def _build_cli_measurement(*arguments: object) -> Measurement:
    return partial(measure_command, BLADENET, *arguments)


def _build_python_measurement(code: str) -> Measurement:
    return partial(measure_command, sys.executable, "-c", code)


def _build_call_measurement(*calls: tuple[Any, ...]) -> Measurement:
    """Return a measurement of one new process that makes `calls` to functions of this file."""
    return _build_python_measurement(_generate_code(*calls))


def _generate_code(*calls: tuple[Any, ...]) -> str:
    # The same GC threshold as the command line, which makes imports faster.
    lines = ["import gc, runpy", "gc.set_threshold(100_000)", f"it = runpy.run_path({__file__!r})"]
    for function, *call_arguments in calls:
        arguments = [
            str(argument) if isinstance(argument, Path) else argument for argument in call_arguments
        ]
        lines.append(f"print(it[{function.__name__!r}](*{arguments!r}))")
    return "\n".join([*lines, "gc.freeze()"])


def _measure_without_imports(file: Path, run: Path, windows: int) -> CommandCost:
    return CommandCost(
        _measure_in_subprocess(time_file_read, file)
        + _measure_cached(time_forward_pass, run, windows)
    )


def _measure_in_subprocess(*call: Any) -> float:
    return float(subprocess.check_output([sys.executable, "-c", _generate_code(call)]))


_measure_cached = cache(_measure_in_subprocess)


def time_file_read(path: str) -> float:
    """Return the CPU seconds of polars' plain read of `path`, with CSV times left as text."""
    import polars as pl

    started, source = time.process_time(), Path(path)
    for file in source.iterdir() if source.is_dir() else [source]:
        if file.suffix == ".csv":
            pl.read_csv(file, **FILES.get(file.name, {}))
        else:
            pl.read_parquet(file)
    return time.process_time() - started


def time_forward_pass(run: str, windows: int) -> float:
    """Return the CPU seconds of the network of `run` on `windows`, at its best batch size."""
    import torch

    import bladenet

    detector = bladenet.load(run)
    ready = torch.randn(PRECOMPUTED_WINDOW_COUNT, detector.card.window, detector.card.inputs)
    torch.set_num_threads(1)

    def time_batches(size: int, count: int) -> float:
        batches, started = torch.split(ready, size), time.process_time()
        with torch.inference_mode():
            for number in range(count // size):
                detector.network(batches[number % len(batches)])
        return time.process_time() - started

    trial = min(PRECOMPUTED_WINDOW_COUNT, windows // 50)
    return time_batches(min(BATCH_SIZES, key=partial(time_batches, count=trial)), windows)


def verify_run_minimally(run: str) -> None:
    """The audit's baseline: hash the files of `run`, recover signatures and start its chain."""
    import hashlib

    from btclib_secp256k1 import recovery

    from bladenet.chain.local import LocalChain
    from bladenet.storage.run_directory import RunDirectory

    run_directory, signature = RunDirectory(Path(run)), recovery.sign(bytes(32), 1)
    for file in (*run_directory.path.glob("tensors/*"), run_directory.path / "ledger.sqlite"):
        hashlib.sha256(file.read_bytes())
    for final in run_directory.store.iter_blocks():
        body = final.block.body
        for _ in (final.proposal, *body.updates, *body.ballots, *final.endorsements):
            recovery.recover(bytes(32), *signature)
    if run_directory.chain.exists():
        with LocalChain("ganache", run_directory.chain, copy=True) as chain:
            print(chain.url)  # Reading `url` waits for the chain to start.


def import_torch() -> None:
    """The baseline of a command that must import torch."""
    import torch  # noqa: F401


def write_turbine(path: str, rows: int, step_seconds: int) -> None:
    """Write `rows` noisy readings, `step_seconds` apart, from a repeated simulated year."""
    import numpy as np
    import polars as pl

    from bladenet.data.simulator import START_TIMESTAMP, STEP_SECONDS, simulate_farm

    (year,), rng, file = simulate_farm(1, 365, seed=1), np.random.default_rng(0), Path(path)
    source = np.arange(rows) * step_seconds // STEP_SECONDS % len(year)
    table = {
        "time": START_TIMESTAMP + step_seconds * np.arange(1, rows + 1),
        "icing": year.labels[source],
    }
    for name in year.channels:
        table[name] = (year.get_channel(name)[source] * rng.normal(1, 0.01, rows)).round(2)
    frame = pl.DataFrame(table).with_columns(pl.from_epoch("time"))
    if file.suffix == ".parquet":
        frame.write_parquet(file)
    else:
        style = "%d.%m.%Y %T" if FILES[file.name] else "%Y-%m-%d %T"
        frame.write_csv(file, datetime_format=style, **FILES[file.name])


def write_farm(path: str, turbines: int, days: int) -> None:
    """Write a CSV file of `days` days for each of `turbines` simulated turbines into `path`."""
    import polars as pl

    from bladenet.data.simulator import simulate_farm

    Path(path).mkdir()
    for record in simulate_farm(turbines, days, seed=0):
        table = pl.DataFrame(record.values, list(record.channels)).with_columns(
            time=pl.from_epoch(pl.Series(record.seconds).cast(pl.Int64)), icing=record.labels
        )
        file = Path(path, f"{record.name}.csv")
        table.write_csv(file, float_precision=2, datetime_format="%Y-%m-%d %T")


def main() -> None:
    """Run the selected benchmark groups, and print the results as JSON."""
    groups = [name.split("_")[1] for name in vars(CommandBenchmarks) if name.startswith("iter_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the large files")
    parser.add_argument("--step", type=int, default=600, help="seconds between their rows")
    parser.add_argument("--repeats", type=int, default=1, help="the median counts")
    parser.add_argument("--keep", type=Path, help="a directory that caches the inputs")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := options.keep or Path(temporary_directory)).mkdir(exist_ok=True)
        bench = CommandBenchmarks(directory, options.rows, options.step)
        for group in options.only:
            for name, command, baseline, description in getattr(bench, f"iter_{group}_cases")():
                metrics = compare_with_baseline(command, baseline, options.repeats)
                results[name] = {**metrics, "floor": description}
                print(name, metrics, file=sys.stderr)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
