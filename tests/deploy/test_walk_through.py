"""Runs the commands of deploy/walk-through.md in one shell, and waits where a reader would."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from bladenet.audit.node import audit_node
from bladenet.chain.rpc import RpcClient
from bladenet.node.membership.overview import build_overview
from bladenet.node.node_directory import NodeDirectory
from bladenet.storage.keystore import read_keystore, write_keystore
from tests.support.nodes import find_free_port, wait_until
from tests.support.pages import MarkdownPage

DEPLOY = Path(__file__).parents[2] / "deploy"
PASSWORD = "only for practice"
ETHER = 10**18
PORT = re.compile(r"(?:(?<=127\.0\.0\.1:)|(?<=--port ))\d+")


def read_sections():
    """Each heading's commands. Only the ports change, since the document's may be taken."""
    spare = cache(lambda _: str(find_free_port()))
    commands = defaultdict(str)
    for block in MarkdownPage(DEPLOY / "walk-through.md").blocks:
        commands[block.heading] += PORT.sub(lambda port: spare(port[0]), block.text)
    return commands


def reduce_keystore_work_factor(keystore):
    """Each unlocking takes a second by design. West's key keeps that."""
    write_keystore(keystore, read_keystore(keystore, PASSWORD), PASSWORD, guessable=False)


class WalkThroughShell:
    def __init__(self, root):
        self.remaining_sections, self._output_path = read_sections(), root / "screen.txt"
        (root / "deploy").symlink_to(DEPLOY)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        with self._output_path.open("w") as screen:
            self.shell = subprocess.Popen(
                ["bash", "-eu"],
                cwd=root,
                env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
                text=True,
                start_new_session=True,
            )

    def run_section(self, title):
        """Returns what the section printed."""
        assert title == next(iter(self.remaining_sections)), (
            "the test must follow the document's order"
        )
        start = len(self.read_output())
        print(
            self.remaining_sections.pop(title),
            f"echo 'end of {title}'",
            file=self.shell.stdin,
            flush=True,
        )
        self.wait_for_output(f"end of {title}")
        return self.read_output()[start:]

    def wait_for_output(self, text):
        wait_until(lambda: text in self.read_output() or self.shell.poll() is not None, 600, text)
        assert text in self.read_output(), self.read_output()

    def read_output(self):
        return self._output_path.read_text()


@pytest.fixture
def session(tmp_path):
    reader = WalkThroughShell(tmp_path)
    with reader.shell:
        yield reader
        with suppress(ProcessLookupError):
            os.killpg(reader.shell.pid, signal.SIGKILL)


def test_the_walk_through_works_as_written(session, tmp_path):
    home = tmp_path / "runs" / "practice"
    north, west = NodeDirectory(home / "north"), NodeDirectory(home / "west")

    def get_overview():
        return build_overview(north.read_federation_file(), north.get_rpc_url())

    def get_logged_height(company):
        log = home / f"{company}.log"  # The shell opens it after it has gone on to the next line.
        *lines, _unfinished = (log.read_text() if log.exists() else "").split("\n")
        events = [json.loads(line) for line in lines]
        assert not [event for event in events if event["level"] == "error"]
        return max((event["height"] for event in events if event["event"] == "block"), default=0)

    def get_statuses():
        return {member["name"]: member["status"] for member in get_overview()["members"]}

    assert session.run_section("Make keys").count("labelled samples") == 3
    for company in ("north", "south", "east"):
        reduce_keystore_work_factor(NodeDirectory(home / company).keystore)
    session.run_section("Start a chain")
    session.wait_for_output("rpc http")
    assert session.run_section("Found the federation").count("1000 rounds") == 4
    session.run_section("Run")
    wait_until(
        lambda: min(map(get_logged_height, ("north", "south", "east"))),
        description="the first block",
    )

    shown = session.run_section("Look, and add money")
    assert "dials out" in shown
    assert '"members": 3' in shown
    assert re.search(r"The escrow now holds 7\.\d+ ETH", shown)

    admission = session.run_section("Admit a fourth")
    assert re.search(r"1 of 2 signatures.*Done: admit west", admission, re.S)
    wait_until(
        lambda: get_logged_height("west") and get_statuses()["west"] == "active",
        description="West's stake",
    )

    assert "is free after" in session.run_section("One leaves")
    left_at = get_overview()["height"]
    # The round under way was dealt before West staked or East left, and the next one after.
    wait_until(lambda: get_logged_height("west") > left_at + 1, 400, "a round without East")
    assert get_statuses() == {
        "north": "active",
        "south": "active",
        "east": "gone",
        "west": "active",
    }
    assert "west" in session.run_section("Audit")
    assert (north.model / "card.json").exists()

    assert "Done: close" in session.run_section("Close and withdraw")
    report = audit_node(west)
    assert not report.findings
    assert (report.totals.funded, report.totals.staked) == (7.5 * ETHER, 4 * ETHER)
    assert (
        RpcClient(north.get_rpc_url()).get_balance(north.read_federation_file().domain.contract)
        < 10
    )  # Rounding, in wei.

    session.run_section("Stop")
    assert not session.remaining_sections
    assert min(map(get_logged_height, ("north", "south", "west"))) > get_logged_height("east")
    assert "Traceback" not in session.read_output()
