"""BLADE's experiments, each with the paper's claims as checks."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from bladenet.errors import BadInput
from bladenet.experiments.output import create_panels, label_panel
from bladenet.experiments.papers.blade.study import (
    DIFFERENCES,
    BladeStudy,
    MccSeries,
    build_mcc_table,
    plot_mcc_series,
    run_with_curve,
)
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.experiments.papers.results import (
    ClaimCheck,
    ExperimentResult,
    ResultTable,
    SeedStatistics,
)

IMBALANCES = (20, 50, 100)
ATTACKER_FRACTIONS = (0.2, 0.4, 0.6, 0.8)
THRESHOLDS = (1, 10)
ATTENTIONS = ("blade", "se", "eca", "cbam", "gc")
WINDOWS = (16, 32, 64, 128, 256)
PLATEAU_START_FRACTION = 0.75  # Fraction of the rounds: 15 of 20.
PLATEAU_MCC_TOLERANCE = 0.02


def run_convergence_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Test whether MCC reaches a plateau, and whether it falls as class imbalance grows."""
    study = BladeStudy(options, {"imbalance": IMBALANCES}, run_with_curve, roles="random")
    if study.rounds < 2:
        raise BadInput(f"a curve needs two rounds or more, not {study.rounds}")
    scores = {ratio: study.get_mcc(imbalance=ratio) for ratio in IMBALANCES}
    curves = {
        ratio: np.mean([run["curve"] for run in study.select_runs(imbalance=ratio)], axis=0)
        for ratio in IMBALANCES
    }
    plateau_round = int(PLATEAU_START_FRACTION * study.rounds)
    mcc_changes = {ratio: curve[-1] - curve[plateau_round - 1] for ratio, curve in curves.items()}
    figure, (by_round, by_ratio) = create_panels(1, 2)
    for ratio, curve in curves.items():
        by_round.plot(range(1, len(curve) + 1), curve, label=f"{ratio}:1")
    by_round.locator_params(axis="x", integer=True)
    label_panel(by_round, "Mean over seeds", "round", "test MCC")
    plot_mcc_series(by_ratio, {"BLADE": scores})
    label_panel(by_ratio, "After the last round", "normal rows per iced row", "test MCC")
    rounds = [
        [number, *row] for number, row in enumerate(np.transpose([*curves.values()]).tolist(), 1)
    ]
    return ExperimentResult(
        setup=[*study.setup, "Role counts are drawn anew each round."],
        tables={
            "mcc": build_mcc_table("imbalance", {"BLADE": scores}),
            "curves": ResultTable(
                "Test MCC by round", ["round", *(f"{r}:1" for r in curves)], rounds, 3
            ),
        },
        plots={"convergence": figure},
        checks=[
            ClaimCheck(
                f"From round {plateau_round}, test MCC moves by under {PLATEAU_MCC_TOLERANCE}",
                "a plateau from round 15",
                ", ".join(
                    f"{mcc_change:+.3f} at {ratio}:1" for ratio, mcc_change in mcc_changes.items()
                ),
                all(abs(mcc_change) < PLATEAU_MCC_TOLERANCE for mcc_change in mcc_changes.values()),
            ),
            ClaimCheck(
                "More imbalance gives a worse model",
                "it does",
                ", ".join(f"{score.mean:.3f} at {ratio}:1" for ratio, score in scores.items()),
                all(a.mean > b.mean for a, b in pairwise(scores.values())),
            ),
        ],
        differences=DIFFERENCES,
    )


def run_malicious_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Compare BLADE with FedAvg, with and without the cluster head, under the noise attack."""
    variants = {
        "BLADE": ("published", "cluster"),
        "BLADE, no head": ("published", "linear"),
        "FedAvg with the head": ("none", "cluster"),
        "FedAvg": ("none", "linear"),
    }
    axes = {
        "attackers": ATTACKER_FRACTIONS,
        "defence": ("published", "none"),
        "head": ("cluster", "linear"),
    }
    study = BladeStudy(options, axes, attack="noise")
    lines = {
        name: {
            share: study.get_mcc(attackers=share, defence=vote, head=head)
            for share in ATTACKER_FRACTIONS
        }
        for name, (vote, head) in variants.items()
    }
    means = {
        name: fmean(statistics.mean for statistics in line.values()) for name, line in lines.items()
    }
    head, vote = (means[n] - means["FedAvg"] for n in ("FedAvg with the head", "BLADE, no head"))
    winning_fractions = [
        share
        for share in ATTACKER_FRACTIONS
        if lines["BLADE"][share].mean > lines["FedAvg"][share].mean
    ]
    checks = [
        ClaimCheck(
            "BLADE beats FedAvg at every share",
            "it does",
            f"at {len(winning_fractions)} of {len(ATTACKER_FRACTIONS)}: {means['BLADE']:.3f} to "
            f"{means['FedAvg']:z.3f}",
            len(winning_fractions) == len(ATTACKER_FRACTIONS),
        ),
        ClaimCheck(
            "The head gives most of the robustness",
            "it does",
            f"the head alone adds {head:z.3f} to FedAvg, the vote alone {vote:z.3f}",
            head > vote,
        ),
    ]
    noise = "Hostile peers add Gaussian noise of variance 2 to their parameters."
    return _build_result(study, "malicious", "hostile share", lines, checks, noise)


def run_threshold_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Compare the vote thresholds in `THRESHOLDS` when half of the peers add noise."""
    axes = {"threshold": THRESHOLDS, "imbalance": IMBALANCES}
    study = BladeStudy(options, axes, attack="noise", attackers=0.5, roles="6/2/2")
    lines = {f"T = {t}": _get_mcc_by_imbalance(study, threshold=t) for t in THRESHOLDS}
    checks = [_check_variant_wins("T = 1", lines, ratio) for ratio in IMBALANCES]
    noise = "Roles are 6/2/2; half the peers add noise. T is in points; the paper has no unit."
    return _build_result(study, "threshold", "imbalance", lines, checks, noise)


def run_attention_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Compare BLADE's attention module with SE, ECA, CBAM and GC."""
    ratios = (IMBALANCES[0], IMBALANCES[-1])
    study = BladeStudy(options, {"attention": ATTENTIONS, "imbalance": ratios})
    lines = {
        name.upper(): _get_mcc_by_imbalance(study, ratios, attention=name) for name in ATTENTIONS
    }
    checks = [
        _check_variant_wins("BLADE", lines, ratios[0]),
        _check_variant_wins("GC", lines, ratios[1]),
    ]
    return _build_result(study, "attention", "imbalance", lines, checks)


def run_ablation_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Measure the MCC that the cluster head and the attention module each add."""
    axes = {"head": ("cluster", "linear"), "attention": ("blade", "none"), "imbalance": (50,)}
    study = BladeStudy(options, axes)
    lines = {
        f"{head} head": {
            attention_type: study.get_mcc(head=head, attention=attention_type)
            for attention_type in ("blade", "none")
        }
        for head in ("cluster", "linear")
    }
    full_model_mcc = lines["cluster head"]["blade"].mean
    head_gain = full_model_mcc - lines["linear head"]["blade"].mean
    attention_gain = full_model_mcc - lines["cluster head"]["none"].mean
    checks = [
        ClaimCheck("The cluster head helps", "it does", f"it adds {head_gain:z.3f}", head_gain > 0),
        ClaimCheck(
            "Attention helps", "it does", f"it adds {attention_gain:z.3f}", attention_gain > 0
        ),
        ClaimCheck(
            "The head matters most",
            "it does",
            f"{head_gain:z.3f} against {attention_gain:z.3f}",
            head_gain > max(attention_gain, 0),
        ),
    ]
    return _build_result(study, "ablation", "attention", lines, checks, "The imbalance is 50:1.")


def run_window_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Test whether the longest window in `WINDOWS` gives the best MCC."""
    study = BladeStudy(options, {"window": WINDOWS})
    scores = {rows: study.get_mcc(window=rows) for rows in WINDOWS}
    best = max(scores, key=lambda rows: scores[rows].mean)
    observed = f"{best} is, with {scores[best]}; {WINDOWS[-1]} gives {scores[WINDOWS[-1]]}"
    check = ClaimCheck(
        f"A window of {WINDOWS[-1]} rows is best", "it is", observed, best == WINDOWS[-1]
    )
    span = "256 of BLADE's rows are 21 minutes, and 256 of ours 43 hours."
    return _build_result(study, "window", "window", {"BLADE": scores}, [check], span)


def _get_mcc_by_imbalance(
    study: BladeStudy, ratios: Sequence[int] = IMBALANCES, **filters: object
) -> dict[int, SeedStatistics]:
    return {ratio: study.get_mcc(imbalance=ratio, **filters) for ratio in ratios}


def _check_variant_wins(variant: str, lines: MccSeries, ratio: int) -> ClaimCheck:
    best_other = max(lines.keys() - {variant}, key=lambda name: (lines[name][ratio].mean, name))
    variant_mcc, other_mcc = lines[variant][ratio], lines[best_other][ratio]
    observed = f"{variant_mcc}; {best_other} {other_mcc}"
    return ClaimCheck(
        f"{variant} wins at {ratio}:1", "it does", observed, variant_mcc.mean > other_mcc.mean
    )


def _build_result(
    study: BladeStudy,
    name: str,
    axis_name: str,
    lines: MccSeries,
    checks: Sequence[ClaimCheck],
    *setup: str,
) -> ExperimentResult:
    figure, [panel] = create_panels(1, 1)
    plot_mcc_series(panel, lines)
    label_panel(panel, "Mean and range over seeds", axis_name, "test MCC")
    tables = {"mcc": build_mcc_table(axis_name, lines)}
    return ExperimentResult([*study.setup, *setup], tables, {name: figure}, checks, DIFFERENCES)
