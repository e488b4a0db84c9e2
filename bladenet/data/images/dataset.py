"""Splits an image dataset into a test set and one training partition per peer."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bladenet.data.images.loading import read_image_dataset
from bladenet.data.images.partitions import SCENE_PARTITIONS, partition_samples
from bladenet.data.images.samples import ImageDataset, Sample
from bladenet.data.images.scenes import assign_scenes
from bladenet.data.images.splits import TEST_FRACTION, hold_out_samples, remove_test_leakage
from bladenet.errors import BadInput
from bladenet.settings import MAX_PEERS, MIN_PEERS, Settings
from bladenet.settings.images import ImageSettings
from bladenet.settings.parsing import reject_sensor_settings

DEFAULT_PEER_COUNT = 5


@dataclass(frozen=True)
class PartitionedImageDataset:
    """The training partition of each peer, in the order of `names`, and the test set."""

    classes: tuple[str, ...]
    names: list[str]
    training: list[list[Sample]]
    test: list[Sample]
    source: str

    @property
    def variety(self) -> list[int]:
        """The number of scenes of each peer or, if its images have no scene, of classes."""
        return [
            len({sample.scene for sample in partition} - {""})
            or len({label for sample in partition for label in sample.labels.tolist()})
            for partition in self.training
        ]

    @property
    def data_hashes(self) -> dict[str, str]:
        """Hex digests of each partition, of the test set and of the class list."""
        parts = {
            f"data/{n}": partition for n, partition in zip(self.names, self.training, strict=True)
        }
        hashes = {
            name: hash_samples(partition)
            for name, partition in (parts | {"test": self.test}).items()
        }
        hashes["classes"] = hashlib.sha256("\0".join(self.classes).encode()).digest()
        return {name: digest.hex() for name, digest in hashes.items()}


@dataclass(frozen=True)
class TrainTestSplit:
    """Training and test samples that share no duplicate image and no group."""

    training: list[Sample]
    test: list[Sample]
    excluded_count: int  # Training images that were copies of test images, or in a group with one.


def load_partitioned_images(settings: Settings) -> PartitionedImageDataset:
    """Load `settings.data`, split off the test set and partition the rest among the peers."""
    path = _require_data_path(settings)
    dataset = read_image_dataset(path, settings)
    data_split = split_train_test(dataset, settings)
    source = f"{path}, scored on validation data" if settings.images.validation else str(path)
    if data_split.excluded_count:
        source += f", less {data_split.excluded_count} image(s) that recur in the test data"
    partitions = partition_by_peer(data_split.training, settings)
    training = [_sort_by_digest(partition) for partition in partitions.values()]
    return PartitionedImageDataset(
        dataset.classes, list(partitions), training, data_split.test, source
    )


def load_local_images(settings: Settings, name: str) -> PartitionedImageDataset:
    """Load `settings.data` as the partition of peer `name`, without the dataset's test split."""
    path = _require_data_path(settings)
    dataset = read_image_dataset(path, settings)
    if settings.images.classes is None:
        raise BadInput(
            "the members of a federation must number their classes alike, so it needs the setting "
            f"images.classes; {path} has {','.join(dataset.classes)[:400]}"
        )
    training = [sample for sample in dataset.samples if sample.split != "test"]
    return PartitionedImageDataset(
        dataset.classes, [name], [_sort_by_digest(training)], [], str(path)
    )


def split_train_test(dataset: ImageDataset, settings: Settings) -> TrainTestSplit:
    """Split `dataset` into training and test samples.

    The test set is `settings.test`, or else the dataset's `test` split, or else its `val` split, or
    else a held-out fifth.
    """
    samples, seed = dataset.samples, settings.images.split_seed
    training = [sample for sample in samples if sample.split != "test"]
    if settings.test:
        external_samples = read_image_dataset(settings.test, settings, dataset.classes).samples
        test = (
            _select_split(external_samples, "test")
            or _select_split(external_samples, "val")
            or external_samples
        )
    else:
        test = _select_split(samples, "test") or _select_split(samples, "val")
        # If only some owners have a test split, a fifth of each other owner's data is held out.
        if "" not in (test_owners := {test_sample.owner for test_sample in test}):
            untested = [
                training_sample
                for training_sample in training
                if training_sample.owner not in test_owners
            ]
            test += hold_out_samples(untested, TEST_FRACTION, seed)[1]
    training = _exclude_samples(training, test)
    deduplicated = remove_test_leakage(training, test)
    excluded_count = len(training) - len(deduplicated)
    if settings.images.validation:
        test = (
            _select_split(deduplicated, "val")
            or hold_out_samples(deduplicated, TEST_FRACTION, seed + 1)[1]
        )
        deduplicated = remove_test_leakage(_exclude_samples(deduplicated, test), test)
    if not deduplicated or not test:
        raise BadInput(
            f"the data leave {len(deduplicated)} image(s) to train on and {len(test)} to test on, "
            "with all copies and groups of images on one side"
        )
    return TrainTestSplit(deduplicated, test, excluded_count)


def partition_by_peer(training: Sequence[Sample], settings: Settings) -> dict[str, list[Sample]]:
    """Return the `training` samples of each peer, by name.

    Images stay with their owners, unless `settings` specifies another peer count or a partition
    scheme.
    """
    owners = defaultdict(list)
    for sample in training:
        owners[sample.owner].append(sample)
    has_owners = "" not in owners and MIN_PEERS <= len(owners) <= MAX_PEERS
    aggregator_count = settings.fair.aggregator_count if settings.payout_rule.has_clients else 0
    peer_count = settings.peers or (
        len(owners) if has_owners else DEFAULT_PEER_COUNT + aggregator_count
    )
    if has_owners and peer_count == len(owners) and settings.images.partition is None:
        return dict(sorted(owners.items()))
    if not aggregator_count:
        return _name_partitions(
            "peer", partition_samples(training, peer_count, settings.images, settings.seed)
        )
    if peer_count - aggregator_count < 2:
        raise BadInput(
            f"{peer_count} peers are too few for {aggregator_count} steward(s) and two parties"
        )
    # Scenes come first, so that the clients' scenes do not depend on the aggregators' images.
    if settings.images.partition in SCENE_PARTITIONS:
        training = assign_scenes(training, settings.images.scenes, settings.images.split_seed)
    client_samples, aggregator_samples = hold_out_samples(
        training, settings.fair.steward_data, settings.seed
    )
    client_partitions = _name_partitions(
        "peer",
        partition_samples(
            client_samples, peer_count - aggregator_count, settings.images, settings.seed
        ),
    )
    return client_partitions | _name_partitions(
        "steward",
        partition_samples(aggregator_samples, aggregator_count, ImageSettings(), settings.seed),
    )


def hash_samples(samples: Iterable[Sample]) -> bytes:
    """Return the SHA-256 digest of the file digests, labels and boxes of `samples`."""
    hasher = hashlib.sha256()
    for sample in samples:
        hasher.update(sample.digest + len(sample.labels).to_bytes(4))
        hasher.update(sample.labels.astype("<i8").tobytes() + sample.boxes.astype("<f4").tobytes())
    return hasher.digest()


def _require_data_path(settings: Settings) -> Path:
    if settings.data is None:
        raise BadInput(f"--task {settings.task} needs images; name them with --data")
    reject_sensor_settings(settings, allowed_keys=["label"])  # It names a column of Parquet too.
    return settings.data


def _name_partitions(role: str, partitions: Sequence[list[Sample]]) -> dict[str, list[Sample]]:
    return {
        f"{role}_{n:0{len(str(len(partitions)))}}": partition
        for n, partition in enumerate(partitions, start=1)
    }


def _select_split(samples: Iterable[Sample], split: str) -> list[Sample]:
    return [sample for sample in samples if sample.split == split]


def _exclude_samples(samples: Iterable[Sample], others: Iterable[Sample]) -> list[Sample]:
    excluded = set(others)
    return [sample for sample in samples if sample not in excluded]


def _sort_by_digest(samples: Iterable[Sample]) -> list[Sample]:
    """Order `samples` so that any prefix is an unbiased sample. Image timestamps are unreliable."""
    return sorted(samples, key=lambda sample: sample.digest)
