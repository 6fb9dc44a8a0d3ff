"""How many cores prediction takes. ONNX Runtime by itself takes the host's, whatever a container was given."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """OMP_NUM_THREADS decides if it is set, as it does for PyTorch."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    if wanted.isdecimal() and int(wanted):
        return int(wanted)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # there is no such file, or the quota is "max"
        quota, period = map(int, QUOTA_FILE.read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)
