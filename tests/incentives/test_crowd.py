import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bladenet.errors import BadInput
from bladenet.incentives import crowd
from bladenet.incentives.crowd import CrowdGame, CrowdWorker, Effort, Rates

VECTORS = json.loads(Path(__file__).with_name("crowd_vectors.json").read_text())

deterministic = settings(derandomize=True, deadline=None, max_examples=60)
workers = st.builds(CrowdWorker, st.floats(0.5, 6), st.floats(0.5, 5), st.floats(0.5, 4))


@st.composite
def generate_games(draw):
    game_workers = draw(st.lists(workers, min_size=1, max_size=8))
    values = [len(game_workers) * draw(st.floats(0, 30)) for _ in range(2)]
    game = CrowdGame(game_workers, *values, communication_cost=draw(st.floats(0, 2)))
    extra_budget = draw(st.floats(0, 10) | st.just(math.inf))
    return replace(game, budget=len(game_workers) * (game.fee + extra_budget))


def make_game(inputs):
    game_workers = list(
        map(CrowdWorker, inputs["gamma"], inputs["delta"], inputs["time"], strict=True)
    )
    budget = inputs["budget"] or math.inf
    game = CrowdGame(
        game_workers, inputs["alpha"], inputs["beta"], inputs["s"], budget, inputs["fee"] == 0
    )
    assert game.fee == inputs["fee"]
    return game


@pytest.mark.parametrize("case", VECTORS["equilibria"], ids=lambda case: case["name"])
def test_equilibrium_matches_reference_vectors(case):
    outcome = crowd.solve_equilibrium(make_game(case["inputs"]))
    expected = dict(case["expected"])
    assert outcome.publisher_utility == pytest.approx(expected.pop("publisher_utility"), abs=1e-3)
    actual = {
        "r1": outcome.rates.accuracy,
        "r2": outcome.rates.freshness,
        "accuracy": [effort.accuracy for effort in outcome.efforts],
        "freshness": [effort.freshness for effort in outcome.efforts],
        "payments": list(outcome.payments),
        "worker_utilities": list(outcome.worker_utilities),
    }
    assert actual == {key: pytest.approx(value, abs=2e-2) for key, value in expected.items()}


def test_the_publishers_utility_is_not_concave():
    case = VECTORS["not_concave"]
    game = make_game(case["inputs"])
    low, mid, high = (
        crowd.calculate_outcome(game, Rates(r1, case["r2"])).publisher_utility for r1 in case["r1"]
    )
    assert [low, mid, high] == pytest.approx(case["expected_publisher_utility"], abs=1e-6)
    assert mid < (low + high) / 2


def test_budget_below_the_joining_fees_is_rejected_unless_published():
    game = CrowdGame([CrowdWorker(3, 2, 2)] * 4, 80, 50, 0.5, budget=6)
    assert crowd.solve_equilibrium(game).payments == (1.5,) * 4
    with pytest.raises(BadInput, match=r"5\.9 does not cover 4 joining fees of 1\.5"):
        crowd.solve_equilibrium(replace(game, budget=5.9))
    assert sum(crowd.solve_equilibrium(replace(game, budget=5.9, published=True)).payments) > 6


def test_rates_that_buy_nothing_are_zero():
    assert crowd.solve_equilibrium(
        CrowdGame([CrowdWorker(3, 2, 2)] * 256, 80, 50, 0.5)
    ).rates == Rates(0, 0)


def test_a_huge_rate_saturates_effort():
    assert crowd.calculate_best_response(CrowdWorker(1e-3, 1, 1e-3), Rates(1e9, 1e9)) == Effort(
        0.99, 1e-3, 1
    )


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_invalid_game_parameters_are_rejected(bad):
    with pytest.raises(BadInput, match="positive and finite"):
        CrowdWorker(3, bad, 2)
    with pytest.raises(BadInput, match="finite and not negative"):
        CrowdGame([CrowdWorker(3, 2, 2)], bad, 50, 0.5)


def test_a_game_needs_a_worker():
    with pytest.raises(BadInput, match="at least one worker"):
        CrowdGame([], 80, 50, 0.5)


@deterministic
@given(generate_games())
def test_equilibrium_is_within_budget_with_non_negative_worker_utilities(game):
    outcome = crowd.solve_equilibrium(game)
    assert sum(outcome.payments) <= game.budget + 1e-9
    assert min(outcome.worker_utilities) >= -1e-9


@deterministic
@given(generate_games())
def test_equilibrium_effort_maximises_worker_utility(game):
    outcome = crowd.solve_equilibrium(game)
    worker, best, utility = game.workers[0], outcome.efforts[0], outcome.worker_utilities[0]
    others = [
        *(replace(best, accuracy=a) for a in np.linspace(0, crowd.MAX_ACCURACY, 100)),
        *(replace(best, freshness=f) for f in np.linspace(0, crowd.MAX_FRESHNESS, 100)),
        replace(best, time=1.1 * worker.min_time),
    ]
    for effort in others:
        assert crowd.calculate_worker_utility(game, worker, outcome.rates, effort) <= utility + 1e-9


@deterministic
@given(generate_games())
def test_equilibrium_rates_maximise_publisher_utility_within_budget(game):
    best = crowd.solve_equilibrium(game)
    rng = np.random.default_rng(0)
    near = np.abs(rng.normal([best.rates.accuracy, best.rates.freshness], 0.2, (40, 2)))
    for rates in [*near, *rng.uniform(0, (40, 20), (40, 2))]:
        other = crowd.calculate_outcome(game, Rates(*rates))
        if sum(other.payments) <= game.budget:
            assert other.publisher_utility <= best.publisher_utility + 1e-3
