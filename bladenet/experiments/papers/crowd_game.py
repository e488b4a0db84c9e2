"""iFedCrowd's experiment: the publisher's utility at the equilibrium, random and MAX rates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from bladenet.experiments.output import create_panels, label_panel
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.experiments.papers.results import ClaimCheck, ExperimentResult, ResultTable
from bladenet.incentives import crowd
from bladenet.incentives.crowd import CrowdGame, CrowdOutcome, CrowdWorker, Rates

# From iFedCrowd's public simulation code.
ACCURACY_VALUE, FRESHNESS_VALUE, MIN_TIME = 80, 50, 2
ACCURACY_COSTS, FRESHNESS_COSTS = (3, 5), (2, 4)
CROWD_SIZES = (5, 10, 15, 20, 25, 30)
# Chosen by bladenet.
COMMUNICATION_COST = 0.5
TRIAL_COUNT = 20
BUDGETS = (7.5, 10, 15, 20, 30, 40, 50, 60)

_TOLERANCE = 1e-9


@dataclass(frozen=True)
class _Trial:
    """One random crowd, and the published game's outcome under each rate strategy."""

    game: CrowdGame
    outcomes: Mapping[str, CrowdOutcome]

    @property
    def equilibrium(self) -> CrowdOutcome:
        return self.outcomes["equilibrium"]


def run_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Compare equilibrium, random and MAX rates on random crowds seeded by `options.seed`."""
    rng = np.random.default_rng(options.seed)
    by_size = {size: [_run_trial(size, rng) for _ in range(TRIAL_COUNT)] for size in CROWD_SIZES}
    trials = [trial for same_size in by_size.values() for trial in same_size]
    example = trials[0]
    budgeted = {
        budget: crowd.solve_equilibrium(replace(example.game, published=False, budget=budget))
        for budget in BUDGETS
    }
    return ExperimentResult(
        setup=[
            f"alpha = {ACCURACY_VALUE}, beta = {FRESHNESS_VALUE}, T = {MIN_TIME}; gamma is drawn "
            f"from {list(ACCURACY_COSTS)} and delta from {list(FRESHNESS_COSTS)}.",
            "MAX posts r1 = (1 + ln 2) max(gamma T) and r2 = 1.8 max(delta).",
            f"Figures are means over {TRIAL_COUNT} crowds of each size, in the published game, "
            "which has no joining fee and no budget.",
        ],
        tables={
            "strategies": _build_strategy_table(by_size),
            "budget": _build_budget_table(budgeted),
        },
        plots={"crowd-game": _plot_results(by_size, example, budgeted)},
        checks=[
            _check_equilibrium_is_best(trials),
            _check_utility_is_concave(example),
            _check_individual_rationality("published", [trial.equilibrium for trial in trials]),
            _check_individual_rationality(
                "default",
                [crowd.solve_equilibrium(replace(d.game, published=False)) for d in trials],
            ),
            _check_budget_limit(budgeted),
        ],
        differences=[
            "No published figures are available, so only the order of the strategies is compared.",
            f"Our choices: a communication cost of {COMMUNICATION_COST}, and random rates that "
            "are uniform between 0 and MAX's.",
            "Accuracy and freshness are clipped to [0, 0.99] and [0, 1], and the rates come from "
            "a grid search, in both variants.",
        ],
    )


def _run_trial(size: int, rng: np.random.Generator) -> _Trial:
    workers = [
        CrowdWorker(rng.uniform(*ACCURACY_COSTS), rng.uniform(*FRESHNESS_COSTS), MIN_TIME)
        for _ in range(size)
    ]
    game = CrowdGame(workers, ACCURACY_VALUE, FRESHNESS_VALUE, COMMUNICATION_COST, published=True)
    max_rates = Rates(
        (1 + math.log(2)) * max(worker.accuracy_cost * worker.min_time for worker in workers),
        1.8 * max(worker.freshness_cost for worker in workers),
    )
    random_rates = Rates(rng.uniform(0, max_rates.accuracy), rng.uniform(0, max_rates.freshness))
    outcomes = {
        "equilibrium": crowd.solve_equilibrium(game),
        "random": crowd.calculate_outcome(game, random_rates),
        "MAX": crowd.calculate_outcome(game, max_rates),
    }
    return _Trial(game, outcomes)


def _calculate_mean_utility(trials: Sequence[_Trial], strategy: str) -> float:
    return fmean(trial.outcomes[strategy].publisher_utility for trial in trials)


def _calculate_mean_effort(outcomes: Sequence[CrowdOutcome]) -> tuple[float, float]:
    efforts = [effort for outcome in outcomes for effort in outcome.efforts]
    return fmean(e.accuracy for e in efforts), fmean(e.freshness for e in efforts)


def _sweep_accuracy_rate(trial: _Trial) -> tuple[list[float], list[float]]:
    """Return rates r1 up to MAX's, and the publisher's utilities at the equilibrium r2."""
    rates = np.linspace(0, trial.outcomes["MAX"].rates.accuracy, 200).tolist()
    outcomes = [
        crowd.calculate_outcome(trial.game, replace(trial.equilibrium.rates, accuracy=r))
        for r in rates
    ]
    return rates, [outcome.publisher_utility for outcome in outcomes]


def _build_strategy_table(by_size: Mapping[int, Sequence[_Trial]]) -> ResultTable:
    return ResultTable(
        "The publisher's utility U, and the equilibrium's rates and mean effort",
        ["workers", "U equilibrium", "U random", "U MAX", "r1", "r2", "accuracy", "freshness"],
        [
            [
                size,
                *(_calculate_mean_utility(trials, strategy) for strategy in trials[0].outcomes),
                fmean(trial.equilibrium.rates.accuracy for trial in trials),
                fmean(trial.equilibrium.rates.freshness for trial in trials),
                *_calculate_mean_effort([trial.equilibrium for trial in trials]),
            ]
            for size, trials in by_size.items()
        ],
    )


def _build_budget_table(budgeted: Mapping[float, CrowdOutcome]) -> ResultTable:
    return ResultTable(
        f"The default game for one crowd of {CROWD_SIZES[0]}, as the budget grows",
        ["budget", "paid", "U", "lowest worker utility", "accuracy", "freshness"],
        [
            [
                float(budget),
                sum(outcome.payments),
                outcome.publisher_utility,
                min(outcome.worker_utilities),
                *_calculate_mean_effort([outcome]),
            ]
            for budget, outcome in budgeted.items()
        ],
    )


def _check_equilibrium_is_best(trials: Sequence[_Trial]) -> ClaimCheck:
    wins = sum(
        trial.equilibrium.publisher_utility + _TOLERANCE
        >= max(outcome.publisher_utility for outcome in trial.outcomes.values())
        for trial in trials
    )
    return ClaimCheck(
        "Neither random nor MAX rates give the publisher more than the equilibrium",
        "no figures available",
        f"true of {wins} of {len(trials)} crowds",
        wins == len(trials),
    )


def _check_utility_is_concave(trial: _Trial) -> ClaimCheck:
    convex = np.diff(_sweep_accuracy_rate(trial)[1], n=2) > _TOLERANCE
    return ClaimCheck(
        "The publisher's utility is concave in the rates",
        "strictly concave",
        f"convex at {convex.sum()} of {convex.size} values of r1",
        not convex.any(),
    )


def _check_individual_rationality(variant: str, outcomes: Sequence[CrowdOutcome]) -> ClaimCheck:
    utilities = [utility for outcome in outcomes for utility in outcome.worker_utilities]
    negative_count = sum(utility < -_TOLERANCE for utility in utilities)
    return ClaimCheck(
        f"No worker loses by joining ({variant})",
        "",
        f"{negative_count} of {len(utilities)} workers lose",
        negative_count == 0,
    )


def _check_budget_limit(budgeted: Mapping[float, CrowdOutcome]) -> ClaimCheck:
    used = max(sum(outcome.payments) / budget for budget, outcome in budgeted.items())
    return ClaimCheck(
        "Pay stays within the budget (default)",
        "",
        f"at most {used:.1%} of it, over {len(budgeted)} budgets",
        used <= 1 + _TOLERANCE,
    )


def _plot_results(
    by_size: Mapping[int, Sequence[_Trial]], example: _Trial, budgeted: Mapping[float, CrowdOutcome]
) -> Figure:
    figure, (sizes, slope, budgets) = create_panels(1, 3)
    for strategy in example.outcomes:
        utilities = [_calculate_mean_utility(trials, strategy) for trials in by_size.values()]
        sizes.plot(list(by_size), utilities, marker="o", label=strategy)
    label_panel(sizes, "Three ways to set the rates", "workers", "publisher's utility")

    best, crowd_label = example.equilibrium, f"{len(example.game.workers)} workers"
    slope.plot(*_sweep_accuracy_rate(example), color="grey")
    slope.plot(best.rates.accuracy, best.publisher_utility, "o", label="equilibrium")
    label_panel(slope, f"Along one rate, {crowd_label}", "accuracy rate r1", "publisher's utility")

    outcomes = budgeted.values()
    budgets.plot(list(budgeted), [sum(o.payments) for o in outcomes], "C4o-", label="paid")
    publisher_utilities = [outcome.publisher_utility for outcome in outcomes]
    budgets.plot(list(budgeted), publisher_utilities, "C0o-", label="publisher's utility")
    label_panel(budgets, f"With fee and budget, {crowd_label}", "budget", "game units")
    return figure
