from collections import Counter, OrderedDict

import msgspec
import pytest

from bladenet.errors import BadInput
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.experiments.papers.results import write_result
from bladenet.experiments.papers.zhong_liu import model_fairness
from bladenet.experiments.papers.zhong_liu.detection_runs import (
    ClientResult,
    ModelFairnessRun,
    run_model_fairness_cell,
)
from bladenet.models.task import Outcome
from bladenet.settings import parse_settings
from tests.roles.test_clients import ROWS, WideTask
from tests.support.scenes import TINY_SETTINGS, require_backbone, write_scene_dataset
from tests.support.toy import calculate_accuracy

# Zhong & Liu's Tables 6 to 8.
STANDALONE_SCORES = [0.513, 0.568, 0.618, 0.604, 0.424]
SHARES = [0.188, 0.208, 0.227, 0.222, 0.155]
FINAL_SCORES = [0.753, 0.897, 0.904, 0.934, 0.754]


def make_runs(scores):
    clients = [
        ClientResult("p", 9, share, 1, score) for share, score in zip(SHARES, scores, strict=True)
    ]
    return {"standalone": [ModelFairnessRun("", 0.963, clients, STANDALONE_SCORES)]}


def test_the_papers_tables_give_the_papers_correlations():
    [row] = model_fairness._build_correlation_table(make_runs(FINAL_SCORES)).rows
    assert row[1:4] == pytest.approx([0.8898049246, 0.8, 0.6])


@pytest.mark.parametrize(
    ("scores", "held"),
    [
        (FINAL_SCORES, [True, True, False]),
        ([4 * share for share in SHARES], [True, True, True]),
        ([2 * share for share in SHARES], [False, True, True]),
        ([0.9] * 5, [True, False, False]),
    ],
)
def test_each_model_fairness_check_can_fail(scores, held):
    runs = make_runs(scores)
    checks = (
        model_fairness._check_beats_standalone(runs, "standalone"),
        model_fairness._check_published_pearson(runs, "standalone"),
        model_fairness._check_best_pearson(runs),
    )
    assert [check.held for check in checks] == held


def test_standalone_client_trains_as_many_rounds_as_in_the_federation():
    call_counts = Counter()

    class Counted(WideTask):
        def train(self, peer, weights, config):
            call_counts[peer] += 1
            return super().train(peer, weights, config)

        def finish(self, weights, run_all):
            return Outcome({"map50": calculate_accuracy(weights)}, {})

    cell = {"incentive": "model-fair", "contribution": "standalone", "chain": "none", "rounds": 3}
    stored = run_model_fairness_cell((Counted(ROWS), OrderedDict()), parse_settings(cell))
    federation = msgspec.convert(stored, ModelFairnessRun)
    assert call_counts == dict.fromkeys(range(5), 2 * 3)
    assert [client.images for client in federation.parties] == list(ROWS[:5])
    assert len(set(federation.alone)) == 5


@pytest.mark.parametrize(
    ("settings", "cause"), [({}, "--data"), ({"contribution": "size"}, "'contribution'")]
)
def test_model_fairness_experiment_rejects_unusable_settings(settings, cause, tmp_path):
    with pytest.raises(BadInput, match=cause):
        model_fairness.run_experiment(
            ExperimentOptions(output_directory=tmp_path, settings=settings)
        )


@pytest.mark.full
def test_full_model_fairness_experiment_runs_and_resumes(tmp_path):
    require_backbone()
    (output_directory := tmp_path / "out").mkdir()
    settings = {
        key: value for key, value in TINY_SETTINGS.items() if key not in ("task", "steps", "peers")
    }
    settings |= {
        "data": write_scene_dataset(tmp_path / "scenes", count=40),
        "rounds": 2,
        "processes": 1,
    }
    options = ExperimentOptions(
        seed_count=1, output_directory=output_directory, settings=settings, full=True
    )
    result = model_fairness.run_experiment(options)
    assert len(result.tables["parties"].rows) == 5
    cells = {file: file.stat().st_mtime_ns for file in output_directory.glob("cells/*")}
    assert model_fairness.run_experiment(options).tables == result.tables
    assert cells == {file: file.stat().st_mtime_ns for file in output_directory.glob("cells/*")}
    write_result(result, {}, output_directory)
    assert (output_directory / "model-fairness.png").exists()
