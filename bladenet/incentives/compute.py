"""GANT's Stackelberg game: a requester posts a price per node, and the node picks its speed.

Everything is in the game's own units. Prices are solved once and then posted, so floats do.
"""

import math
from dataclasses import dataclass

import numpy as np

from bladenet.errors import BadInput

# Relative slack for conditions that the equilibrium meets exactly.
_TOLERANCE = 1e-9
# Below this multiple of the slowest allowed speed, a node's best response loses it money.
_BREAK_EVEN_SPEED_RATIO = 1.5


@dataclass(frozen=True, slots=True)
class ComputeNode:
    """A node's workload, energy cost coefficient and maximum speed."""

    cycles: float  # mu: epochs x batches x cycles per batch
    energy_cost: float  # a: running at speed q costs a * mu * q^2
    max_speed: float

    def __post_init__(self) -> None:
        values = (self.cycles, self.energy_cost, self.max_speed)
        if not all(0 < value < math.inf for value in values):
            raise BadInput(f"a peer's cycles, cost and speed must be positive and finite: {self}")


@dataclass(frozen=True, slots=True)
class ComputeGame:
    """The requester's deadline and value of time. The price is per unit of time saved.

    The `published` game pays per unit of time spent, so no price makes a node faster.
    """

    deadline: float
    time_value: float  # v: what one unit of time saved is worth to the requester
    published: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.deadline < math.inf and 0 <= self.time_value < math.inf):
            raise BadInput(f"the deadline must be positive and time's value not negative: {self}")


@dataclass(frozen=True, slots=True)
class ComputeOutcome:
    """The completion time, payment and utilities at one price and speed."""

    price: float
    speed: float
    time: float
    payment: float
    node_utility: float
    requester_utility: float


def calculate_min_speed(game: ComputeGame, node: ComputeNode) -> float:
    """Return the speed at which `node` finishes exactly at the deadline."""
    return node.cycles / game.deadline


def calculate_best_speed(game: ComputeGame, node: ComputeNode, price: float) -> float:
    """Return the best response of `node` to `price`, assuming that it participates."""
    unconstrained_speed = 0.0 if game.published else math.cbrt(price / (2 * node.energy_cost))
    return min(max(unconstrained_speed, calculate_min_speed(game, node)), node.max_speed)


def calculate_outcome(
    game: ComputeGame, node: ComputeNode, price: float, speed: float
) -> ComputeOutcome:
    """Return the payment and utilities at `price` and `speed`, optimal or not."""
    time = node.cycles / speed
    saved = max(game.deadline - time, 0.0)
    payment = price * (time if game.published else saved)
    node_utility = payment - _calculate_energy_cost(node, speed)
    return ComputeOutcome(
        price, speed, time, payment, node_utility, game.time_value * saved - payment
    )


def solve_equilibrium(
    game: ComputeGame, node: ComputeNode, budget: float = math.inf
) -> ComputeOutcome | None:
    """Return the equilibrium with `node` for at most `budget`, or None if it is not hired.

    Under `published` no price buys time, so the requester offers the lowest that the node accepts.
    """
    if not budget >= 0:
        raise BadInput(f"a peer's budget cannot be {budget}")
    min_speed = calculate_min_speed(game, node)
    if node.max_speed <= min_speed:
        return None
    if game.published:
        speed, price = min_speed, _calculate_energy_cost(node, min_speed) / game.deadline
    elif node.max_speed < _BREAK_EVEN_SPEED_RATIO * min_speed:
        speed = node.max_speed
        # Written so that a node barely faster than the deadline cannot round to saving nothing.
        price = _calculate_energy_cost(node, speed) * speed / (game.deadline * (speed - min_speed))
    else:
        speed = _calculate_optimal_speed(game, node, budget)
        price = 2 * node.energy_cost * speed**3
    outcome = calculate_outcome(game, node, price, speed)
    worthwhile = game.published or price <= game.time_value * (1 + _TOLERANCE)
    return outcome if worthwhile and outcome.payment <= budget * (1 + _TOLERANCE) else None


def _calculate_energy_cost(node: ComputeNode, speed: float) -> float:
    return node.energy_cost * node.cycles * speed**2


def _calculate_optimal_speed(game: ComputeGame, node: ComputeNode, budget: float) -> float:
    """Return the requester's optimal speed, or the speed that `budget` buys if that is lower.

    Both conditions are polynomials in the ratio of the speed to the minimum speed.
    """
    min_speed = calculate_min_speed(game, node)
    speed_ratio = _find_positive_root(
        [6, -4, 0, 0, -game.time_value / (node.energy_cost * min_speed**3)]
    )
    if budget < math.inf:
        speed_ratio = min(
            speed_ratio,
            _find_positive_root([2, -2, 0, -budget / _calculate_energy_cost(node, min_speed)]),
        )
    return min(max(speed_ratio, _BREAK_EVEN_SPEED_RATIO) * min_speed, node.max_speed)


def _find_positive_root(coefficients: list[float]) -> float:
    """With only the leading coefficient positive, that root is unique and the rightmost."""
    return float(np.roots(coefficients).real.max())
