"""Zhong & Liu's model-fairness experiment: clients with one scene each are paid in models."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
from matplotlib.figure import Figure

from bladenet.data.images.dataset import load_partitioned_images
from bladenet.experiments.output import create_panels, label_panel
from bladenet.experiments.papers.cases import reject_overrides, run_cases
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.experiments.papers.results import (
    ClaimCheck,
    ExperimentResult,
    ResultTable,
    SeedStatistics,
    TableCell,
)
from bladenet.experiments.papers.zhong_liu.detection_runs import (
    DATASET_DIFFERENCE,
    ClientResult,
    ModelFairnessRun,
    calculate_full_scale_steps,
    run_model_fairness_cell,
)
from bladenet.incentives.correlation import Correlations, calculate_correlations
from bladenet.incentives.parameters import PPM
from bladenet.settings import Settings, merge_settings, parse_settings

PUBLISHED_CORRELATIONS = {
    "standalone": Correlations(0.87, 0.8, 0.6),
    "dynamic": Correlations(0.96, 0.9, 0.8),
    "influence": Correlations(0.29, 0.4, 0.4),
}
FIXED_SETTING_KEYS = ("task", "incentive")
SMALL_SETTINGS = {
    "rounds": 10,
    "steps": 28,
    "batch_size": 4,
    "validation_rows": 32,
    "detect": {"filters": 32},
}

_Runs = Mapping[str, Sequence[ModelFairnessRun]]  # By measure, in the order of the seeds.


def run_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Correlate each client's contribution with its final mAP, for each contribution measure."""
    summaries = run_cases(
        options,
        _build_raw_settings(options),
        {"contribution": [*PUBLISHED_CORRELATIONS]},
        run_model_fairness_cell,
    )
    runs: dict[str, list[ModelFairnessRun]] = {measure: [] for measure in PUBLISHED_CORRELATIONS}
    for cell, stored in summaries.items():
        runs[cell.contribution].append(msgspec.convert(stored, ModelFairnessRun))
    first = next(iter(summaries))
    return ExperimentResult(
        setup=_describe_setup(first, runs["standalone"]),
        tables={
            "correlations": _build_correlation_table(runs),
            "parties": _build_client_table(runs),
            "shares": _build_share_table(runs),
        },
        plots={"model-fairness": _plot_results(runs)},
        checks=[
            *(_check_beats_standalone(runs, measure) for measure in runs),
            *(_check_published_pearson(runs, measure) for measure in runs),
            _check_best_pearson(runs),
        ],
        differences=_list_differences(first),
    )


def _build_raw_settings(options: ExperimentOptions) -> dict[str, Any]:
    reject_overrides(options, FIXED_SETTING_KEYS)
    defaults = {"task": "detect", "incentive": "model-fair", "images": {"partition": "feature"}}
    raw_settings = merge_settings(defaults, options.settings)
    if not options.full:
        return merge_settings(SMALL_SETTINGS, raw_settings)
    settings = parse_settings(raw_settings)
    clients = load_partitioned_images(settings).training[: -settings.fair.aggregator_count]
    return {"steps": calculate_full_scale_steps(clients, settings.batch_size)} | raw_settings


def _describe_setup(cell: Settings, runs: Sequence[ModelFairnessRun]) -> list[str]:
    return [
        f"Data: {runs[0].source}, dealt by {cell.images.partition} skew.",
        f"{len(runs[0].parties)} parties and {cell.fair.aggregator_count} stewards, {cell.rounds} "
        f"rounds of {cell.steps} steps of {cell.batch_size} images, {len(runs)} seed(s). A party "
        "that trains alone takes as many steps.",
        "Contribution is a party's share after the last block, from the stewards' scores. mAP is "
        "at IoU 0.5, on images that neither parties nor stewards hold.",
    ]


def _list_differences(cell: Settings) -> list[str]:
    repair = (
        "A party keeps its own update where it is denied an entry, and updates are weighted by "
        "the square of the portion; `--set fair.published=true` drops both."
    )
    return [
        DATASET_DIFFERENCE,
        *([] if cell.fair.published else [repair]),
        "The dynamic measure keeps sinh out of its history. It scores the very models that are "
        "then tested, so a part of its correlation is by construction.",
        "Influence is the sum of the gains that stewards measure each round. The paper trains "
        "again without each party.",
        "A claim on Pearson is tested on its mean over the seeds. Five points give a noisy one.",
    ]


def _correlate_share_with_score(clients: Iterable[ClientResult]) -> Correlations:
    """Correlate the shares of `clients` with their mAP; 0 if either is constant."""
    pairs = ((round(client.share * PPM), round(client.score * PPM)) for client in clients)
    return calculate_correlations(*zip(*pairs, strict=True)) or Correlations(0.0, 0.0, 0.0)


def _calculate_pearsons(federations: Sequence[ModelFairnessRun]) -> list[float]:
    return [_correlate_share_with_score(federation.parties).pearson for federation in federations]


def _collect_by_seed(
    federations: Sequence[ModelFairnessRun], field_name: str
) -> np.ndarray[Any, Any]:
    """Return the field `field_name` with a row per seed and a column per client."""
    return np.array(
        [
            [getattr(client, field_name) for client in federation.parties]
            for federation in federations
        ]
    )


def _collect_standalone_scores(runs: _Runs) -> np.ndarray[Any, Any]:
    return np.array([federation.alone for federation in runs["standalone"]])


def _build_correlation_table(runs: _Runs) -> ResultTable:
    rows: list[Sequence[TableCell]] = []
    for measure, federations in runs.items():
        means = np.mean(
            [
                astuple(_correlate_share_with_score(federation.parties))
                for federation in federations
            ],
            axis=0,
        )
        joint = fmean(federation.joint for federation in federations)
        rows.append([measure, *means.tolist(), min(_calculate_pearsons(federations)), joint])
    columns = ["measure", "Pearson", "Spearman", "Kendall", "lowest Pearson", "joint mAP"]
    return ResultTable("Contribution against final mAP, mean over seeds", columns, rows, decimals=3)


def _build_client_table(runs: _Runs) -> ResultTable:
    scores = (_collect_by_seed(federations, "score") for federations in runs.values())
    matrices = (
        _collect_by_seed(runs["standalone"], "images"),
        _collect_standalone_scores(runs),
        *scores,
    )
    return _tabulate_by_client("Final mAP", runs, ["images", "alone", *runs], matrices)


def _build_share_table(runs: _Runs) -> ResultTable:
    matrices = (
        _collect_by_seed(federations, field_name)
        for federations in runs.values()
        for field_name in ("share", "received")
    )
    columns = [column for measure in runs for column in (measure, "received")]
    return _tabulate_by_client("Share, and part of the entries received", runs, columns, matrices)


def _tabulate_by_client(
    title: str, runs: _Runs, columns: list[str], matrices: Iterable[np.ndarray[Any, Any]]
) -> ResultTable:
    names = (client.name for client in runs["standalone"][0].parties)
    rows = list(zip(names, *(matrix.mean(axis=0).tolist() for matrix in matrices), strict=True))
    return ResultTable(f"{title}, mean over seeds", ["party", *columns], rows, decimals=3)


def _check_beats_standalone(runs: _Runs, measure: str) -> ClaimCheck:
    gains = _collect_by_seed(runs[measure], "score") - _collect_standalone_scores(runs)
    return ClaimCheck(
        f"Every party beats training alone, with every seed ({measure})",
        "all five do",
        f"{np.sum(gains > 0)} of {gains.size}, by {gains.min():+.3f} to {gains.max():+.3f}",
        bool(gains.min() > 0),
    )


def _check_published_pearson(runs: _Runs, measure: str) -> ClaimCheck:
    pearsons = _calculate_pearsons(runs[measure])
    published = PUBLISHED_CORRELATIONS[measure].pearson
    return ClaimCheck(
        f"Pearson reaches the paper's ({measure})",
        f"{published:.2f}",
        str(SeedStatistics(pearsons)),
        fmean(pearsons) >= published,
    )


def _check_best_pearson(runs: _Runs) -> ClaimCheck:
    observed, measure = max(
        (fmean(_calculate_pearsons(federations)), measure) for measure, federations in runs.items()
    )
    best = max(published.pearson for published in PUBLISHED_CORRELATIONS.values())
    claim = "The best measure reaches the paper's best Pearson"
    return ClaimCheck(claim, f"{best:.2f}", f"{observed:.3f} ({measure})", observed >= best)


def _plot_results(runs: _Runs) -> Figure:
    figure, axes = create_panels(2, len(runs))
    figure.suptitle("Each party's own model, one point per seed")
    standalone_scores = _collect_standalone_scores(runs)
    for column, (measure, federations) in enumerate(runs.items()):
        by_share, by_standalone = axes[column :: len(runs)]
        shares = _collect_by_seed(federations, "share")
        scores = _collect_by_seed(federations, "score")
        for client_index in range(standalone_scores.shape[1]):
            by_share.plot(shares[:, client_index], scores[:, client_index], "o")
            by_standalone.plot(standalone_scores[:, client_index], scores[:, client_index], "o")
        by_standalone.axline((standalone_scores.mean(),) * 2, slope=1, color="grey", lw=1)
        title = f"{measure.title()}: Pearson {fmean(_calculate_pearsons(federations)):.3f}"
        label_panel(by_share, title, "share of contribution", "final mAP")
        label_panel(
            by_standalone, f"{measure.title()}: against training alone", "mAP alone", "final mAP"
        )
    for panel in axes[1:]:
        panel.sharey(axes[0])
    axes[0].autoscale(axis="y")
    # Outside the panels, where its markers cannot be mistaken for results.
    names = [*(client.name for client in runs["standalone"][0].parties), "no gain"]
    figure.legend(
        axes[-1].lines, names, loc="outside lower center", ncols=len(names), frameon=False
    )
    return figure
