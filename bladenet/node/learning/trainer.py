"""Trains and scores on the owner's data. One thread calls it, so a round sees one data set."""

import math
import time
from collections.abc import Sequence
from typing import Any

import structlog

from bladenet.consensus.genesis import Genesis
from bladenet.consensus.messages import Verdict
from bladenet.consensus.voting import Score, calculate_verdict
from bladenet.errors import BadInput
from bladenet.execution.jobs import run_job
from bladenet.models.task import Task
from bladenet.node.learning.task_loading import (
    fingerprint_files,
    load_node_task,
    require_same_model,
)
from bladenet.node.node_directory import NodeDirectory
from bladenet.node.replica.actions import RefreshBestScore, ReplicaJob
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.roles.attempt_context import Phase
from bladenet.roles.effects import Job, TrainModel
from bladenet.storage.files import read_tensors, write_tensors
from bladenet.storage.json_signing import DocumentSigner
from bladenet.storage.model_directory import write_model
from bladenet.storage.tensor_store import memory_map_tensors

log = structlog.get_logger()

MAX_RELIABLE_LOSS = math.log(2) / 2  # Half the cross-entropy of a uniform prediction.


class Trainer:
    """Runs a node's jobs, and keeps the best model, for the veto, and the last acceptable one."""

    def __init__(
        self,
        directory: NodeDirectory,
        genesis: Genesis,
        model: Tensors,
        key: SigningKey | None = None,
    ) -> None:
        """`key` signs the card of each published model."""
        config = directory.read_config()
        self._signer = DocumentSigner(key, directory.read_federation_file().domain) if key else None
        self._directory = directory
        self._genesis = genesis
        self._settings = directory.read_settings()
        self._is_managed = config.participant is not None
        self._peer_index = config.participant or 0
        self._fingerprint = fingerprint_files(self._settings)
        self._notices: Sequence[str] = ()
        self._task = self._load_task()
        require_same_model(self._task, self._settings.seed, model)
        self._best_model = (
            read_tensors(directory.best_model) if directory.best_model.exists() else None
        )
        self._scores: dict[Tensors, Score] = {}
        self._published: Tensors | None = None
        self.is_model_reliable = False  # Whether the published model does well on the owner's rows.

    @property
    def sample_count(self) -> int:
        """The number of local training samples."""
        return self._task.participants[self._peer_index].samples

    def run_job(self, work: ReplicaJob) -> object:
        """Run `work` and return its result."""
        if not isinstance(work, RefreshBestScore):
            return self._run_timed_job(work)
        self._reload_changed_data()
        self._update_best_model(work.model)
        return (
            self._score_model(self._best_model) if self._best_model and self.sample_count else None
        )

    def publish_model(self, model: Tensors) -> None:
        """Write `model` to the node's `model` directory, unless it is clearly worse than the best.

        A majority can force any model on the ledger, but not into that directory.
        """
        if self._is_managed or model == self._published or model.digest == self._genesis.model:
            return
        self._write_if_acceptable(model)
        self._published = model

    def has_seen(self, model: Tensors) -> bool:
        """Return whether `model` has been published or rejected."""
        return model == self._published

    def _run_timed_job(self, job: Job) -> object:
        start_time = time.monotonic()
        allowed_seconds = Phase.COMMIT * self._genesis.terms.round_seconds
        result = run_job(self._task, self._peer_index, job)
        if (
            isinstance(job, TrainModel)
            and (elapsed_seconds := time.monotonic() - start_time) > allowed_seconds
        ):
            cause = (
                f"it took {elapsed_seconds:.0f} s, "
                f"and 'round_seconds' leaves it {allowed_seconds:.0f}"
            )
            log.warning("training is too slow", cause=cause)
        return result

    def _write_if_acceptable(self, model: Tensors) -> None:
        rules = self._genesis.rules
        self._update_best_model(model)
        if self._best_model and not self.sample_count:
            log.warning("model not used", cause="no labelled row can be read to check it on")
            return
        if self._best_model:
            scores = (self._score_model(self._best_model), self._score_model(model))
            if (
                verdict := calculate_verdict(*scores, rules.threshold_ppm, rules.veto_margin)
            ) != Verdict.YES:
                log.warning("model not used", cause=verdict.name.lower().replace("_", " "))
                return
        card = self._task.finish(model, self._run_all).card
        write_model(
            self._directory.model, model, {"source": self._task.source, **card}, self._signer
        )
        self.is_model_reliable = (
            bool(self.sample_count) and self._score_model(model).loss <= MAX_RELIABLE_LOSS
        )

    def _update_best_model(self, model: Tensors) -> None:
        if not self.sample_count or model.digest == self._genesis.model:
            return
        score = self._score_model(model)
        if score.is_finite and (
            self._best_model is None or score.loss < self._score_model(self._best_model).loss
        ):
            write_tensors(self._directory.best_model, model)
            # Safe to map: the file is replaced atomically, never modified.
            memory_map_tensors(self._directory.best_model, model)
            self._best_model = model
        self._scores = {m: s for m, s in self._scores.items() if m in (model, self._best_model)}

    def _score_model(self, model: Tensors) -> Score:
        if model not in self._scores:
            self._scores[model] = Score(*self._task.score(self._peer_index, model))
        return self._scores[model]

    def _load_task(self) -> Task:
        task = load_node_task(self._directory, self._settings)
        previous_notices, self._notices = self._notices, getattr(task, "notices", ())
        for notice in self._notices:
            if notice not in previous_notices:
                log.warning("data notice", cause=notice)
        return task

    def _reload_changed_data(self) -> None:
        if (
            self._is_managed
            or (fingerprint := fingerprint_files(self._settings)) == self._fingerprint
        ):
            return
        self._fingerprint = fingerprint
        try:
            task = self._load_task()
            if self.sample_count and not task.participants[0].samples:
                raise BadInput("the data files contain no labelled row")
        except BadInput as error:  # Such as a file that is still being written.
            log.warning("changed data not used", cause=str(error))
            return
        self._task, self._scores = task, {}
        log.info("data read", samples=self.sample_count)

    def _run_all(self, method: str, arguments: Sequence[tuple[Any, ...]], /) -> list[Any]:
        return [getattr(self._task, method)(*call_arguments) for call_arguments in arguments]
