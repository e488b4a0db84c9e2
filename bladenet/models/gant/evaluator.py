"""Builds GANT's test set from the owners' samples and the joint model, and scores on it."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from bladenet.models.classification.card import ClassifierCard
from bladenet.models.classification.network import Classifier, predict_logits, to_inputs
from bladenet.models.classification.task import LabelledImages, Pixels
from bladenet.models.gant import formulas
from bladenet.models.gant.generator import IMAGE_SIDE, to_pixels, train_generator
from bladenet.models.task import Weights
from bladenet.models.threads import use_single_thread
from bladenet.settings.gant import GantSettings

WARM_UP_FRACTION = 0.25  # Of the steps. Until then the images are little more than noise.
STEPS_PER_FILTERING = 50


class GantEvaluator:
    """Builds and scores the test set on one CPU thread.

    An audit on the same kind of machine therefore gets bit-identical results.
    """

    def __init__(self, card: ClassifierCard, settings: GantSettings) -> None:
        self._card, self._settings = card, settings

    @use_single_thread()
    def generate_test_set(
        self, samples: Pixels, joint: Weights, random_state: int, guided: bool = True
    ) -> LabelledImages:
        """Return, per class, the generated images on which `joint` has the lowest uncertainty.

        They come from all steps after the warm-up, because at any one step a generator with so few
        `samples` covers only some classes. If `guided` is False, `joint` only labels them.
        """
        settings, network = self._settings, self._card.build_network(joint)
        steps = train_generator(
            samples,
            lambda pixels: self._predict_logits(network, pixels).softmax(1),
            settings.steps,
            random_state,
            settings.generator == "published",
            guided,
        )
        candidates = islice(steps, int(WARM_UP_FRACTION * settings.steps), None)
        images = torch.zeros((0, IMAGE_SIDE, IMAGE_SIDE, 3), dtype=torch.uint8)
        probabilities = torch.zeros((0, len(self._card.classes)))
        while new_steps := list(islice(candidates, STEPS_PER_FILTERING)):
            images = torch.cat(
                [*(torch.from_numpy(pixels) for pixels, _ in new_steps[::-1]), images]
            )
            probabilities = torch.cat(
                [*(step_probabilities for _, step_probabilities in new_steps[::-1]), probabilities]
            )
            selected_rows = self._select_rows(probabilities, guided)
            images, probabilities = images[selected_rows], probabilities[selected_rows]
        return LabelledImages(images.numpy(), probabilities.argmax(1).numpy())

    @use_single_thread()
    def calculate_confusion(
        self, model: Weights, test_set: LabelledImages
    ) -> formulas.ConfusionMatrix:
        """Return the confusion matrix of `model` on `test_set`."""
        predictions = self._predict_logits(self._card.build_network(model), test_set.pixels).argmax(
            1
        )
        labels = torch.tensor(test_set.labels)
        return formulas.build_confusion_matrix(labels, predictions, len(self._card.classes))

    def score_model(
        self, model: Weights, test_set: LabelledImages, declared_counts: Sequence[int]
    ) -> float:
        """Score `model` on `test_set`. Only the published formula reads `declared_counts`."""
        counts = self.calculate_confusion(model, test_set)
        if self._settings.formula == "published":
            return formulas.calculate_published_score(counts, declared_counts)
        return formulas.calculate_score(counts)

    def _select_rows(self, probabilities: Tensor, guided: bool) -> Tensor:
        """Select up to `per_class` rows of each class. Rows are newest first, which breaks ties."""
        rows = torch.arange(len(probabilities))
        if guided:
            uncertainties, rows = formulas.calculate_uncertainty(probabilities).sort(stable=True)
            rows = rows[uncertainties <= self._settings.max_doubt]
        labels, max_per_class = probabilities[rows].argmax(1), self._settings.per_class
        return torch.cat(
            [rows[labels == label][:max_per_class] for label in range(probabilities.shape[1])]
        )

    def _predict_logits(self, network: Classifier, pixels: Pixels) -> Tensor:
        return predict_logits(network, resize_images(pixels, self._card.side))


def resize_images(pixels: Pixels, side: int = IMAGE_SIDE) -> Pixels:
    """Return `pixels` resized to `side` by `side`, with bilinear interpolation."""
    if pixels.shape[1] == side:
        return pixels
    inputs = to_inputs(pixels)
    return to_pixels(functional.interpolate(inputs, (side, side), mode="bilinear", antialias=True))
