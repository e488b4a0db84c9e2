"""Runs one cell of a grid in this process, through the same code as `bladenet run`."""

import tempfile
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

from bladenet.execution.jobs import PendingJob
from bladenet.execution.pool import JobPool
from bladenet.execution.spawned import open_spawned_pool
from bladenet.experiments.components import resolve_components
from bladenet.models.loading import load_task
from bladenet.models.task import Task
from bladenet.roles.effects import Job, TrainModel
from bladenet.runner.backend import RunComponents
from bladenet.runner.in_process import open_in_process_backend
from bladenet.runner.launcher import finish_run, open_run, train_federation
from bladenet.runner.observer import Observer
from bladenet.settings import Settings
from bladenet.storage.run_directory import RunDirectory

# Settings that affect the protocol but not the task.
PROTOCOL_KEYS = (
    *("attack", "attackers", "defence", "threshold", "loss_margin", "veto_margin", "prune_below"),
    *("consensus", "difficulty", "roles", "committee", "full_reward_gain", "max_cosine"),
    "proving_gain",
)
_DEFAULT_PROTOCOL_SETTINGS = {key: Settings.model_fields[key].default for key in PROTOCOL_KEYS}
MAX_CACHED_JOBS = 4000  # About the jobs of a few runs.
MAX_CACHED_BYTES = 2**30  # The tighter limit for large models.

JobCache = OrderedDict[Hashable, object]  # Results by job, least recently used first.
CachedTask = tuple[Task, JobCache]
CellRunner = Callable[[CachedTask, Settings], dict[str, Any]]


class CachingPool:
    """A job pool that memoizes results in `cache`, evicting the least recently used.

    While a defence excludes an attack, the run repeats the jobs of its ceiling run, so most of them
    are cache hits.
    """

    def __init__(self, task: Task, pool: JobPool, cache: JobCache) -> None:
        self._task, self._pool, self._cache, self._max_entries = task, pool, cache, MAX_CACHED_JOBS

    def start_job(self, peer: int, job: Job) -> PendingJob:
        """Start `job` for `peer`, or return the cached result of an identical job."""
        if isinstance(job, TrainModel):  # It holds a model, and so does its result.
            job_bytes = 2 * job.model.layout.byte_count
            self._max_entries = min(MAX_CACHED_JOBS, 1 + MAX_CACHED_BYTES // job_bytes)
        # The bound methods distinguish an attack's task that overrides `train` or `score`.
        key = (self._task.train, self._task.score, peer, job)
        return cast(PendingJob, self._get_or_compute(key, partial(self._pool.start_job, peer, job)))

    def map_method(self, method: str, arguments: Sequence[tuple[Any, ...]], /) -> list[Any]:
        """Call the task's `method` with each tuple in `arguments`, caching hashable calls."""
        call = getattr(self._task, method)
        if not all(
            isinstance(part, Hashable) for call_arguments in arguments for part in call_arguments
        ):
            return [call(*call_arguments) for call_arguments in arguments]
        return [
            self._get_or_compute((call, call_arguments), partial(call, *call_arguments))
            for call_arguments in arguments
        ]

    def _get_or_compute(self, key: Hashable, compute: Callable[[], object]) -> object:
        if key not in self._cache:
            self._cache[key] = compute()
            while len(self._cache) > self._max_entries:
                self._cache.popitem(last=False)
        self._cache.move_to_end(key)
        return self._cache[key]


@contextmanager
def open_caching_pool(task: Task, cache: JobCache) -> Iterator[CachingPool]:
    """Yield an in-process `CachingPool` for `task` that stores its results in `cache`."""
    with open_spawned_pool(task, 1) as pool:
        yield CachingPool(task, pool, cache)


def get_task_settings(cell: Settings) -> Settings:
    """Return `cell` with `PROTOCOL_KEYS` at their defaults: the part that determines the task."""
    return cell.model_copy(update=_DEFAULT_PROTOCOL_SETTINGS)


@lru_cache(maxsize=1)
def load_cached_task(settings: Settings) -> CachedTask:
    """Load the task of `settings` with an empty job cache. The latest result is memoized."""
    return load_task(settings, [settings.task]), OrderedDict()


def resolve_cell_components(cell: Settings, task: Task) -> RunComponents:
    """Resolve the components of `cell`. Its plug-ins are allowed, as the user named them."""
    return resolve_components(cell, (cell.attack, cell.defence), task)


def load_and_run_cell(run: CellRunner, cell: Settings) -> dict[str, Any]:
    """Load the task of `cell` and pass both to `run`."""
    return run(load_cached_task(get_task_settings(cell)), cell)


def run_cell(cached_task: CachedTask, cell: Settings) -> dict[str, Any]:
    """Run `cell` on `cached_task` and return the summary."""
    with open_cell_run(cached_task, cell, Observer()) as (summary, _):
        return summary


@contextmanager
def open_cell_run(
    cached_task: CachedTask, cell: Settings, observer: Observer
) -> Iterator[tuple[dict[str, Any], RunDirectory]]:
    """Run `cell`, and yield its summary and its temporary run directory."""
    task, cache = cached_task
    with tempfile.TemporaryDirectory(prefix="bladenet-cell-") as temporary_directory:
        run_directory = RunDirectory(Path(temporary_directory))
        with open_run(cell.model_dump(exclude={"engine"}), run_directory, observer) as run:
            with open_in_process_backend(run) as backend:
                components = resolve_cell_components(run.settings, task)
                with open_caching_pool(components.task, cache) as pool:
                    result = train_federation(run, backend, components, pool)
            summary = finish_run(run, result)
        yield summary, run_directory
