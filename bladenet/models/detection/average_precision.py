"""Average precision at an IoU of 0.5, by COCO's rules."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from bladenet.extras import require_extra
from bladenet.models.detection.boxes import Boxes, Detections

with require_extra("images"):
    from faster_coco_eval import COCO, COCOeval_faster  # type: ignore[import-untyped]

IOU_THRESHOLD = 0.5
MAX_DETECTIONS = 100  # Per image and class.


def calculate_average_precisions(
    detections: Sequence[Detections], ground_truths: Sequence[Boxes], class_count: int
) -> list[float | None]:
    """Return the average precision of each class; None for one absent from `ground_truths`."""
    evaluation = COCOeval_faster(
        _to_coco(ground_truths, class_count), _to_coco(detections, class_count), "bbox"
    )
    evaluation.params.iouThrs = np.array([IOU_THRESHOLD])
    evaluation.params.maxDets = [MAX_DETECTIONS]
    evaluation.evaluate()
    evaluation.accumulate()
    curves = evaluation.eval["precision"][0, :, :, 0, 0].T
    return [float(curve.mean()) if curve[0] >= 0 else None for curve in curves]


def calculate_map(precisions: Sequence[float | None]) -> float | None:
    """Return the mean of the `precisions` that are not None, or None if all are."""
    defined = [precision for precision in precisions if precision is not None]
    return fmean(defined) if defined else None


def _to_coco(images: Sequence[Boxes], class_count: int) -> COCO:
    annotations: list[dict[str, Any]] = []
    for image, boxes in enumerate(images):
        labels = boxes.labels.tolist()
        scores = (
            boxes.confidences.tolist() if isinstance(boxes, Detections) else [1.0] * len(labels)
        )
        for (left, top, right, bottom), label, score in zip(
            boxes.corners.tolist(), labels, scores, strict=True
        ):
            width, height = right - left, bottom - top
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image,
                "category_id": label,
                "score": score,
            }
            annotations.append(
                annotation | {"bbox": [left, top, width, height], "area": width * height}
            )
    return COCO(
        {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": label} for label in range(class_count)],
            "annotations": annotations,
        }
    )
