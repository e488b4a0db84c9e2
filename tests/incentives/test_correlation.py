import random

import pytest
from scipy import stats

from bladenet.incentives.correlation import calculate_correlations


def test_correlations_agree_with_scipy_also_with_ties():
    rng = random.Random(0)
    for _ in range(20):
        xs, ys = ([rng.randrange(5) for _ in range(12)] for _ in range(2))
        actual = calculate_correlations([10**24 + x for x in xs], ys)
        assert actual.pearson == pytest.approx(stats.pearsonr(xs, ys).statistic, abs=1e-12)
        assert actual.spearman == pytest.approx(stats.spearmanr(xs, ys).statistic, abs=1e-12)
        assert actual.kendall == pytest.approx(stats.kendalltau(xs, ys).statistic, abs=1e-12)
