"""Hosts in network namespaces, joined by a router that loses, delays and cuts off IP packets.

Not every kernel has netem, so each host's one way out is a TUN device that a thread here reads.
"""

import ctypes
import fcntl
import os
import random
import selectors
import shutil
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Address
from pathlib import Path

TUN = Path("/dev/net/tun")
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
CLONE_NEWNET = 0x40000000
SUBNET = IPv4Address("10.77.0.0")


def find_missing_requirement():
    if os.geteuid():
        return "making network namespaces takes root"
    if not (shutil.which("ip") and TUN.exists()):
        return f"network namespaces need iproute2 and {TUN}"
    return None


def _run_ip_command(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


def _enter_namespace(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the namespace")


class NamespaceHost:
    def __init__(self, number):
        self.name, self.ip = f"bladenet-{os.getpid()}-{number}", SUBNET + number
        self.prefix = ["ip", "netns", "exec", self.name]

    @contextmanager
    def enter_namespace(self):
        """Move the calling thread into the namespace, with its new sockets and processes."""
        original_path, target_path = Path("/proc/thread-self/ns/net"), Path("/run/netns", self.name)
        with original_path.open() as before, target_path.open() as inside:
            _enter_namespace(inside)
            try:
                yield
            finally:
                _enter_namespace(before)


class NamespaceNetwork(ExitStack):
    """`loss` and `delay_seconds` apply to each packet in each direction. Exit removes the hosts."""

    def __init__(self, size):
        super().__init__()
        self.hosts = [NamespaceHost(number) for number in range(1, size + 1)]
        self.loss = self.delay_seconds = 0
        self.delivered_count = self.lost_count = self.partitioned_count = 0
        self._partitioned_pairs, self._devices = set(), {}
        self._random, self._stopping = random.Random(0), threading.Event()

    def __enter__(self):
        with ExitStack() as stack:
            for host in self.hosts:
                _run_ip_command("netns", "add", host.name)
                stack.callback(_run_ip_command, "netns", "delete", host.name)
                with host.enter_namespace():
                    device = stack.enter_context(TUN.open("r+b", buffering=0))
                    fcntl.ioctl(
                        device, TUNSETIFF, struct.pack("16sH22x", b"wan", IFF_TUN | IFF_NO_PI)
                    )
                    _run_ip_command("address", "add", f"{host.ip}/24", "dev", "wan")
                    _run_ip_command("link", "set", "wan", "up")
                    _run_ip_command("link", "set", "lo", "up")
                self._devices[host.ip.to_word] = device
            router = threading.Thread(target=self._forward_packets)
            router.start()
            stack.callback(router.join)
            stack.callback(self._stopping.set)
            self.push(stack.pop_all())
        return self

    def partition_hosts(self, some, others):
        pairs = {frozenset((one.ip.to_word, other.ip.to_word)) for one in some for other in others}
        self._partitioned_pairs = self._partitioned_pairs | pairs

    def clear_partitions(self):
        self._partitioned_pairs = set()

    def _forward_packets(self):
        in_flight = deque()
        with selectors.DefaultSelector() as devices:
            for device in self._devices.values():
                devices.register(device, selectors.EVENT_READ)
            while not self._stopping.is_set():
                pause = in_flight[0][0] - time.monotonic() if in_flight else 0.1
                for ready, _ in devices.select(max(pause, 0)):
                    if self._should_deliver(packet := ready.fileobj.read(2**16)):
                        in_flight.append((time.monotonic() + self.delay_seconds, packet))
                while in_flight and in_flight[0][0] <= time.monotonic():
                    _, packet = in_flight.popleft()
                    self._devices[packet[16:20]].write(packet)

    def _should_deliver(self, packet):
        version, source, target = packet[0] >> 4, packet[12:16], packet[16:20]
        if version != 4 or target not in self._devices:
            return False
        if frozenset((source, target)) in self._partitioned_pairs:
            self.partitioned_count += 1
            return False
        if self._random.random() < self.loss:
            self.lost_count += 1
            return False
        self.delivered_count += bool(self.loss)
        return True
