"""Bounding boxes: the head's loss on them, and their decoding from its outputs.

The head outputs five numbers per cell and class: a centre heatmap logit, the offset to that centre,
and the logarithms of the object's width and height, in cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

CELL_PIXELS = 16
SIGMA_RATIO = 0.1  # Of the Gaussian around a centre, relative to the object's size.
MIN_SIGMA_CELLS = 0.5  # A small object then still has a few cells that learn its box.
MIN_HEATMAP_VALUE = 0.05  # For a cell to learn the box.
MIN_SIZE_CELLS = 0.125
MAX_LOG_SIZE = 8.0
MIN_CONFIDENCE = 0.03
MAX_CANDIDATES = 600  # Per image, since merging compares them all with each other.
MERGE_IOU = 0.5


@dataclass(frozen=True)
class Boxes:
    """One image's objects. A row of `corners` is left, top, right and bottom, in pixels."""

    corners: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Detections(Boxes):
    """Predicted boxes, with their `confidences`."""

    confidences: Tensor

    def to_tuples(self) -> list[tuple[list[float], int, float]]:
        """Return (corners, label, confidence) for each box."""
        columns = (self.corners.tolist(), self.labels.tolist(), self.confidences.tolist())
        return list(zip(*columns, strict=True))


def calculate_total_loss(outputs: Tensor, ground_truths: Sequence[Boxes]) -> Tensor:
    """Return focal loss plus box loss. `outputs` is (image, row, column, class, 5).

    Each box of `ground_truths` has the same weight whatever its size, so large objects do not
    dominate.
    """
    _, rows, columns, classes, _ = outputs.shape
    device = outputs.device
    corners = torch.cat([boxes.corners for boxes in ground_truths]).to(device) / CELL_PIXELS
    labels = torch.cat([boxes.labels for boxes in ground_truths]).to(device)
    image = torch.repeat_interleave(
        torch.tensor([len(boxes.labels) for boxes in ground_truths])
    ).to(device)
    centres = (corners[:, :2] + corners[:, 2:]) / 2
    sizes = (corners[:, 2:] - corners[:, :2]).clamp(min=MIN_SIZE_CELLS)

    sigmas = (SIGMA_RATIO * sizes).clamp(min=MIN_SIGMA_CELLS)
    x_gaussians, y_gaussians = (
        _calculate_gaussians(cells, centres[:, axis], sigmas[:, axis])
        for axis, cells in enumerate((columns, rows))
    )
    gaussians = y_gaussians[:, :, None] * x_gaussians[:, None, :]
    box, row, column = torch.nonzero(gaussians > MIN_HEATMAP_VALUE, as_tuple=True)
    heat_values = gaussians[box, row, column]
    flat_index = ((image[box] * rows + row) * columns + column) * classes + labels[box]
    flat = outputs.reshape(-1, 5)
    heatmap = torch.zeros(len(flat), device=device).scatter_reduce_(
        0, flat_index, heat_values, "amax"
    )

    logits = flat[:, 0]
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, heatmap, reduction="none")
    focal = cross_entropy * (logits.sigmoid() - heatmap).square()

    predictions, cell = flat[flat_index], torch.stack([column, row], 1) + 0.5
    centre_error = (cell + predictions[:, 1:3] - centres[box]).abs() / sizes[box].clamp(min=1)
    size_error = (predictions[:, 3:] - sizes[box].log()).abs()
    # Where two objects' Gaussians overlap, a cell learns the nearer one.
    cell_weights = heat_values * (heat_values == heatmap[flat_index]) / gaussians.sum((1, 2))[box]
    return focal.sum() + (cell_weights * (centre_error + size_error).sum(1)).sum()


def decode_boxes(output: Tensor, size: tuple[int, int]) -> Detections:
    """Decode one image's `output` to boxes clipped to `size`, most confident first.

    Overlapping boxes of one class are averaged.
    """
    _, columns, classes, _ = output.shape
    flat = output.reshape(-1, 5)
    confidences = flat[:, 0].sigmoid()
    flat_index = torch.nonzero(confidences > MIN_CONFIDENCE)[:, 0]
    flat_index = flat_index[
        confidences[flat_index].argsort(descending=True, stable=True)[:MAX_CANDIDATES]
    ]
    predictions = flat[flat_index]
    confidences = confidences[flat_index]
    labels = flat_index % classes
    cell = flat_index // classes
    centres = torch.stack([cell % columns, cell // columns], 1) + 0.5 + predictions[:, 1:3]
    half_sizes = predictions[:, 3:].clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE).exp() / 2
    corners = CELL_PIXELS * torch.cat([centres - half_sizes, centres + half_sizes], 1)
    corners = corners.nan_to_num().clamp(min=0).minimum(torch.tensor(size).repeat(2))
    detections = Detections(corners, labels, confidences)
    # Twice, because averaging can make two separate boxes overlap.
    return _merge_overlapping(_merge_overlapping(detections))


def _merge_overlapping(detections: Detections) -> Detections:
    is_same_object = (_calculate_pairwise_iou(detections.corners) > MERGE_IOU) & (
        detections.labels[:, None] == detections.labels
    )
    # A box outside the image has no area, so its diagonal entry is False.
    keep_mask = ~is_same_object.triu(1).any(0) & is_same_object.diagonal()
    merge_weights = is_same_object[keep_mask] * detections.confidences.square()
    corners = merge_weights @ detections.corners / merge_weights.sum(1, keepdim=True)
    return Detections(corners, detections.labels[keep_mask], detections.confidences[keep_mask])


def _calculate_gaussians(cell_count: int, centres: Tensor, sigmas: Tensor) -> Tensor:
    """Return Gaussians along one axis, scaled to 1 at the cell nearest to each of `centres`."""
    cell_centres = torch.arange(cell_count, device=centres.device) + 0.5
    squares = ((cell_centres - centres[:, None]) / sigmas[:, None]).square()
    return torch.exp((squares.amin(1, keepdim=True) - squares) / 2)


def _calculate_pairwise_iou(corners: Tensor) -> Tensor:
    """Return the intersection over union of every pair of boxes in `corners`."""
    starts, ends = corners[:, :2], corners[:, 2:]
    # Axis by axis, since torch is slow along a last dimension of two.
    width, height = (
        (torch.minimum(end[:, None], end) - torch.maximum(start[:, None], start)).clamp_(min=0)
        for start, end in zip(starts.T.contiguous(), ends.T.contiguous(), strict=True)
    )
    intersections, areas = width * height, (ends - starts).prod(1)
    return intersections / (areas[:, None] + areas - intersections)
