"""GANT's uncertainty, the discriminator's targets, and the scores of a confusion matrix."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FAKE_TARGET = 0.5  # The paper's mu. Its alpha and beta, the uncertainty weights, are 1.

ConfusionMatrix = NDArray[np.float64]  # By label, then by prediction.


def calculate_uncertainty(probabilities: Tensor) -> Tensor:
    """Return the L2 distance from each row of `probabilities` to the nearest one-hot vector."""
    nearest = torch.zeros_like(probabilities).scatter(1, probabilities.argmax(1, keepdim=True), 1)
    return (probabilities - nearest).square().sum(1).sqrt()


def calculate_discriminator_targets(
    real_uncertainty: Tensor, fake_uncertainty: Tensor, published: bool
) -> tuple[Tensor, Tensor]:
    """Return the discriminator's targets for real and for generated images.

    Unless `published`, the targets for generated images are clamped at 0.
    """
    fake = FAKE_TARGET - fake_uncertainty
    return 1 - real_uncertainty, fake if published else fake.clamp(min=0)


def build_confusion_matrix(
    labels: Tensor, predictions: Tensor, class_count: int
) -> ConfusionMatrix:
    """Count the pairs of `labels` and `predictions`, by label and then by prediction."""
    counts = torch.bincount(labels * class_count + predictions, minlength=class_count**2)
    return counts.reshape(class_count, class_count).double().numpy()


def calculate_score(counts: ConfusionMatrix) -> float:
    """Return recall minus false-positive rate, weighted by how often each class is predicted.

    Every class in the test set has the same weight, and a constant prediction scores 0.
    """
    rates, present_count = _normalize_rows(counts)
    if present_count < 2:
        return 0.0
    recall, predicted = rates.diagonal(), rates.sum(0)
    false_positives = (predicted - recall) / (present_count - 1)
    return math.fsum(predicted / present_count * np.maximum(recall - false_positives, 0))


def calculate_published_score(counts: ConfusionMatrix, declared_counts: Sequence[float]) -> float:
    """Return the paper's score, from the peer's unverified `declared_counts` of labels.

    A constant prediction can score highest.
    """
    shares = np.divide(declared_counts, sum(declared_counts) or 1)
    class_coverage = np.count_nonzero(shares) / len(shares)
    return math.sqrt(class_coverage) * math.fsum(shares * _normalize_rows(counts)[0].diagonal())


def calculate_balanced_accuracy(counts: ConfusionMatrix) -> float:
    """Return the mean recall over the classes that are present in `counts`."""
    rates, present_count = _normalize_rows(counts)
    return math.fsum(rates.diagonal()) / (present_count or 1)


def _normalize_rows(counts: ConfusionMatrix) -> tuple[ConfusionMatrix, int]:
    """Return `counts` with each row summing to 1, and the number of non-empty rows."""
    totals = counts.sum(1, keepdims=True)
    return counts / np.maximum(totals, 1), int(np.count_nonzero(totals))
