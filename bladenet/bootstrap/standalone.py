"""Trains each owner's model on its own data only."""

from collections.abc import Iterator, Sequence

from bladenet.consensus.role_assignment import derive_random_number
from bladenet.models.task import Lesson, TaskMapper
from bladenet.primitives.signing import hash_words
from bladenet.primitives.tensors import Tensors


def train_standalone_models(
    seed: int, peers: Sequence[int], round_count: int, model: Tensors, run_all: TaskMapper
) -> Iterator[list[Tensors]]:
    """Train `model` separately for each of `peers`, and yield their models after each round."""
    models = [model] * len(peers)
    for round_index in range(round_count):
        config = Lesson(
            derive_random_number(hash_words(seed), "standalone", round_index) % 2**63,
            round_index / round_count,
        )
        calls = [(*peer_model, config) for peer_model in zip(peers, models, strict=True)]
        yield (models := list(map(Tensors, run_all("train", calls))))
