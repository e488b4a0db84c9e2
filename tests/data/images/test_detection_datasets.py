import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bladenet.data.images import coco
from bladenet.data.images.decoding import open_image
from bladenet.data.images.loading import read_image_dataset
from bladenet.data.images.samples import InvalidImagesError
from bladenet.errors import BadInput
from tests.support.images import (
    BOXES,
    HEIGHT,
    WIDTH,
    build_coco_document,
    format_voc_annotation,
    format_yolo_labels,
    make_settings,
    save_image,
    write_coco_dataset,
    write_file,
    write_images,
    write_voc_dataset,
    write_yolo_dataset,
)

FORMATS = [write_yolo_dataset, write_voc_dataset, write_coco_dataset]


def read_detection_dataset(path, **images):
    return read_image_dataset(path, make_settings("detect", images=images))


def get_boxes(images):
    return {
        Path(sample.name).stem: [
            (images.classes[label], tuple((box * ((sample.width, sample.height) * 2)).round(2)))
            for label, box in zip(sample.labels, sample.boxes, strict=True)
        ]
        for sample in images.samples
    }


def get_splits(images):
    return {Path(sample.name).stem: sample.split for sample in images.samples}


@pytest.mark.parametrize("write", FORMATS)
def test_every_format_gives_the_same_boxes(tmp_path, write):
    images = read_detection_dataset(write(tmp_path))
    assert get_boxes(images) == BOXES
    assert {*get_splits(images).values()} == {""}


def test_each_peer_may_have_its_own_format_and_order_of_classes(tmp_path):
    for write in FORMATS:
        write(tmp_path / write.__name__)
    images = read_detection_dataset(tmp_path)
    assert sorted(images.formats) == ["COCO", "Pascal VOC", "YOLO"]
    first = [sample for sample in images.samples if sample.name.endswith("a.png")]
    assert [sample.owner for sample in first] == [
        "write_coco_dataset",
        "write_voc_dataset",
        "write_yolo_dataset",
    ]
    assert {tuple(images.classes[n] for n in sample.labels) for sample in first} == {
        ("tower", "nest")
    }


@pytest.mark.parametrize(
    "lines",
    [
        b"\xef\xbb\xbf0 .3 .3 .4 .4\r\n\r\n1.0\t0.75  0.5 0.3 0.5 \r\n",
        "0 .3 .3 .4 .4\n1 .75 .5 .3 .5".encode("utf-16"),
        "0 0,3 0,3 0,4 0,4\n1 0,75 0,5 0,3 0,5\n1 0,75 0,5 0,3 0,5",
        "0 .1 .1 .5 .3 .3 .5\n1 .6 .25 .9 .25 .9 .75 .6 .75",
    ],
)
def test_yolo_labels_accept_other_encodings_decimal_commas_and_polygons(tmp_path, lines):
    write_file(write_yolo_dataset(tmp_path) / "labels" / "a.txt", lines)
    assert get_boxes(read_detection_dataset(tmp_path)) == BOXES


@pytest.mark.parametrize(
    "places",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "path: /content/datasets/set\ntrain: train/images\nval: [valid/images]\ntest:",
        "train: C:\\Users\\me\\set\\train\\images\nval: val.txt\ndownload: exit 1",
    ],
)
def test_yolo_splits_are_resolved_after_the_dataset_has_moved(tmp_path, places):
    write_yolo_dataset(tmp_path / "train", {name: BOXES[name] for name in "ac"}, None)
    write_yolo_dataset(tmp_path / "valid", {"b": BOXES["b"]}, None)
    write_file(tmp_path / "val.txt", "./valid/images/b.png\n")
    write_file(tmp_path / "data.yaml", f"{places}\nnc: 2\nnames:\n  1: nest\n  0: tower")
    for path in (tmp_path, tmp_path / "data.yaml"):
        assert get_boxes(images := read_detection_dataset(path)) == BOXES
        assert get_splits(images) == {"a": "train", "b": "val", "c": "train"}
    for part in ("valid", "valid/images"):
        assert get_boxes(read_detection_dataset(tmp_path / part)) == {"b": BOXES["b"]}


def test_yolo_names_stay_text_and_may_come_from_a_list_or_the_settings(tmp_path):
    assert read_detection_dataset(
        write_yolo_dataset(tmp_path / "y", description="names: [no, 010]")
    ).classes == ("no", "010")
    write_images(flat := tmp_path / "flat", BOXES)
    for name, boxes in BOXES.items():
        write_file(flat / f"{name}.txt", format_yolo_labels(boxes))
    with pytest.raises(BadInput, match="does not name its classes"):
        read_detection_dataset(flat)
    assert get_boxes(read_detection_dataset(flat, classes="tower,nest")) == BOXES
    write_file(flat / "classes.txt", "tower\r\nnest\r\n")
    reordered = read_detection_dataset(flat, classes="nest,tower")
    assert (get_boxes(reordered), reordered.classes) == (BOXES, ("nest", "tower"))


def test_voc_joins_an_images_files_skips_masks_and_follows_its_lists(tmp_path):
    write_voc_dataset(tmp_path)
    write_images(tmp_path / "SegmentationClass", "a")
    write_file(
        tmp_path / "Annotations" / "a.xml", format_voc_annotation(BOXES["a"][:1], size=(0, 0))
    )
    write_file(tmp_path / "Annotations" / "nests" / "a.xml", format_voc_annotation(BOXES["a"]))
    write_file(
        tmp_path / "Annotations" / "gone.xml", format_voc_annotation(BOXES["a"], filename="b.png")
    )
    write_file(tmp_path / "ImageSets" / "Main" / "test.txt", "b\n")
    assert get_boxes(images := read_detection_dataset(tmp_path)) == BOXES
    assert get_splits(images) == {"a": "", "b": "test", "c": ""}
    assert "gone.xml labels an image that is not there" in images.notes[0]


def test_coco_splits_may_share_file_names_and_skip_crowds_and_the_root_category(tmp_path):
    for split, boxes in (("train2017", BOXES["a"]), ("val2017", BOXES["b"])):
        write_images(tmp_path / split, "a")
        values = build_coco_document({"a": boxes})
        values["categories"] = [{"id": 0, "name": "all", "supercategory": "none"}] + [
            category | {"supercategory": "all"} for category in values["categories"]
        ]
        values["annotations"].append(values["annotations"][0] | {"iscrowd": 1, "category_id": 1})
        write_file(tmp_path / "annotations" / f"instances_{split}.json", json.dumps(values))
    write_file(tmp_path / "annotations" / "captions_val2017.json", "{")
    images = read_detection_dataset(tmp_path)
    assert images.classes == ("tower", "nest")
    actual = [(Path(e.name).parent.name, e.split, e.labels.tolist()) for e in images.samples]
    assert actual == [("train2017", "train", [0, 1]), ("val2017", "val", [1])]
    assert (
        len(read_detection_dataset(tmp_path / "annotations" / "instances_val2017.json").samples)
        == 1
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_stays_on_its_object_under_exif_rotation(tmp_path, orientation):
    stored = Image.new("L", (WIDTH, HEIGHT))
    stored.paste(255, (8, 4, 40, 12))
    shown = open_image(save_image(stored, tmp_path / "a.png", orientation))
    drawings = [(shown.getbbox(), shown.size)]
    if shown.size != stored.size:  # Only then can a label file tell that it ignored the tag.
        drawings.append((stored.getbbox(), stored.size))
    for box, size in drawings:
        write_file(tmp_path / "a.xml", format_voc_annotation([("nest", box)], size))
        assert get_boxes(read_detection_dataset(tmp_path)) == {"a": [("nest", shown.getbbox())]}


@pytest.mark.parametrize("write", FORMATS)
def test_every_invalid_file_is_reported_and_box_rounding_is_tolerated(tmp_path, write):
    extra_boxes = {
        "outside": [("nest", (60, 10, 90, 30))],
        "flat": [("nest", (10, 10, 10, 30))],
        "rounded": [("nest", (-0.5, 0, 81, 40))],
    }
    image_directory = next(write(tmp_path, BOXES | extra_boxes).glob("*mages"))
    write_file(image_directory / "b.png", (image_directory / "b.png").read_bytes()[:200])
    write_images(image_directory, ["forgotten"])
    with pytest.raises(InvalidImagesError) as raised:
        read_detection_dataset(tmp_path)
    causes = ("b.png is damaged", "forgotten.png has no label file", "lies outside", "no area")
    assert len(problems := raised.value.problems) == len(causes)
    for cause, name in zip(causes, ("b", "forgotten", "outside", "flat"), strict=True):
        assert [problem for problem in problems if cause in problem and f"{name}.png" in problem]


@pytest.mark.parametrize(("choice", "count"), [("background", 4), ("skip", 3)])
def test_unlabelled_images_are_background_or_skipped_by_setting(tmp_path, choice, count):
    write_images(write_yolo_dataset(tmp_path) / "images", ["forgotten"])
    assert len(read_detection_dataset(tmp_path, unlabelled=choice).samples) == count


XML_ENTITY_BOMB = '<!DOCTYPE a [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><annotation>&b;</annotation>'
COCO_UNKNOWN_CATEGORY = build_coco_document() | {
    "annotations": [{"image_id": 0, "category_id": 5, "bbox": [1, 1, 2, 2]}]
}
COCO_PATH_TRAVERSAL = build_coco_document({"../../elsewhere": []})


@pytest.mark.parametrize(
    ("write", "name", "content", "cause"),
    [
        (write_yolo_dataset, "labels/a.txt", "\n2 .5 .5 .1 .1", "line 2: class 2 is unknown"),
        (
            write_yolo_dataset,
            "labels/a.txt",
            "0 .5 .5 .1 .1 .97",
            "expected 'class x y width height'",
        ),
        (write_yolo_dataset, "labels/a.txt", "0 .1 .1 nan .3 .3 .5", "expected"),
        (write_yolo_dataset, "labels/a.txt", "0 40 20 8 8", "lies outside"),
        (write_yolo_dataset, "data.yaml", "names: [a", "is not YAML"),
        (write_yolo_dataset, "data.yaml", "names: " + "[" * 5000, "is not YAML"),
        (write_yolo_dataset, "data.yaml", "nc: 3\nnames: [a, b]", "does not agree"),
        (write_yolo_dataset, "data.yaml", "train: nowhere\nnames: [a, b]", "are not there"),
        (write_yolo_dataset, "meta.csv", "file,group\na.png,1\nb.png,1", "c.png has no row"),
        (write_yolo_dataset, "meta.csv", "file,group\na.png,1\na.png,2", "two different rows"),
        (write_voc_dataset, "Annotations/a.xml", XML_ENTITY_BOMB, "declares XML entities"),
        (write_voc_dataset, "Annotations/a.xml", "<annotation>", "is not XML"),
        (
            write_voc_dataset,
            "Annotations/a.xml",
            format_voc_annotation([("nest", (1, 1, "", 9))]),
            "xmax is ''",
        ),
        (
            write_voc_dataset,
            "Annotations/a.xml",
            format_voc_annotation(BOXES["a"], (160, 80)),
            "resized or turned",
        ),
        (
            write_coco_dataset,
            "annotations/instances.json",
            json.dumps(COCO_UNKNOWN_CATEGORY),
            "category 5 is unknown",
        ),
        (
            write_coco_dataset,
            "annotations/instances.json",
            json.dumps(COCO_PATH_TRAVERSAL),
            "which is not there",
        ),
        (
            write_coco_dataset,
            "annotations/instances.json",
            '{"images": [',
            "cannot be read as COCO",
        ),
        (write_coco_dataset, "annotations/instances.json", '{"shapes": []}', "is not COCO"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_an_invalid_label_file_is_reported_with_its_cause(tmp_path, write, name, content, cause):
    write_file(write(tmp_path) / name, content)
    with pytest.raises(BadInput) as raised:
        read_detection_dataset(tmp_path)
    assert name in str(raised.value) and cause in str(raised.value)


def test_a_class_outside_the_settings_and_an_oversized_file_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match=r"a\.xml, object 2: class 'nest' is none of tower, bird"):
        read_detection_dataset(write_voc_dataset(tmp_path / "voc"), classes="tower,bird")
    monkeypatch.setattr(coco, "MAX_JSON_BYTES", 100)
    with pytest.raises(BadInput, match=r"instances\.json is larger than"):
        read_detection_dataset(write_coco_dataset(tmp_path / "coco"))


@pytest.mark.parametrize(
    "meta",
    [
        "file,subset,group\na.png,süd,1\nb.png,SÜD,1\nc.png,,N/A\n",
        b"Flights\r\n\r\nGroup;File Name;Subset\r\n"
        b'1;images\\a.png;s\xfcd\r\n1; b ;"s\xfcd"\r\n;c.png;',
    ],
)
def test_meta_csv_accepts_other_encodings_separators_and_headers(tmp_path, meta):
    write_file(write_yolo_dataset(tmp_path) / "meta.csv", meta)
    a, b, c = read_detection_dataset(tmp_path).samples
    assert (a.subset, b.subset, c.subset, c.group) == ("süd", "süd", "", "")
    assert a.group == b.group != ""


def test_the_real_voc_files_agree_with_their_yolo_copies(shared_data):
    voc, yolo = (
        read_detection_dataset(shared_data / "insulators_voc"),
        read_detection_dataset(shared_data / "insulators"),
    )
    copies = {Path(sample.name).stem: sample for sample in yolo.samples}
    assert len(voc.samples) == 6
    for sample in voc.samples:
        copy = copies[f"{sample.owner.split('_')[0].lower()}_{Path(sample.name).stem}"]
        for name in yolo.classes:
            voc_boxes, yolo_boxes = (
                compared_sample.boxes[compared_sample.labels == images.classes.index(name)]
                for compared_sample, images in ((sample, voc), (copy, yolo))
            )
            np.testing.assert_allclose(voc_boxes, yolo_boxes, atol=2e-3)
