"""The five baseline measures of GANT's paper, computed on the models that GANT scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from torch.nn import functional

from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.similarity import calculate_cosine
from bladenet.models.classification.task import ClassificationTask, LabelledImages
from bladenet.primitives.tensors import Tensors
from bladenet.strategies.vectors import unflatten_vector

COMMITTEE_SIZE = 5


@dataclass(frozen=True)
class Baselines:
    """Each public method returns one score per node, using up to `max_images` per evaluation."""

    task: ClassificationTask
    initial: Tensors
    models: Sequence[Tensors]
    max_images: int
    rng: np.random.Generator

    def score_by_size_times_loss(self) -> list[float]:
        """Return each node's data size times its model's cross-entropy on its own images."""
        scores = []
        for model, partition in zip(self.models, self.task.training, strict=True):
            subset = partition[: self.max_images]
            logits = self.task.predict_logits(model, subset.pixels)
            labels = torch.tensor(subset.labels)
            scores.append(len(partition) * float(functional.cross_entropy(logits, labels)))
        return scores

    def score_by_cosine(self) -> list[float]:
        """Return the cosine between each node's update and the aggregate update."""
        step = calculate_update(self._aggregate, self.initial)
        return [
            calculate_cosine(calculate_update(model, self.initial), step) for model in self.models
        ]

    def score_by_l2_distance(self) -> list[float]:
        """Return the L2 distance from each node's model to the aggregate model."""
        return [calculate_update(model, self._aggregate).norm for model in self.models]

    def score_by_shapley(self, permutation_count: int) -> list[float]:
        """Estimate Shapley values on the test set, from `permutation_count` permutations."""
        test = self._sample_images(self.task.test)
        initial_accuracy = self._calculate_accuracy(self.initial, test)

        def evaluate_coalition(nodes: Sequence[int]) -> float:
            return (
                self._calculate_accuracy(self._average_nodes(nodes), test)
                if nodes
                else initial_accuracy
            )

        return estimate_shapley_values(
            len(self.models), evaluate_coalition, permutation_count, self.rng
        )

    def score_by_committee(self) -> list[float]:
        """Return each model's mean accuracy on the data of a random committee.

        The members' labels are used with their noise, and no member scores its own model.
        """
        members = self.rng.permutation(len(self.models))[:COMMITTEE_SIZE]
        member_data = {member: self.task.training[member][: self.max_images] for member in members}
        return [
            fmean(
                self._calculate_accuracy(model, data)
                for member, data in member_data.items()
                if member != node
            )
            for node, model in enumerate(self.models)
        ]

    def score_by_test_accuracy(self) -> list[float]:
        """Return each model's accuracy on real test images: a reference that the paper lacks."""
        test = self._sample_images(self.task.test, COMMITTEE_SIZE)
        return [self._calculate_accuracy(model, test) for model in self.models]

    @cached_property
    def _aggregate(self) -> Tensors:
        return self._average_nodes(range(len(self.models)))

    def _average_nodes(self, nodes: Sequence[int]) -> Tensors:
        sizes = [len(self.task.training[node]) for node in nodes]
        return average_models([self.models[node] for node in nodes], sizes)

    def _sample_images(self, images: LabelledImages, multiplier: int = 1) -> LabelledImages:
        return images[self.rng.permutation(len(images))[: multiplier * self.max_images]]

    def _calculate_accuracy(self, model: Tensors, images: LabelledImages) -> float:
        predictions = self.task.predict_logits(model, images.pixels).argmax(1).numpy()
        return float(np.mean(predictions == images.labels))


def average_models(models: Sequence[Tensors], sizes: Sequence[int]) -> Tensors:
    """Return the mean of `models`, weighted by `sizes`."""
    return unflatten_vector(
        np.average([model.to_vector() for model in models], 0, sizes), models[0]
    )


def estimate_shapley_values(
    node_count: int,
    value_function: Callable[[Sequence[int]], float],
    permutation_count: int,
    rng: np.random.Generator,
) -> list[float]:
    """Average each node's marginal `value_function` over `permutation_count` random orders."""
    totals = np.zeros(node_count)
    for _ in range(permutation_count):
        order = rng.permutation(node_count).tolist()
        totals[order] += np.diff(
            [value_function(order[:joined]) for joined in range(node_count + 1)]
        )
    values: list[float] = (totals / permutation_count).tolist()
    return values
