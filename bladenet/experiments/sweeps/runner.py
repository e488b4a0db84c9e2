"""Runs a grid on all cores, or on a Ray cluster.

Each finished cell is cached, so the same command resumes the sweep.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bladenet.errors import BadInput
from bladenet.execution.futures import iterate_completed, wait_for_any
from bladenet.execution.processes import count_usable_cores, open_process_pool, uses_gpu
from bladenet.execution.selection import require_engine
from bladenet.experiments.result_cache import (
    CELLS_DIRECTORY,
    FORMAT_VERSION,
    calculate_cache_key,
    hash_plugin_code,
    lock_sweep_directory,
)
from bladenet.experiments.sweeps.cell import (
    CellRunner,
    get_task_settings,
    load_and_run_cell,
    load_cached_task,
    resolve_cell_components,
    run_cell,
)
from bladenet.experiments.sweeps.grid import Grid
from bladenet.settings import READER_KEYS, RECORD_KEYS, Settings
from bladenet.storage.files import read_versioned_json, write_json

if TYPE_CHECKING:
    from bladenet.execution.ray_cluster import RayCluster

CELLS_PER_SLOT = 2  # One runs and one waits, so that no core idles while a task loads.
MACHINE_KEYS = ("processes", "engine", "device")  # Constant within a sweep.

CellSummary = dict[str, Any]
CellResults = Iterator[tuple[Settings, CellSummary]]
ProgressCallback = Callable[[int, int], None]  # Takes the finished and total cell counts.


def run_grid(
    grid: Grid, output_directory: Path, on_progress: ProgressCallback, run: CellRunner = run_cell
) -> dict[Settings, CellSummary]:
    """Call `run` on each cell of `grid` not cached in `output_directory`; return all summaries."""
    _validate_machine_settings(grid)
    files = {
        cell: output_directory / CELLS_DIRECTORY / f"{name}.json"
        for cell, name in _calculate_cache_keys(grid, run).items()
    }
    with lock_sweep_directory(output_directory):
        _run_missing_cells(files, on_progress, run)
        return {
            cell: read_versioned_json(file, FORMAT_VERSION)["summary"]
            for cell, file in files.items()
        }


def _validate_machine_settings(grid: Grid) -> None:
    for key in set(MACHINE_KEYS).intersection(grid.axes):
        raise BadInput(f"a sweep has one value of '{key}'; give it as --{key}")
    require_engine(first := grid.cells[0])
    if first.engine == "local":
        uses_gpu(first.device)  # Raises for device = cuda without a GPU.


def _calculate_cache_keys(grid: Grid, run: CellRunner) -> dict[Settings, str]:
    """Return each cell's cache key. It loads all data and plug-ins, so errors surface early."""
    tasks, code_digests, cache_keys = {}, {}, {}
    for cell in grid.cells:
        data = tuple(getattr(cell, key) for key in (*READER_KEYS, *RECORD_KEYS, "peers"))
        if data not in tasks:
            tasks[data], _ = load_cached_task(get_task_settings(cell))
        components_key = (data, cell.attack, cell.attackers, cell.defence)
        if components_key not in code_digests:
            resolve_cell_components(cell, tasks[data])
            plugins = [name for name in (cell.task, cell.attack or "", cell.defence) if ":" in name]
            code_digests[components_key] = hash_plugin_code(plugins) if plugins else None
        simulated = cell.task_spec.has_sensor_data and not cell.data  # From the settings alone.
        hashes = {} if simulated else tasks[data].data_hashes
        settings = cell.model_dump(mode="json", exclude={"data", "test", *MACHINE_KEYS})
        cache_keys[cell] = calculate_cache_key(
            run.__module__, run.__name__, code_digests[components_key], settings, hashes
        )
    return cache_keys


def _run_missing_cells(
    files: Mapping[Settings, Path], on_progress: ProgressCallback, run: CellRunner
) -> None:
    missing = [cell for cell, file in files.items() if not file.exists()]
    on_progress(cached_count := len(files) - len(missing), len(files))
    if not missing:
        return
    engine = _run_on_ray if missing[0].engine == "ray" else _run_locally
    with engine(_sort_for_cache_reuse(missing), run) as finished:
        for count, (cell, summary) in enumerate(finished, cached_count + 1):
            settings = cell.model_dump(mode="json")
            write_json(
                files[cell], {"format": FORMAT_VERSION, "settings": settings, "summary": summary}
            )
            on_progress(count, len(files))


def _sort_for_cache_reuse(cells: Sequence[Settings]) -> list[Settings]:
    """Order `cells` so that those which share a task and its jobs are adjacent."""
    cells_by_task = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: (cell.attackers, cell.defence != "default")):
        cells_by_task[get_task_settings(cell)].append(cell)
    return [cell for group in cells_by_task.values() for cell in group]


@contextmanager
def _run_locally(cells: Sequence[Settings], run: CellRunner) -> Iterator[CellResults]:
    # Each process would allocate its own GPU memory.
    default_process_count = (
        1 if uses_gpu(cells[0].device) else min(count_usable_cores(), len(cells))
    )
    with open_process_pool(cells[0].processes or default_process_count, "spawn") as executor:
        running = {executor.submit(load_and_run_cell, run, cell): cell for cell in cells}
        yield ((running[future], future.result()) for future in iterate_completed(running))


@contextmanager
def _run_on_ray(cells: Sequence[Settings], run: CellRunner) -> Iterator[CellResults]:
    from bladenet.execution.ray_cluster import connect_cluster

    with connect_cluster(cells[0].device) as cluster:
        yield _submit_to_cluster(cluster, cells, run)


def _submit_to_cluster(
    cluster: RayCluster, cells: Sequence[Settings], run: CellRunner
) -> CellResults:
    """Run `cells` on `cluster`. Only this host has the data; it loads lazily to bound memory."""
    running: dict[Future[CellSummary], Settings] = {}

    def drain_results(max_running: int) -> CellResults:
        while len(running) > max_running:
            for future in wait_for_any(running):
                yield running.pop(future), future.result()

    for settings, task_cells in groupby(cells, get_task_settings):
        shared = cluster.put_object(load_cached_task(settings))
        running |= {cluster.submit(shared, run, cell): cell for cell in task_cells}
        yield from drain_results(CELLS_PER_SLOT * cluster.count_slots())
    yield from drain_results(0)
