"""The settings of the image tasks: reading and partitioning images, and the two models."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from bladenet.settings.fields import SettingsTable, StringList

COARSEST_STRIDE = 32  # Of the backbone.
MAX_SIDE = 2048
MAX_FILTERS = 512

Side = Annotated[int, Field(ge=COARSEST_STRIDE, le=MAX_SIDE, multiple_of=COARSEST_STRIDE)]


class ImageSettings(SettingsTable):
    """How the images of `detect` and `classify` are read, and partitioned among peers."""

    classes: Annotated[StringList, Field(min_length=1)] | None = None
    """The classes, in order; any other is refused. By default, those in the data. A federation
    across hosts must set it."""
    unlabelled: Literal["refuse", "background", "skip"] = "refuse"
    """What becomes of an image with no label file. `background` is for `detect`."""
    partition: Literal["even", "feature", "quantity", "mixed", "label"] | None = None
    """How images are partitioned among peers. By default as the data say, or else `even`."""
    concentration: float | None = Field(default=None, ge=0.001, le=10**6)
    """The Dirichlet concentration of uneven partitions; lower is more skewed. By default 5, and
    0.5 for `label`."""
    scenes: int = Field(default=5, ge=2, le=256)
    """How many scenes the images' backgrounds are clustered into."""
    split_seed: int = Field(default=0, ge=0, lt=2**32)
    """Fixes the test data and the scenes, so that `seed` does not move them."""
    validation: bool = False
    """Scores on a part of the training data and leaves the test data unused, for tuning."""

    @field_validator("classes")
    @classmethod
    def _validate_unique_classes(cls, classes: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if classes and (not all(classes) or len(set(classes)) < len(classes)):
            raise ValueError("each class needs a name of its own")
        return classes


class DetectSettings(SettingsTable):
    """The object detector of `--task detect`."""

    width: Side = 512
    """The width in pixels to which images are fitted: a multiple of 32, up to 2,048."""
    height: Side = 384
    """Their height, likewise. For upright photos, swap the two."""
    filters: int = Field(default=48, ge=8, le=MAX_FILTERS)
    """The filters in each layer of the part that is trained."""
    mirror: bool = True
    """Also trains on each image mirrored. Turn it off where left and right differ."""
    confidence: float = Field(default=0.3, ge=0, le=1)
    """The minimum confidence of a box that `predict` reports. Test scores do not use it."""


class ClassifySettings(SettingsTable):
    """The image classifier of `--task classify`."""

    side: int = Field(default=32, ge=16, le=256)
    """Images are resized to a square of this many pixels."""
    filters: int = Field(default=16, ge=4, le=256, multiple_of=4)
    """The filters of the first convolution, a multiple of 4. Time grows with its square."""
    epochs: float = Field(default=5, gt=0, le=10**6)
    """A worker stops after this many passes over its images, if that comes before `steps`."""
    mirror: bool = True
    """Mirrors half the training images. Turn it off for text and digits."""
