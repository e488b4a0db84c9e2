"""The loss and quality of a custom model, and the scale on which validators compare them."""

import math
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from bladenet.errors import BadInput
from bladenet.models.custom.placement import DeviceMatching
from bladenet.models.custom.samples import DEFAULT_IGNORE_INDEX
from bladenet.models.custom.skew import SkewCorrection
from bladenet.models.custom.torch_task import TorchTask
from bladenet.models.skill import Skill, calculate_kappa


def calculate_default_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the mean squared error for float `targets`, or cross-entropy for class indices."""
    shapes = f"the model gives {list(outputs.shape)} for targets of {list(targets.shape)}"
    if targets.is_floating_point():
        if outputs.squeeze().shape != targets.squeeze().shape:
            raise BadInput(
                f"{shapes}; floats are fitted one by one, so give class numbers as integers, "
                "or give the task a `loss`"
            )
        return functional.mse_loss(outputs, targets.reshape(outputs.shape))
    if not is_classification(outputs, targets):
        raise BadInput(
            f"{shapes}; integers are class numbers and need an output for each class, "
            "so give quantities as floats, or give the task a `loss`"
        )
    return functional.cross_entropy(outputs, targets)


_REGRESSION_LOSSES = (
    *(calculate_default_loss, functional.mse_loss, functional.l1_loss, functional.huber_loss),
    *(functional.smooth_l1_loss, nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss),
)
_BINARY_LOSSES = (functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss)


class MetricCalculator:
    """Computes the loss and the metrics that `torch_task` specifies or implies."""

    def __init__(self, torch_task: TorchTask) -> None:
        self.loss, self._metric = torch_task.loss or calculate_default_loss, torch_task.metric
        options = self.loss.keywords if isinstance(self.loss, partial) else {}
        self.ignore_index: int = options.get(
            "ignore_index", getattr(self.loss, "ignore_index", DEFAULT_IGNORE_INDEX)
        )

    @property
    def is_regression(self) -> bool:
        """Whether the loss is a known regression loss, provided that the targets are floats."""
        return self._is_loss_in(_REGRESSION_LOSSES)

    @property
    def is_plain_cross_entropy(self) -> bool:
        """Whether the loss is unweighted mean cross-entropy, given class-index targets."""
        if type(loss := self.loss) is nn.CrossEntropyLoss:
            return loss.weight is None and not loss.label_smoothing and loss.reduction == "mean"
        return loss in (calculate_default_loss, functional.cross_entropy)

    def calculate_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of `outputs` for `targets`, whichever device holds the loss's tensors."""
        with DeviceMatching():
            return self.loss(outputs, targets)

    def calculate_skill(self, outputs: Tensor, targets: Tensor) -> Skill | None:
        """Return how far `outputs` beat guessing `targets`, unless R² tells or nothing can."""
        if classified := self._extract_classes(outputs, targets):
            return calculate_kappa(*(tensor.numpy() for tensor in classified))
        if self.is_regression or (loss := float(self.calculate_loss(outputs, targets))) < 0:
            return None
        shuffled = outputs[torch.randperm(len(outputs))]
        return Skill(
            "relative loss reduction", 1 - loss / self.calculate_baseline_loss(shuffled, targets)
        )

    def calculate_metrics(
        self, outputs: Tensor, targets: Tensor, skew: SkewCorrection | None
    ) -> dict[str, float]:
        """Return the loss and the applicable metrics. `skew` is that of the scoring validator."""
        metrics = {"loss": float(self.calculate_loss(outputs, targets))}
        if classified := self._extract_classes(outputs, targets):
            metrics["accuracy"] = float(torch.eq(*classified).double().mean())
        elif self.is_regression:
            metrics["r2"] = _calculate_r2(outputs, targets)
        if skew:
            outputs = skew.mask_absent_classes(outputs)
            metrics["loss"], metrics["quality"] = skew.calculate_loss_and_accuracy(outputs, targets)
        if self._metric:
            finite = math.isfinite(metrics["loss"])
            with DeviceMatching():
                metrics["quality"] = float(self._metric(outputs, targets)) if finite else math.nan
        return metrics

    def calculate_baseline_loss(self, outputs: Tensor, targets: Tensor) -> float:
        """Return the lowest loss among zeros, the mean target, and the uninformed `outputs`."""
        guesses = [torch.zeros_like(outputs), outputs]
        if targets.is_floating_point() and targets.numel() == outputs.numel():
            guesses.append(targets.mean(0).expand_as(targets).reshape(outputs.shape))
        losses = []
        for guess in guesses:
            with suppress(ValueError, RuntimeError):  # A loss may reject some outputs.
                losses.append(abs(float(self.calculate_loss(guess, targets))))
        # A near-zero loss is rounding error, as when all targets are equal.
        usable = [value for value in losses if math.isfinite(value)]
        return min((value for value in usable if value > 1e-9 * max(usable)), default=1.0)

    def _extract_classes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return a classifier's predicted and expected classes, without padding."""
        if is_classification(outputs, targets):
            counted = (targets >= 0) & (targets < outputs.shape[1]) & (targets != self.ignore_index)
            return outputs.argmax(1)[counted], targets[counted]
        return (outputs > 0, targets > 0.5) if self._is_loss_in(_BINARY_LOSSES) else None

    def _is_loss_in(self, losses: tuple[object, ...]) -> bool:
        return self.loss in losses or type(self.loss) in losses


def to_score(metrics: dict[str, float], baseline_loss: float) -> tuple[float, float, float]:
    """Convert `metrics` to the result of `Task.score`, with the loss scaled by `baseline_loss`.

    That makes margins and gains independent of the loss's unit: the baseline scores log 2, as with
    icing. Far above that, a gain is the fraction by which the loss falls.
    """
    loss = math.copysign(math.log1p(abs(metrics["loss"]) / baseline_loss), metrics["loss"])
    quality = metrics.get("quality", metrics.get("accuracy", math.nan))
    if quality > 1 + 1e-6:
        raise BadInput(
            f"the task's metric gave {quality:g}; it must be at most 1, "
            "and higher for a better model"
        )
    if math.isnan(quality):  # As a metric may be on a peer that has one class.
        quality = math.exp(-max(loss, 0))
    quality = min(max(quality, 0.0), 1.0)
    return quality, loss, metrics.get("accuracy", quality)


def is_classification(outputs: Tensor, targets: Tensor) -> bool:
    """Return whether `targets` are class indices, with one of `outputs` per class."""
    has_class_axis = outputs.ndim > 1 and outputs.shape[1] > 1
    return (
        has_class_axis and not targets.is_floating_point() and outputs[:, 0].shape == targets.shape
    )


def _calculate_r2(outputs: Tensor, targets: Tensor) -> float:
    targets = targets.double().reshape(outputs.shape)
    return float(
        1 - (outputs - targets).square().sum() / (targets - targets.mean(0)).square().sum()
    )
