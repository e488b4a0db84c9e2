"""Federations of real `bladenet node run` processes, made with the product's own functions."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.events import MemberProfile
from bladenet.chain.rpc import RpcClient
from bladenet.cli.main import app
from bladenet.node.config import parse_config
from bladenet.node.membership import deployment, enrolment
from bladenet.node.membership.clients import create_client_contact
from bladenet.node.membership_request import MembershipRequest
from bladenet.node.node_directory import NodeDirectory
from bladenet.primitives.signing import SigningKey
from bladenet.storage.keystore import write_keystore
from tests.support.runs import build_command

PASSWORD = "for tests"
ENVIRONMENT = os.environ | {"BLADENET_PASSWORD": PASSWORD}
TINY_SETTINGS = {"task": "series", "steps": 3, "window": 4, "batch_size": 16, "validation_rows": 32}
ROW_COUNT = 200


def invoke_cli(*arguments):
    """Run the command in this process, which avoids repeating its imports."""
    return app([*map(str, arguments)], standalone_mode=False)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_seconds=180, description="the condition"):
    """Poll `condition` and return its first true result. The timeout only ends a hung test."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{description} did not come about"
        time.sleep(0.1)
    return result


def write_rows(file, number, rows=ROW_COUNT):
    lines = (f"{t},{number + t % 7 + 9 * (t % 40 > 29)},{int(t % 40 > 29)}" for t in range(rows))
    file.write_text("\n".join(["time,level,broken", *lines]))


class NodeProcess:
    """`prefix` goes before the command, as `ip netns exec NAME` would."""

    def __init__(self, root, name, number, prefix=(), **config):
        self.name, self.prefix, self.process = name, list(prefix), None
        self.directory, self.data = NodeDirectory(root / name), root / f"{name}.csv"
        self.log_file, self.key = root / f"{name}.log", SigningKey(os.urandom(32))
        write_rows(self.data, number)
        defaults = {
            "listen": "127.0.0.1:0",
            "monitor": f"127.0.0.1:{find_free_port()}",
            "poll_seconds": 0.2,
        }
        reading = {"data": str(self.data), "label": "broken"}
        self.directory.path.mkdir()
        self.directory.write_config(
            parse_config({"name": name, "reading": reading} | defaults | config)
        )
        write_keystore(self.directory.keystore, self.key, PASSWORD, guessable=False)
        address, profile = f"0x{self.key.address.hex()}", MemberProfile(name, ROW_COUNT, 2)
        contact = create_client_contact(self.key)
        self.membership_request = MembershipRequest(1, address, profile, ("level",), {}, contact)

    def start(self):
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                [*self.prefix, *build_command("node", "run", self.directory.path)],
                stderr=log,
                env=ENVIRONMENT,
            )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        status, self.process = self.process.wait(60), None
        return status

    def fetch_page(self, path):
        url = f"http://{self.directory.read_config().monitor}{path}"
        try:
            return build_opener(ProxyHandler({})).open(url, timeout=10).read().decode()
        except HTTPError as unhealthy:
            return unhealthy.read().decode()
        except OSError:
            assert not self.process or self.process.poll() is None, self.log_file.read_text()
            return ""

    def get_health(self):
        return {"height": -1, "closed": False} | json.loads(self.fetch_page("/health") or "{}")

    def read_log(self, event=None):
        lines = (line for line in self.log_file.read_text().splitlines() if line.startswith("{"))
        return [entry for entry in map(json.loads, lines) if event in (None, entry["event"])]


def assert_reports_lost_membership(node, reason):
    cause = wait_until(lambda: node.get_health().get("troubles", {}).get("membership"))
    assert reason in cause
    entry = node.read_log("not a member")[-1]
    assert (entry["level"], entry["cause"]) == ("error", cause)
    with pytest.raises(HTTPError) as response:
        build_opener(ProxyHandler({})).open(f"http://{node.directory.read_config().monitor}/health")
    response.value.close()
    assert response.value.code == 503


class NodeCluster(ExitStack):
    """A federation of `NodeProcess` objects, which it kills on exit."""

    def __init__(self, root, url):
        super().__init__()
        self.root, self.url, self.nodes = root, url, []
        self.path = root / "federation"

    def add_node(self, wei=10**19, **config):
        node = NodeProcess(self.root, f"farm{len(self.nodes)}", len(self.nodes), **config)
        DevChainClient(RpcClient(self.url)).fund_account(node.key.address, wei)
        self.nodes.append(node)
        self.callback(node.kill)
        if self.path.exists():
            enrolment.join_federation(node.directory, self.path, self.url)
        return node

    def create_federation(self, **settings):
        requests, first = [node.membership_request for node in self.nodes], self.nodes[0]
        shared = deployment.build_shared_settings(
            TINY_SETTINGS | {"budget": 1} | settings, requests
        )
        self.federation_file = deployment.create_federation(
            first.directory, first.key, requests, shared, url=self.url, out=self.path
        )
        for node in self.nodes:
            enrolment.join_federation(node.directory, self.path, self.url)

    def start_nodes(self):
        for node in self.nodes:
            node.start()

    def wait_for_height(self, height, nodes=None, timeout_seconds=180):
        nodes = nodes or self.nodes
        wait_until(
            lambda: all(n.get_health()["height"] >= height for n in nodes),
            timeout_seconds,
            f"block {height}",
        )
