"""What the numba kernels share: compiling, threads, bf16 in arrays, and an exponential that vectorizes.

numba's cache notices changes only in a kernel's own file. After a change here, delete `__pycache__`.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event
from numba.extending import overload
from torch import Tensor

from bertsmith.kernels.runtime import operand_dtype

log = logging.getLogger(__name__)

f32 = np.float32
# Sums over rows are taken in blocks of this many, so that they do not depend on how threads share the rows.
BLOCK = 16
# Sums may be reordered, which lets them vectorize. NaN and infinity keep their meaning.
ARITHMETIC: dict[str, Any] = {"fastmath": {"contract", "reassoc"}, "error_model": "numpy"}
# Without OpenMP, numba has threads of its own, and aborts if two callers use them at once.
_PARALLEL_LOCK = threading.Lock()


def has_kernel(x: Tensor) -> bool:
    """Tell whether the kernels support `x`. Each has a plain PyTorch fallback for other tensors."""
    return x.device.type == "cpu" and x.dtype in (torch.float32, torch.bfloat16) and x.numel() > 0


def has_linear_kernel(x: Tensor, *parameters: Tensor | None) -> bool:
    """Tell whether the kernels support x @ weight with these `parameters`, which they read only as fp32."""
    in_fp32 = all(each is None or (each.dtype == torch.float32 and each.numel()) for each in parameters)
    return has_kernel(x) and in_fp32 and operand_dtype(x) != torch.float16


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function whose `prange` runs on as many threads as PyTorch has. Tensors arrive as arrays."""
    # One thread gets code of its own. It compiles faster, and numba kills a forked process that enters a parallel loop.
    clone = FunctionType(function.__code__, function.__globals__)
    clone.__qualname__ += "_serial"  # numba's cache tells them apart by nothing else
    serial, parallel = cached(clone, **ARITHMETIC), cached(function, parallel=True, **ARITHMETIC)

    def run(*arguments: object) -> None:
        arrays = [_as_array(each) if isinstance(each, Tensor) else each for each in arguments]
        if (threads := torch.get_num_threads()) == 1:
            serial(*arrays)
            return
        previous = numba.get_num_threads()
        if torch.get_num_threads() != threads:  # numba has just started, and reset the OpenMP that they share
            torch.set_num_threads(threads)
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        try:
            with _PARALLEL_LOCK:
                parallel(*arrays)
        finally:
            numba.set_num_threads(previous)

    return run


def cached(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function on first use, and cache it on disk if numba finds a writable folder."""
    compiled = numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function)
    with suppress(RuntimeError):  # the notice says what that costs
        compiled.enable_caching()
    return compiled


class _Notice(event.Listener):  # type: ignore[misc]
    """Logs why the program pauses, once in a process. numba calls it only on a cache miss."""

    given = False

    def on_start(self, started: event.Event) -> None:
        compiled = started.data["dispatcher"]
        if not self.given and str(compiled.py_func.__module__).startswith(f"{__package__}."):
            _Notice.given = True
            later = "once" if compiled.stats.cache_path else "in every run, until NUMBA_CACHE_DIR is a writable folder"
            log.info(f"Compiling kernels for this processor. That takes 10 to 30 s, {later}")

    def on_end(self, ended: event.Event) -> None:
        """Log nothing: the next line of progress shows that compiling has ended."""


event.register("numba:compile", _Notice())


def inner_jit(**options: Any) -> Any:
    """Compile a function that only kernels call. It gets no wrappers, in which numba would optimize it again."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


def _as_array(x: Tensor) -> np.ndarray:
    """View a tensor as an array. numpy has no bf16, so that becomes uint16, for `to_float32` and `from_float32`."""
    return (x.detach().view(torch.uint16) if x.dtype == torch.bfloat16 else x.detach()).numpy()


def block_sums(x: Tensor, *count: int) -> Tensor:
    """Allocate zeros [*count, blocks, width] for the partial sums over the rows of `x`."""
    return torch.zeros(*count, -(-len(x) // BLOCK), x.shape[1], dtype=torch.float32, device=x.device)


def to_float32(element: Any) -> Any:
    """Convert an element of an fp32 or bf16 array to fp32. Only kernels can call it."""


def from_float32(value: Any, array: np.ndarray) -> Any:
    """Convert an fp32 value to an element of `array`. Only kernels can call it."""


@overload(to_float32, strict=False)  # or it would compare annotations too
def _to_float32(element: Any) -> Any:
    if element == numba.float32:
        return lambda element: element
    return lambda element: np.uint32(np.uint32(element) << np.uint32(16)).view(np.float32)


@overload(from_float32, strict=False)
def _from_float32(value: Any, array: Any) -> Any:
    def nearest_even(value: Any, array: Any) -> Any:
        bits = f32(value).view(np.uint32)
        half = np.uint32(np.uint32(0x7FFF) + np.uint32((bits >> np.uint32(16)) & np.uint32(1)))
        rounded = bits | np.uint32(1 << 22) if np.isnan(value) else bits + half  # a NaN's bits could carry over to 0
        return np.uint16(np.uint32(rounded) >> np.uint32(16))

    return (lambda value, array: value) if array.dtype == numba.float32 else nearest_even


@inner_jit(fastmath={"contract"})
def exp_below_zero(x: np.float32) -> np.float32:
    """Compute exp(x) for x <= 0. A call into the C library would keep a loop from being vectorized."""
    power = max(x * f32(1 / np.log(2)), f32(-60))  # of 2; any lower, and products would become denormal
    whole = np.rint(power)
    r = (power - whole) * f32(np.log(2))
    taylor = f32(1) + r * (
        f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))))
    )
    return taylor * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
