"""GANT's experiments, each with the paper's claims as checks."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from bladenet.experiments.output import create_panels, label_panel
from bladenet.experiments.papers.gant.jobs import GantJob, JobMethod, Variant
from bladenet.experiments.papers.gant.scenarios import GantScenario
from bladenet.experiments.papers.gant.study import GantStudy, Ranking
from bladenet.experiments.papers.registry import ExperimentOptions
from bladenet.experiments.papers.results import ClaimCheck, ExperimentResult, ResultTable, TableCell
from bladenet.models.gant.generator import IMAGE_SIDE
from bladenet.primitives.tensors import Tensors

GANT = "GANT"
BASELINES = ("size × loss", "cosine", "L2", "Shapley", "committee")
REFERENCE = "test accuracy"
TARGET_SPEARMAN = 0.8
SPEARMAN_TOLERANCE = 0.02  # Correlations that differ by at most this count as equal.
MEAN_SCORE_TOLERANCE = 15  # On the scale from 0 to 100.
LOW_SAMPLE_COUNT, HIGH_SAMPLE_COUNT = 2, 10  # Samples per node: the paper's 120 and 600 in all.
PLOTTED_IMAGES_PER_CLASS = 16

DIFFERENCES = (
    "The images are JPEG copies of CIFAR-10, and the network is a small one.",
    "Every measure sees models that were trained from the initial weights, since any later model "
    "could be a copy of the aggregate. The paper scores the models of the last round.",
    "The score and the generator's loss are bladenet's repairs, and the forms of the baselines are "
    "its reading of the paper. The paper does not say what kind its noise is.",
    "A claim is tested on the mean over seeds. Where the ranges overlap, it may be down to chance.",
)
SCALED_DOWN_NOTE = (
    "Without --full, the groups by size hold 1000, 250 and 50 images, not 5000, 500 and 50, and "
    "the joint model trains far less."
)

Rankings = Mapping[str, Ranking]  # By measure.


def run_groups_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Test how GANT and the baselines rank groups by size, label noise and label coverage."""
    study = GantStudy(options)
    scenarios = list(study.scenarios.values())
    generated = {
        s.name: _build_jobs(study, "score_on_generated_images", s, Variant()) for s in scenarios
    }
    compared = {s.name: _build_jobs(study, "score_with_baselines", s) for s in scenarios}
    study.run_jobs(
        scenarios, [job for jobs in (*generated.values(), *compared.values()) for job in jobs]
    )
    rankings = {
        name: {
            GANT: Ranking(study.read_scores(jobs, "default")),
            "GANT, published formula": Ranking(study.read_scores(jobs, "published")),
            **{
                key: Ranking(study.read_scores(compared[name], key))
                for key in (*BASELINES, REFERENCE)
            },
        }
        for name, jobs in generated.items()
    }
    all_jobs = [job for jobs in generated.values() for job in jobs]
    copier, honest = study.read_scores(all_jobs, "copier"), study.read_scores(all_jobs, "default")
    size, noise, labels = rankings["size"], rankings["noise"], rankings["labels"][GANT]
    return ExperimentResult(
        setup=[
            *study.describe_setup(scenarios),
            "Test accuracy is no baseline, but what a federation with a real test set would see.",
        ],
        tables={
            **{s.name: _build_ranking_table(s, "measure", rankings[s.name]) for s in scenarios},
            "copier": _build_copier_table(copier, honest),
        },
        plots={
            "gant": _plot_groups(scenarios, rankings),
            "generated": _plot_images(
                study.job_runner.read_result(all_jobs[0]), study.job_runner.classes
            ),
        },
        checks=[
            _check_group_order("size", "49.2, 22.9, 6.7", size[GANT]),
            _check_target_spearman("size", size[GANT]),
            _check_measure_is_best(
                "No measure ranks the groups by size better than the committee", "committee", size
            ),
            _check_group_order("noise", "it does", noise[GANT]),
            _check_target_spearman("noise", noise[GANT]),
            _check_measure_is_best(
                "No baseline ranks the groups by noise better than GANT", GANT, noise
            ),
            ClaimCheck(
                f"By label coverage, the means are within {MEAN_SCORE_TOLERANCE}, the middle "
                "lowest",
                "similar, the middle group lowest",
                _format_means(labels),
                max(labels.means) - min(labels.means) <= MEAN_SCORE_TOLERANCE
                and labels.means[1] == min(labels.means),
            ),
            ClaimCheck(
                "A node that copies the joint model gains nothing by it",
                "",
                f"{copier[:, 1].mean():.3f}, and {copier[:, 2].mean():.3f} without copying",
                bool((copier[:, 1] <= copier[:, 2]).all()),
            ),
            ClaimCheck(
                "An untrained model scores below every honest node",
                "",
                f"in {(copier[:, 2] < honest.min(1)).sum()} of {len(copier)} cases",
                bool((copier[:, 2] < honest.min(1)).all()),
            ),
        ],
        differences=_list_differences(options),
    )


def run_ablation_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Ablate GANT's components on the noise scenario; nearly any measure ranks by size."""
    study = GantStudy(options)
    scenario, nodes = study.scenarios["noise"], study.job_runner.node_count
    fewer, more = (
        f"{nodes * sample_count} samples" for sample_count in (LOW_SAMPLE_COUNT, HIGH_SAMPLE_COUNT)
    )
    variants: dict[str, tuple[JobMethod, Variant, str]] = {
        GANT: ("score_on_generated_images", Variant(), "default"),
        fewer: ("score_on_generated_images", Variant(LOW_SAMPLE_COUNT), "default"),
        more: ("score_on_generated_images", Variant(HIGH_SAMPLE_COUNT), "default"),
        "no label shares": ("score_on_generated_images", Variant(), "accuracy"),
        "real samples only": ("score_on_real_images", Variant(guided=False), "default"),
        "real samples, relabelled": ("score_on_real_images", Variant(), "default"),
        "ordinary GAN": ("score_on_generated_images", Variant(guided=False), "default"),
        "published formula": ("score_on_generated_images", Variant(), "published"),
        "published generator": ("score_on_generated_images", Variant(published=True), "default"),
    }
    jobs = {
        name: _build_jobs(study, method, scenario, variant)
        for name, (method, variant, _) in variants.items()
    }
    study.run_jobs([scenario], [job for variant_jobs in jobs.values() for job in variant_jobs])
    rankings = {
        name: Ranking(study.read_scores(jobs[name], key)) for name, (*_, key) in variants.items()
    }
    baseline_spearman = rankings[GANT].spearman

    def build_check(name: str, claim: str, held: bool) -> ClaimCheck:
        return ClaimCheck(
            claim, "it is", f"{rankings[name].spearman} against {baseline_spearman}", held
        )

    worse = {
        fewer: f"With {fewer}",
        "no label shares": "With plain accuracy for the score",
        "real samples only": "On the real samples alone",
        "ordinary GAN": "With an ordinary, unfiltered GAN",
    }
    is_within_tolerance = (
        abs(rankings[more].spearman.mean - baseline_spearman.mean) <= SPEARMAN_TOLERANCE
    )
    return ExperimentResult(
        setup=[
            *study.describe_setup([scenario]),
            "Real samples have their owners' labels or, relabelled, those of the joint model.",
        ],
        tables={"ablation": _build_ranking_table(scenario, "variant", rankings)},
        plots={"gant-ablation": _plot_ablation(rankings)},
        checks=[
            build_check(
                more,
                f"With {more}, the ranking is as good, within {SPEARMAN_TOLERANCE}",
                is_within_tolerance,
            ),
            *(
                build_check(
                    name,
                    f"{description}, it is worse",
                    rankings[name].spearman.mean < baseline_spearman.mean - SPEARMAN_TOLERANCE,
                )
                for name, description in worse.items()
            ),
        ],
        differences=[
            *_list_differences(options),
            f"Worse means by more than {SPEARMAN_TOLERANCE} in Spearman.",
        ],
    )


def _build_jobs(
    study: GantStudy, method: JobMethod, scenario: GantScenario, variant: Variant | None = None
) -> list[GantJob]:
    return [GantJob(method, seed, scenario, variant) for seed in study.seeds]


def _list_differences(options: ExperimentOptions) -> list[str]:
    return [*DIFFERENCES, *[SCALED_DOWN_NOTE] * (not options.full)]


def _format_means(ranking: Ranking) -> str:
    return ", ".join(f"{mean:.1f}" for mean in ranking.means)


def _check_group_order(criterion: str, published: str, ranking: Ranking) -> ClaimCheck:
    seeds, ordered_count = len(ranking.scores), ranking.ordered_seed_count
    observed = f"{_format_means(ranking)}; {ordered_count} of {seeds} seeds"
    return ClaimCheck(
        f"GANT orders the groups by {criterion}, on every seed",
        published,
        observed,
        ordered_count == seeds,
    )


def _check_target_spearman(criterion: str, ranking: Ranking) -> ClaimCheck:
    spearman = ranking.spearman
    return ClaimCheck(
        f"Its Spearman by {criterion} is {TARGET_SPEARMAN} or more",
        "",
        str(spearman),
        spearman.mean >= TARGET_SPEARMAN,
    )


def _check_measure_is_best(claim: str, measure: str, rankings: Rankings) -> ClaimCheck:
    """Check that `measure` has the largest absolute Spearman; a reversed order is as useful."""
    strengths = {name: abs(rankings[name].spearman.mean) for name in (GANT, *BASELINES)}
    measure_strength = strengths.pop(measure)
    best_other = max(strengths, key=strengths.__getitem__)
    observed = f"{measure_strength:.3f}, and {strengths[best_other]:.3f} for {best_other}"
    return ClaimCheck(
        claim, "none does", observed, round(measure_strength, 3) >= round(strengths[best_other], 3)
    )


def _build_ranking_table(scenario: GantScenario, heading: str, rankings: Rankings) -> ResultTable:
    rows: list[Sequence[TableCell]] = [
        [
            name,
            *(f"{m:.1f} ± {d:.1f}" for m, d in zip(ranking.means, ranking.deviations, strict=True)),
            *(ranking.spearman.mean, ranking.spearman.minimum, ranking.spearman.maximum),
        ]
        for name, ranking in rankings.items()
    ]
    title = f"Groups by {scenario.name}: scores scaled from 0 to 100, and Spearman over seeds"
    return ResultTable(title, [heading, *scenario.labels, "Spearman", "lowest", "highest"], rows, 3)


def _build_copier_table(copier: NDArray[np.float64], honest: NDArray[np.float64]) -> ResultTable:
    scores = {
        "a copy of the joint model, if nobody checked": copier[:, 0],
        "a copy, against its commitment": copier[:, 1],
        "the untrained model that it committed to": copier[:, 2],
        "the best honest node": honest.max(1),
        "the worst honest node": honest.min(1),
    }
    rows: list[Sequence[TableCell]] = [
        [name, float(s.mean()), float(s.min()), float(s.max())] for name, s in scores.items()
    ]
    title = "A node without data, over all scenarios and seeds"
    return ResultTable(title, ["score of", "mean", "lowest", "highest"], rows, 3)


def _plot_groups(scenarios: Sequence[GantScenario], rankings: Mapping[str, Rankings]) -> Figure:
    figure, axes = create_panels(len(scenarios), 1)
    figure.set_size_inches(10, 2.8 * len(scenarios))
    for panel, scenario in zip(axes, scenarios, strict=True):
        shown = {name: rankings[scenario.name][name] for name in (GANT, *BASELINES, REFERENCE)}
        for group, name in enumerate(scenario.labels):
            for measure_index, ranking in enumerate(shown.values()):
                scores = ranking.scaled[:, group].ravel()
                x_positions = (
                    measure_index + 0.24 * (group - 1) + np.linspace(-0.08, 0.08, len(scores))
                )
                panel.plot(
                    x_positions,
                    scores,
                    ".",
                    ms=3,
                    color=f"C{group}",
                    label=name * (not measure_index),
                )
        ticks = [f"{name}\nρ = {ranking.spearman.mean:z.2f}" for name, ranking in shown.items()]
        panel.set_xticks(range(len(shown)), ticks)
        label_panel(panel, f"Groups by {scenario.name}; a dot is a node", "", "score, scaled")
        panel.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, markerscale=3)
    return figure


def _plot_ablation(rankings: Rankings) -> Figure:
    figure, [panel] = create_panels(1, 1)
    figure.set_size_inches(7, 3.8)
    for variant_index, ranking in enumerate(rankings.values()):
        spearman = ranking.spearman
        panel.plot(spearman.values, [variant_index] * len(spearman.values), ".", color="C0")
        panel.plot(spearman.mean, variant_index, "|", ms=14, color="C3")
    panel.axvline(rankings[GANT].spearman.mean, color="C3", lw=0.6)
    panel.set_yticks(range(len(rankings)), rankings)
    panel.invert_yaxis()
    label_panel(panel, "Groups by noise; a dot is a seed, a bar their mean", "Spearman", "")
    return figure


def _plot_images(generated: Tensors, classes: Sequence[str]) -> Figure:
    shown = classes[:20]
    image_grid = np.full(
        (len(shown), IMAGE_SIDE, PLOTTED_IMAGES_PER_CLASS * IMAGE_SIDE, 3), 255, np.uint8
    )
    for row in range(len(shown)):
        images = generated["pixels"][generated["labels"] == row]
        for column, image in enumerate(
            images[:: len(images) // PLOTTED_IMAGES_PER_CLASS or 1][:PLOTTED_IMAGES_PER_CLASS]
        ):
            image_grid[row, :, column * IMAGE_SIDE : (column + 1) * IMAGE_SIDE] = image
    figure, [panel] = create_panels(1, 1)
    figure.set_size_inches(9, 1 + len(shown) / 2)
    panel.imshow(np.concatenate(image_grid))
    panel.grid(False)
    panel.set_xticks([])
    panel.set_yticks(IMAGE_SIDE * (np.arange(len(shown)) + 0.5), shown, parse_math=False)
    label_panel(
        panel, "Generated images by the joint model's label, the least doubted first", "", ""
    )
    return figure
