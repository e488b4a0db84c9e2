import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bladenet.experiments.attacks import poisoning
from bladenet.strategies import median, multi_krum, trimmed_mean

CASES = json.loads(Path(__file__).with_name("byzfl_results.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES)
def test_aggregators_and_attacks_match_byzfl(case):
    updates, hostile = np.array(case["updates"]), case["hostile"]
    assert median.calculate_median(updates) == pytest.approx(case["median"])
    assert trimmed_mean.calculate_trimmed_mean(updates, hostile) == pytest.approx(
        case["trimmed_mean"]
    )
    assert multi_krum.calculate_multi_krum(updates, hostile) == pytest.approx(case["multi_krum"])
    assert poisoning.craft_alie(updates, None) == pytest.approx(case["alie"])
    assert poisoning.craft_ipm(updates, None) == pytest.approx(case["ipm"])


@given(st.integers(0, 10**6), st.integers(2, 8))
def test_min_max_distance_equals_the_largest_honest_distance(seed, count):
    honest = np.random.default_rng(seed).normal(1, 1, (count, 20))
    crafted = poisoning.craft_min_max(honest, None)
    furthest = np.square(honest - crafted).sum(axis=1).max()
    assert furthest == pytest.approx(multi_krum.calculate_squared_distances(honest).max())
    assert (crafted - honest.mean(0)) @ honest.mean(0) < 0


def test_fang_lies_three_to_four_deviations_against_each_coordinate():
    rng = np.random.default_rng(0)
    honest = rng.normal(size=(4, 100))
    mean, spread = honest.mean(0), honest.std(0, ddof=1)
    deviations = (mean - poisoning.craft_fang(honest, rng)) * np.sign(mean) / spread
    assert 3 <= deviations.min() < deviations.max() <= 4
