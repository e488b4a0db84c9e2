"""Partitions images among peers, IID or with a skew. A group always goes to one peer."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bladenet.data.images.samples import Sample
from bladenet.data.images.scenes import assign_scenes
from bladenet.data.images.splits import (
    Group,
    build_rarest_class_key,
    build_stratum_key,
    group_samples,
    stratify_groups,
)
from bladenet.errors import BadInput
from bladenet.settings.images import ImageSettings

SCENE_PARTITIONS = ("feature", "mixed")
SIZE_CONCENTRATION = 5  # Zhong and Liu's.
LABEL_CONCENTRATION = 0.5
MIXED_SCENE_COUNTS = (1, 3, 2, 2, 1)  # How many scenes each of their five clients holds.

Proportions = NDArray[np.float64]


def partition_samples(
    samples: Sequence[Sample], peer_count: int, settings: ImageSettings, seed: int
) -> list[list[Sample]]:
    """Split `samples` into `peer_count` partitions by `settings.partition`.

    Every peer gets at least one group. Under a skew by scene, the returned samples have `scene`
    set.
    """
    if settings.partition in SCENE_PARTITIONS:
        samples = assign_scenes(samples, settings.scenes, settings.split_seed)
    groups = group_samples(samples, seed)
    if len(groups) < peer_count:
        raise BadInput(
            f"{len(groups)} image(s) or groups of them are too few for {peer_count} peers"
        )
    strata = stratify_groups(groups, _build_partition_key(samples, settings.partition))
    sorted_strata = [strata[stratum_key] for stratum_key in sorted(strata)]
    proportions = _sample_proportions(
        len(strata), peer_count, settings, np.random.default_rng([seed, peer_count])
    )
    partitions: list[list[Group]] = [[] for _ in range(peer_count)]
    deficits = np.zeros(peer_count)
    for stratum_groups, stratum_proportions in zip(sorted_strata, proportions, strict=True):
        deficits += stratum_proportions / stratum_proportions.sum() * sum(map(len, stratum_groups))
        _assign_groups(
            stratum_groups, deficits, np.flatnonzero(stratum_proportions).tolist(), partitions
        )
    for partition in partitions:
        if not partition:
            partition.append(max(partitions, key=len).pop())
    return [[sample for group in partition for sample in group] for partition in partitions]


def _build_partition_key(
    samples: Sequence[Sample], partition: str | None
) -> Callable[[Sample], Any]:
    if partition in SCENE_PARTITIONS:
        return lambda sample: (len(sample.scene), sample.scene)
    return build_rarest_class_key(samples) if partition == "label" else build_stratum_key(samples)


def _sample_proportions(
    stratum_count: int, peer_count: int, settings: ImageSettings, rng: np.random.Generator
) -> Proportions:
    """Return the peers' proportions of each stratum, as a `stratum_count` x `peer_count` matrix."""
    if settings.partition == "label":
        return rng.dirichlet(
            [settings.concentration or LABEL_CONCENTRATION] * peer_count, size=stratum_count
        )
    sizes = np.ones(peer_count)
    if settings.partition in ("quantity", "mixed"):
        sizes = rng.dirichlet([settings.concentration or SIZE_CONCENTRATION] * peer_count).clip(
            1e-9
        )
    if settings.partition not in SCENE_PARTITIONS:
        return np.tile(sizes, (stratum_count, 1))
    assignment = np.zeros((stratum_count, peer_count))
    for index in range(max(stratum_count, peer_count)):
        peer = index % peer_count
        count = (
            MIXED_SCENE_COUNTS[peer % len(MIXED_SCENE_COUNTS)]
            if settings.partition == "mixed"
            else 1
        )
        assignment[np.arange(index, index + count) % stratum_count, peer] = 1
    return np.asarray(assignment * sizes / assignment.sum(axis=0))


def _assign_groups(
    groups: list[Group], deficits: Proportions, recipients: list[int], partitions: list[list[Group]]
) -> None:
    """Assign `groups`, largest first, each to the one of `recipients` with the largest deficit."""
    queue = [(-float(deficits[peer]), peer) for peer in recipients]
    heapq.heapify(queue)
    for group in sorted(groups, key=len, reverse=True):
        negative_deficit, peer = queue[0]
        partitions[peer].append(group)
        deficits[peer] -= len(group)
        heapq.heapreplace(queue, (negative_deficit + len(group), peer))
