"""Converts annotated boxes to upright image coordinates and validates their bounds."""

from bladenet.data.images.decoding import AXIS_SWAP_ORIENTATIONS, ImageInfo
from bladenet.data.images.samples import Annotation
from bladenet.errors import BadInput

OVERHANG_TOLERANCE = 0.01  # Of the image, and at least a pixel: tools round, and some count from 1.

Box = tuple[float, float, float, float]


def normalize_box(annotation: Annotation, image_name: str, image_info: ImageInfo) -> Box:
    """Return the box of `annotation` in fractions of the upright image.

    Boxes are assumed to be drawn on the image as a viewer displays it. The exception is a label
    file that declares the stored pixel size of an image whose EXIF orientation swaps the axes.
    Raises `BadInput` if the declared size differs from `image_info`, or the box is empty or out of
    bounds.
    """
    assert annotation.box
    upright_size = width, height = image_info.width, image_info.height
    declared_size = (
        annotation.declared_size
        if annotation.declared_size and all(annotation.declared_size)
        else upright_size
    )
    uses_stored_axes = (
        declared_size != upright_size
        and declared_size == upright_size[::-1]
        and image_info.orientation in AXIS_SWAP_ORIENTATIONS
    )
    if declared_size != upright_size and not uses_stored_axes:
        raise BadInput(
            f"{annotation.origin}: labels an image of {declared_size[0]} x {declared_size[1]} "
            f"pixels, but {image_name} has "
            f"{width} x {height}; was it resized or turned since?"
        )
    x_scale, y_scale = declared_size if annotation.declared_size else (1, 1)
    x0, y0, x1, y1 = (
        value / side for value, side in zip(annotation.box, (x_scale, y_scale) * 2, strict=True)
    )
    tolerance = max(OVERHANG_TOLERANCE, 1 / min(upright_size))
    box_text = ", ".join(f"{value:g}" for value in annotation.box)
    if not all(-tolerance <= value <= 1 + tolerance for value in (x0, y0, x1, y1)):
        bounds = f"{x_scale} x {y_scale} pixels" if annotation.declared_size else "0 to 1"
        raise BadInput(
            f"{annotation.origin}: the box ({box_text}) lies outside {image_name} ({bounds})"
        )
    box = x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, 1), min(y1, 1)
    if x0 >= x1 or y0 >= y1:
        raise BadInput(f"{annotation.origin}: the box ({box_text}) has no area in {image_name}")
    return _orient_box(box, image_info.orientation) if uses_stored_axes else box


def _orient_box(box: Box, orientation: int) -> Box:
    """Apply an EXIF `orientation` from 5 to 8: swap the axes, then mirror zero, one or both."""
    y0, x0, y1, x1 = box
    if orientation in (6, 7):
        x0, x1 = 1 - x1, 1 - x0
    if orientation in (7, 8):
        y0, y1 = 1 - y1, 1 - y0
    return x0, y0, x1, y1
