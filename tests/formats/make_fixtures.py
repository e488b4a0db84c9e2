"""Creates fixture-NUMBER.tar.xz from this release's stored formats, for later releases to open.

It holds a run on Ganache, and a federation of three nodes on Anvil that was stopped with one
signature on a petition to admit a fourth. The data are simulated, and the money is play money.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from bladenet.chain.local import LocalChain
from bladenet.node.node_directory import NodeDirectory
from bladenet.storage.run_directory import RunDirectory
from tests.support.nodes import PASSWORD, find_free_port, wait_until
from tests.support.runs import build_command, run_bladenet

ROOT = Path(__file__).resolve().parents[2]
NODES = ("north", "south", "east")
SMALL_OPTIONS = ("--set=steps=10", "--set=validation_rows=64")
RUN_ROUNDS = 4  # A whole epoch, and the start of the next.
NODE_ROUNDS = 2
PREDICTED_ROWS = 300


def make_run() -> None:
    """Create and evaluate a small run on Ganache, in `run`."""
    size = ("--peers=3", f"--rounds={RUN_ROUNDS}", "--set=simulated_days=15", *SMALL_OPTIONS)
    run_bladenet("run", *size, "--processes=1", "--out=run")
    run_bladenet("evaluate", "run", "--processes=1")
    if not any(
        member["aggregated"] for member in RunDirectory(Path("run")).read_summary()["members"]
    ):
        sys.exit("No update entered the model, so an audit of this run would prove little.")


def make_federation(url: str) -> None:
    """Run a federation of `NODES` on the chain at `url`, and leave an admission proposal open."""
    for name in NODES:
        addresses = (f"--{use}=127.0.0.1:{find_free_port()}" for use in ("listen", "monitor"))
        run_bladenet("node", "init", name, "--name", name, "--data", f"{name}.csv", *addresses)
    run_bladenet("chain", "--rpc", url, *(f"--fund={name}" for name in NODES))
    applications = (f"{name}/application.json" for name in NODES[1:])
    options = ("--rounds=100", "--budget=5", "--set=pause_seconds=10", *SMALL_OPTIONS)
    run_bladenet(
        "federation", "create", "north", *applications, "--rpc", url, "--out=federation", *options
    )
    for name in NODES:
        run_bladenet("node", "join", name, "federation", "--rpc", url)
        node_directory = NodeDirectory(Path(name))
        movable = {"reading": {"data": f"../{name}.csv"}}
        node_directory.write_config(node_directory.read_config().model_copy(update=movable))
    north = NodeDirectory(Path("north"))
    with run_nodes(NODES):
        wait_until((north.model / "card.json").exists, 600, "a model")
        wait_until(
            lambda: any(north.store.iter_blocks(after=NODE_ROUNDS - 1)), 600, "the last round"
        )
    run_bladenet("node", "init", "west", "--name=west", "--data=west.csv")
    Path("west/application.json").rename("application.json")
    run_bladenet("federation", "admit", "north", "application.json", "--petition=petition.json")


@contextmanager
def run_nodes(names: tuple[str, ...]) -> Iterator[None]:
    """Run a node process for each of `names` until the context ends."""
    with ExitStack() as nodes:
        for name in names:
            node = nodes.enter_context(subprocess.Popen(build_command("node", "run", name)))
            nodes.callback(node.terminate)
        yield


def make_predictions() -> None:
    """Store the predictions of the run's and of a node's model on `PREDICTED_ROWS` rows."""
    lines = Path("north.csv").read_text().splitlines(keepends=True)
    Path("new.csv").write_text("".join(lines[: PREDICTED_ROWS + 1]))
    for directory in ("run", "north"):
        run_bladenet("predict", directory, "new.csv", f"--out=predicted/{directory}.csv")


def main() -> None:
    """Build the fixture archive with the number that the command line gives."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("number", type=int, help="1, and one more whenever a format is raised")
    archive = ROOT / "tests" / "formats" / f"fixture-{parser.parse_args().number}.tar.xz"
    if archive.exists():
        parser.error(f"{archive} exists, and one that was released must never change")
    os.environ["BLADENET_PASSWORD"] = PASSWORD
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        subprocess.run(
            [sys.executable, ROOT / "deploy" / "sample_data.py", *NODES, "west"], check=True
        )
        make_run()
        with LocalChain("anvil", Path("practice")) as chain:
            make_federation(chain.url)
        make_predictions()
        for name in ("east", "west"):  # Two members are a majority, so no more are kept.
            shutil.rmtree(name)
        for name in ("south", "east", "west"):
            Path(f"{name}.csv").unlink()
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".")
    print(f"{archive} has {archive.stat().st_size // 1000} kB.")


if __name__ == "__main__":
    main()
