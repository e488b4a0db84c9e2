"""The part of the detector that the peers train. It has no norms, so it averages well."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bladenet.models.detection.backbone import CHANNELS_BY_STRIDE, QUANTIZATION_SCALE

DILATIONS = (1, 2, 4)  # At stride 32, so that a centre sees 224 pixels further each way.
DROPOUT = 0.15  # Of the backbone's channels. Stored features allow little other variation.
BACKGROUND_LOGIT = -4.0  # Nearly every cell is empty.
INITIAL_LOG_SIZE = 1.0


class DetectionHead(nn.Module):
    """Maps the backbone's three feature maps to five outputs per cell and class."""

    def __init__(self, classes: int, filters: int) -> None:
        super().__init__()
        self.fine = nn.Linear(4 * CHANNELS_BY_STRIDE[8] + CHANNELS_BY_STRIDE[16], filters)
        self.before = _Residual(filters, 1)
        self.coarse = nn.Linear(4 * filters + CHANNELS_BY_STRIDE[32], filters)
        self.context = nn.Sequential(*(_Residual(filters, dilation) for dilation in DILATIONS))
        self.spread = nn.Linear(filters, 4 * filters)
        self.after = _Residual(filters, 1)
        self.answer = nn.Linear(filters, 5 * classes)
        with torch.no_grad():
            self.answer.weight.zero_()
            start = torch.tensor([BACKGROUND_LOGIT, 0, 0, INITIAL_LOG_SIZE, INITIAL_LOG_SIZE])
            self.answer.bias.copy_(start.repeat(classes))

    def forward(
        self, levels: Sequence[Tensor], dropout_rng: torch.Generator | None = None
    ) -> Tensor:
        """Return outputs shaped (image, row, column, class, 5) from the channels-last `levels`.

        In training, `dropout_rng` selects the dropped channels.
        """
        eighth, sixteenth, coarsest = levels
        fine_features = _dequantize_with_dropout(
            torch.cat([_fold_space_to_depth(eighth), sixteenth], 3), dropout_rng
        )
        fine = self.before(self.fine(fine_features))
        coarse_features = _dequantize_with_dropout(coarsest, dropout_rng)
        coarse = self.coarse(
            torch.cat([_fold_space_to_depth(functional.relu(fine)), coarse_features], 3)
        )
        merged = fine + _unfold_depth_to_space(self.spread(functional.relu(self.context(coarse))))
        outputs: Tensor = self.answer(functional.relu(self.after(merged)))
        return outputs.reshape(*outputs.shape[:3], -1, 5)


class _Residual(nn.Module):
    def __init__(self, filters: int, dilation: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(filters, filters, 3, padding=dilation, dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.convolution(functional.relu(x).permute(0, 3, 1, 2))
        return x + change.permute(0, 2, 3, 1)


def _dequantize_with_dropout(level: Tensor, dropout_rng: torch.Generator | None) -> Tensor:
    if dropout_rng is None:
        return level.float().div_(QUANTIZATION_SCALE)
    keep_mask = torch.rand(len(level), 1, 1, level.shape[3], generator=dropout_rng) > DROPOUT
    return level.float().mul_(keep_mask.to(level.device) / (QUANTIZATION_SCALE * (1 - DROPOUT)))


def _fold_space_to_depth(x: Tensor) -> Tensor:
    """Halve the resolution without loss, by moving each 2 by 2 block of cells into channels."""
    images, rows, columns, _ = x.shape
    return x.reshape(images, rows // 2, 2, columns // 2, 2, -1).transpose(2, 3).flatten(3)


def _unfold_depth_to_space(x: Tensor) -> Tensor:
    images, rows, columns, _ = x.shape
    squares = x.reshape(images, rows, columns, 2, 2, -1).transpose(2, 3)
    return squares.reshape(images, 2 * rows, 2 * columns, -1)
