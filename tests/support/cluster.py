"""A Ray cluster on a machine of its own, made of Linux namespaces.

Ray's head asks the clouds' metadata addresses where it is, even with its statistics off; here the
only network is loopback. Nor can it find another cluster's processes, or leave any behind.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "127.0.0.2:6379"  # Ray would replace 127.0.0.1 with a detected address.
UNSHARE = ("unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc")
# A dead host refuses the checks at once, and a busy one has a minute to answer each.
HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 60_000,
}
TIMEOUT_SECONDS = 300


def find_skip_reason():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "mount"))):
        return "keeping Ray off the network needs util-linux and iproute2"
    if subprocess.run([*UNSHARE, "ip", "link", "set", "lo", "up"], capture_output=True).returncode:
        return "keeping Ray off the network needs namespaces, which this system refuses"
    return None


def wait_until_while_running(condition, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, f"{process.args} has ended"
        assert time.monotonic() < deadline
        time.sleep(0.1)


class IsolatedMachine(ExitStack):
    """A namespace for a Ray cluster. No host of the cluster can see the user's `home`."""

    def __init__(self, home):
        super().__init__()
        self.home, self._host_count = home, 0
        # Short, because the path of a Unix socket has at most 107 bytes.
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            "RAY_TMPDIR": str(self._scratch),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_raylet_start_wait_time_s": str(TIMEOUT_SECONDS),
            "RAY_agent_register_timeout_ms": str(1000 * TIMEOUT_SECONDS),
            "RAY_worker_register_timeout_seconds": str(TIMEOUT_SECONDS),
        }
        # When the first process reads the end of its input, the kernel ends all the others.
        first = [*UNSHARE, "bash", "-c", "ip link set lo up && echo && read"]
        self._unshare = self._spawn_process(first, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._unshare.stdout.readline()
        [self._init_process] = psutil.Process(self._unshare.pid).children()

    def __exit__(self, *error):
        self._unshare.stdin.close()
        return super().__exit__(*error)

    def start_process(self, *command, env=None, **options):
        inside = ("--user", "--preserve-credentials", "--net", "--pid", "--mount")
        enter = ("nsenter", f"--target={self._init_process.pid}", *inside, "env", "-C", self.home)
        return self._spawn_process([*enter, *command], env=self.env | (env or {}), **options)

    def add_host(self, *options, **env):
        """Start a Ray host with `options`. The first one is the head."""
        self._host_count += 1
        role = [f"--address={HEAD}"]
        if self._host_count == 1:
            role = ["--head", "--include-dashboard=false", "--no-monitor"]
            role.append(f"--system-config={json.dumps(HEALTH_CHECKS)}")
        ray = (
            *(RAY, "start", "--block", *role, f"--node-ip-address=127.0.0.{self._host_count + 1}"),
            *("--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *("--include-log-monitor=false", *options),
        )
        hide_home = ("unshare", "--mount", "sh", "-c", 'cd / && mount -t tmpfs x "$0" && "$@"; :')
        log = self._scratch / f"host-{self._host_count}.log"
        with log.open("w") as output:
            env["PYTHONUNBUFFERED"] = "1"
            host = self.start_process(
                *hide_home, self.home, *ray, env=env, stdout=output, stderr=output
            )
        wait_until_while_running(lambda: "Ray runtime started" in log.read_text(), host)
        return host

    def _spawn_process(self, command, **options):
        return self.enter_context(subprocess.Popen(list(map(str, command)), text=True, **options))


def kill_host(host):
    """Suspend and then kill all processes of `host`, so that none can deregister."""
    [shell] = psutil.Process(host.pid).children()  # Suspending the shell would suspend nsenter too.
    processes = shell.children(recursive=True)
    for signal in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                signal(process)
