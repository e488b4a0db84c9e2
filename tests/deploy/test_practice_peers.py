"""Runs the compose services' own commands, each in a network namespace in place of a container."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.deploy.namespaces import NamespaceNetwork, find_missing_requirement
from tests.deploy.test_files import DEPLOY, resolve_compose_config
from tests.support.nodes import wait_until, write_rows

ROUNDS = 3

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(bool(find_missing_requirement()), reason=str(find_missing_requirement())),
]


class ComposeService(ExitStack):
    """Volumes become directories, and a private hosts file replaces Compose's name server."""

    def __init__(self, root, name, service, host):
        super().__init__()
        self._host, self._check = host, service["healthcheck"]["test"][1:]
        self._log = root / f"{name}.log"
        mounts = {volume["target"]: root / volume["source"] for volume in service["volumes"]}
        for mount_path in mounts.values():
            if not mount_path.exists():
                mount_path.mkdir()
        words = service.get("entrypoint") or ["bladenet", *service["command"]]
        mounted = 'mount --bind "$0" /etc/hosts && exec "$@"'  # `ip netns exec` keeps it private.
        self._command = [*host.prefix, "sh", "-c", mounted, root / "hosts"]
        self._command += [word.replace("/state", str(mounts["/state"])) for word in words]
        service_environment = {
            key: str(mounts.get(v, v)) for key, v in service.get("environment", {}).items()
        }
        service_environment |= {"STATE": str(mounts["/state"]), "EXCHANGE": str(root / "exchange")}
        path = os.pathsep.join([str(DEPLOY), str(Path(sys.executable).parent), os.environ["PATH"]])
        self._environment = os.environ | service_environment | {"PATH": path}

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        self.callback(self.kill)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def read_log(self):
        assert self.process.poll() is None, self._log.read_text()
        return self._log.read_text()

    def is_healthy(self):
        check = [*self._host.prefix, *self._check]
        return not subprocess.run(check, env=self._environment, capture_output=True).returncode


def test_compose_services_create_a_federation_and_finish_it_after_a_restart(tmp_path):
    data = [tmp_path / f"farm {number}.csv" for number in range(3)]
    for number, file in enumerate(data):
        write_rows(file, number)
    init, create = "--task series --label broken", f"--rounds {ROUNDS} --set steps=3"
    described = resolve_compose_config(tmp_path, data, INIT_OPTIONS=init, CREATE_OPTIONS=create)[
        "services"
    ]
    with NamespaceNetwork(len(described)) as network, ExitStack() as running:
        hosts = dict(zip(described, network.hosts, strict=True))
        (tmp_path / "hosts").write_text("".join(f"{h.ip} {name}\n" for name, h in hosts.items()))
        chain, *peers = (
            running.enter_context(ComposeService(tmp_path, name, described[name], host))
            for name, host in sorted(hosts.items())
        )
        assert not chain.is_healthy()
        chain.start()
        wait_until(lambda: "rpc http" in chain.read_log(), 600)
        assert chain.is_healthy()
        for peer in peers:
            peer.start()
        wait_until(lambda: '"event": "block"' in peers[0].read_log(), 600)
        peers[0].close()
        peers[0].start()
        wait_until(lambda: all(f'"height": {ROUNDS}' in peer.read_log() for peer in peers), 600)
        wait_until(lambda: all(peer.is_healthy() for peer in peers))
        assert peers[0].read_log().count("labelled samples") == 1
        assert peers[0].read_log().count('"event": "starting"') == 2
