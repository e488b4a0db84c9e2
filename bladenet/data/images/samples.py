"""Types for labelled images, as label files declare them and after validation."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bladenet.errors import BadInput

MAX_IMAGES = 2_000_000  # Each keeps a thumbnail in memory.
MAX_CLASSES = 10_000
MAX_BOXES = 10_000  # In one image.
MAX_PROBLEMS_IN_MESSAGE = 3  # `bladenet data check` lists more.

ImageSource = Path | bytes
Split = Literal["", "train", "val", "test"]


class Annotation(NamedTuple):
    """A class and, for detection, its box as x0, y0, x1, y1.

    If `declared_size` is None, the box is in fractions of the image. Otherwise it is in pixels, and
    `declared_size` is the width and height that the label file gives, or (0, 0) if it gives none.
    """

    origin: str  # The label file, and the position in it.
    label: str
    box: tuple[float, float, float, float] | None = None
    declared_size: tuple[int, int] | None = None


@dataclass(slots=True)
class ImageEntry:
    """An image as its label files describe it. `annotations` is None if it has no label file."""

    name: str
    source: ImageSource
    annotations: list[Annotation] | None
    split: Split = ""
    group: str = ""
    subset: str = ""
    scene: str = ""
    owner: str = ""


@dataclass
class DatasetListing:
    """The parsed label files of a dataset. `classes` holds the declared classes, in order."""

    formats: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    entries: list[ImageEntry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Append a `BadInput` to `problems` and continue, so that all are reported together."""
        try:
            yield
        except BadInput as error:
            self.problems.append(str(error))


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """A validated image, with upright size and boxes. For classification: one label and no box."""

    name: str
    source: ImageSource
    width: int
    height: int
    boxes: NDArray[np.float32]  # Rows of x0, y0, x1, y1, as fractions of the image.
    labels: NDArray[np.int64]
    thumbnail: NDArray[np.uint8]  # The whole image, resized to a square.
    digest: bytes  # Of the file.
    pixel_digest: bytes  # A digest of the pixels, which copies share whatever their metadata.
    group: str = ""
    subset: str = ""
    scene: str = ""
    owner: str = ""
    split: Split = ""


@dataclass(frozen=True)
class ImageDataset:
    """The validated samples of a dataset, with its formats, classes and the readers' notes."""

    formats: tuple[str, ...]
    classes: tuple[str, ...]
    samples: list[Sample]
    notes: list[str]


def normalize_name(name: str) -> str:
    """Return `name` stripped and in NFC.

    macOS stores accents decomposed, and a directory name may not be valid Unicode.
    """
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode()).strip()


class InvalidImagesError(BadInput):
    """Invalid input that lists all `problems` of a dataset; the message shows the first few."""

    def __init__(self, problems: list[str]) -> None:
        self.problems = problems
        more = [f"{len(problems)} problems in all"] * (len(problems) > MAX_PROBLEMS_IN_MESSAGE)
        super().__init__(". ".join([*problems[:MAX_PROBLEMS_IN_MESSAGE], *more]))

    def __reduce__(self) -> tuple[object, ...]:
        return InvalidImagesError, (self.problems,)
