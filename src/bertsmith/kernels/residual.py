"""The end of a sublayer in one pass: bias, dropout, the residual and the norm."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.kernels.compiled import BLOCK, block_sums, f32, kernel, narrowed, serves_product, widened
from bertsmith.kernels.dropout import Mask, dropout, factor
from bertsmith.kernels.linear import linear


def linear_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, rate: float, residual: Tensor, norm: nn.LayerNorm
) -> Tensor:
    """norm(residual + dropout(linear(x))), in fp32 even where the product is in 16 bits."""
    if bias is None or norm.bias is None or not serves_product(x, weight, bias, norm.weight, norm.bias):
        return norm(residual + dropout(linear(x, weight, bias), rate))
    residual = residual.float().contiguous()
    return _AddNorm.apply(linear(x, weight), bias, residual, norm.weight, norm.bias, norm.eps, Mask.drawn(rate))


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor, residual: Tensor, gain: Tensor, shift: Tensor, eps: float, mask: Mask
    ) -> Tensor:
        result, standard = torch.empty_like(residual), torch.empty_like(residual)  # [tokens, hidden]
        scales = residual.new_empty(len(x))  # 1 / standard deviation
        _forward(x, bias, residual, gain, shift, f32(eps), *mask, result, standard, scales)
        ctx.save_for_backward(standard, scales, gain)
        ctx.mask, ctx.dtype = mask, x.dtype
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        standard, scales, gain = ctx.saved_tensors
        of_x, of_residual = torch.empty_like(standard, dtype=ctx.dtype), torch.empty_like(standard)
        sums = block_sums(standard, 3)
        _backward(grad.contiguous(), standard, scales, gain, *ctx.mask, of_x, of_residual, *sums)
        of_bias, of_gain, of_shift = sums.sum(1)
        return of_x, of_bias, of_residual, of_gain, of_shift, None, None


@kernel
def _forward(
    x: np.ndarray,
    bias: np.ndarray,
    residual: np.ndarray,
    gain: np.ndarray,
    shift: np.ndarray,
    eps: np.float32,
    threshold: int,
    key: int,
    kept: np.float32,
    result: np.ndarray,
    standard: np.ndarray,
    scales: np.ndarray,
) -> None:
    width = len(bias)
    for row in numba.prange(len(x)):
        start, total, squares = np.int64(row) * width, f32(0), f32(0)
        for i in range(width):
            value = (widened(x[row, i]) + bias[i]) * factor(start + i, threshold, key, kept)
            standard[row, i] = residual[row, i] + value
        # A loop that sums writes nothing. Or whether it is vectorized, and so its rounding, would depend on addresses.
        for i in range(width):
            total += standard[row, i]
        mean = total / f32(width)
        for i in range(width):
            squares += (standard[row, i] - mean) * (standard[row, i] - mean)
        scales[row] = scale = f32(1) / np.sqrt(squares / f32(width) + eps)
        for i in range(width):
            standard[row, i] = value = (standard[row, i] - mean) * scale
            result[row, i] = value * gain[i] + shift[i]


@kernel
def _backward(
    grad: np.ndarray,
    standard: np.ndarray,
    scales: np.ndarray,
    gain: np.ndarray,
    threshold: int,
    key: int,
    kept: np.float32,
    of_x: np.ndarray,
    of_residual: np.ndarray,
    of_bias: np.ndarray,
    of_gain: np.ndarray,
    of_shift: np.ndarray,
) -> None:
    width = len(gain)
    for block in numba.prange(len(of_bias)):
        for row in range(block * BLOCK, min(len(grad), (block + 1) * BLOCK)):
            total, along = f32(0), f32(0)
            for i in range(width):
                total += grad[row, i] * gain[i]
                along += grad[row, i] * gain[i] * standard[row, i]
            for i in range(width):
                of_gain[block, i] += grad[row, i] * standard[row, i]
                of_shift[block, i] += grad[row, i]
            mean, mean_along, scale = total / f32(width), along / f32(width), scales[row]
            for i in range(width):
                of_residual[row, i] = value = (grad[row, i] * gain[i] - mean - standard[row, i] * mean_along) * scale
                value *= factor(row * width + i, threshold, key, kept)
                of_x[row, i] = narrowed(value, of_x)
                of_bias[block, i] += value
