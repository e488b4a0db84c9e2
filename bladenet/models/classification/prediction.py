"""Classifies new images with a trained model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from bladenet.data.images import files
from bladenet.data.images.loading import inspect_valid_images
from bladenet.data.images.parquet import read_parquet_images
from bladenet.data.images.samples import ImageSource
from bladenet.models.classification.card import ClassifierCard
from bladenet.models.classification.network import predict_logits
from bladenet.models.loading import PredictionTable
from bladenet.models.task import Weights

BATCH_SIZE = 256


def classify_images(
    weights: Weights, raw_card: Mapping[str, Any], path: Path, _on_drawing: object = None
) -> PredictionTable:
    """Return a table with the class and the class probabilities of each image at `path`."""
    card = ClassifierCard.from_dict(raw_card)
    header = ["file", "class", "probability", *(f"p_{name}" for name in card.classes)]
    return header, _iter_rows(weights, card, path)


def _iter_rows(weights: Weights, card: ClassifierCard, path: Path) -> Iterator[list[Any]]:
    network = card.build_network(weights)
    names, sources = _list_images(path)
    pending = zip(names, inspect_valid_images(sources, card.side), strict=True)
    for batch in batched(pending, BATCH_SIZE, strict=False):
        logits = predict_logits(network, np.array([info.thumbnail for _, info in batch]))
        for (name, _), probabilities in zip(batch, logits.softmax(1).tolist(), strict=True):
            highest = max(probabilities)
            yield [name, card.classes[probabilities.index(highest)], highest, *probabilities]


def _list_images(path: Path) -> tuple[list[str], Sequence[tuple[str, ImageSource]]]:
    """Return the images' output names, and their (error-message name, source) pairs."""
    if path.is_file() and files.filter_by_suffix([path], ".parquet"):
        rows = read_parquet_images(path)
        return [f"{path.name}#{number}" for number in range(1, len(rows) + 1)], rows
    paths, root = files.list_images(path), path if path.is_dir() else path.parent
    names = [file.relative_to(root).as_posix() for file in paths]
    return names, [(str(file), file) for file in paths]
