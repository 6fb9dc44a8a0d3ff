"""Keeping freed memory for the next step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# Left alone, glibc raises its thresholds toward these as a program frees large blocks. See mallopt(3).
USUAL_MMAP_THRESHOLD = 32 << 20
USUAL_TRIM_THRESHOLD = 2 * USUAL_MMAP_THRESHOLD


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands a step's activations back to the system, and the next step pays a page fault for every 4 KB."""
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
