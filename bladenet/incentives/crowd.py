"""iFedCrowd's Stackelberg game: a publisher posts two rates, and each worker picks its effort.

Everything is in the game's own units. The rates are solved once and then posted, so floats do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bladenet.errors import BadInput

MAX_ACCURACY = 0.99
MAX_FRESHNESS = 1.0  # No sample is younger than one slot.

_GRID_POINTS = 1001
_REFINEMENTS = 3
_REFINEMENT_RADIUS = 0.05  # Of the current range, on either side of the best point.

_Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class CrowdWorker:
    """A worker's cost coefficients and minimum training time."""

    accuracy_cost: float  # gamma
    freshness_cost: float  # delta
    min_time: float

    def __post_init__(self) -> None:
        values = (self.accuracy_cost, self.freshness_cost, self.min_time)
        if not all(0 < value < math.inf for value in values):
            raise BadInput(f"a worker's costs and time must be positive and finite: {self}")


@dataclass(frozen=True, slots=True)
class CrowdGame:
    """`workers` are those of one round, and `budget` is that round's, joining fees included.

    The publisher values the workers' *mean* effort, so its values must grow with their number
    for any effort to be worth buying. The `published` game has no joining fee and no budget.
    """

    workers: Sequence[CrowdWorker]
    accuracy_value: float  # alpha
    freshness_value: float  # beta
    communication_cost: float  # s
    budget: float = math.inf
    published: bool = False

    def __post_init__(self) -> None:
        if not self.workers:
            raise BadInput("the crowd game needs at least one worker")
        values = (self.accuracy_value, self.freshness_value, self.communication_cost)
        if not all(0 <= value < math.inf for value in values):
            raise BadInput(f"the crowd game's values must be finite and not negative: {values}")

    @property
    def fee(self) -> float:
        """The joining fee: a worker's cost at zero effort, so that joining is never a loss."""
        return 0.0 if self.published else 1 + self.communication_cost


@dataclass(frozen=True, slots=True)
class Rates:
    """The rates that the publisher posts for accuracy and for freshness."""

    accuracy: float  # r1, per unit of accuracy delivered in one unit of time
    freshness: float  # r2


@dataclass(frozen=True, slots=True)
class Effort:
    """The accuracy, training time and data freshness that a worker chooses."""

    accuracy: float
    time: float
    freshness: float


@dataclass(frozen=True, slots=True)
class CrowdOutcome:
    """The efforts, payments and utilities at `rates`, in the order of `CrowdGame.workers`."""

    rates: Rates
    efforts: tuple[Effort, ...]
    payments: tuple[float, ...]
    worker_utilities: tuple[float, ...]
    publisher_utility: float


def calculate_best_response(worker: CrowdWorker, rates: Rates) -> Effort:
    """Return the effort that maximises the utility of `worker` at `rates`."""
    accuracy = _calculate_best_accuracy(rates.accuracy, worker.accuracy_cost, worker.min_time)
    freshness = _calculate_best_freshness(rates.freshness, worker.freshness_cost)
    return Effort(float(accuracy), worker.min_time, float(freshness))


def calculate_payment(game: CrowdGame, rates: Rates, effort: Effort) -> float:
    """Return the joining fee plus the pay for `effort` at `rates`."""
    earned = rates.accuracy * effort.accuracy / effort.time + rates.freshness * effort.freshness
    return game.fee + earned


def calculate_worker_utility(
    game: CrowdGame, worker: CrowdWorker, rates: Rates, effort: Effort
) -> float:
    """Return the payment for `effort` minus the training, sensing and communication costs."""
    training = worker.accuracy_cost * (1 + effort.accuracy) * math.log1p(effort.accuracy)
    sensing = math.exp(worker.freshness_cost * effort.freshness)
    return calculate_payment(game, rates, effort) - training - sensing - game.communication_cost


def calculate_outcome(game: CrowdGame, rates: Rates) -> CrowdOutcome:
    """Return the outcome of every worker's best response to `rates`, ignoring the budget."""
    efforts = tuple(calculate_best_response(worker, rates) for worker in game.workers)
    payments = tuple(calculate_payment(game, rates, effort) for effort in efforts)
    utilities = tuple(
        calculate_worker_utility(game, worker, rates, effort)
        for worker, effort in zip(game.workers, efforts, strict=True)
    )
    value = sum(
        game.accuracy_value * effort.accuracy + game.freshness_value * effort.freshness
        for effort in efforts
    )
    max_time = max(effort.time for effort in efforts)
    return CrowdOutcome(
        rates, efforts, payments, utilities, value / len(efforts) - max_time - sum(payments)
    )


def solve_equilibrium(game: CrowdGame) -> CrowdOutcome:
    """Return the outcome at the affordable rates that maximise the publisher's utility.

    That utility is neither smooth nor concave, so this searches a grid and then refines it.
    """
    count = len(game.workers)
    fees = count * game.fee
    if not (game.published or game.budget >= fees):
        raise BadInput(
            f"a budget of {game.budget:g} does not cover {count} joining fees of {game.fee:g}"
        )
    remaining_budget = math.inf if game.published else game.budget - fees
    # Above these rates every unit of effort costs the publisher more than it is worth.
    max_time = max(worker.min_time for worker in game.workers)
    limit = np.array([game.accuracy_value * max_time, game.freshness_value]) / count
    low, high = np.zeros(2), limit
    for _ in range(1 + _REFINEMENTS):
        best = _search_grid(game, np.linspace(low, high, _GRID_POINTS), remaining_budget)
        radius = _REFINEMENT_RADIUS * (high - low)
        low, high = np.maximum(best - radius, 0), np.minimum(best + radius, limit)
    return calculate_outcome(game, Rates(*best.tolist()))


def _search_grid(game: CrowdGame, axes: _Floats, remaining_budget: float) -> _Floats:
    """The best affordable pair from the two columns of `axes`. Ties take the lower rates.

    Gains and costs are sums of one term per rate, so each axis is evaluated once, not each pair.
    """
    gamma, delta, time = np.array(
        [(worker.accuracy_cost, worker.freshness_cost, worker.min_time) for worker in game.workers]
    ).T
    r1, r2 = axes[:, :1], axes[:, 1:]
    accuracy = _calculate_best_accuracy(r1, gamma, time)
    freshness = _calculate_best_freshness(r2, delta)
    cost1, cost2 = (r1 * accuracy / time).sum(axis=1), (r2 * freshness).sum(axis=1)
    gain1 = game.accuracy_value * accuracy.mean(axis=1) - cost1
    gain2 = game.freshness_value * freshness.mean(axis=1) - cost2
    # Cost rises with the rate, so what each r1 leaves of the budget buys a prefix of the r2 axis.
    affordable = np.searchsorted(cost2, remaining_budget - cost1, side="right")
    best_of_prefix = np.concatenate(([-np.inf], np.maximum.accumulate(gain2)))
    i = np.argmax(gain1 + best_of_prefix[affordable])
    j = np.argmax(gain2[: affordable[i]])
    return np.array([axes[i, 0], axes[j, 1]])


def _calculate_best_accuracy(
    rate: float | _Floats, gamma: float | _Floats, time: float | _Floats
) -> _Floats:
    # The exponent is clipped first, so that a high rate cannot overflow.
    exponent = np.clip(np.divide(rate, gamma * time) - 1, 0, 1)
    return np.asarray(np.minimum(np.expm1(exponent), MAX_ACCURACY))


def _calculate_best_freshness(rate: float | _Floats, delta: float | _Floats) -> _Floats:
    return np.asarray(np.minimum(np.log(np.maximum(rate / delta, 1)) / delta, MAX_FRESHNESS))
