import pytest

from bladenet.experiments.papers import crowd_game
from bladenet.experiments.papers.gant import compute_game
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.incentives import compute, crowd


@pytest.fixture(autouse=True)
def reduced_trial_count(monkeypatch):
    monkeypatch.setattr(crowd_game, "TRIAL_COUNT", 2)
    monkeypatch.setattr(compute_game, "TRIAL_COUNT", 1000)


def get_failed_claims(result):
    return {check.claim for check in result.checks if not check.held}


def test_the_crowd_game_fails_only_the_papers_flawed_claims():
    assert get_failed_claims(crowd_game.run_experiment(ExperimentOptions())) == {
        "The publisher's utility is concave in the rates",
        "No worker loses by joining (published)",
    }


def test_crowd_game_detects_a_solver_that_overpays(monkeypatch):
    monkeypatch.setattr(
        crowd, "solve_equilibrium", lambda game: crowd.calculate_outcome(game, crowd.Rates(20, 8))
    )
    assert get_failed_claims(crowd_game.run_experiment(ExperimentOptions())) >= {
        "Neither random nor MAX rates give the publisher more than the equilibrium",
        "Pay stays within the budget (default)",
    }


def test_the_compute_game_fails_only_the_known_claims():
    assert get_failed_claims(compute_game.run_experiment(ExperimentOptions())) == {
        "Both playing optimally is best for the node",
        "Speed rises with price (published)",
        "The requester's utility rises with workload",
    }


def test_compute_game_detects_a_solver_that_overpays(monkeypatch):
    monkeypatch.setattr(
        compute,
        "solve_equilibrium",
        lambda game, node: compute.calculate_outcome(
            game, node, 9, compute.calculate_best_speed(game, node, 9)
        ),
    )
    assert get_failed_claims(compute_game.run_experiment(ExperimentOptions())) >= {
        "Both playing optimally is best for the requester",
        "Neither side gains by playing at random alone",
        "Price rises with workload",
    }


@pytest.mark.parametrize("experiment", [crowd_game, compute_game])
def test_seed_determines_the_result_tables(experiment):
    first, again, other = (
        experiment.run_experiment(ExperimentOptions(seed)).tables for seed in (1, 1, 2)
    )
    assert first == again != other
