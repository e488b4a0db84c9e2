"""Scores of a two-class detector, and the alarm threshold that maximises MCC.

Every run computes these scores, and importing scikit-learn for them would add a second to it.
"""

import numpy as np
from numpy.typing import NDArray

# Candidate thresholds on the logit. Balanced training puts the best one above zero.
LOGIT_EDGES = np.linspace(-8, 8, 161)

FloatArray = NDArray[np.float64]


def build_logit_histogram(logits: NDArray[np.float32]) -> FloatArray:
    """Count `logits` by bin: bin i + 1 starts at `LOGIT_EDGES[i]`, and bin 0 is below all."""
    bins = np.searchsorted(LOGIT_EDGES, logits, side="right")
    return np.bincount(bins, minlength=len(LOGIT_EDGES) + 1).astype(np.float64)


def find_best_threshold(normal: FloatArray, positive: FloatArray) -> float:
    """Return the logit that maximises MCC on the histograms `normal` and `positive`.

    Among tied thresholds it takes the middle one.
    """
    false_positives, true_positives = (
        np.cumsum(counts[::-1])[::-1][1:] for counts in (normal, positive)
    )
    # Not by subtraction from the totals: counts are fractional, and MCC would amplify the rounding.
    true_negatives, false_negatives = (np.cumsum(counts)[:-1] for counts in (normal, positive))
    scores = _calculate_mcc(true_positives, false_positives, false_negatives, true_negatives)
    best = np.flatnonzero(scores >= scores.max() - 1e-12)
    return float(LOGIT_EDGES[best[len(best) // 2]])


def find_logit_quantile(counts: FloatArray, fraction: float) -> float:
    """Return the first edge below which `fraction` of the histogram `counts` lies."""
    edge = np.searchsorted(np.cumsum(counts)[:-2], fraction * counts.sum())
    return float(LOGIT_EDGES[edge])


def calculate_binary_metrics(
    logits: NDArray[np.float32], labels: NDArray[np.int8], threshold: float
) -> dict[str, float | int | None]:
    """Return the metrics of `logits` at `threshold`; None where `labels` leave one undefined."""
    counts = np.bincount(2 * labels + (logits >= threshold), minlength=4).astype(np.float64)
    true_negatives, false_positives, false_negatives, true_positives = counts
    normal, positive = true_negatives + false_positives, false_negatives + true_positives
    recalls = [
        correct_count / rows
        for correct_count, rows in ((true_negatives, normal), (true_positives, positive))
        if rows
    ]
    return {
        "rows": len(labels),
        "mcc": float(
            _calculate_mcc(true_positives, false_positives, false_negatives, true_negatives)
        )
        if normal and positive
        else None,
        "f1": float(2 * true_positives / (positive + true_positives + false_positives))
        if positive
        else None,
        "balanced_accuracy": float(np.mean(recalls)) if recalls else None,
        "average_precision": _calculate_average_precision(logits, labels) if positive else None,
    }


def _calculate_mcc[Count: (FloatArray, np.float64)](
    true_positives: Count, false_positives: Count, false_negatives: Count, true_negatives: Count
) -> FloatArray:
    marginal_product = (
        (true_positives + false_positives)
        * (true_positives + false_negatives)
        * (true_negatives + false_positives)
        * (true_negatives + false_negatives)
    )
    return np.asarray(
        (true_positives * true_negatives - false_positives * false_negatives)
        / np.sqrt(np.maximum(marginal_product, 1e-9))
    )


def _calculate_average_precision(logits: NDArray[np.float32], labels: NDArray[np.int8]) -> float:
    _, level, rows = np.unique(-logits, return_inverse=True, return_counts=True)
    true_positives = np.bincount(level, weights=labels)
    return float(
        (true_positives * true_positives.cumsum() / rows.cumsum()).sum() / true_positives.sum()
    )
