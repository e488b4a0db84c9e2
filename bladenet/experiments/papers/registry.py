"""Registry of the experiments that `bladenet reproduce` runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from bladenet.errors import BadInput

if TYPE_CHECKING:
    from bladenet.experiments.papers.results import ExperimentResult


class ChainChoice(StrEnum):
    """Where an experiment settles its payouts."""

    GANACHE = "ganache"
    NONE = "none"

    @property
    def backend_description(self) -> str:
        """The settlement backend, as result text names it."""
        return "contract in memory" if self is ChainChoice.NONE else f"contract on {self.title()}"


@dataclass(frozen=True)
class ExperimentOptions:
    """Options of one experiment.

    `chain` applies to experiments that settle payouts, and the fields after it to those that train.
    """

    seed: int = 0
    chain: ChainChoice = ChainChoice.GANACHE
    seed_count: int = 3
    output_directory: Path = Path()  # Its `cells` caches finished runs, for a resume.
    settings: Mapping[str, Any] = field(default_factory=dict)
    on_progress: Callable[[int, int], None] = lambda _finished, _total: None
    full: bool = False  # Use the paper's scale instead of one for two cores.

    @property
    def all_seeds(self) -> range:
        """The `seed_count` consecutive seeds that start at `seed`."""
        return range(self.seed, self.seed + self.seed_count)


@dataclass(frozen=True)
class Experiment:
    """A registry entry: a one-line `summary`, and the `entry_point` that runs the experiment."""

    summary: str
    entry_point: str  # Named, not imported, so that listing the experiments loads none of them.
    trains: bool = False
    scaled_down: bool = False  # Unless `ExperimentOptions.full`.

    def run(self, options: ExperimentOptions) -> ExperimentResult:
        """Import `entry_point` and call it with `options`."""
        result: ExperimentResult = resolve_name(self.entry_point)(options)
        return result


def _define_blade_experiment(name: str, question: str) -> Experiment:
    return Experiment(
        f"BLADE: {question}",
        f"bladenet.experiments.papers.blade.experiments:run_{name}_experiment",
        trains=True,
    )


def _define_image_experiment(summary: str, entry_point: str) -> Experiment:
    return Experiment(summary, entry_point, trains=True, scaled_down=True)


EXPERIMENTS = {
    "convergence": _define_blade_experiment(
        "convergence", "does training level off, and suffer from imbalance?"
    ),
    "malicious": _define_blade_experiment(
        "malicious", "what survives 20 to 80% of the peers sending noise?"
    ),
    "threshold": _define_blade_experiment("threshold", "is T = 1 better than T = 10?"),
    "attention": _define_blade_experiment(
        "attention", "does its attention beat SE, ECA, CBAM and GC?"
    ),
    "ablation": _define_blade_experiment(
        "ablation", "do the cluster head and the attention each help?"
    ),
    "window": _define_blade_experiment("window", "is the longest window best?"),
    "fli": Experiment(
        "Zhong & Liu: does FLI revenue follow cost plus contribution on a short budget?",
        "bladenet.experiments.papers.zhong_liu.fli_fairness:run_experiment",
    ),
    "model-fairness": _define_image_experiment(
        "Zhong & Liu: does each party's final model follow its contribution?",
        "bladenet.experiments.papers.zhong_liu.model_fairness:run_experiment",
    ),
    "revenue-fairness": _define_image_experiment(
        "Zhong & Liu: is FLI revenue fair in detection under quantity and mixed skew?",
        "bladenet.experiments.papers.zhong_liu.revenue_fairness:run_experiment",
    ),
    "crowd-game": Experiment(
        "iFedCrowd: do the equilibrium rates beat random and maximal ones?",
        "bladenet.experiments.papers.crowd_game:run_experiment",
    ),
    "gant": _define_image_experiment(
        "GANT: does a generated test set rank nodes by size, noise and label coverage?",
        "bladenet.experiments.papers.gant.experiments:run_groups_experiment",
    ),
    "gant-ablation": _define_image_experiment(
        "GANT: do more samples, the label shares, the generator and its guide each help?",
        "bladenet.experiments.papers.gant.experiments:run_ablation_experiment",
    ),
    "compute-game": Experiment(
        "GANT: how do price, speed and utility move in the compute-pricing game?",
        "bladenet.experiments.papers.gant.compute_game:run_experiment",
    ),
}


def find_experiment(name: str) -> Experiment:
    """Return the experiment `name`, or raise `BadInput` with the valid names."""
    if name not in EXPERIMENTS:
        raise BadInput(f"no experiment is called {name!r}; choose from {', '.join(EXPERIMENTS)}")
    return EXPERIMENTS[name]
