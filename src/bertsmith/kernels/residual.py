"""The end of a sublayer in one pass: bias, dropout, the residual and the norm."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.kernels.compiled import BLOCK, block_sums, f32, from_float32, has_linear_kernel, kernel, to_float32
from bertsmith.kernels.dropout import Mask, dropout, dropout_factor
from bertsmith.kernels.linear import linear


def linear_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, dropout_p: float, residual: Tensor, norm: nn.LayerNorm
) -> Tensor:
    """Compute norm(residual + dropout(linear(x))), in fp32 even where the product is in 16 bits."""
    if bias is None or norm.bias is None or not has_linear_kernel(x, weight, bias, norm.weight, norm.bias):
        return norm(residual + dropout(linear(x, weight, bias), dropout_p))
    residual = residual.float().contiguous()
    return _AddNorm.apply(linear(x, weight), bias, residual, norm.weight, norm.bias, norm.eps, Mask.draw(dropout_p))


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor, residual: Tensor, gain: Tensor, shift: Tensor, eps: float, mask: Mask
    ) -> Tensor:
        result, normalized = torch.empty_like(residual), torch.empty_like(residual)  # [tokens, hidden]
        inverse_stds = residual.new_empty(len(x))
        _forward(x, bias, residual, gain, shift, f32(eps), *mask, result, normalized, inverse_stds)
        ctx.save_for_backward(normalized, inverse_stds, gain)
        ctx.mask, ctx.dtype = mask, x.dtype
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normalized, inverse_stds, gain = ctx.saved_tensors
        grad_x, grad_residual = torch.empty_like(normalized, dtype=ctx.dtype), torch.empty_like(normalized)
        sums = block_sums(normalized, 3)
        _backward(grad.contiguous(), normalized, inverse_stds, gain, *ctx.mask, grad_x, grad_residual, *sums)
        grad_bias, grad_gain, grad_shift = sums.sum(1)
        return grad_x, grad_bias, grad_residual, grad_gain, grad_shift, None, None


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
    keep_scale: np.float32,
    result: np.ndarray,
    normalized: np.ndarray,
    inverse_stds: np.ndarray,
) -> None:
    width = len(bias)
    for row in numba.prange(len(x)):
        start, total, squares = np.int64(row) * width, f32(0), f32(0)
        for i in range(width):
            value = (to_float32(x[row, i]) + bias[i]) * dropout_factor(start + i, threshold, key, keep_scale)
            normalized[row, i] = residual[row, i] + value
        # A loop that sums writes nothing. Or whether it is vectorized, and so its rounding, would depend on addresses.
        for i in range(width):
            total += normalized[row, i]
        mean = total / f32(width)
        for i in range(width):
            squares += (normalized[row, i] - mean) * (normalized[row, i] - mean)
        inverse_stds[row] = scale = f32(1) / np.sqrt(squares / f32(width) + eps)
        for i in range(width):
            normalized[row, i] = value = (normalized[row, i] - mean) * scale
            result[row, i] = value * gain[i] + shift[i]


@kernel
def _backward(
    grad: np.ndarray,
    normalized: np.ndarray,
    inverse_stds: np.ndarray,
    gain: np.ndarray,
    threshold: int,
    key: int,
    keep_scale: np.float32,
    grad_x: np.ndarray,
    grad_residual: np.ndarray,
    grad_bias: np.ndarray,
    grad_gain: np.ndarray,
    grad_shift: np.ndarray,
) -> None:
    width = len(gain)
    for block in numba.prange(len(grad_bias)):
        for row in range(block * BLOCK, min(len(grad), (block + 1) * BLOCK)):
            total, dot = f32(0), f32(0)
            for i in range(width):
                total += grad[row, i] * gain[i]
                dot += grad[row, i] * gain[i] * normalized[row, i]
            for i in range(width):
                grad_gain[block, i] += grad[row, i] * normalized[row, i]
                grad_shift[block, i] += grad[row, i]
            mean, mean_dot, scale = total / f32(width), dot / f32(width), inverse_stds[row]
            for i in range(width):
                grad_residual[row, i] = value = (grad[row, i] * gain[i] - mean - normalized[row, i] * mean_dot) * scale
                value *= dropout_factor(row * width + i, threshold, key, keep_scale)
                grad_x[row, i] = from_float32(value, grad_x)
                grad_bias[block, i] += value
