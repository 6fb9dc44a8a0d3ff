"""A slow network on one machine: network namespaces, each of which sends at a limited rate. Needs root and iproute2."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import time
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Event, Thread

DEVICE = "bertsmith0"
SUBNET = "10.0.0"  # the namespaces have no other route, so it clashes with nothing
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000  # from Linux's if_tun.h
LAST_BYTE_OF_DESTINATION = 19  # in an IPv4 header


@dataclass(frozen=True)
class Network:
    hosts: int
    mbit: int
    delay_ms: int = 0  # each way

    def __str__(self) -> str:
        delay, hosts = f", {self.delay_ms} ms" * bool(self.delay_ms), f", {self.hosts} hosts" * (self.hosts > 2)
        return f"{self.mbit:,} Mbit/s{delay}{hosts}"

    def run(self, arguments: Sequence[str]) -> None:
        """Run Python on each host, as one rank of a process group."""
        burst = min(256, round(2.56 * self.mbit))  # at most 20 ms of the rate, since a burst travels for free
        with ExitStack() as cleanup:
            # By default SIGTERM ends Python with no cleaning up.
            cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
            hosts = [_new_namespace(cleanup) for _ in range(self.hosts)]
            _join_with_delay(hosts, self.delay_ms / 1000, cleanup) if self.delay_ms else _join(hosts, cleanup)
            for number, host in enumerate(hosts, start=1):
                _run(f"ip -n {host} address add {SUBNET}.{number}/24 dev {DEVICE}")
                _run(f"ip -n {host} link set {DEVICE} up")
                _run(f"ip -n {host} link set lo up")  # a node reaches its own address through it
                _run(f"tc -n {host} qdisc add dev {DEVICE} root tbf rate {self.mbit}mbit burst {burst}kb latency 100ms")
            nodes = [self._start(host, rank, arguments, cleanup) for rank, host in enumerate(hosts)]
            if any(node.wait() for node in nodes):
                raise SystemExit("A node failed.")

    def _start(self, host: str, rank: int, arguments: Sequence[str], cleanup: ExitStack) -> subprocess.Popen[bytes]:
        threads = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
        # As torchrun would set them. Over a link with delay, its own last barrier can fail.
        place = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(self.hosts), "LOCAL_WORLD_SIZE": "1"}
        meeting = {"MASTER_ADDR": f"{SUBNET}.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": DEVICE}
        environment = {**os.environ, **threads, **place, **meeting, "HF_HUB_OFFLINE": "1"}
        node = subprocess.Popen(["ip", "netns", "exec", host, sys.executable, *arguments], env=environment)
        cleanup.callback(node.wait)
        cleanup.callback(node.terminate)
        return node


def _new_namespace(cleanup: ExitStack) -> str:
    _run(f"ip netns add {(name := f'bertsmith-{uuid.uuid4().hex[:12]}')}")
    cleanup.callback(_run, f"ip netns delete {name}")  # its devices go with it
    return name


def _join(hosts: Sequence[str], cleanup: ExitStack) -> None:
    switch = _new_namespace(cleanup)
    _run(f"ip -n {switch} link add switch up type bridge")
    for number, host in enumerate(hosts):
        _run(f"ip -n {switch} link add port{number} master switch up type veth peer name {DEVICE} netns {host}")


def _join_with_delay(hosts: Sequence[str], seconds: float, cleanup: ExitStack) -> None:
    """Pass packets between TUN devices in a thread. Not every kernel has netem."""
    devices = []
    for host in hosts:
        devices.append(os.open("/dev/net/tun", os.O_RDWR))
        cleanup.callback(os.close, devices[-1])
        fcntl.ioctl(devices[-1], TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), IFF_TUN | IFF_NO_PI))
        _run(f"ip link set {DEVICE} netns {host}")
    relay = Thread(target=_relay, args=(devices, seconds, done := Event()))
    relay.start()
    cleanup.callback(relay.join)
    cleanup.callback(done.set)


def _relay(devices: Sequence[int], seconds: float, done: Event) -> None:
    waiting: deque[tuple[float, bytes]] = deque()
    while not done.is_set():
        for device in select.select(devices, [], [], max(0, waiting[0][0] - time.monotonic()) if waiting else 0.1)[0]:
            if (packet := os.read(device, 2**16))[0] >> 4 == 4:  # the hosts have no IPv6 address
                waiting.append((time.monotonic() + seconds, packet))
        while waiting and waiting[0][0] <= time.monotonic():
            _, packet = waiting.popleft()
            os.write(devices[packet[LAST_BYTE_OF_DESTINATION] - 1], packet)


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
