"""The model card of an object detector."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from bladenet.data.images.samples import MAX_CLASSES
from bladenet.errors import BadInput
from bladenet.models.cards import load_checked_weights, parse_card
from bladenet.models.detection.head import DetectionHead
from bladenet.models.detection.pretrained import REPOSITORY, SHA256
from bladenet.models.task import Weights
from bladenet.settings.images import COARSEST_STRIDE, MAX_FILTERS, MAX_SIDE

CanvasSide = Annotated[int, Meta(ge=COARSEST_STRIDE, le=MAX_SIDE, multiple_of=COARSEST_STRIDE)]


class DetectorCard(Struct, frozen=True):
    """The classes, architecture and confidence threshold that a detector's weights need."""

    task: Literal["detect"]
    classes: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_CLASSES)]
    backbone: str  # The SHA-256 of its weights file.
    width: CanvasSide
    height: CanvasSide
    filters: Annotated[int, Meta(ge=1, le=MAX_FILTERS)]
    confidence: Annotated[float, Meta(ge=0, le=1)]  # The minimum that `predict` reports.

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> DetectorCard:
        """Parse `stored`. Raise `BadInput` if it is invalid or names another backbone."""
        card = parse_card(stored, DetectorCard, "an object detector")
        if card.backbone != SHA256:
            raise BadInput(f"the model was trained on another backbone than {REPOSITORY}")
        return card

    def build_head(self, weights: Weights) -> DetectionHead:
        """Return the detection head with `weights` loaded."""
        return load_checked_weights(DetectionHead(len(self.classes), self.filters), weights)
