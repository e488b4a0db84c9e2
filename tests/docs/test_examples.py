"""Runs the examples of each page of the manual, in a directory of small sample files.

Every block fenced `sh` or `python` is run, and one with `title="NAME"` is first written to that
file. Of a block fenced `sh untested`, test_links.py still checks the commands and options.
"""

import re
import shutil

import polars as pl
import pytest

from bladenet.data.simulator import simulate_farm
from tests.docs.example_runner import run_line, run_page_examples
from tests.support.images import write_colour_dataset
from tests.support.pages import MANUAL, ROOT, MarkdownPage, get_page_name
from tests.support.scenes import require_backbone, write_scene_dataset

TURBINES, DAYS = 6, 20
SAMPLE_RUN = "bladenet run --data exports --events icing.csv --rounds 10 --out runs/farm"


def write_farm(directory):
    (directory / "exports").mkdir()
    periods = []
    for number, record in enumerate(simulate_farm(TURBINES, DAYS, seed=0), 1):
        time = pl.from_epoch(pl.Series("time", record.seconds.astype(int)))
        rows = pl.DataFrame(record.values, list(record.channels), orient="row")
        rows.insert_column(0, time).write_csv(directory / "exports" / f"T{number:02}.csv")
        labelled_times = pl.DataFrame({"time": time, "iced": record.labels == 1})
        periods.append(
            labelled_times.with_columns(period_id=pl.col("iced").rle_id())
            .filter("iced")
            .group_by("period_id", maintain_order=True)
            .agg(start=pl.col("time").min(), end=pl.col("time").max())
            .select(pl.lit(f"T{number:02}").alias("turbine"), "start", "end")
        )
    pl.concat(periods).write_csv(directory / "icing.csv")
    shutil.copy(directory / "exports" / "T01.csv", directory / "new.csv")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    write_farm(directory)
    write_scene_dataset(directory / "insulators", 30)
    write_colour_dataset(directory / "photos", 30)
    shutil.copytree(ROOT / "examples", directory / "examples")
    run_line(SAMPLE_RUN, directory)
    return directory


def has_examples(path):
    return any(block.kind in ("sh", "python") for block in MarkdownPage(path).blocks)


@pytest.mark.parametrize("path", [*filter(has_examples, MANUAL)], ids=get_page_name)
def test_the_examples_work_as_written(path, samples, tmp_path):
    page = MarkdownPage(path)
    shell_text = "".join(block.text for block in page.blocks if block.kind == "sh")
    if "--task detect" in shell_text:
        require_backbone()
    shutil.copytree(samples, tmp_path, dirs_exist_ok=True)
    if re.search(r"--out runs/farm(\s|$)", shell_text):
        shutil.rmtree(tmp_path / "runs")
    run_page_examples(page, tmp_path)
