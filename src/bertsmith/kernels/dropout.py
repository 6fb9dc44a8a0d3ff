"""Dropout whose mask is a hash of (key, index).

PyTorch's CPU dropout draws from a serial generator and takes a hundred times as long as a copy. A hash vectorizes,
and the backward pass computes the mask again instead of storing it.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

LEVELS = 1 << 16  # each element gets 16 random bits


def dropout(x: Tensor, rate: float) -> Tensor:
    """The key comes from torch's generator, so `torch.manual_seed` fixes the mask as it does for stock dropout."""
    if rate == 0:
        return x
    if x.device.type != "cpu":
        return torch.nn.functional.dropout(x, rate)
    return _Dropout.apply(x, min(round(rate * LEVELS), LEVELS - 1), int(torch.randint(1 << 62, ())))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, threshold: int, key: int) -> Tensor:
        ctx.mask = threshold, key
        return _masked(x, threshold, key)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _masked(grad, *ctx.mask), None, None


def _masked(x: Tensor, threshold: int, key: int) -> Tensor:
    source = x.detach().float().contiguous()
    result = torch.empty_like(source)
    _apply_mask(source.numpy().reshape(-1), result.numpy().reshape(-1), threshold, key)
    return result.to(x.dtype)


@numba.njit(inline="always")
def _hash(index: int, key: int) -> np.uint32:
    # MurmurHash3's 32-bit finalizer, with half of the key before each multiplication. numba widens every result
    # to 64 bits, which AVX2 cannot multiply: the casts keep it at 32.
    h = np.uint32(index + key)
    h = np.uint32(np.uint32(h ^ (h >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    h = np.uint32(h ^ np.uint32(key >> 32))
    h = np.uint32(np.uint32(h ^ (h >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(h ^ (h >> np.uint32(16)))


@numba.njit(cache=True, nogil=True)
def _apply_mask(source: np.ndarray, result: np.ndarray, threshold: int, key: int) -> None:
    scale, zero, least = np.float32(LEVELS / (LEVELS - threshold)), np.float32(0), np.uint32(threshold)
    # One hash serves two elements, one in each half of the array, so that all accesses are contiguous.
    half = len(source) // 2
    upper_source, upper_result = source[half:], result[half:]
    for i in range(half):
        bits = _hash(i, key)
        result[i] = source[i] * (scale if np.uint32(bits & np.uint32(0xFFFF)) >= least else zero)
        upper_result[i] = upper_source[i] * (scale if np.uint32(bits >> np.uint32(16)) >= least else zero)
    if len(source) % 2:
        result[-1] = source[-1] * (scale if _hash(half, key) >> np.uint32(16) >= least else zero)
