"""Reads a run's stored summary and evaluation for the report."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct, field

from bladenet.data.task19 import WEAK_LABELS_DESCRIPTION
from bladenet.errors import BadInput, UnsupportedFormatVersionError
from bladenet.evaluation import stored
from bladenet.experiments.sweeps.results import SCORE_TITLES, select_score_key
from bladenet.report.source import ReportSource
from bladenet.settings import apply_mapping_file
from bladenet.storage.files import VersionedDocument, read_versioned
from bladenet.storage.run_directory import SUMMARY_FORMAT_VERSION, RunDirectory
from bladenet.tasks import get_task_spec

SCORE_SCALES = {
    "mcc": "1 is perfect, 0 is guessing",
    "map50": "1 is perfect, 0 finds nothing",
    "quality": "1 is perfect",
    "accuracy": "the share that is right",
    "r2": "1 is perfect, 0 is always giving the mean",
    "loss": "lower is better",
}
SCORE_NAMES = {"f1": "F1", "quality": "The task's metric"}


class MemberSummary(Struct):
    """An element of `members` in summary.json."""

    address: str
    hostile: bool
    name: str = ""
    share: float | None = None
    received: float | None = None


class ClientSummary(Struct):
    """An element of `parties` in summary.json: a client and its model's test scores."""

    name: str
    test: dict[str, float | None]


class GantMemberSummary(Struct):
    """One member's GANT score in summary.json."""

    name: str
    score: float
    share: float
    flagged: bool
    flaw: str | None


class GantSummary(Struct):
    """The GANT scores in summary.json."""

    samples: int
    test_images: dict[str, int]
    scarce_classes: list[str]
    members: list[GantMemberSummary]


class HeadlineScore(NamedTuple):
    """The task's main score, with its display name and a description of its scale."""

    key: str
    name: str
    score: float
    scale: str


class StoredSummary(VersionedDocument):
    """The keys of summary.json that the report shows."""

    source: str
    model_digest: str
    test: dict[str, float | None]
    updates: dict[str, int]
    members: list[MemberSummary]
    parties: list[ClientSummary] = field(default_factory=list)
    gant: GantSummary | None = None
    gant_earlier: GantSummary | None = None  # The scores that this run was paid by.

    @property
    def headline(self) -> HeadlineScore | None:
        """The task's main score, or None if it is undefined."""
        score = self.test.get(key := select_score_key(self.test))
        return (
            None
            if score is None
            else HeadlineScore(key, _format_score_name(key), score, SCORE_SCALES[key])
        )

    @property
    def scores(self) -> list[tuple[str, float | None]]:
        """The display name and value of each test score."""
        return [
            (_format_score_name(key), score) for key, score in self.test.items() if key != "rows"
        ]

    def describe_test_size(self, task: str) -> str:
        """Return the size of the test set in words: images or rows, according to `task`."""
        rows, unit = self.test.get("rows"), "image" if get_task_spec(task).has_images else "row"
        if rows is None:
            return "data"
        return f"one {unit}" if rows == 1 else f"{rows:,.0f} {unit}s"

    @property
    def client_rows(self) -> list[tuple[ClientSummary, MemberSummary]]:
        """Each client, paired with its entry in `members`."""
        members = {member.name: member for member in self.members if member.share is not None}
        return [(client, members[client.name]) for client in self.parties if client.name in members]


@dataclass(frozen=True)
class StoredResults:
    """The source of a run's labels, and its summary and evaluation if it has them."""

    labels: Literal["simulated", "weak", "given"]
    summary: StoredSummary | None
    evaluation: stored.Evaluation | None

    @property
    def hostile(self) -> set[str]:
        """The addresses of the members that the summary marks as hostile."""
        members = self.summary.members if self.summary else []
        return {member.address for member in members if member.hostile}


def read_results(source: ReportSource) -> StoredResults:
    """Read the summary of `source`, and its evaluation if that is of the same model."""
    run_directory, settings = RunDirectory(source.path), source.settings
    summary = _read_optional(run_directory.summary, StoredSummary, SUMMARY_FORMAT_VERSION)
    evaluation = _read_optional(
        run_directory.path / stored.EVALUATION_FILE, stored.Evaluation, stored.FORMAT_VERSION
    )
    if evaluation and not (summary and summary.model_digest == evaluation.model_digest):
        evaluation = None
    with suppress(BadInput):  # The mapping file may have moved.
        settings = apply_mapping_file(settings)
    if settings.data is None and settings.task_spec.has_sensor_data:
        return StoredResults("simulated", summary, evaluation)
    weak = summary.source.endswith(WEAK_LABELS_DESCRIPTION) if summary else settings.weak_labels
    return StoredResults("weak" if weak else "given", summary, evaluation)


def _format_score_name(key: str) -> str:
    if key.startswith("ap50_"):
        return f"AP@0.5 of {key.removeprefix('ap50_')}"
    name = (SCORE_TITLES | SCORE_NAMES).get(key, key.replace("_", " "))
    return name.capitalize() if name.islower() else name


def _read_optional[Stored: VersionedDocument](
    path: Path, struct_type: type[Stored], max_version: int
) -> Stored | None:
    """Return None if `path` is missing or corrupt; the audit reports a corrupt summary."""
    try:
        return read_versioned(path, struct_type, max_version)
    except UnsupportedFormatVersionError:
        raise
    except BadInput:
        return None
