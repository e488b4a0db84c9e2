"""The steps of `bladenet run`, which a caller invokes in this order.

1. `open_run` validates the settings and locks the run directory.
2. The caller opens a `RunBackend`, whose chain starts while the caller loads the task.
3. `train_federation` runs the rounds on a job pool and writes the models.
4. `finish_run` writes the summary, after the caller has closed the pool and the backend.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from msgspec import structs

from bladenet.bootstrap.federation_setup import FederationSetup
from bladenet.execution.pool import JobPool
from bladenet.models.task import Task, TaskMapper
from bladenet.runner.backend import RunBackend, RunComponents, RunContext
from bladenet.runner.diagnosis import diagnose_model
from bladenet.runner.observer import Observer, RunOverview
from bladenet.runner.recorder import RunRecorder
from bladenet.runner.stored_chain import read_chain_head
from bladenet.settings import parse_settings
from bladenet.storage.client_models import write_client_models
from bladenet.storage.json_signing import DocumentSigner
from bladenet.storage.model_directory import write_model
from bladenet.storage.run_directory import ChainHead, RunDirectory
from bladenet.storage.scoresheet import (
    EARLIER_SCORES_FILE,
    GANT_DIRECTORY,
    read_scores,
    summarize_gant_scores,
)

if TYPE_CHECKING:
    from bladenet.models.classification.task import ClassificationTask


@dataclass(frozen=True)
class TrainingResult:
    """What `finish_run` needs of a run. `evaluation` has the summary's entries on the models."""

    recorder: RunRecorder
    source: str
    evaluation: dict[str, Any]
    signer: DocumentSigner
    chain_head: ChainHead | None


@contextmanager
def open_run(
    raw_settings: Mapping[str, Any],
    directory: RunDirectory,
    observer: Observer | None = None,
    *,
    resume: bool = False,
) -> Iterator[RunContext]:
    """Validate `raw_settings`, and create and lock `directory`; with `resume`, only lock it.

    A new run that fails before it has a federation setup leaves no files.
    """
    start_time = time.perf_counter()
    settings = directory.read_settings(raw_settings) if resume else parse_settings(raw_settings)
    with directory.acquire_lock() if resume else directory.create_and_lock(settings):
        yield RunContext(settings, directory, observer or Observer(), start_time)


def train_federation(
    run: RunContext, backend: RunBackend, components: RunComponents, pool: JobPool
) -> TrainingResult:
    """Run and settle the remaining rounds of `run` on `backend`, and test and write the models."""
    task, run_all = components.task, pool.map_method
    backend.require_memory(task)
    setup = _load_or_create_setup(run, backend, task, run_all)
    recorder = RunRecorder(run.settings, setup, components.strategy, components.hostile_handlers)
    backend.deploy_and_replay(recorder)
    height = recorder.peer_state.ledger.height
    run.observer.started(RunOverview(task.source, recorder.names, run.settings.rounds, height))
    for notice in getattr(task, "notices", ()):
        run.observer.noticed(notice)
    backend.run_rounds(recorder, components, pool.start_job)

    state = recorder.peer_state
    outcome = task.finish(state.model, run_all)
    signer = DocumentSigner(setup.to_deployment_arguments().members[0], setup.domain)
    write_model(run.directory.model, state.model, {"source": task.source, **outcome.card}, signer)
    clients = write_client_models(run.directory.path, state, recorder.names, task, run_all, signer)
    problem = diagnose_model(task, setup.model, state.model, outcome, run_all)
    evaluation = {
        "test": outcome.test,
        **({"model_problem": problem} if problem else {}),
        **({"parties": clients} if clients else {}),
    }

    backend.wait_for_settlement()
    chain_head = read_chain_head(backend.local_chain) if backend.local_chain else None
    return TrainingResult(recorder, task.source, evaluation, signer, chain_head)


def finish_run(run: RunContext, result: TrainingResult) -> dict[str, Any]:
    """Score any GANT entries, and write and return the summary of `result`.

    The summary marks `run` as complete, so its backend must have stopped and stored the chain.
    """
    recorder, setup, chain = result.recorder, result.recorder.setup, run.settings.chain
    scores = _score_gant_entries(run, recorder)
    summary = {
        "source": result.source,
        "chain": chain,
        "contract": None if chain == "none" else f"0x{setup.domain.contract.hex()}",
        "seconds": round(time.perf_counter() - run.start_time, 2),
        **result.evaluation,
        **recorder.build_summary(),
        **scores,
    }
    return run.directory.write_results(summary, result.signer, result.chain_head)


def _load_or_create_setup(
    run: RunContext, backend: RunBackend, task: Task, run_all: TaskMapper
) -> FederationSetup:
    directory = run.directory
    if genesis_and_domain := directory.store.read_genesis():
        directory.pin_data(task.data_hashes)
        return backend.restore_setup(*genesis_and_domain)
    setup = backend.create_setup(task, run_all)
    directory.pin_data(task.data_hashes)
    setup = _commit_gant_entries(run, task, run_all, setup)
    genesis = structs.replace(setup.genesis, run_settings=directory.hash_settings())
    directory.store.write_genesis(genesis, setup.domain, setup.model)
    return replace(setup, genesis=genesis)


def _commit_gant_entries(
    run: RunContext, task: Task, run_all: TaskMapper, setup: FederationSetup
) -> FederationSetup:
    """Create the entries before deployment, and return `setup` with their digest in its genesis."""
    settings, directory = run.settings, run.directory.path
    if settings.gant.scores_from:
        read_scores(settings.gant.scores_from).write(
            directory / GANT_DIRECTORY / EARLIER_SCORES_FILE
        )
    if not settings.gant.score:
        return setup
    from bladenet.gant.entries import GantDirectory, create_entries

    entries = create_entries(
        settings, cast("ClassificationTask", task), run_all, setup, GantDirectory(directory)
    )
    return replace(setup, genesis=structs.replace(setup.genesis, entries=entries.digest))


def _score_gant_entries(run: RunContext, recorder: RunRecorder) -> dict[str, Any]:
    """Score the entries after the last block, and return GANT's part of summary.json."""
    setup, state, directory = recorder.setup, recorder.peer_state, run.directory.path
    if setup.genesis.entries:
        from bladenet.gant.entries import GantDirectory
        from bladenet.gant.scoring import score_run

        run.observer.noticed("Generating GANT's test set, and scoring the entries on it.")
        score_run(setup, state.ledger, state.model, GantDirectory(directory))
    return summarize_gant_scores(directory, setup.genesis)
