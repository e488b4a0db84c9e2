import io
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from bladenet.errors import BadInput
from bladenet.experiments.attacks.poisoning import flip_labels
from bladenet.models.detection import features, pretrained
from bladenet.models.detection.backbone import Backbone
from bladenet.models.detection.canvas import Canvas
from bladenet.models.detection.card import DetectorCard
from bladenet.models.detection.features import ImageView
from bladenet.models.detection.prediction import detect_objects
from bladenet.models.loading import load_local_task, load_task
from bladenet.models.task import Lesson
from bladenet.primitives.tensors import Tensors
from bladenet.settings import parse_settings
from bladenet.storage.model_directory import read_model
from bladenet.storage.run_directory import RunDirectory
from tests.support.images import save_image
from tests.support.runs import launch_run
from tests.support.scenes import (
    CLASSES,
    SIZE,
    TINY_SETTINGS,
    draw_scene,
    require_backbone,
    write_scene_dataset,
)

TRAINING_CONFIG = Lesson(seed=1, progress=0, effort=0.25)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    require_backbone()
    return write_scene_dataset(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    run_directory = RunDirectory(tmp_path_factory.mktemp("run"))
    raw_settings = TINY_SETTINGS | {"data": data, "chain": "none", "rounds": 10, "processes": 1}
    return launch_run(raw_settings, run_directory.path), *read_model(run_directory.model)


def make_task(data, **others):
    return load_task(parse_settings(TINY_SETTINGS | {"data": data} | others))


def train_once(task, config=TRAINING_CONFIG):
    return Tensors(task.train(0, task.initial_weights(0), config))


def test_a_federation_learns_to_detect_and_pays_everyone(run):
    summary, _, card = run
    test, updates = summary["test"], summary["updates"]
    assert test["rows"] == 10
    assert test["map50"] == pytest.approx((test["ap50_bar"] + test["ap50_spot"]) / 2)
    assert test["map50"] > 0.7
    assert updates["honest_rejected"] + updates["honest_pruned"] <= updates["honest"] // 4
    assert all(int(member["update_pay_wei"]) for member in summary["members"])
    assert (card["classes"], card["backbone"]) == (list(CLASSES), pretrained.SHA256)


def test_flipped_labels_fail_the_vote(data, run):
    task, weights = make_task(data), run[1]
    margin, before = parse_settings(TINY_SETTINGS).loss_margin, task.score(1, weights)[1]
    honest, flipped = (
        task.score(1, task.train(0, weights, Lesson(1, 0.5, edit=edit)))[1]
        for edit in (None, flip_labels)
    )
    assert honest < before + margin < flipped


def test_training_depends_only_on_its_arguments(data):
    task = make_task(data)
    first = train_once(task)
    torch.rand(1)
    assert train_once(task) == first == train_once(make_task(data))
    for change in ({"seed": 2}, {"effort": 0.5}, {"progress": 0.5}, {"arrived": 0.5}):
        assert train_once(task, Lesson(**vars(TRAINING_CONFIG) | change)) != first


def test_training_reads_only_the_peers_available_images(data, monkeypatch):
    task, read, levels = make_task(data), set(), features.FeatureCache.get_features

    def record_views(self, views, device):
        read.update(view.sample for view in views)
        return levels(self, views, device)

    monkeypatch.setattr(features.FeatureCache, "get_features", record_views)
    train_once(task, Lesson(1, 0, effort=0.25, arrived=0.5))
    assert read == set(task.dataset.training[0][:4])
    assert task.data_digest(0, 0.5) != task.data_digest(0, 1)


def test_a_node_trains_on_all_its_images_with_the_federations_classes(data):
    settings = parse_settings(
        TINY_SETTINGS | {"data": data, "images": {"classes": "nest,spot,bar"}}
    )
    task = load_local_task(settings, "north")
    assert [(participant.name, participant.samples) for participant in task.participants] == [
        ("north", 50)
    ]
    assert train_once(task)["answer.bias"].shape == (15,)


def test_ground_truth_boxes_match_the_mirrored_image(data):
    sample, canvas = make_task(data).dataset.test[0], Canvas(64, 128)
    for mirrored in (False, True):
        pixels = canvas.render_image(sample.source, canvas.fit_size(*SIZE), mirrored)
        rows, columns = torch.nonzero((pixels[..., 0] > 200) & (pixels[..., 1] < 40)).T
        red = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).tolist()
        assert ImageView(sample, mirrored).get_ground_truth(canvas).corners[
            0
        ].tolist() == pytest.approx(red, abs=2)


def test_backbone_features_match_timm(data):
    pixels = torch.from_numpy((np.arange(64 * 96 * 3) ** 2 // 97 % 256).astype(np.uint8))
    levels = pretrained.load_backbone(torch.device("cpu")).extract_features(
        pixels.reshape(64, 96, 3)
    )
    # The outputs of timm 1.0.32's stages, in the same steps.
    expected = [
        [16, 13, -6, -52, -25, 39, 1, -49],
        [-11, -9, 3, 0, 4, 16, -7, 13],
        [-14, 1, -14, 8, 14, -3, 7, -3],
    ]
    assert np.abs(np.subtract([level[1, 1, :8].tolist() for level in levels], expected)).max() <= 2


def test_cached_features_are_reused_and_corrupt_rows_recomputed(data, tmp_path, monkeypatch):
    monkeypatch.setenv(features.CACHE_ENV_VAR, str(tmp_path))
    calls, levels = [], Backbone.extract_features
    monkeypatch.setattr(
        Backbone, "extract_features", lambda *both: calls.append(1) or levels(*both)
    )
    first, computed = train_once(make_task(data)), len(calls)
    features._open_cache_file.cache_clear()
    assert (train_once(make_task(data)), len(calls)) == (first, computed)
    [file] = tmp_path.iterdir()
    content = np.fromfile(file, np.uint8)
    content[::1000] ^= 1
    content[:-5].tofile(file)
    assert (train_once(make_task(data)), len(calls)) == (first, 2 * computed)


def test_a_pickled_task_needs_no_files_and_a_changed_image_is_named(data, tmp_path):
    directory = write_scene_dataset(tmp_path / "own", count=8)
    other_size = {"detect": TINY_SETTINGS["detect"] | {"width": 64}}
    stale, task = make_task(directory, **other_size), make_task(directory)
    expected, sent = train_once(task), pickle.dumps(task)
    for file in (directory / "images").iterdir():
        save_image(draw_scene(99)[0], file)
    with pytest.raises(BadInput, match=r"\d\.png has changed"):
        train_once(stale)
    shutil.rmtree(directory)
    assert train_once(pickle.loads(sent)) == expected


def test_a_set_without_boxes_is_refused(tmp_path):
    for file in (write_scene_dataset(tmp_path, count=8) / "labels").iterdir():
        file.write_text("")
    with pytest.raises(BadInput, match="no box"):
        make_task(tmp_path)


def test_backbone_from_a_directory_must_match_the_pinned_digest(data, tmp_path, monkeypatch):
    content, fetch = (
        pretrained.read_backbone_weights(),
        pretrained.read_backbone_weights.__wrapped__,
    )
    monkeypatch.setenv(pretrained.BACKBONE_ENV_VAR, str(tmp_path))
    with pytest.raises(BadInput, match=r"model\.safetensors is missing"):
        fetch()
    (tmp_path / pretrained.WEIGHTS_FILE).write_bytes(content)
    assert fetch() == content
    (tmp_path / pretrained.WEIGHTS_FILE).write_bytes(content[:-1] + b"?")
    with pytest.raises(BadInput, match="is not the backbone"):
        fetch()


def test_offline_download_error_names_the_backbone_variable(tmp_path, monkeypatch):
    monkeypatch.delenv(pretrained.BACKBONE_ENV_VAR, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(BadInput, match=f"cannot download .* set {pretrained.BACKBONE_ENV_VAR}"):
        pretrained.read_backbone_weights.__wrapped__()


def test_boxes_are_in_pixels_of_the_upright_image_and_are_drawn_there(run, tmp_path):
    _, weights, card = run
    picture, boxes = draw_scene(3)
    large = picture.resize((5 * SIZE[0], 5 * SIZE[1]))
    save_image(
        large.transpose(Image.Transpose.ROTATE_90), tmp_path / "day" / "a.jpg", orientation=6
    )
    drawn = {}
    header, cells = detect_objects(weights, card, tmp_path, drawn.__setitem__)
    rows = [dict(zip(header, row, strict=True)) for row in cells]
    shown = Image.open(io.BytesIO(drawn["day/a.jpg"]))
    assert shown.size == large.size
    for name, box in zip(CLASSES, boxes, strict=True):
        best = next(row for row in rows if row["class"] == name)
        corners = [best[key] for key in ("x0", "y0", "x1", "y1")]
        assert corners == pytest.approx([5 * coordinate for coordinate in box], abs=5 * 8)
        edge = (int(corners[2]) - 1, int(corners[1] + corners[3]) // 2)
        assert np.abs(np.subtract(shown.getpixel(edge), large.getpixel(edge))).max() > 40


def test_a_damaged_image_is_named_before_any_is_drawn(run, tmp_path):
    save_image(draw_scene(3)[0], tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes(b"not a picture")
    drawn = {}
    with pytest.raises(BadInput, match=r"b\.png is damaged"):
        list(detect_objects(run[1], run[2], tmp_path, drawn.__setitem__)[1])
    assert not drawn


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"backbone": "0" * 64}, "another backbone"),
        ({"width": 100}, "not that of an object detector"),
        ({"classes": ["bar"]}, "not those that its card describes"),
    ],
)
def test_card_that_mismatches_the_weights_or_backbone_is_rejected(run, change, cause):
    with pytest.raises(BadInput, match=cause):
        DetectorCard.from_dict(run[2] | change).build_head(run[1])
