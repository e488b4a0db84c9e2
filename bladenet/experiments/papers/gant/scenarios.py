"""Scenarios of GANT's experiments: three equal groups of nodes that differ in one property."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bladenet.models.classification.task import LabelledImages


@dataclass(frozen=True)
class NodeGroup:
    """The data of each node in a group: image count, label noise and class coverage."""

    images: int
    noise_percent: int = 0  # Percentage of labels that are reassigned at random.
    classes_percent: int = 100

    def sample_node_data(
        self, source: LabelledImages, class_count: int, rng: np.random.Generator
    ) -> LabelledImages:
        """Sample one node's data from `source`.

        Nodes are sampled independently, so their images overlap, as in the paper.
        """
        selected_classes = rng.permutation(class_count)[
            : max(class_count * self.classes_percent // 100, 1)
        ]
        rows = rng.permutation(np.flatnonzero(np.isin(source.labels, selected_classes)))[
            : self.images
        ]
        labels = source.labels[rows]
        noisy_rows = rng.permutation(len(rows))[: len(rows) * self.noise_percent // 100]
        labels[noisy_rows] = (
            labels[noisy_rows] + rng.integers(1, class_count, len(noisy_rows))
        ) % class_count
        return LabelledImages(source.pixels[rows], labels)


@dataclass(frozen=True)
class GantScenario:
    """Node groups in descending order of data quality, with their display `labels`."""

    name: str
    groups: tuple[NodeGroup, ...]
    labels: tuple[str, ...]


@dataclass(frozen=True)
class ExperimentScale:
    """The data sizes and training budget of GANT's experiments."""

    sizes: Sequence[int]  # Images per node in the size scenario.
    images: int  # Images per node in the other scenarios.
    width: int
    rounds: int
    all_nodes_train: bool  # In each round of the joint model. Otherwise one node per group does.
    epochs_per_round: int
    shapley_permutations: int
    evaluation_images: int  # Images per baseline evaluation of a node or subset.

    def build_scenarios(self) -> list[GantScenario]:
        """Return the size, noise and label-coverage scenarios at this scale."""
        varied = {
            "size": {f"{n} images": NodeGroup(n) for n in self.sizes},
            "noise": {f"{n}% noise": NodeGroup(self.images, noise_percent=n) for n in (0, 30, 50)},
            "labels": {
                f"{n}% of classes": NodeGroup(self.images, classes_percent=n) for n in (100, 50, 20)
            },
        }
        return [
            GantScenario(name, tuple(groups.values()), tuple(groups))
            for name, groups in varied.items()
        ]


SMALL_SCALE = ExperimentScale((1000, 250, 50), 1000, 8, 30, False, 1, 10, 200)
FULL_SCALE = ExperimentScale((5000, 500, 50), 1000, 16, 20, True, 5, 120, 1000)
