import csv
import json
import shutil

import polars as pl
import pytest

from bladenet.cli.main import app
from bladenet.errors import BadInput, BladenetError
from tests.report.pages import extract_rows, extract_section, extract_text, render_page
from tests.support.images import (
    encode_png,
    make_noise_image,
    save_image,
    write_colour_dataset,
    write_file,
    write_yolo_dataset,
)
from tests.support.runs import launch_run, read_summary

CLASSES = ("=red", "<i>green", "blue")
SMALL = {"classify": {"side": 16, "filters": 4}, "batch_size": 8, "chain": "none", "processes": 1}


def create_classification_run(root, **overrides):
    data = write_colour_dataset(root / "data", 25, CLASSES)
    launch_run(
        {"task": "classify", "data": data} | SMALL | overrides,
        root / "run",
    )
    shutil.rmtree(data)  # No command below may need them.
    return root / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return create_classification_run(tmp_path_factory.mktemp("classify"), rounds=8)


def run_command(*arguments):
    app([*map(str, arguments)], standalone_mode=False)


def test_the_default_vote_keeps_and_pays_honest_updates(run):
    summary = read_summary(run)
    assert summary["test"] == {"rows": 15, "accuracy": 1, "balanced_accuracy": 1}
    assert summary["updates"]["honest_rejected"] == 0
    fees = max(member["updates"] for member in summary["members"]) * 2 * 10**14
    assert int(summary["pay"]["honest_mean_wei"]) > 10 * fees


def test_predict_classifies_each_image_and_escapes_formulas_in_names(run, tmp_path):
    red, blue = (
        make_noise_image(1, (300, 200), (200, 60, 60)),
        make_noise_image(2, colour=(60, 60, 200)),
    )
    save_image(red, tmp_path / "new" / "=1+1.jpg", orientation=6)
    save_image(blue.convert("RGBA"), tmp_path / "new" / "day 2" / "b.png")
    pl.DataFrame({"image": [encode_png(red), encode_png(blue)]}).write_parquet(
        tmp_path / "t.parquet"
    )
    names = {"new": ["'=1+1.jpg", "day 2/b.png"], "t.parquet": ["t.parquet#1", "t.parquet#2"]}
    for images, expected in names.items():
        run_command("predict", run, tmp_path / images, "--out", out := tmp_path / "out.csv")
        predictions = list(csv.DictReader(out.read_text().splitlines()))
        assert [(r["file"], r["class"]) for r in predictions] == [
            *zip(expected, ["'=red", "blue"], strict=True)
        ]
        assert predictions[1]["probability"] == predictions[1]["p_blue"]
        assert sum(float(predictions[0][f"p_{name}"]) for name in CLASSES) == pytest.approx(
            1, abs=1e-5
        )


def test_predict_names_a_damaged_image_and_keeps_the_earlier_output(run, tmp_path):
    write_file(write_colour_dataset(tmp_path / "new", 1) / "torn.jpg", b"\xff\xd8\xff")
    out = write_file(tmp_path / "out.csv", "earlier")
    with pytest.raises(BadInput, match=r"torn\.jpg is damaged"):
        run_command("predict", run, tmp_path / "new", "--out", out)
    assert out.read_text() == "earlier"


@pytest.mark.parametrize("arguments", [("evaluate",), ("export", "--out", "model.onnx")])
def test_sensor_only_commands_reject_an_image_model(run, arguments):
    with pytest.raises(BadInput, match="is for sensor tasks, and this model is for 'classify'"):
        run_command(arguments[0], run, *arguments[1:])


def test_an_image_report_has_test_scores_and_no_turbine_terms(run):
    page = render_page(run)
    assert "5 members trained one image classifier together" in extract_text(page)
    assert extract_rows(extract_section(page, "test")) == [
        ["Accuracy", "1.000"],
        ["Balanced accuracy", "1.000"],
    ]
    assert "on 15 images that no member" in extract_text(page)
    assert "✓ Passed" in extract_section(page, "audit")
    words = extract_text(page[page.index("<main") :]).lower()
    assert not [term for term in ("turbine", "alarm", "icing", "detector") if term in words]


def test_the_report_of_a_model_fair_run_lists_each_clients_model(tmp_path):
    run = create_classification_run(
        tmp_path, rounds=3, incentive="model-fair", contribution="size", peers=6
    )
    clients = read_summary(run)["parties"]
    listed = extract_rows(extract_section(render_page(run), "test"))[-3:]
    assert [(row[0], row[3]) for row in listed] == [
        (client["name"], f"{client['test']['accuracy']:.3f}") for client in clients
    ]
    assert sum(float(row[1].rstrip("%")) for row in listed) == pytest.approx(100, abs=0.2)


def test_data_check_infers_the_task_and_lists_every_problem(tmp_path, capsys):
    run_command("data", "check", write_yolo_dataset(tmp_path), "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["task"], report["formats"], report["images"], report["empty"]) == (
        "detect",
        ["YOLO"],
        3,
        1,
    )
    assert report["classes"]["nest"] == {"images": 2, "boxes": 2, "median_box": 22}
    for name in "abc":
        write_file(tmp_path / "labels" / f"{name}.txt", "5 .5 .5 .1 .1")
    with pytest.raises(BadInput, match="3 problem"):
        run_command("data", "check", tmp_path)
    assert capsys.readouterr().out.count("class 5 is unknown") == 3


def test_data_check_says_whether_images_fit_a_run(run, tmp_path, capsys):
    run_command(
        "data", "check", write_colour_dataset(tmp_path, 9, CLASSES[:2]), "--federation", run
    )
    output = capsys.readouterr().out
    assert "Can join the federation." in output and "The training data have no blue." in output
    with pytest.raises(BladenetError, match="1 problem"):
        run_command(
            "data", "check", write_colour_dataset(tmp_path, 1, ["pink"]), "--federation", run
        )
