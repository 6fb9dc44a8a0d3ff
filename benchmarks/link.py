"""A slow link on one machine: two network namespaces joined by a rate-limited veth pair. Needs root and iproute2."""

import itertools
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

DEVICE = "bertsmith0"
ADDRESSES = ("10.0.0.1", "10.0.0.2")  # the namespaces have no other route, so these clash with nothing


class Link:
    def __init__(self, namespaces: Sequence[str], cleanup: ExitStack) -> None:
        self._namespaces, self._cleanup = namespaces, cleanup
        self._ports = itertools.count(29500)  # all are free in a new namespace

    def start(self, arguments: Sequence[str], **popen: Any) -> list[subprocess.Popen[Any]]:
        """One torchrun node in each namespace, node 0 first. Those still running when the link goes are ended."""
        settings = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": DEVICE}
        environment = {**popen.pop("env", os.environ), **settings, "HF_HUB_OFFLINE": "1"}
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
        torchrun += [f"--master-addr={ADDRESSES[0]}", f"--master-port={next(self._ports)}"]
        nodes = []
        for rank, namespace in enumerate(self._namespaces):
            command = ["ip", "netns", "exec", namespace, *torchrun, f"--node-rank={rank}", *arguments]
            nodes.append(subprocess.Popen(command, env=environment, **popen))
            self._cleanup.callback(nodes[-1].wait)
            self._cleanup.callback(nodes[-1].terminate)  # torchrun then ends its worker, which a kill would orphan
        return nodes


@contextmanager
def slow_link() -> Iterator[Link]:
    """It starts without a limit."""
    namespaces = [f"bertsmith-{uuid.uuid4().hex[:12]}" for _ in ADDRESSES]
    with ExitStack() as cleanup:
        # By default SIGTERM ends Python with no cleaning up.
        cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        for namespace in namespaces:
            _run(f"ip netns add {namespace}")
            cleanup.callback(_run, f"ip netns delete {namespace}")  # the pair goes with it
        _run(f"ip -n {namespaces[0]} link add {DEVICE} type veth peer name {DEVICE} netns {namespaces[1]}")
        for namespace, address in zip(namespaces, ADDRESSES, strict=True):
            _run(f"ip -n {namespace} address add {address}/24 dev {DEVICE}")
            _run(f"ip -n {namespace} link set {DEVICE} up")
            _run(f"ip -n {namespace} link set lo up")  # a node reaches its own address through it
        yield Link(namespaces, cleanup)


def limit(mbit: int) -> None:
    """In a node: the rate at which it sends."""
    _run(f"tc qdisc replace dev {DEVICE} root tbf rate {mbit}mbit burst 256kb latency 100ms")


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
