"""Code shared by GANT's two experiments: job scheduling, and ranking statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars
from numpy.typing import NDArray

from bladenet.execution.futures import iterate_completed
from bladenet.execution.processes import count_usable_cores, open_process_pool, uses_gpu
from bladenet.experiments.papers.gant.jobs import GROUP_COUNT, GantJob, GantJobRunner
from bladenet.experiments.papers.gant.scenarios import FULL_SCALE, SMALL_SCALE, GantScenario
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.experiments.papers.results import SeedStatistics
from bladenet.experiments.result_cache import CELLS_DIRECTORY, lock_sweep_directory
from bladenet.models.threads import use_single_thread
from bladenet.settings import parse_settings

_job_runner: GantJobRunner  # Forked processes inherit it, so the images are never pickled.


@dataclass(frozen=True)
class Ranking:
    """One measure's `scores`, by seed and node. Nodes are ordered by group, best first."""

    scores: NDArray[np.float64]

    @property
    def scaled(self) -> NDArray[np.float64]:
        """The scores by seed, group and node, min-max scaled to 0..100 per seed as in the paper."""
        shifted = self.scores - self.scores.min(1, keepdims=True)
        score_range = shifted.max(1, keepdims=True)
        return np.reshape(
            100 * shifted / np.where(score_range, score_range, 1), (len(shifted), GROUP_COUNT, -1)
        )

    @property
    def means(self) -> list[float]:
        """The mean scaled score of each group."""
        return [float(mean) for mean in self.scaled.mean((0, 2))]

    @property
    def deviations(self) -> list[float]:
        """The standard deviation of scaled scores within each group, averaged over seeds."""
        return [float(deviation) for deviation in self.scaled.std(2).mean(0)]

    @property
    def ordered_seed_count(self) -> int:
        """The number of seeds for which the group means strictly decrease."""
        return sum(all(a > b for a, b in pairwise(means)) for means in self.scaled.mean(2))

    @property
    def spearman(self) -> SeedStatistics:
        """Spearman's correlation of node score with group rank; 0 for constant scores."""
        ranks = -np.arange(GROUP_COUNT).repeat(self.scores.shape[1] // GROUP_COUNT)
        frames = (
            polars.DataFrame({"figure": seed_scores, "rank": ranks}) for seed_scores in self.scores
        )
        correlation = polars.corr("figure", "rank", method="spearman")
        correlations = (frame.select(correlation).item() for frame in frames)
        return SeedStatistics([0.0 if math.isnan(value) else value for value in correlations])


class GantStudy:
    """Schedules GANT's jobs at the scale that `options` selects, and reads their results."""

    def __init__(self, options: ExperimentOptions) -> None:
        scale = FULL_SCALE if options.full else SMALL_SCALE
        # With no limit on its steps, a turn is one pass over a node's images.
        raw_settings = {
            "steps": 10**6,
            "rounds": scale.rounds,
            **options.settings,
            "task": "classify",
        }
        raw_settings["classify"] = {
            "filters": scale.width,
            "epochs": 1,
            **raw_settings.get("classify", {}),
        }
        self._options = options
        self.job_runner = GantJobRunner(
            parse_settings(raw_settings), scale, options.output_directory / CELLS_DIRECTORY
        )
        self.seeds = options.all_seeds
        self.scenarios = {scenario.name: scenario for scenario in scale.build_scenarios()}

    def run_jobs(self, scenarios: Sequence[GantScenario], scoring: Sequence[GantJob]) -> None:
        """Train `scenarios` and then run the `scoring` jobs, skipping cached results."""
        seeds = self.seeds
        training = [
            GantJob("train_joint_model", seed, scenario) for seed in seeds for scenario in scenarios
        ]
        training += [
            GantJob("train_node_models", seed, group)
            for seed in seeds
            for scenario in scenarios
            for group in scenario.groups
        ]
        stages = [list(dict.fromkeys(stage)) for stage in (training, scoring)]
        with lock_sweep_directory(self._options.output_directory):
            self._run_stages(stages)

    def read_scores(self, jobs: Sequence[GantJob], key: str) -> NDArray[np.float64]:
        """Return the array `key` of the result of each of `jobs`, one row per job."""
        return np.array([self.job_runner.read_result(job)[key] for job in jobs], np.float64)

    def describe_setup(self, scenarios: Sequence[GantScenario]) -> list[str]:
        """Return the sentences that describe the experiment's set-up for `scenarios`."""
        settings, scale = self.job_runner.settings, self.job_runner.scale
        trainers = "all nodes" if scale.all_nodes_train else "one node per group"
        accuracies = []
        for scenario in scenarios:
            jobs = [GantJob("train_joint_model", seed, scenario) for seed in self.seeds]
            accuracies.append(f"{self.read_scores(jobs, 'accuracy').mean():.1%} ({scenario.name})")
        return [
            f"Data: {settings.data}{', scored on validation data' * settings.images.validation}.",
            f"{self.job_runner.node_count} nodes in three groups, {len(self.seeds)} seed(s). "
            f"Unless sizes differ, each has {scale.images} images. Noise is a share of labels "
            "made wrong.",
            f"Each node trains from the initial weights for {settings.gant.turns} turns of "
            f"{settings.classify.epochs:g} epoch(s), and gives {settings.gant.samples} samples.",
            f"The joint model averages {trainers} in each of {settings.rounds} rounds. "
            f"Its test accuracy: {', '.join(accuracies)}.",
            "Spearman is between a node's score and its group's rank. With three large groups of "
            "ties it cannot pass 0.943.",
        ]

    def _run_stages(self, stages: Sequence[Sequence[GantJob]]) -> None:
        global _job_runner
        _job_runner = self.job_runner
        settings = self.job_runner.settings
        progress = self._options.on_progress
        total = sum(map(len, stages))
        stages = [
            [job for job in jobs if not _job_runner.get_result_path(job).exists()]
            for jobs in stages
        ]
        finished = total - sum(map(len, stages))
        progress(finished, total)
        if uses_gpu(settings.device):  # CUDA does not survive a fork.
            for job in (job for jobs in stages for job in jobs):
                _run_job(job)
                progress(finished := finished + 1, total)
            return
        with open_process_pool(settings.processes or count_usable_cores(), "fork") as executor:
            for jobs in stages:
                for future in iterate_completed([executor.submit(_run_job, job) for job in jobs]):
                    future.result()
                    progress(finished := finished + 1, total)


@use_single_thread()
def _run_job(job: GantJob) -> None:
    _job_runner.run_job(job)
