"""Letterboxes images to the backbone's input size."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from bladenet.data.images.decoding import open_image
from bladenet.data.images.samples import ImageSource
from bladenet.models.detection.backbone import IMAGENET_MEAN


@dataclass(frozen=True)
class Canvas:
    """The input frame. An image keeps its aspect ratio, and is aligned to the top left corner."""

    width: int
    height: int

    def fit_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size that an image of `width` by `height` has on the canvas."""
        scale = min(self.width / width, self.height / height)
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def render_image(
        self, source: ImageSource, size: tuple[int, int], mirrored: bool = False
    ) -> Tensor:
        """Return the canvas pixels with `source` resized to `size`, the result of `fit_size`."""
        resized = open_image(source, size).resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
        canvas = Image.new("RGB", (self.width, self.height), IMAGENET_MEAN)
        canvas.paste(ImageOps.mirror(resized) if mirrored else resized)
        return torch.from_numpy(np.array(canvas))
