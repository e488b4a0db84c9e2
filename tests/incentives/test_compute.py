import json
import math
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bladenet.errors import BadInput
from bladenet.incentives import compute
from bladenet.incentives.compute import ComputeGame, ComputeNode

VECTORS = json.loads(Path(__file__).with_name("compute_vectors.json").read_text())

deterministic = settings(derandomize=True, deadline=None, max_examples=150)
games = st.builds(ComputeGame, st.floats(4, 20), st.floats(0.01, 20))
nodes = st.builds(ComputeNode, st.floats(1, 20), st.floats(0.005, 0.2), st.floats(0.5, 6))
budgets = st.floats(0, 20) | st.just(math.inf)


def calculate_response(game, node, price):
    """Return the outcome that `node` chooses at `price`, or None if it is late or loses money."""
    if node.max_speed < compute.calculate_min_speed(game, node):
        return None
    speed = compute.calculate_best_speed(game, node, price)
    best = compute.calculate_outcome(game, node, price, speed)
    return best if best.node_utility >= -compute._TOLERANCE * best.payment else None


def make_game_and_node(inputs):
    game = ComputeGame(inputs["deadline"], inputs["value"])
    return game, ComputeNode(inputs["cycles"], inputs["a"], inputs["q_max"])


@pytest.mark.parametrize("case", VECTORS["equilibria"], ids=lambda case: case["name"])
def test_equilibrium_matches_reference_vectors(case):
    outcome = compute.solve_equilibrium(
        *make_game_and_node(case["inputs"]), case["inputs"]["budget"]
    )
    expected = dict(case["expected"])
    assert (outcome is not None) == expected.pop("hired")
    assert {key: asdict(outcome)[key] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("variant", ["default", "published"])
def test_best_speed_matches_reference_vectors(variant):
    case = VECTORS["node_response"]
    game, node = make_game_and_node(case["inputs"])
    game = replace(game, published=variant == "published")
    speeds = [compute.calculate_best_speed(game, node, price) for price in case["prices"]]
    assert speeds == pytest.approx(case["expected_speed_before_participation_check"][variant])


def test_published_game_pays_the_minimum_and_saves_no_time():
    game, node = ComputeGame(10, 10, published=True), ComputeNode(10, 0.05, 5)
    outcome = compute.solve_equilibrium(game, node)
    assert (outcome.time, outcome.payment, outcome.node_utility) == pytest.approx((10, 0.5, 0))
    assert calculate_response(game, node, 0.99 * outcome.price) is None
    assert compute.solve_equilibrium(game, node, budget=0.49) is None


def test_a_node_declines_a_loss_and_a_deadline_it_cannot_meet():
    game, node = ComputeGame(10, 10), ComputeNode(10, 0.05, 5)
    assert calculate_response(game, node, 0.34).node_utility > 0
    assert calculate_response(game, node, 0.33) is None
    assert (
        calculate_response(replace(game, published=True), ComputeNode(10, 0.05, 0.9), 100) is None
    )


@pytest.mark.parametrize("bad", [-1, math.nan, -math.inf])
def test_invalid_game_parameters_are_rejected(bad):
    with pytest.raises(BadInput, match="positive and finite"):
        ComputeNode(10, bad, 5)
    with pytest.raises(BadInput, match="deadline must be positive"):
        ComputeGame(bad, 10)
    with pytest.raises(BadInput, match="budget cannot be"):
        compute.solve_equilibrium(ComputeGame(10, 10), ComputeNode(10, 0.05, 5), bad)


@deterministic
@given(games, nodes, budgets)
def test_equilibrium_is_a_best_response_within_budget_with_non_negative_utilities(
    game, node, budget
):
    if outcome := compute.solve_equilibrium(game, node, budget):
        assert calculate_response(game, node, outcome.price).speed == pytest.approx(outcome.speed)
        assert outcome.payment <= budget + 1e-7
        assert outcome.time < game.deadline
        assert min(outcome.node_utility, outcome.requester_utility) >= -1e-7


@deterministic
@given(games, nodes, budgets)
def test_equilibrium_speed_maximises_node_utility(game, node, budget):
    if outcome := compute.solve_equilibrium(game, node, budget):
        for speed in np.linspace(compute.calculate_min_speed(game, node), node.max_speed, 200):
            other = compute.calculate_outcome(game, node, outcome.price, speed)
            assert other.node_utility <= outcome.node_utility + 1e-7


@deterministic
@given(games, nodes, budgets)
def test_equilibrium_price_maximises_requester_utility_even_if_no_node_is_hired(game, node, budget):
    outcome = compute.solve_equilibrium(game, node, budget)
    utility = outcome.requester_utility if outcome else 0
    for price in np.geomspace(1e-4, 25, 400):
        other = calculate_response(game, node, price)
        if other and other.payment <= budget:
            assert other.requester_utility <= utility + 1e-7
