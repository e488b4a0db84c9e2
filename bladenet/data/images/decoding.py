"""Decodes an image of any supported format into upright 8-bit RGB."""

import hashlib
import io
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from bladenet.data.images.files import read_bytes
from bladenet.data.images.samples import ImageSource
from bladenet.errors import BadInput

MAX_PIXELS = 150_000_000  # Above the largest drone cameras. Decoded, that is 600 MB.
MAX_FILE_BYTES = 2**30
# Pillow supports more formats, but some of those run an external program on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
SENSOR_BITS = (8, 10, 12, 14, 16)
# By EXIF orientation. From 5 on, width and height are swapped.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
AXIS_SWAP_ORIENTATIONS = (5, 6, 7, 8)

# It warns, without the file's name, of odd metadata and of sizes that MAX_PIXELS allows.
warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """Upright size, EXIF orientation, thumbnail and digests from one fast decode of an image."""

    width: int
    height: int
    orientation: int
    thumbnail: NDArray[np.uint8]
    digest: bytes
    pixel_digest: bytes


def open_image(source: ImageSource, min_size: tuple[int, int] | None = None) -> Image.Image:
    """Decode `source`. With `min_size`, a JPEG may be reduced to 1/2, 1/4 or 1/8 of its size."""
    name = str(source) if isinstance(source, Path) else "an image"
    return _decode_image(name, _read_source(source), min_size)[0]


def inspect_image(name: str, source: ImageSource, side: int) -> ImageInfo:
    """Decode `source` and return its `ImageInfo`, with a thumbnail of `side` x `side` pixels."""
    content = _read_source(source)
    # Twice the side, so that a JPEG's thumbnail is much like that of the same picture as a PNG.
    image, size, orientation = _decode_image(name, content, (2 * side, 2 * side))
    pixel_digest = hashlib.sha256(image.width.to_bytes(4) + image.tobytes()).digest()
    thumbnail = image.resize((side, side), Image.Resampling.BILINEAR, reducing_gap=3)
    pixels = np.frombuffer(thumbnail.tobytes(), np.uint8).reshape(side, side, 3)
    return ImageInfo(*size, orientation, pixels, hashlib.sha256(content).digest(), pixel_digest)


def _read_source(source: ImageSource) -> bytes:
    return read_bytes(source, MAX_FILE_BYTES) if isinstance(source, Path) else source


def _decode_image(
    name: str, content: bytes, min_size: tuple[int, int] | None
) -> tuple[Image.Image, tuple[int, int], int]:
    """Return the image, its full upright size and its EXIF orientation."""
    too_large = BadInput(f"{name} has more than {MAX_PIXELS:,} pixels; cut it into tiles")
    try:
        stored = Image.open(io.BytesIO(content), formats=FORMATS)
        width, height = stored.size
        if width * height > MAX_PIXELS:
            raise too_large
        orientation = _read_orientation(stored)
        if min_size:
            stored.draft(
                "RGB", min_size[::-1] if orientation in AXIS_SWAP_ORIENTATIONS else min_size
            )
        stored.load()
        image = _convert_to_rgb(stored)
        # Pillow rotates a TIFF itself, and then drops the tag.
        remaining = _read_orientation(stored) if orientation in EXIF_TRANSPOSES else orientation
        if remaining in EXIF_TRANSPOSES:
            image = image.transpose(EXIF_TRANSPOSES[remaining])
        return (
            image,
            (height, width) if remaining in AXIS_SWAP_ORIENTATIONS else (width, height),
            orientation,
        )
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise BadInput(f"{name} is damaged, or none of {', '.join(FORMATS)}") from error
    except BadInput, MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise arbitrary types on malformed input.
        raise BadInput(f"{name} is damaged: {error}") from error


def _read_orientation(stored: Image.Image) -> int:
    if stored.format == "JPEG" and not stored.info.keys() & {"exif", "xmp"}:
        return 1  # For a small image, reading the tag takes a fifth of the decoding time.
    tag = stored.getexif().get(ExifTags.Base.Orientation)
    return tag if isinstance(tag, int) and tag in EXIF_TRANSPOSES else 1


def _convert_to_rgb(stored: Image.Image) -> Image.Image:
    """Convert to RGB on a white background, since transparent pixels may hold any value."""
    if stored.mode.startswith(("I", "F")):
        return _scale_to_8_bits(np.asarray(stored)).convert("RGB")
    if stored.has_transparency_data:
        white = Image.new("RGBA", stored.size, "white")
        return Image.alpha_composite(white, stored.convert("RGBA")).convert("RGB")
    return stored if stored.mode == "RGB" else stored.convert("RGB")


def _scale_to_8_bits(grey: NDArray[np.generic]) -> Image.Image:
    """Rescale `grey`, which Pillow would clip. 10- to 14-bit sensors use only the low bits."""
    values = np.nan_to_num(grey.astype(np.float32), copy=False, posinf=0).clip(min=0)
    max_value = float(values.max())
    ranges = [1] * (grey.dtype.kind == "f") + [2**bits - 1 for bits in SENSOR_BITS]
    values *= 255 / next(
        (full_scale for full_scale in ranges if max_value <= full_scale), max_value
    )
    return Image.fromarray(values.round().astype(np.uint8))
