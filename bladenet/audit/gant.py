"""Repeats a run's GANT scoring from the recorded random state."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from bladenet.audit.findings import Finding
from bladenet.audit.report import AuditReport
from bladenet.consensus.ledger import LedgerState
from bladenet.errors import BadInput
from bladenet.gant.entries import GantDirectory
from bladenet.gant.scoring import GantScorer, collect_flaws, describe_platform, to_tensors
from bladenet.incentives.parameters import PPM
from bladenet.models.classification.task import LabelledImages
from bladenet.models.gant.generator import IMAGE_SIDE
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.storage.files import read_tensors
from bladenet.storage.scoresheet import SCORES_FILE, Scoresheet, read_scores

# GAN training amplifies a rounding difference into different images, as another seed would. So on
# another platform, the audit measures the spread of the scores over this many seeds.
REPEAT_COUNT = 6
# Multiplies the largest deviation of a repeat from the mean. For normal, fully correlated scores,
# about one honest run in a thousand would exceed the tolerance.
TOLERANCE_FACTOR = 5
MIN_TOLERANCE = 0.1  # As a fraction of a uniform share.
MAX_TIED_PREDICTIONS = 2  # Rounding may flip this many predictions on the stored images.

ModelsByAddress = Mapping[Address, Tensors | str]


def audit_scoring(
    run_path: Path,
    state: LedgerState,
    initial_model: Tensors,
    global_model: Tensors,
    report: AuditReport,
) -> None:
    """Repeat the GANT scoring of `run_path`, and add its checks and findings to `report`.

    `initial_model` and `global_model` are the run's first and final models.
    """
    gant_directory = GantDirectory(run_path)
    scoring = GantScorer(gant_directory, state, initial_model, global_model)
    sheet = read_scores(gant_directory.path / SCORES_FILE).sheet
    order = [member_score.address for member_score in sheet.marks]
    if sorted(order) != sorted(state.genesis.by_address):
        raise BadInput(f"{gant_directory.path / SCORES_FILE} does not list this run's members")
    stored = _read_test_set(gant_directory.test_set_path, sheet, len(scoring.classes))
    reveals = {member_score.address: member_score.reveal for member_score in sheet.marks}
    models = {node: scoring.verify_reveal(node, reveals[node]) for node in scoring.entries}
    recorded = {
        member_score.address: member_score.score_ppm
        for member_score in sheet.marks
        if member_score.address in models
    }
    findings = list(
        _compare_score_sheets(
            sheet, scoring.build_scoresheet(order, reveals, collect_flaws(models), recorded, stored)
        )
    )
    repeated = scoring.generate_test_set(scoring.derive_seed())
    is_same_test_set = to_tensors(repeated).digest == sheet.test_set
    is_same_platform = sheet.platform == describe_platform()
    min_class_count = min(filter(None, np.bincount(stored.labels)), default=1)
    tolerance_ppm = 0 if is_same_platform else MAX_TIED_PREDICTIONS * PPM // min_class_count
    for node, expected in zip(models, scoring.score_models(models, stored), strict=True):
        if abs(expected - recorded[node]) > tolerance_ppm:
            detail = f"its model scores {expected / PPM:.6f}, not {recorded[node] / PPM:.6f}"
            findings.append(Finding(None, node, "WrongScore", detail))
    report.checked.append(
        f"GANT: {len(models)} models against their commitments in the genesis, and their scores "
        f"on the {len(stored)} generated images"
    )
    if is_same_test_set:
        report.checked.append("that the recorded random state generates those images, bit for bit")
    elif is_same_platform:
        detail = "the recorded random state generates other images on a like machine"
        findings.append(Finding(None, None, "WrongTestSet", detail))
    else:
        counts = scoring.evaluator.calculate_confusion(global_model, stored)
        if counts.sum() - counts.trace() > MAX_TIED_PREDICTIONS:
            detail = "the stored images do not have the labels that the final model gives them"
            findings.append(Finding(None, None, "WrongTestSet", detail))
        findings += _find_outliers(
            scoring, models, [recorded[node] for node in models], repeated, report
        )
    report.findings += findings


def _read_test_set(file: Path, sheet: Scoresheet, class_count: int) -> LabelledImages:
    tensors = read_tensors(file)
    if tensors.digest == sheet.test_set and set(tensors) == {"pixels", "labels"}:
        pixels, labels = tensors["pixels"], tensors["labels"]
        if (
            (pixels.dtype.name, labels.dtype.name, labels.ndim) == ("uint8", "int64", 1)
            and pixels.shape == (len(labels), IMAGE_SIDE, IMAGE_SIDE, 3)
            and ((labels >= 0) & (labels < class_count)).all()
        ):
            return LabelledImages(pixels, labels)
    raise BadInput(f"{file} is not the test set that the scores name")


def _compare_score_sheets(recorded: Scoresheet, expected: Scoresheet) -> Iterator[Finding]:
    for key, value in asdict(expected).items():
        if key not in ("platform", "marks") and value != getattr(recorded, key):
            yield Finding(None, None, "WrongScoresheet", f"its '{key}' is not that of this run")
    for recorded_score, expected_score in zip(recorded.marks, expected.marks, strict=True):
        if expected_score.flaw != recorded_score.flaw:
            detail = f"by the stored files, {expected_score.flaw or 'its model is sound'}"
            yield Finding(None, expected_score.address, "WrongEntry", detail)
        elif expected_score != recorded_score:
            detail = "its name, data or flag does not follow from the entries and the scores"
            yield Finding(None, expected_score.address, "WrongScoresheet", detail)


def _find_outliers(
    scoring: GantScorer,
    models: ModelsByAddress,
    recorded: Sequence[int],
    repeated: LabelledImages,
    report: AuditReport,
) -> list[Finding]:
    sets = [
        repeated,
        *(scoring.generate_test_set(scoring.derive_seed(n)) for n in range(1, REPEAT_COUNT)),
    ]
    repeats = np.array(
        [_normalize_to_mean_one(scoring.score_models(models, test_set)) for test_set in sets]
    )
    mean_shares = repeats.mean(0)
    tolerance = max(TOLERANCE_FACTOR * np.abs(repeats - mean_shares).max(), MIN_TOLERANCE)
    deviations = np.abs(_normalize_to_mean_one(recorded) - mean_shares)
    report.checked.append(
        f"that on {REPEAT_COUNT} test sets generated here, "
        "shares differ from the recorded ones by at "
        f"most {deviations.max():.2f} of an even share, where chance allows {tolerance:.2f}"
    )
    report.trusted.append(
        "that the stored images are the generator's: the run's CPU or libraries round differently"
    )
    return [
        Finding(
            None, node, "UnlikelyScore", f"its share is {deviation:.2f} of an even one from ours"
        )
        for node, deviation in zip(models, deviations, strict=True)
        if deviation > tolerance
    ]


def _normalize_to_mean_one(scores: Sequence[int]) -> NDArray[np.float64]:
    return np.array(scores, np.float64) * len(scores) / (sum(scores) or 1)
