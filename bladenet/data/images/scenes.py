"""Gives images a model-labelled scene by clustering background colour and texture."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from threadpoolctl import threadpool_limits

from bladenet.data.images.samples import Sample
from bladenet.data.images.splits import group_samples
from bladenet.errors import BadInput

QUANTILES = (0.1, 0.5, 0.9)
MIN_BACKGROUND_FRACTION = 0.1  # Of the image. Where boxes leave less, all of it is used.
KMEANS_INIT_COUNT = 10


def assign_scenes(samples: Sequence[Sample], scene_count: int, seed: int) -> list[Sample]:
    """Return `samples` with `scene` set, from `scene_count` k-means clusters.

    Scenes from meta.csv are kept. Otherwise each group gets one scene, and the largest cluster is
    scene `1`.
    """
    if any(sample.scene for sample in samples):
        if unassigned := next((sample for sample in samples if not sample.scene), None):
            raise BadInput(
                f"{unassigned.name} has no scene, but other images have; give all or none"
            )
        return list(samples)
    from sklearn.cluster import KMeans  # It takes a second to import.

    groups = group_samples(samples, seed)
    features = np.array(
        [
            np.mean([_extract_background_features(member) for member in group], axis=0)
            for group in groups
        ]
    )
    if len(np.unique(features, axis=0)) < scene_count:
        raise BadInput(f"the images are too few or too alike for {scene_count} scenes")
    features = (features - features.mean(0)) / features.std(0).clip(min=1e-6)
    sizes = [len(group) for group in groups]
    # With threads, sums would vary from run to run, and the process could not fork safely.
    with threadpool_limits(1):
        clusters = KMeans(scene_count, n_init=KMEANS_INIT_COUNT, random_state=seed).fit_predict(
            features, None, sizes
        )
    ranks = np.argsort(np.argsort(-np.bincount(clusters, sizes), kind="stable"))
    scenes = {
        member: ranks[n] + 1 for group, n in zip(groups, clusters, strict=True) for member in group
    }
    return [replace(sample, scene=str(scenes[sample])) for sample in samples]


def _extract_background_features(sample: Sample) -> NDArray[np.float64]:
    """Return quantiles of luminance, both chroma channels and roughness, outside the boxes."""
    colours = np.asarray(Image.fromarray(sample.thumbnail).convert("YCbCr"), np.float32)
    roughness = np.log1p(np.hypot(*np.gradient(colours[..., 0])))
    side = len(colours)
    outside = np.ones((side, side), bool)
    for x0, y0, x1, y1 in (sample.boxes * side).astype(int):
        outside[y0 : y1 + 1, x0 : x1 + 1] = False
    outside |= outside.mean() < MIN_BACKGROUND_FRACTION
    ranked = np.sort(np.dstack([colours, roughness])[outside], axis=0)
    return (
        ranked[[int(quantile * len(ranked)) for quantile in QUANTILES]].ravel().astype(np.float64)
    )
