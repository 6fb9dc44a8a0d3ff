"""What a step needs of any device: copies to it, autocast, and freed memory that is kept for the next step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to a device. It goes through pinned memory, so that the host does not wait for a GPU."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def autocast_to(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Return an autocast context for `dtype`. fp32 turns autocast off."""
    return torch.autocast(_device_type(device), dtype, dtype != torch.float32)


def operand_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype to which a matrix product converts `x` under the current autocast."""
    device_type = _device_type(x.device)
    return (
        torch.get_autocast_dtype(device_type)
        if torch.is_autocast_enabled(device_type) and x.dtype != torch.float64
        else x.dtype
    )


def _device_type(device: torch.device) -> str:
    return "cuda" if device.type == "cuda" else "cpu"


M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# Left alone, glibc raises its thresholds toward these as a program frees large blocks. See mallopt(3).
USUAL_MMAP_THRESHOLD = 32 << 20
USUAL_TRIM_THRESHOLD = 2 * USUAL_MMAP_THRESHOLD


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process while the block runs.

    glibc would hand a step's activations back to the system, and the next step would pay a page fault for every 4 KB.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, USUAL_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, USUAL_TRIM_THRESHOLD)
        libc.malloc_trim(0)
