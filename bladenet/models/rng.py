"""Seeding and sampling helpers."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from bladenet.models.threads import use_single_thread
from bladenet.models.validation_rows import create_validation_rng

MT19937_WORD_COUNT = 624
TORCH_STATE_HEADER_BYTES = 24  # The fields before `state` in CPUGeneratorImplStateLegacy.


@contextmanager
def use_seed(seed: int, entropy: int | None = None) -> Iterator[None]:
    """Seed torch, numpy and `random` with `seed` on one thread, then restore their states.

    `entropy`, as in `Lesson`, replaces `seed` for the CPU generators.
    """
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), use_single_thread():
            seed_torch_generator(torch.default_generator, seed, entropy)
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.manual_seed(seed)
            if entropy is None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
            else:
                random.seed(_expand_entropy(entropy, "random").tobytes())
                np.random.seed(_expand_entropy(entropy, "numpy"))
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def seed_torch_generator(
    generator: torch.Generator, seed: int, entropy: int | None
) -> torch.Generator:
    """Seed the CPU `generator` with `entropy`, or with `seed` if there is none, and return it.

    `manual_seed` uses only the low 32 bits of its argument, which can be searched exhaustively, so
    `entropy` overwrites the whole Mersenne Twister state.
    """
    generator.manual_seed(seed)
    if entropy is not None:
        state = generator.get_state()
        words = state[TORCH_STATE_HEADER_BYTES:].numpy().view(np.uint64)
        words[:MT19937_WORD_COUNT] = _expand_entropy(entropy, "torch")
        generator.set_state(state)
    return generator


def _expand_entropy(entropy: int, library: str) -> NDArray[np.uint32]:
    """Return a Mersenne Twister state. It reveals neither `entropy` nor another `library`'s."""
    stream = hashlib.shake_256(f"{library}/{entropy}".encode())
    return np.frombuffer(stream.digest(4 * MT19937_WORD_COUNT), "<u4")


def sample_batch_indices(
    sample_count: int, steps: int, batch_size: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Return `steps` rows of `batch_size` indices, drawn in shuffled passes over the samples."""
    passes = [rng.permutation(sample_count) for _ in range(steps * batch_size // sample_count + 1)]
    return np.concatenate(passes)[: steps * batch_size].reshape(steps, batch_size)


def sample_validation_indices(sample_count: int, max_count: int) -> NDArray[np.intp]:
    """Return up to `max_count` ascending indices, the same on every call.

    They are not evenly spaced, since targets often repeat in a cycle.
    """
    return np.sort(
        create_validation_rng().choice(sample_count, min(sample_count, max_count), replace=False)
    )
