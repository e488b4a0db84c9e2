import json
from math import sqrt

import numpy as np
import pytest
from matplotlib.image import imread

from bladenet.cli.main import app
from bladenet.errors import BadInput
from bladenet.experiments.papers.gant import study
from bladenet.experiments.papers.gant.baselines import estimate_shapley_values
from bladenet.experiments.papers.gant.scenarios import ExperimentScale, NodeGroup
from bladenet.experiments.papers.gant.study import Ranking
from bladenet.models.classification.task import LabelledImages
from tests.support.images import write_colour_dataset

TINY_SCALE = ExperimentScale((24, 12, 4), 24, 4, 3, False, 2, 1, 8)
SETTINGS = ("peers=6", "classify.side=16", "gant.steps=2", "gant.turns=1", "processes=1")


def run_reproduce(name, data, out, *extra_arguments):
    settings = [word for setting in SETTINGS for word in ("--set", setting)]
    arguments = [
        "reproduce",
        name,
        "--data",
        data,
        "--out",
        out,
        "--seeds",
        1,
        *settings,
        *extra_arguments,
    ]
    app(list(map(str, arguments)), standalone_mode=False)
    return json.loads((out / "result.json").read_text())


def test_gant_ablation_reuses_the_cached_jobs_of_the_groups_experiment(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(study, "SMALL_SCALE", TINY_SCALE)
    data, first = write_colour_dataset(tmp_path / "data", 15), tmp_path / "gant"
    result = run_reproduce("gant", data, first)
    assert [len(table["rows"]) for table in result["tables"].values()] == [8, 8, 8, 5]
    assert result["tables"]["copier"]["rows"][1][1:] == [0, 0, 0]
    assert all(imread(first / f"{name}.png").std() > 0 for name in ("gant", "generated"))
    inodes = {file: file.stat().st_ino for file in (first / "cells").iterdir()}
    capsys.readouterr()
    ablation = run_reproduce("gant-ablation", data, tmp_path / "ablation", "--reuse", first)
    assert "5/11 runs, kept from before" in capsys.readouterr().out
    assert inodes == {file: file.stat().st_ino for file in inodes}
    assert ablation["tables"]["ablation"]["rows"][0] == result["tables"]["noise"]["rows"][0]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ((), "this needs 1000"),
        (("--set", "peers=7"), "equal groups"),
        (("--reuse", "."), "no runs"),
    ],
)
def test_invalid_gant_experiment_options_report_the_cause(tmp_path, more, cause):
    with pytest.raises(BadInput, match=cause):
        run_reproduce("gant", write_colour_dataset(tmp_path / "data", 3), tmp_path / "out", *more)


def test_sampled_node_data_has_its_groups_size_noise_and_classes():
    labels = np.arange(200) % 10
    source = LabelledImages(labels.astype(np.uint8).reshape(-1, 1, 1, 1), labels.copy())
    noisy = NodeGroup(100, noise_percent=30).sample_node_data(source, 10, np.random.default_rng(0))
    assert (len(noisy), (noisy.labels != noisy.pixels.ravel()).sum()) == (100, 30)
    narrow = NodeGroup(30, classes_percent=20).sample_node_data(
        source, 10, np.random.default_rng(0)
    )
    assert (len(narrow), len(set(narrow.labels))) == (30, 2)
    assert (source.labels == labels).all()


def test_shapley_estimate_approximates_the_glove_game_values():
    def count_glove_pairs(players):
        return float(0 in players and len(players) > 1)

    values = estimate_shapley_values(3, count_glove_pairs, 600, np.random.default_rng(0))
    assert values == pytest.approx([2 / 3, 1 / 6, 1 / 6], abs=0.05)
    assert sum(values) == pytest.approx(1)


def test_ranking_computes_spearman_group_order_and_scaled_means():
    ranking = Ranking(np.array([[6, 5, 4, 3, 2, 1], [1, 2, 3, 4, 5, 6], [2] * 6], float))
    assert ranking.spearman.values == pytest.approx([sqrt(32 / 35), -sqrt(32 / 35), 0])
    assert ranking.ordered_seed_count == 1
    assert Ranking(ranking.scores[:1]).means == pytest.approx([90, 50, 10])
