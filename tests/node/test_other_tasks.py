"""Federations across hosts whose task has no sensors: images, and a user's own model."""

import subprocess
from pathlib import Path

import pytest
import torch

import bladenet
from bladenet.node.node_directory import NodeDirectory
from tests.cli.test_federation_input import FOUNDERS, _working_directory, assert_rejected, run_line  # noqa: F401
from tests.support import images, own
from tests.support.nodes import ENVIRONMENT, find_free_port, wait_until
from tests.support.runs import build_command

CREATE = f"federation create {' '.join(FOUNDERS)} --rpc URL --out federation --budget 1"
COLOURS = "--task classify --set images.classes=red,green,blue"


def init_funded_node(name, data, options):
    addresses = f"--listen 127.0.0.1:0 --monitor 127.0.0.1:{find_free_port()}"
    run_line(f"node init {name} --name {name} --data {data} {options} {addresses}")
    run_line(f"chain --rpc URL --fund {name}")


def run_federation(rounds, options):
    """Run until the first founder has published the last model, and return its audit."""
    run_line(f"{CREATE} --rounds {rounds} {options}")
    for name in FOUNDERS:
        run_line(f"node join {name} federation --rpc URL")
    environment = ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parents[2])}
    first, card = NodeDirectory(Path(FOUNDERS[0])), Path(FOUNDERS[0], "model/card.json")
    nodes = [
        subprocess.Popen(build_command("node", "run", name), env=environment) for name in FOUNDERS
    ]

    def has_the_last_model():
        assert all(node.poll() is None for node in nodes)
        last = card.exists() and next(first.store.iter_blocks(after=rounds - 1), None)
        return last and last.block.header.model.hex() in card.read_text()

    try:
        wait_until(has_the_last_model, 600)
    finally:
        for node in nodes:
            node.kill()
            node.wait()
    return bladenet.audit_folder(first.path)


def test_founders_must_list_their_classes_in_the_same_order():
    data = images.write_colour_dataset(Path("pictures"), images_per_class=3)
    assert_rejected(f"node init north --name north --data {data} --task classify", "images.classes")
    for name in FOUNDERS:
        init_funded_node(name, data, COLOURS)
    init_funded_node("odd", data, "--task classify --set images.classes=green,red,blue")
    assert_rejected(
        CREATE.replace("east", "odd"), r"""odd applied .*images.classes='\["red", "green"""
    )
    run_line(f"{CREATE} --set images.scenes=3")
    run_line("node join south federation --rpc URL")
    assert NodeDirectory(Path("south")).read_settings().images.classes == ("red", "green", "blue")


@pytest.mark.full
def test_owners_train_their_own_model_on_their_own_files():
    for part, name in enumerate(FOUNDERS):
        init_funded_node(
            name, own.write_rows(Path(f"{name}.csv"), part), "--task tests.support.own:sides"
        )
    report = run_federation(6, "--set steps=40")
    assert not report.findings and report.totals.credited > 5 * 10**16
    model = bladenet.load_weights(own.build_network(), FOUNDERS[0])
    unseen = torch.tensor(own.FEATURES[450:], dtype=torch.float32)
    assert (model(unseen).argmax(1).numpy() == own.QUADRANT_LABELS[450:]).mean() > 0.85


@pytest.mark.full
def test_owners_train_a_classifier():
    for seed, name in enumerate(FOUNDERS):
        init_funded_node(
            name, images.write_colour_dataset(Path(f"{name}-images"), seed=seed), COLOURS
        )
    assert not run_federation(3, "--set steps=10").findings


@pytest.mark.full
def test_owners_train_a_detector():
    for name in FOUNDERS:
        boxes = {f"{name}{number}": images.BOXES["a"] for number in range(6)}
        data = images.write_voc_dataset(Path(f"{name}-images"), boxes)
        init_funded_node(name, data, "--task detect --set images.classes=tower,nest")
    assert not run_federation(
        3, "--set steps=4 --set detect.width=96 --set detect.height=64"
    ).findings
