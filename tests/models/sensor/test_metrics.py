import numpy as np
import pytest
from sklearn import metrics

from bladenet.models.sensor.card import NORMAL_QUANTILE, calibrate_debounce
from bladenet.models.sensor.metrics import (
    LOGIT_EDGES,
    build_logit_histogram,
    calculate_binary_metrics,
    find_best_threshold,
    find_logit_quantile,
)


def generate_logits_and_labels(seed):
    """Rounded, so that logits tie with each other and with the threshold."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(400) < 0.1).astype(np.int8)
    return (np.round(4 * rng.normal(2 * labels)) / 4).astype(np.float32), labels


@pytest.mark.parametrize("seed", range(3))
def test_scores_agree_with_scikit_learn(seed):
    logits, labels = generate_logits_and_labels(seed)
    alarms = logits >= 1
    assert calculate_binary_metrics(logits, labels, 1.0) == pytest.approx(
        {
            "rows": 400,
            "mcc": metrics.matthews_corrcoef(labels, alarms),
            "f1": metrics.f1_score(labels, alarms),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, alarms),
            "average_precision": metrics.average_precision_score(labels, logits),
        }
    )


def test_the_threshold_has_the_best_mcc():
    logits, labels = generate_logits_and_labels(0)
    threshold = find_best_threshold(
        *(build_logit_histogram(logits[labels == label]) for label in (0, 1))
    )
    best = max(metrics.matthews_corrcoef(labels, logits >= edge) for edge in LOGIT_EDGES[50:120])
    assert metrics.matthews_corrcoef(labels, logits >= threshold) == pytest.approx(best)


def test_the_threshold_lies_midway_between_separate_classes():
    histograms = (build_logit_histogram(np.float32([logit])) for logit in (-1, 3))
    assert find_best_threshold(*histograms) == pytest.approx(1, abs=0.11)


def test_all_negative_predictions_score_at_chance_level():
    labels = np.int8([0] * 1000 + [1] * 10)
    scores = calculate_binary_metrics(np.full(1010, -5, np.float32), labels, 0.0)
    assert (scores["balanced_accuracy"], scores["mcc"], scores["f1"]) == (0.5, 0, 0)


@pytest.mark.parametrize("rows", [0, 5])
def test_scores_that_need_ice_are_undefined_without_it(rows):
    scores = calculate_binary_metrics(np.zeros(rows, np.float32), np.zeros(rows, np.int8), 1.0)
    assert scores["mcc"] is scores["f1"] is scores["average_precision"] is None
    assert scores["balanced_accuracy"] == (1 if rows else None)


@pytest.mark.parametrize(("normal", "level"), [(-6, -1), (-0.45, -0.4), (3, 0)])
def test_debounce_level_rises_to_the_normal_rows_quantile(normal, level):
    logits = np.array([normal] * 90 + [9] * 10, np.float32)
    normal_log_odds = find_logit_quantile(build_logit_histogram(logits), NORMAL_QUANTILE)
    assert calibrate_debounce(normal_log_odds, is_icing=False).level == pytest.approx(level)


@pytest.mark.parametrize("rows", [1e3, 1e6, 1e9])
def test_threshold_is_invariant_to_histogram_scale(rows):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        samples = (rng.normal(mean, 1, 999).astype(np.float32) for mean in (-1, 1))
        normal, positive = map(build_logit_histogram, samples)
        scale = rows / 999 * rng.uniform(1, 2)
        assert find_best_threshold(normal * scale, positive * scale) == find_best_threshold(
            normal, positive
        )
