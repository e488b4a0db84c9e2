"""The settings of scoring by GANT."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from bladenet.settings.fields import SettingsTable, StringList

ALL_OWNERS = "all"


class GantSettings(SettingsTable):
    """GANT, which scores each peer's classifier on generated images, with no test set."""

    score: bool = False
    """Scores the peers at the end of this run."""
    consent: StringList = ()
    """The owners who agree to show `gant.samples` images to all members, or `all`."""
    samples: int = Field(default=5, ge=1, le=100)
    """The images that each of those owners gives."""
    turns: int = Field(default=5, ge=1, le=1000)
    """The turns for which each peer trains alone, before its model is scored."""
    steps: int = Field(default=400, ge=1, le=100_000)
    """The generator's training steps, of 32 images each."""
    per_class: int = Field(default=100, ge=1, le=1000)
    """The most generated test images of one class."""
    max_doubt: float = Field(default=1, gt=0, le=1)
    """Drops generated images that the shared model doubts more than this. One that was
    trained on noisy labels passes next to none at 0.2."""
    generator: Literal["default", "published"] = "default"
    """`published` trains the generator with the paper's loss."""
    formula: Literal["default", "published"] = "default"
    """`published` scores by the paper's formula, under which peers declare their label counts."""
    flag_below: float = Field(default=0.5, ge=0, le=1)
    """A peer is flagged if it scores less than this part of an even share."""
    scores_from: Path | None = None
    """The earlier run, or its `scores.json`, by which `contribution = gant` pays."""
    same_data: bool = True
    """Refuses those scores if a peer's data have changed since."""
