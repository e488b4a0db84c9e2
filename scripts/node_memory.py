"""Measures whether a node's memory grows. From the repository's root:

python -m scripts.node_memory [LAST_ROUND]
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil

from bladenet.chain.local import LocalChain
from bladenet.node.node_directory import NodeDirectory

BLADENET = str(Path(sys.executable).with_name("bladenet"))
NODE_NAMES = ("farm0", "farm1", "farm2", "farm3")
SAMPLE_COUNT = 10
TINY_SETTINGS = ("steps=3", "window=4", "batch_size=16", "validation_rows=32")


def run_bladenet(*arguments: str) -> None:
    """Run `bladenet` with `arguments`, discarding its standard output."""
    subprocess.run([BLADENET, *arguments], check=True, stdout=subprocess.DEVNULL)


def create_node(index: int, name: str) -> None:
    """Create the node directory `name` with 200 rows. Only node 0 prunes old rounds."""
    rows = (f"{t},{index + t % 7 + 9 * (t % 40 > 29)},{int(t % 40 > 29)}" for t in range(200))
    Path(f"{name}.csv").write_text("\n".join(["time,level,broken", *rows]))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        addresses = ("--listen=127.0.0.1:0", f"--monitor=127.0.0.1:{probe.getsockname()[1]}")
    data_options = (f"--data={name}.csv", "--task=series", "--label=broken")
    run_bladenet("node", "init", name, f"--name={name}", *data_options, *addresses)
    directory = NodeDirectory(Path(name))
    overrides = {"poll_seconds": 0.1, "keep_rounds": None if index else 8}
    directory.write_config(directory.read_config().model_copy(update=overrides))


def create_federation(url: str, rounds: int) -> None:
    """Create a federation of `NODE_NAMES` for `rounds` rounds on the chain at `url`."""
    for index, name in enumerate(NODE_NAMES):
        create_node(index, name)
    run_bladenet("chain", f"--rpc={url}", *(f"--fund={name}" for name in NODE_NAMES))
    members = (NODE_NAMES[0], *(f"{name}/application.json" for name in NODE_NAMES[1:]))
    settings = (f"--set={setting}" for setting in (*TINY_SETTINGS, f"rounds={rounds}", "budget=1"))
    run_bladenet("federation", "create", *members, f"--rpc={url}", "--out=federation", *settings)
    for name in NODE_NAMES:
        run_bladenet("node", "join", name, "federation", f"--rpc={url}")


def read_height(name: str) -> int:
    """Return the height in the health page of the node `name`; -1 unless it is up and healthy."""
    url = f"http://{NodeDirectory(Path(name)).read_config().monitor}/health"
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
            return int(json.load(response)["height"])
    except OSError:
        return -1


def main(last_round: int = 500) -> None:
    """Run a federation to `last_round`, and print each node's resident memory at intervals."""
    os.environ["BLADENET_PASSWORD"] = "only for this benchmark"
    interval, samples = max(last_round // SAMPLE_COUNT, 1), []
    with ExitStack() as stack:
        stack.enter_context(chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        create_federation(stack.enter_context(LocalChain("anvil", None)).url, last_round + 10)
        nodes = []
        for name in NODE_NAMES:
            node = subprocess.Popen([BLADENET, "node", "run", name], stderr=subprocess.DEVNULL)
            nodes.append(stack.enter_context(node))
            stack.callback(node.kill)
        for height in range(interval, last_round + 1, interval):
            while read_height(NODE_NAMES[0]) < height:
                if exited := [node for node in nodes if node.poll() is not None]:
                    sys.exit(f"{exited[0].args!r} exited with {exited[0].returncode}")
                time.sleep(1)
            samples.append(sizes := [psutil.Process(node.pid).memory_info().rss for node in nodes])
            print(f"round {height}:", *(f"{size / 10**6:.1f}" for size in sizes), "MB", flush=True)
    pairs = zip(samples[0], samples[-1], strict=True)
    print(f"largest growth: {max(last / first for first, last in pairs):.3f} times")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
