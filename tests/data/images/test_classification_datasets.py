import json

import polars as pl
import pytest

from bladenet.data.images.loading import read_image_dataset
from bladenet.data.images.recognition import is_image_dataset
from bladenet.errors import BadInput
from tests.support.images import (
    encode_png,
    make_noise_image,
    make_settings,
    save_image,
    write_file,
    write_yolo_dataset,
)

PNGS = [encode_png(make_noise_image(number)) for number in range(3)]


def read_sample_labels(path, **settings):
    images = read_image_dataset(path, make_settings("classify", **settings))
    return [
        (sample.owner, sample.split, images.classes[sample.labels[0]]) for sample in images.samples
    ]


def create_layout(root, directories):
    for number, directory in enumerate(directories.split()):
        save_image(make_noise_image(number), root / directory / f"{number}.png")
    return root


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("bus train", [("", "", "bus"), ("", "", "train")]),
        ("ice ice/more rust", [("", "", "ice"), ("", "", "ice"), ("", "", "rust")]),
        ("Train/ice/images valid/rust", [("", "train", "ice"), ("", "val", "rust")]),
        ("ice/test rust/train", [("", "test", "ice"), ("", "train", "rust")]),
        ("east/ice west/ice", [("east", "", "ice"), ("west", "", "ice")]),
        ("east/test/ice west/train/ice", [("east", "test", "ice"), ("west", "train", "ice")]),
        (
            "east/test/ice east/train/ice west/ice",
            [("east", "test", "ice"), ("east", "train", "ice"), ("west", "", "ice")],
        ),
    ],
)
def test_directory_names_give_classes_splits_and_peers(tmp_path, directories, expected):
    assert read_sample_labels(create_layout(tmp_path, directories)) == expected


@pytest.mark.parametrize(
    ("directories", "cause"),
    [
        ("ice/may rust/june", "june could be a class, or a part of the class above it"),
        ("ice rust .", r"2\.png has no class"),
        ("train/ice train/rust test", r"test/2\.png has no class"),
        ("train/ice train/rust val/ice extra/ice", "extra lies beside"),
    ],
)
def test_an_ambiguous_directory_layout_is_rejected(tmp_path, directories, cause):
    with pytest.raises(BadInput, match=cause):
        read_sample_labels(create_layout(tmp_path, directories))


def test_class_names_are_unicode_normalized_and_case_variants_rejected(tmp_path):
    create_layout(tmp_path, "mac/gele\N{COMBINING ACUTE ACCENT} pc/gelé pc/dry mac/dry")
    assert {label for _, _, label in read_sample_labels(tmp_path)} == {"dry", "gelé"}
    with pytest.raises(BadInput, match="the classes 'Dry' and 'dry'"):
        read_sample_labels(create_layout(tmp_path, "pc/Dry"))
    assert len(read_sample_labels(tmp_path, images={"classes": "Dry,dry,gelé"})) == 5


def test_classify_rejects_a_detection_dataset(tmp_path):
    with pytest.raises(BadInput, match="--task detect"):
        read_sample_labels(write_yolo_dataset(tmp_path))


def write_hugging_face_parquet(path, labels, images=None):
    images = images or [{"bytes": png, "path": None} for png in PNGS]
    info = {"info": {"features": {"label": {"names": ["rust", "ice"], "_type": "ClassLabel"}}}}
    path.parent.mkdir(exist_ok=True)
    rows = pl.DataFrame({"img": images, "label": labels})
    rows.write_parquet(path, metadata={"huggingface": json.dumps(info)})
    return path


def test_hugging_face_parquet_gives_class_names_splits_and_image_paths(tmp_path):
    write_hugging_face_parquet(tmp_path / "data" / "train-00000-of-00001.parquet", [1, 0, 1])
    save_image(make_noise_image(9), tmp_path / "data" / "more" / "x.png")
    beside = [{"bytes": None, "path": "more/x.png"}, {"bytes": PNGS[0], "path": "gone.png"}]
    write_hugging_face_parquet(tmp_path / "data" / "test-00000-of-00001.parquet", [0, 1], beside)
    assert [sample[1:] for sample in read_sample_labels(tmp_path)] == [
        *(("test", name) for name in ("rust", "ice")),
        *(("train", name) for name in ("ice", "rust", "ice")),
    ]


def test_plain_parquet_has_a_file_per_peer_and_sorts_classes_numerically(tmp_path):
    for name, labels in (("east", [10.0, 2.0, 2.0]), ("west", [2, 1, 1])):
        pl.DataFrame({"Photo": PNGS, "Kind": labels}).write_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(BadInput, match=r"east\.parquet: has no column 'label'"):
        read_sample_labels(tmp_path)
    images = read_image_dataset(tmp_path, make_settings("classify", label="kind"))
    assert images.classes == ("1", "2", "10")
    assert [sample.owner for sample in images.samples] == ["east"] * 3 + ["west"] * 3


@pytest.mark.parametrize(
    ("labels", "second", "cause"),
    [
        ([0, 2, 1], {"bytes": PNGS[1], "path": ""}, "row 2: class 2 is unknown"),
        ([0, -1, 1], {"bytes": PNGS[1], "path": ""}, "row 2 has no class"),
        ([0, 0, 1], {"bytes": b"junk", "path": ""}, "row 2 is damaged"),
        ([0, 0, 1], {"bytes": None, "path": "../private.png"}, "row 2 has no image"),
    ],
)
def test_an_invalid_parquet_row_is_reported_by_number(tmp_path, labels, second, cause):
    valid_image = {"bytes": PNGS[0], "path": ""}
    with pytest.raises(BadInput, match=rf"set\.parquet, {cause}"):
        read_sample_labels(
            write_hugging_face_parquet(
                tmp_path / "set.parquet", labels, [valid_image, second, valid_image]
            )
        )


def test_sensor_exports_with_a_plot_are_not_an_image_dataset(tmp_path):
    pl.DataFrame({"power": [1.0]}).write_parquet(write_file(tmp_path / "farm" / "T1.parquet", ""))
    save_image(make_noise_image(0), tmp_path / "farm" / "curve.png")
    assert not is_image_dataset(tmp_path / "farm")
    assert is_image_dataset(write_hugging_face_parquet(tmp_path / "set.parquet", [0, 1, 0]))
