"""Dropout whose mask is a hash of (key, index).

PyTorch's CPU dropout draws from a serial generator and takes a hundred times as long as a copy. A hash vectorizes,
and the backward pass computes the mask again instead of storing it.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from bertsmith.kernels.compiled import f32, from_float32, has_kernel, inner_jit, kernel, to_float32

LEVELS = 1 << 16  # each element gets 16 random bits


class Mask(NamedTuple):
    threshold: int  # an element whose bits are below it is dropped
    key: int
    scale: np.float32  # of the elements that are kept

    @staticmethod
    def draw(p: float) -> "Mask":
        """Draw a key from torch's generator, so that `torch.manual_seed` fixes the mask."""
        threshold = min(round(p * LEVELS), LEVELS - 1)
        return Mask(threshold, int(torch.randint(1 << 62, ())) if p else 0, f32(LEVELS / (LEVELS - threshold)))


@inner_jit()
def dropout_factor(index: int, threshold: int, key: int, scale: np.float32) -> np.float32:
    """Return what dropout multiplies the element at `index` by. The other arguments are a Mask's fields."""
    # MurmurHash3's 32-bit finalizer, with half of the key before each multiplication. numba widens every result
    # to 64 bits, which AVX2 cannot multiply: the casts keep it at 32.
    h = np.uint32(index + key)
    h = np.uint32(np.uint32(h ^ (h >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    h = np.uint32(h ^ np.uint32(key >> 32))
    h = np.uint32(np.uint32(h ^ (h >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return scale if np.uint32(h >> np.uint32(16)) >= np.uint32(threshold) else f32(0)


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each element with probability `p`, and scale up the others."""
    if p == 0:
        return x
    return _Dropout.apply(x, Mask.draw(p)) if has_kernel(x) else torch.nn.functional.dropout(x, p)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask) -> Tensor:
        ctx.mask = mask
        return _masked(x, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Dropout.apply(grad, ctx.mask), None


def _masked(x: Tensor, mask: Mask) -> Tensor:
    result = x.new_empty(x.shape)
    _apply(x.contiguous().view(-1), *mask, result.view(-1))
    return result


@kernel
def _apply(source: np.ndarray, threshold: int, key: int, scale: np.float32, result: np.ndarray) -> None:
    for i in numba.prange(len(source)):
        result[i] = from_float32(to_float32(source[i]) * dropout_factor(np.int64(i), threshold, key, scale), result)
