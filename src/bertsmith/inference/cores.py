"""The cores and memory that this process may use. Libraries by themselves see the host's, whatever a container has."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import psutil

from bertsmith.global_state import requested_threads

MEMBERSHIP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Return OMP_NUM_THREADS if it is set, as for PyTorch, and else the physical cores within the limits."""
    return requested_threads() or min(psutil.cpu_count(logical=False) or sys.maxsize, _allowed_cores())


def usable_memory() -> int:
    """Return the bytes of the machine's memory, or of the cgroup's if that is less."""
    limits = [*_limits("", "memory.max"), *_limits("", "memory.high"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(size for (size,) in limits)])


@contextmanager
def limited_torch_threads() -> Iterator[None]:
    """Keep torch, if it is in use, within the affinity and the CPU quota. OMP_NUM_THREADS it reads by itself."""
    torch = sys.modules.get("torch") and import_module("torch")  # waits, if another thread is still importing it
    if not torch or requested_threads() or (previous := torch.get_num_threads()) <= (allowed := _allowed_cores()):
        yield
        return
    torch.set_num_threads(allowed)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def _allowed_cores() -> int:
    """Return the cores that the affinity mask and the CPU quotas allow."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([affinity, *(math.ceil(quota / period) for quota, period in quotas)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in `files` for this process's cgroup and each one above it. In v2 the controller is ""."""
    group = Path()
    with suppress(OSError):  # not Linux
        for line in os.fsdecode(MEMBERSHIP_FILE.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
    # A container may be told the host's path while its own cgroup is mounted as the root, which is the last parent.
    for folder in (group, *group.parents):
        try:
            numbers = [int(n) for file in files for n in (CGROUP_ROOT / controller / folder / file).read_text().split()]
        except (OSError, ValueError):  # there is no such file, or the limit is "max"
            continue
        if min(numbers, default=0) > 0:  # v1 writes -1 for no quota
            yield numbers
