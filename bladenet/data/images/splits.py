"""Holds out test data so that no duplicate or group member stays in the training data."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from bladenet.data.images.samples import Sample

TEST_FRACTION = 0.2

Group = list[Sample]


def group_samples(samples: Sequence[Sample], seed: int) -> list[Group]:
    """Return the connected components of `samples` that share a group or pixels, shuffled.

    The order depends on `seed` and the files' content, so renaming or converting a dataset does not
    change it.
    """
    parents = list(range(len(samples)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_indices: dict[bytes | str, int] = {}
    for index, sample in enumerate(samples):
        for link_key in (sample.pixel_digest, sample.group or sample.pixel_digest):
            parents[find_root(index)] = find_root(first_indices.setdefault(link_key, index))
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        groups[find_root(index)].append(sample)
    salt = seed.to_bytes(8)
    ordered = (sorted(group, key=lambda member: member.digest) for group in groups.values())
    return sorted(ordered, key=lambda group: hashlib.sha256(salt + group[0].digest).digest())


def stratify_groups[Kind: Hashable](
    groups: Iterable[Group], key: Callable[[Sample], Kind]
) -> dict[Kind, list[Group]]:
    """Bucket `groups` by the most common value of `key` among their samples."""
    strata = defaultdict(list)
    for group in groups:
        majority_key = (
            key(group[0]) if len(group) == 1 else Counter(map(key, group)).most_common()[0][0]
        )
        strata[majority_key].append(group)
    return strata


def build_rarest_class_key(samples: Sequence[Sample]) -> Callable[[Sample], int]:
    """Return a key function: a sample's rarest class in `samples`, or -1 if it has none."""
    counts = Counter(label for sample in samples for label in sample.labels.tolist())
    return lambda sample: min(sample.labels.tolist(), key=lambda n: (counts[n], n), default=-1)


def build_stratum_key(samples: Sequence[Sample]) -> Callable[[Sample], tuple[str, int]]:
    """Return a key function that gives a sample's subset or, without one, its rarest class."""
    rarest = build_rarest_class_key(samples)
    return lambda sample: (sample.subset, -1 if sample.subset else rarest(sample))


def hold_out_samples(
    samples: Sequence[Sample], fraction: float, seed: int
) -> tuple[list[Sample], list[Sample]]:
    """Return the remaining and the held-out `samples`.

    Each owner's strata contribute as close to `fraction` as whole groups allow.
    """
    stratum_key = build_stratum_key(samples)
    held_out: list[Sample] = []
    deficit = 0.0  # The rounding error carries over to the next stratum, since all may be tiny.
    strata = stratify_groups(
        group_samples(samples, seed), lambda member: (member.owner, stratum_key(member))
    )
    for _, groups in sorted(strata.items()):
        size = sum(map(len, groups))
        deficit += fraction * size
        # First the groups that fit. Then the smallest of the rest, if that comes nearer.
        too_large = []
        for group in groups:
            if len(group) <= deficit + 0.5 and len(group) < size:
                held_out += group
                deficit, size = deficit - len(group), size - len(group)
            else:
                too_large.append(group)
        if len(smallest := min(too_large, key=len)) < min(2 * deficit, size):
            held_out += smallest
            deficit -= len(smallest)
    held_out_set = set(held_out)
    return [sample for sample in samples if sample not in held_out_set], held_out


def remove_test_leakage(training: Sequence[Sample], test: Sequence[Sample]) -> list[Sample]:
    """Return the `training` samples that share neither pixels nor a group with a `test` sample."""
    test_samples = set(test)
    groups = group_samples([*training, *test], 0)
    leaked = {sample for group in groups if not test_samples.isdisjoint(group) for sample in group}
    return [sample for sample in training if sample not in leaked]
