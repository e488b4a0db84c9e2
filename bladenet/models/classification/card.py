"""The model card of an image classifier."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from bladenet.data.images.samples import MAX_CLASSES
from bladenet.models.cards import load_checked_weights, parse_card
from bladenet.models.classification.network import Classifier
from bladenet.models.task import Weights


class ClassifierCard(Struct, frozen=True):
    """The classes, input size and width that a classifier's weights need."""

    task: Literal["classify"]
    classes: Annotated[tuple[str, ...], Meta(min_length=2, max_length=MAX_CLASSES)]
    side: Annotated[int, Meta(ge=16, le=256)]
    filters: Annotated[int, Meta(ge=4, le=256, multiple_of=4)]

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> ClassifierCard:
        """Parse `stored`. Raise `BadInput` if it is not a classifier's card."""
        return parse_card(stored, ClassifierCard, "a classifier")

    def build_network(self, weights: Weights) -> Classifier:
        """Return the classifier with `weights` loaded."""
        return load_checked_weights(Classifier(len(self.classes), self.filters), weights)
