import hashlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bladenet.data.images.dataset import (
    load_local_images,
    load_partitioned_images,
    partition_by_peer,
    split_train_test,
)
from bladenet.data.images.partitions import partition_samples
from bladenet.data.images.samples import ImageDataset, Sample
from bladenet.data.images.scenes import assign_scenes
from bladenet.data.images.splits import hold_out_samples
from bladenet.errors import BadInput
from bladenet.settings.images import ImageSettings
from tests.support.images import make_noise_image, make_settings, save_image, write_colour_dataset

PARTITIONS = ["even", "feature", "quantity", "mixed", "label"]


def make_sample(number, label=0, duplicate_id=None, **fields):
    digest = hashlib.sha256(str(number).encode()).digest()
    boxes, pixels = np.zeros((0, 4), np.float32), np.zeros((8, 8, 3), np.uint8)
    duplicate_id = digest if duplicate_id is None else bytes([duplicate_id])
    return Sample(
        str(number), b"", 8, 8, boxes, np.array([label]), pixels, digest, duplicate_id, **fields
    )


def make_samples(count=1000):
    return [make_sample(n, n % 10, scene=str(n // 10 % 5)) for n in range(count)]


def get_sorted_names(samples):
    return sorted(item.name for item in samples)


def get_link_keys(samples):
    return {item.pixel_digest for item in samples} | {item.group for item in samples} - {""}


def split_samples(samples, **images):
    return split_train_test(
        ImageDataset((), ("a",), samples, []), make_settings("classify", images=images)
    )


LINKED_SAMPLES = st.lists(
    st.tuples(
        st.integers(0, 3), st.none() | st.integers(0, 9), st.sampled_from([*[""] * 9, *"abcde"])
    ),
    max_size=40,
).map(
    lambda rows: (
        make_samples(25)
        + [
            make_sample(-n, c, look, group=g, scene=str(c))
            for n, (c, look, g) in enumerate(rows, start=1)
        ]
    )
)


@settings(max_examples=40)
@given(LINKED_SAMPLES, st.sampled_from(PARTITIONS), st.integers(1, 12), st.integers(0, 99))
def test_each_image_is_in_one_partition_with_its_duplicates_and_group(
    samples, partition, peers, seed
):
    training, test = hold_out_samples(samples, 0.2, seed)
    parts = [test, *partition_samples(training, peers, ImageSettings(partition=partition), seed)]
    assert all(parts)
    assert get_sorted_names(item for part in parts for item in part) == get_sorted_names(samples)
    assert max(Counter(tie for part in parts for tie in get_link_keys(part)).values()) == 1
    assert get_sorted_names(hold_out_samples(samples[::-1], 0.2, seed)[1]) == get_sorted_names(test)


def test_the_test_data_are_a_fifth_of_each_subset_or_else_class():
    subsets = [
        make_sample(n, subset="rare" if n < 50 else "usual", group=str(n // 2)) for n in range(500)
    ]
    assert Counter(item.subset for item in split_samples(subsets).test) == {"rare": 10, "usual": 90}
    assert set(
        Counter(int(item.labels[0]) for item in split_samples(make_samples()).test).values()
    ) == {20}


def test_a_declared_test_split_is_used_and_its_duplicates_leave_the_training_data():
    test = [make_sample(-1, duplicate_id=1, split="test"), make_sample(-2, group="g", split="test")]
    leaks = [
        make_sample(-3, duplicate_id=1, group="h"),
        make_sample(-4, group="h"),
        make_sample(-5, group="g"),
    ]
    val = [make_sample(-6, split="val")]
    data_split = split_samples([*make_samples(20), *leaks, *test, *val])
    assert (data_split.test, data_split.excluded_count, get_sorted_names(data_split.training)) == (
        test,
        3,
        get_sorted_names(make_samples(20) + val),
    )
    assert split_samples([*make_samples(20), *val]).test == val
    assert split_samples([*make_samples(20), *test, *val], validation=True).test == val


def test_validation_data_come_out_of_the_training_data_alone():
    default_split, tuning = (
        split_samples(make_samples()),
        split_samples(make_samples(), validation=True),
    )
    assert get_sorted_names(tuning.training + tuning.test) == get_sorted_names(
        default_split.training
    )
    assert len(tuning.test) == 160


def test_each_partition_scheme_has_its_skew():
    parts = {
        name: partition_samples(make_samples(), 5, ImageSettings(partition=name), 0)
        for name in PARTITIONS
    }
    sizes = {name: [*map(len, scheme_parts)] for name, scheme_parts in parts.items()}
    scenes = {
        name: [len({e.scene for e in part}) for part in scheme_parts]
        for name, scheme_parts in parts.items()
    }
    commonest = {
        name: np.mean(
            [np.bincount([e.labels[0] for e in part]).max() / len(part) for part in scheme_parts]
        )
        for name, scheme_parts in parts.items()
    }
    assert sizes["even"] == sizes["feature"] == [200] * 5
    assert (scenes["feature"], scenes["mixed"]) == ([1] * 5, [1, 3, 2, 2, 1])
    assert all(max(sizes[name]) > 2 * min(sizes[name]) for name in ("quantity", "mixed"))
    assert commonest["even"] == pytest.approx(0.1) and commonest["quantity"] < 0.11
    assert commonest["label"] > 0.25
    with pytest.raises(BadInput, match="too few for 5 peers"):
        partition_samples(
            [make_sample(n, group=str(n % 4)) for n in range(99)], 5, ImageSettings(), 0
        )


def test_scenes_depend_on_the_background_and_not_on_boxed_objects():
    def make_photo(number, background):
        pixels = np.array(make_noise_image(number, (32, 32), background))
        pixels[:24] = 255 * (number % 2)
        return replace(make_sample(number), thumbnail=pixels, boxes=np.float32([[0, 0, 1, 0.8]]))

    shots = [make_photo(n, (40, 160, 40) if n < 12 else (60, 90, 210)) for n in range(20)]
    assert [item.scene for item in assign_scenes(shots, 2, 0)] == ["1"] * 12 + ["2"] * 8
    with pytest.raises(BadInput, match="too alike for 2 scenes"):
        assign_scenes([make_sample(n) for n in range(9)], 2, 0)


def test_aggregators_are_listed_last_and_get_every_scene():
    fair_settings = make_settings("detect", images={"partition": "feature"}, incentive="model-fair")
    scenes = {
        name: len({e.scene for e in part})
        for name, part in partition_by_peer(make_samples(), fair_settings).items()
    }
    assert [*scenes.items()] == [
        *((f"peer_{n}", 1) for n in range(1, 6)),
        *((f"steward_{n}", 5) for n in range(1, 4)),
    ]


def test_each_peer_directory_keeps_its_images_and_contributes_test_data(tmp_path):
    for seed, owner in enumerate(("east", "north", "west/train", "west/test")):
        write_colour_dataset(tmp_path / owner, 5, seed=seed)
    dataset = load_partitioned_images(make_settings("classify", tmp_path))
    assert dataset.names == ["east", "north", "west"]
    assert [{item.owner for item in part} for part in dataset.training] == [
        {n} for n in dataset.names
    ]
    assert Counter(item.owner for item in dataset.test) == {"east": 3, "north": 3, "west": 15}
    assert len(load_partitioned_images(make_settings("classify", tmp_path, peers=4)).names) == 4


def test_explicit_test_images_are_excluded_from_training_even_in_another_format(tmp_path):
    data, test = write_colour_dataset(tmp_path / "data", 3), tmp_path / "data" / "held"
    save_image(make_noise_image(7), data / "red" / "twin.png")
    save_image(make_noise_image(7), test / "red" / "twin.bmp")
    dataset = load_partitioned_images(make_settings("classify", data, test=test))
    assert (sum(map(len, dataset.training)), dataset.test[0].labels.tolist()) == (9, [2])
    assert "less 1 image(s) that recur" in dataset.source
    save_image(make_noise_image(8), test / "pink" / "new.png")
    with pytest.raises(BadInput, match=r"new\.png: class 'pink' is none of blue, green, red"):
        load_partitioned_images(make_settings("classify", data, test=test))


def test_a_group_with_an_image_in_the_test_directory_is_excluded_from_training(tmp_path):
    save_image(
        make_noise_image(7), write_colour_dataset(tmp_path, 7, ["red"]) / "held" / "red" / "x.png"
    )
    rows = "".join(f"{name}.png,{name in '01x' or name}\n" for name in "0123456x")
    (tmp_path / "meta.csv").write_text(f"file,group\n{rows}")
    dataset = load_partitioned_images(make_settings("classify", tmp_path, test=tmp_path / "held"))
    assert sorted(item.source.stem for part in dataset.training for item in part) == [*"23456"]


def test_data_hashes_depend_on_content_and_not_on_location(tmp_path):
    def get_data_hashes(directory):
        return load_partitioned_images(make_settings("classify", directory)).data_hashes

    before = get_data_hashes(write_colour_dataset(tmp_path / "here", 5))
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert get_data_hashes(moved) == before
    (moved / "red" / "0.png").rename(moved / "blue" / "was red.png")
    assert get_data_hashes(moved) != before


def test_a_member_numbers_its_classes_as_the_federation_does(tmp_path):
    write_colour_dataset(tmp_path, 2, ["red"])
    with pytest.raises(BadInput, match=r"images\.classes; .* has red"):
        load_local_images(make_settings("classify", tmp_path), "me")
    dataset = load_local_images(make_settings("classify", tmp_path, {"classes": "ice,red"}), "me")
    assert ([item.labels.tolist() for item in dataset.training[0]], dataset.test) == (
        [[1], [1]],
        [],
    )


def test_the_insulators_are_split_by_group_and_subset(shared_data):
    dataset = load_partitioned_images(
        make_settings("detect", shared_data / "insulators", {"partition": "feature"})
    )
    assert Counter(item.subset for item in dataset.test) == {"normal": 120, "defective": 50}
    parts = [dataset.test, *dataset.training]
    assert sum(len({item.group for item in part}) for part in parts) == 353
    assert dataset.variety == [1] * 5
