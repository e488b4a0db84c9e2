"""Cross-entropy for a peer that lacks some of the classes.

With the plain loss, such a worker teaches that those classes do not exist, and such a validator
votes against all who teach that they do. Each correction vanishes as the peer's class counts reach
`SUFFICIENT_CLASS_COUNT`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from bladenet.models.custom.samples import DEFAULT_IGNORE_INDEX

SUFFICIENT_CLASS_COUNT = 10  # Samples per class.
# The fraction of its probability that a class keeps on a peer with no sample of it.
ABSENT_CLASS_FACTOR = 1e-4
MASKED_LOGIT = -1e4  # Infinity would make the loss NaN.


class SkewCorrection:
    """Adjusts training and scoring for one peer's under-represented classes."""

    def __init__(self, counts: Tensor, ignore_index: int = DEFAULT_IGNORE_INDEX) -> None:
        """`counts` are the peer's samples of each class. Targets of `ignore_index` are skipped."""
        self._counts, self._ignore_index = counts, ignore_index
        self._deficit = float((1 - counts / SUFFICIENT_CLASS_COUNT).clamp(min=0).mean())

    def calculate_training_loss(
        self, outputs: Tensor, targets: Tensor, global_outputs: Tensor
    ) -> Tensor:
        """Return logit-adjusted cross-entropy plus not-true distillation from `global_outputs`.

        A sample teaches only how its class compares with the others that the peer has. The
        distribution over the wrong classes stays that of the global model.
        """
        counted, counts = targets.flatten() != self._ignore_index, self._counts.to(outputs)
        logits, labels = _flatten_logits(outputs)[counted], targets.flatten()[counted]
        discounts = (counts / SUFFICIENT_CLASS_COUNT).clamp(ABSENT_CLASS_FACTOR, 1).log()
        weights = counts.clamp(min=SUFFICIENT_CLASS_COUNT) ** -self._deficit
        is_true_class = functional.one_hot(labels, len(counts)).bool()
        local_logits, global_logits = (
            values.clamp(min=MASKED_LOGIT).masked_fill(is_true_class, MASKED_LOGIT)
            for values in (logits, _flatten_logits(global_outputs)[counted])
        )
        distillation_loss = functional.cross_entropy(local_logits, global_logits.softmax(1))
        label_loss = functional.cross_entropy(logits + discounts, labels, weights)
        return label_loss + self._deficit * distillation_loss

    def mask_absent_classes(self, outputs: Tensor) -> Tensor:
        """Return `outputs` with the classes that this validator lacks suppressed."""
        discounts = self._counts.clamp(ABSENT_CLASS_FACTOR, 1).log().to(outputs)
        return outputs + discounts.reshape(-1, *[1] * (outputs.ndim - 2))

    def calculate_loss_and_accuracy(self, outputs: Tensor, targets: Tensor) -> tuple[float, float]:
        """Return loss and accuracy with rare classes weighted up, which other peers also hold."""
        weights = self._counts.clamp(min=1).to(outputs) ** -self._deficit
        counted = targets != self._ignore_index
        labels = targets[counted]
        correct_weights = weights[labels] * (outputs.argmax(1)[counted] == labels)
        loss = functional.cross_entropy(outputs, targets, weights, ignore_index=self._ignore_index)
        return float(loss), float(correct_weights.sum() / weights[labels].sum())


def create_skew_correction(counts: Tensor, ignore_index: int) -> SkewCorrection | None:
    """Return the correction for the class `counts`, or None if every class has enough samples."""
    # A padding class has no samples anywhere, so every peer must teach the model not to predict it.
    counts = counts.masked_fill(torch.arange(len(counts)) == ignore_index, SUFFICIENT_CLASS_COUNT)
    return (
        SkewCorrection(counts, ignore_index) if torch.any(counts < SUFFICIENT_CLASS_COUNT) else None
    )


def _flatten_logits(outputs: Tensor) -> Tensor:
    """A row of logits for each target, of which a sample may have many."""
    return outputs.movedim(1, -1).flatten(0, -2)
