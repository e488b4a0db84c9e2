"""GANT's pricing experiments: optimal against random play, and the effect of price and workload."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from bladenet.experiments.output import create_panels, label_panel
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.experiments.papers.results import ClaimCheck, ExperimentResult, ResultTable
from bladenet.incentives import compute
from bladenet.incentives.compute import ComputeGame, ComputeNode, ComputeOutcome

# From GANT.
CYCLES = 10
PRICE_RANGE = (0.2, 10)
NODE_COUNT, CYCLE_RANGE = 50, (1, 4)
# Chosen by bladenet.
GAME = ComputeGame(deadline=10, time_value=10)
NODE = ComputeNode(CYCLES, energy_cost=0.05, max_speed=5)
TRIAL_COUNT = 5000

_PRICES = np.linspace(*PRICE_RANGE, 50).tolist()
_VARIANTS = {"default": GAME, "published": replace(GAME, published=True)}
_BOTH_OPTIMAL = ("optimal", "optimal")


class _Utilities(NamedTuple):
    requester: float
    node: float


# Keyed by how the requester and the node choose.
_UtilitiesByStrategy = Mapping[tuple[str, str], _Utilities]


def run_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Solve the compute-pricing game by strategy, price and workload, and check its trends."""
    rng = np.random.default_rng(options.seed)
    utilities_by_strategy = _simulate_strategies(rng)
    speeds = {
        variant: [compute.calculate_best_speed(game, NODE, price) for price in _PRICES]
        for variant, game in _VARIANTS.items()
    }
    workloads = np.linspace(*CYCLE_RANGE, NODE_COUNT + 1)[1:].tolist()
    outcomes = {cycles: _solve_equilibrium(replace(NODE, cycles=cycles)) for cycles in workloads}
    return ExperimentResult(
        setup=[
            f"One node with mu = {CYCLES} cycles. A random price is uniform in "
            f"{list(PRICE_RANGE)}, and a random speed uniform among those that meet the deadline. "
            f"Random play is a mean over {TRIAL_COUNT} draws.",
            f"{NODE_COUNT} nodes with mu evenly spaced in ({CYCLE_RANGE[0]}, {CYCLE_RANGE[1]}], "
            "each at its equilibrium, with no budget limit.",
        ],
        tables=_build_tables(utilities_by_strategy, speeds, outcomes),
        plots={"compute-game": _plot_results(utilities_by_strategy, speeds, outcomes)},
        checks=[
            _check_optimal_play_is_best(utilities_by_strategy, "requester"),
            _check_optimal_play_is_best(utilities_by_strategy, "node"),
            _check_no_profitable_deviation(utilities_by_strategy),
            *(
                _check_increasing(f"Speed rises with price ({name})", q)
                for name, q in speeds.items()
            ),
            _check_increasing(
                "Price rises with workload", [outcome.price for outcome in outcomes.values()]
            ),
            _check_increasing(
                "Speed rises with workload", [outcome.speed for outcome in outcomes.values()]
            ),
            _check_increasing(
                "The requester's utility rises with workload",
                [outcome.requester_utility for outcome in outcomes.values()],
            ),
        ],
        differences=[
            "GANT pays for time spent, so its node runs as slowly as allowed at any price. Except "
            "where marked published, these figures are for the default, which pays for time saved.",
            f"Our choices: energy cost {NODE.energy_cost} mu q^2, top speed {NODE.max_speed}, "
            f"deadline {GAME.deadline}, and a value of {GAME.time_value} per unit of time saved. "
            "Only trends can be compared.",
            "All workloads share one deadline, so a larger one leaves less time to save.",
            "We test 'both optimal is best' for each side in turn. A random price is usually above "
            "the equilibrium's, which suits the node.",
        ],
    )


def _solve_equilibrium(node: ComputeNode) -> ComputeOutcome:
    outcome = compute.solve_equilibrium(GAME, node)
    assert outcome is not None, "every node of this experiment is worth hiring"
    return outcome


def _simulate_strategies(rng: np.random.Generator) -> _UtilitiesByStrategy:
    prices = {
        "optimal": [_solve_equilibrium(NODE).price] * TRIAL_COUNT,
        "random": rng.uniform(*PRICE_RANGE, TRIAL_COUNT).tolist(),
    }
    random_speeds = rng.uniform(
        compute.calculate_min_speed(GAME, NODE), NODE.max_speed, TRIAL_COUNT
    ).tolist()
    utilities_by_strategy = {}
    for requester, offers in prices.items():
        responses = [compute.calculate_best_speed(GAME, NODE, price) for price in offers]
        for node, speeds in {"optimal": responses, "random": random_speeds}.items():
            outcomes = [
                compute.calculate_outcome(GAME, NODE, *pair)
                for pair in zip(offers, speeds, strict=True)
            ]
            utilities_by_strategy[requester, node] = _Utilities(
                fmean(outcome.requester_utility for outcome in outcomes),
                fmean(outcome.node_utility for outcome in outcomes),
            )
    return utilities_by_strategy


def _check_optimal_play_is_best(
    utilities_by_strategy: _UtilitiesByStrategy, side: str
) -> ClaimCheck:
    others = {
        strategy_pair: getattr(utilities, side)
        for strategy_pair, utilities in utilities_by_strategy.items()
    }
    optimal, best_other = others.pop(_BOTH_OPTIMAL), max(others.values())
    return ClaimCheck(
        f"Both playing optimally is best for the {side}",
        "both optimal is best",
        f"{optimal:.2f}, against at most {best_other:.2f}",
        optimal >= best_other,
    )


def _check_no_profitable_deviation(utilities_by_strategy: _UtilitiesByStrategy) -> ClaimCheck:
    optimal = utilities_by_strategy[_BOTH_OPTIMAL]
    requester = utilities_by_strategy["random", "optimal"].requester - optimal.requester
    node = utilities_by_strategy["optimal", "random"].node - optimal.node
    return ClaimCheck(
        "Neither side gains by playing at random alone",
        "",
        f"requester {requester:+.2f}, node {node:+.2f}",
        max(requester, node) <= 0,
    )


def _check_increasing(claim: str, values: Sequence[float]) -> ClaimCheck:
    is_increasing = all(before < after for before, after in pairwise(values))
    return ClaimCheck(claim, "rises", f"from {values[0]:.2f} to {values[-1]:.2f}", is_increasing)


def _build_tables(
    utilities_by_strategy: _UtilitiesByStrategy,
    speeds: Mapping[str, Sequence[float]],
    outcomes: Mapping[float, ComputeOutcome],
) -> dict[str, ResultTable]:
    by_price = list(zip(_PRICES, *speeds.values(), strict=True))
    by_workload = [
        (
            cycles,
            outcome.price,
            outcome.speed,
            outcome.payment,
            outcome.requester_utility,
            outcome.node_utility,
        )
        for cycles, outcome in outcomes.items()
    ]
    # Of 50 rows, every seventh gives eight that include both ends.
    return {
        "strategies": ResultTable(
            "Mean utility when each side plays optimally or at random",
            ["requester", "node", "requester's utility", "node's utility"],
            [
                [*strategy_pair, *utilities]
                for strategy_pair, utilities in utilities_by_strategy.items()
            ],
        ),
        "price": ResultTable("The node's best speed", ["price", *speeds], by_price[::7]),
        "workload": ResultTable(
            "The equilibrium as the workload grows",
            ["mu", "price", "speed", "payment", "requester's utility", "node's utility"],
            by_workload[::7],
        ),
    }


def _plot_results(
    utilities_by_strategy: _UtilitiesByStrategy,
    speeds: Mapping[str, Sequence[float]],
    outcomes: Mapping[float, ComputeOutcome],
) -> Figure:
    figure, (strategies, response, terms, utility) = create_panels(2, 2)
    ticks = np.arange(len(utilities_by_strategy))
    for side, offset in zip(_Utilities._fields, (-0.2, 0.2), strict=True):
        heights = [getattr(utilities, side) for utilities in utilities_by_strategy.values()]
        strategies.bar(ticks + offset, heights, width=0.4, label=side)
    strategies.set_xticks(
        ticks, ["\n".join(strategy_pair) for strategy_pair in utilities_by_strategy]
    )
    strategies.grid(visible=False, axis="x")
    label_panel(
        strategies, "Optimal against random play", "price (above), speed (below)", "mean utility"
    )

    for (variant, values), style in zip(speeds.items(), ("C2-", "C3--"), strict=True):
        response.plot(_PRICES, values, style, label=variant)
    label_panel(response, "The node's best response", "price", "speed")

    terms.plot(
        list(outcomes), [outcome.speed for outcome in outcomes.values()], "C2", label="speed"
    )
    terms.plot(
        list(outcomes), [outcome.price for outcome in outcomes.values()], "C4", label="price"
    )
    label_panel(terms, "Equilibrium price and speed", "workload μ", "game units")

    utility.plot(
        list(outcomes), [d.requester_utility for d in outcomes.values()], label="requester"
    )
    utility.plot(list(outcomes), [d.node_utility for d in outcomes.values()], label="node")
    label_panel(utility, "Equilibrium utility", "workload μ", "utility")
    return figure
