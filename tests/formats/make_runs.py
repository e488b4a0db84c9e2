"""Creates runs-VERSION.tar.xz: one directory of each kind that `run` and `robustness` write.

It calls only the command line, so `--executable` can be any release of bladenet. All data are
simulated or drawn.
"""

import argparse
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import polars as pl

from tests.support.images import write_colour_dataset
from tests.support.runs import BLADENET
from tests.support.scenes import write_scene_dataset

ROOT = Path(__file__).resolve().parents[2]
TURBINES = ("north", "south", "east")
CLASSIFY = (
    "--task=classify --data=photos --rounds=4 --set=classify.side=16 --set=classify.filters=4 "
    "--set=batch_size=8 --set=steps=15"
)
CUSTOM = "--task=custom_task:task --peers=5 --rounds=4 --set=steps=40 --set=learning_rate=0.05"
RUN_OPTIONS = {
    "classification": CLASSIFY,
    "gant": (
        f"{CLASSIFY} --set=gant.score=true --set=gant.consent=east,north --set=gant.steps=10 "
        "--set=gant.turns=1 --set=gant.per_class=10"
    ),
    "model-fair": f"{CLASSIFY} --incentive=model-fair --set=contribution=size",
    "detection": (
        "--task=detect --data=scenes --peers=3 --rounds=8 --set=detect.width=96 "
        "--set=detect.height=64 --set=detect.filters=16 --set=steps=20 --set=batch_size=4 "
        "--set=learning_rate=0.01 --set=validation_rows=6"
    ),
    "custom": CUSTOM,
}
INTERRUPTED_OPTIONS = (
    "--data=exports --events=events.csv --rounds=6 --set=steps=10 --set=validation_rows=64"
)
INTERRUPTED_UPDATE_COUNT = 3
EVENTS_END = "2023-11-27"  # Two days before the last row.
SWEEP_OPTIONS = f"{CUSTOM} --attack=sign-flip --attackers=0,0.4 --defence=default --seeds=1"
PREDICTION_INPUTS = {
    "classification": "photos/north",
    "gant": "photos/north",
    "model-fair/parties/centre": "photos/north",
    "detection": "scenes/images",
}
CUSTOM_TASK = """\
import torch

import bladenet

x = torch.randn(500, 8, generator=torch.Generator().manual_seed(0))
task = bladenet.TorchTask(model=lambda: torch.nn.Linear(8, 2), data=(x, x[:, 0] > 0))
"""


def write_turbine_exports():
    """Write exports with no label column, and an event list that ends before their last row."""
    subprocess.run([sys.executable, ROOT / "deploy" / "sample_data.py", *TURBINES], check=True)
    Path("exports").mkdir()
    events = []
    for name in TURBINES:
        rows = pl.read_csv(file := Path(f"{name}.csv"))
        file.unlink()
        rows.drop("icing").write_csv("exports" / file)
        episodes = rows.with_columns(episode=pl.col("icing").rle_id()).filter(icing=1)
        spans = episodes.group_by("episode", maintain_order=True).agg(
            turbine=pl.lit(name), start=pl.min("time"), end=pl.max("time")
        )
        events.append(spans.drop("episode"))
    pl.concat(events).filter(pl.col("end") < EVENTS_END).write_csv("events.csv")


def write_inputs():
    write_turbine_exports()
    for seed, owner in enumerate((*TURBINES, "west", "centre")):
        write_colour_dataset(Path("photos", owner), 16, seed=seed)
    write_scene_dataset(Path("scenes"), 20)
    Path("custom_task.py").write_text(CUSTOM_TASK)


def create_interrupted_run(executable):
    options = f"run {INTERRUPTED_OPTIONS} --processes=1 --out=interrupted".split()
    with subprocess.Popen([executable, *options]) as process:
        while len([*Path("interrupted/tensors").glob("*")]) <= INTERRUPTED_UPDATE_COUNT:
            if process.poll() is not None:
                sys.exit(f"The run exited with {process.returncode} before it was interrupted.")
        process.kill()
    # The audit waits until the killed run's chain has stopped.
    subprocess.run([executable, "audit", "interrupted"], check=True)


def create_directories(executable):
    create_interrupted_run(executable)
    command_lines = [
        *(f"run {options} --processes=1 --out={name}" for name, options in RUN_OPTIONS.items()),
        f"robustness {SWEEP_OPTIONS} --out=sweep",
        *(
            f"predict {model} {images} --out=predicted/{Path(model).name}.csv"
            for model, images in PREDICTION_INPUTS.items()
        ),
    ]
    for command_line in command_lines:
        subprocess.run([executable, *command_line.split()], check=True)


def exclude_derived_files(member):
    return None if member.name.endswith((".drawings", "__pycache__")) else member


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", type=int, help="the format version that the executable writes")
    parser.add_argument("--executable", default=BLADENET, help="the absolute path of bladenet")
    arguments = parser.parse_args()
    archive_path = Path(__file__).resolve().with_name(f"runs-{arguments.version}.tar.xz")
    if archive_path.exists():
        parser.error(f"{archive_path} exists, and a released archive must never change")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_inputs()
        create_directories(arguments.executable)
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(".", filter=exclude_derived_files)


if __name__ == "__main__":
    main()
