"""The result types of experiments, and their output files."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from bladenet.experiments.output import write_csv, write_png
from bladenet.storage.files import write_json

TableCell = str | int | float


@dataclass(frozen=True)
class SeedStatistics:
    """The `values` of one metric, one per seed."""

    values: Sequence[float]

    @property
    def mean(self) -> float:
        """The mean over seeds."""
        return fmean(self.values)

    @property
    def minimum(self) -> float:
        """The minimum over seeds."""
        return min(self.values)

    @property
    def maximum(self) -> float:
        """The maximum over seeds."""
        return max(self.values)

    def __str__(self) -> str:
        return f"{self.mean:z.3f} ({self.minimum:z.2f} to {self.maximum:z.2f})"


@dataclass(frozen=True)
class ResultTable:
    """A titled table, which is printed and written as CSV."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    decimals: int = 2  # When printed. Files keep every digit.


@dataclass(frozen=True)
class ClaimCheck:
    """A claim and its computed verdict. `held` being False is a result, not an error."""

    claim: str
    published: str  # The paper's figure, or empty where the claim is bladenet's own.
    ours: str
    held: bool


@dataclass(frozen=True)
class ExperimentResult:
    """The output of an experiment. The keys of `tables` and `plots` name their files."""

    setup: Sequence[str]
    tables: Mapping[str, ResultTable]
    plots: Mapping[str, Figure]
    checks: Sequence[ClaimCheck]
    differences: Sequence[str]


def write_result(
    result: ExperimentResult, metadata: Mapping[str, TableCell], output_directory: Path
) -> None:
    """Write a CSV per table, a PNG per plot, and `result.json`, which starts with `metadata`."""
    for name, table in result.tables.items():
        write_csv(output_directory / f"{name}.csv", table.columns, table.rows)
    for name, figure in result.plots.items():
        write_png(output_directory / f"{name}.png", figure)
    summary = {
        **metadata,
        "setup": result.setup,
        "checks": [asdict(check) for check in result.checks],
        "differences": result.differences,
        "tables": {name: asdict(table) for name, table in result.tables.items()},
    }
    write_json(output_directory / "result.json", summary)
