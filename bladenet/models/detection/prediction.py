"""Finds objects in new images with a trained model, and draws their boxes."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import ImageDraw, ImageFont

from bladenet.data.images.decoding import open_image
from bladenet.data.images.files import list_images
from bladenet.data.images.loading import inspect_valid_images
from bladenet.models.detection.boxes import Detections, decode_boxes
from bladenet.models.detection.canvas import Canvas
from bladenet.models.detection.card import DetectorCard
from bladenet.models.detection.head import DetectionHead
from bladenet.models.detection.pretrained import load_backbone
from bladenet.models.loading import DrawingCallback, PredictionTable
from bladenet.models.task import Weights

COLUMNS = ("file", "class", "confidence", "x0", "y0", "x1", "y1")
THUMBNAIL_SIDE = 8  # Only the image size is used.
MAX_CANVAS = Canvas(2048, 2048)
# Okabe and Ito's, which the colour-blind can tell apart, less those too dark for black text.
COLOURS = ("#F0E442", "#56B4E9", "#E69F00", "#CC79A7", "#009E73", "#D55E00")
MIN_FONT_SIZE = 12
JPEG_QUALITY = 90


def detect_objects(
    weights: Weights,
    raw_card: Mapping[str, Any],
    path: Path,
    on_drawing: DrawingCallback | None = None,
) -> PredictionTable:
    """Return a table with a row per box in the images at `path`, in pixels of the upright image.

    Damaged images are reported before any row. `on_drawing` receives each image with its boxes
    drawn.
    """
    return COLUMNS, _iter_rows(weights, DetectorCard.from_dict(raw_card), path, on_drawing)


def _iter_rows(
    weights: Weights, card: DetectorCard, path: Path, on_drawing: DrawingCallback | None
) -> Iterator[list[Any]]:
    head, root = card.build_head(weights), path if path.is_dir() else path.parent
    files = list_images(path)
    image_infos = inspect_valid_images([(str(file), file) for file in files], THUMBNAIL_SIDE)
    sizes = [(info.width, info.height) for info in image_infos]
    for file, size in zip(files, sizes, strict=True):
        name = file.relative_to(root).as_posix()
        detections = _detect_in_image(head, card, file, size)
        if on_drawing:
            on_drawing(name, _draw_detections(file, size, detections, card.classes))
        for corners, label, confidence in detections.to_tuples():
            yield [name, card.classes[label], round(confidence, 4), *(round(x, 1) for x in corners)]


@torch.no_grad()
def _detect_in_image(
    head: DetectionHead, card: DetectorCard, file: Path, size: tuple[int, int]
) -> Detections:
    canvas = Canvas(card.width, card.height)
    fitted = canvas.fit_size(*size)
    levels = load_backbone(torch.device("cpu")).extract_features(canvas.render_image(file, fitted))
    detections = decode_boxes(head([level[None] for level in levels])[0], fitted)
    is_confident = detections.confidences >= card.confidence
    scale = torch.tensor(size) / torch.tensor(fitted)
    return Detections(
        detections.corners[is_confident] * scale.repeat(2),
        detections.labels[is_confident],
        detections.confidences[is_confident],
    )


def _draw_detections(
    file: Path, size: tuple[int, int], detections: Detections, classes: Sequence[str]
) -> bytes:
    """Return a JPEG of `file` with `detections` drawn, and without its metadata.

    `size` is the image size that the box coordinates refer to.
    """
    output_size = min(size, MAX_CANVAS.fit_size(*size))
    image = open_image(file, output_size).resize(output_size)
    draw, scale = ImageDraw.Draw(image), output_size[0] / size[0]
    font_size = max(max(output_size) // 70, MIN_FONT_SIZE)
    font, line_width = ImageFont.load_default(font_size), font_size // 6
    # The most confident box is drawn last, on top.
    for corners, label, confidence in reversed(detections.to_tuples()):
        box, colour = [scale * coordinate for coordinate in corners], COLOURS[label % len(COLOURS)]
        draw.rectangle(box, outline=colour, width=line_width)
        caption = f" {' '.join(classes[label].split())} {confidence:.2f} "
        width, height = draw.textlength(caption, font), font_size + line_width
        left, top = max(min(box[0], output_size[0] - width), 0), box[1] - height
        top = top if top >= 0 else min(box[3], output_size[1] - height)
        draw.rectangle([left, top, left + width, top + height], fill=colour)
        draw.text((left, top), caption, "black", font)
    image.save(content := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, comment=b"")
    return content.getvalue()
