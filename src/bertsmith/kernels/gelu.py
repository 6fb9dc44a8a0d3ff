"""Bias and GELU in one pass, which also leaves the derivative behind for the backward pass."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from bertsmith.kernels.compiled import (
    BLOCK,
    block_sums,
    exp_below_zero,
    f32,
    from_float32,
    has_linear_kernel,
    inner_jit,
    kernel,
    to_float32,
)
from bertsmith.kernels.linear import linear


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute gelu(linear(x))."""
    if not has_linear_kernel(x, weight, bias):
        return torch.nn.functional.gelu(linear(x, weight, bias))
    return _BiasGelu.apply(linear(x, weight), weight.new_zeros(len(weight)) if bias is None else bias)


class _BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        result, slope = torch.empty_like(x), torch.empty_like(x)  # [tokens, width]
        _forward(x, bias, result, slope)
        ctx.save_for_backward(slope)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (slope,) = ctx.saved_tensors
        grad_x, grad_bias = torch.empty_like(slope), block_sums(slope)
        _backward(grad.contiguous(), slope, grad_x, grad_bias)
        return grad_x, grad_bias.sum(0)


@inner_jit(fastmath={"contract"}, error_model="numpy")
def _value_and_slope(x: np.float32) -> tuple[np.float32, np.float32]:
    density = exp_below_zero(x * x * f32(-0.5)) * f32((2 * np.pi) ** -0.5)
    # The normal distribution's tail, within 7.5e-8: Abramowitz and Stegun, 26.2.17.
    t = f32(1) / (f32(1) + f32(0.2316419) * abs(x))
    series = f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429))
    tail = density * t * (f32(0.319381530) + t * (f32(-0.356563782) + t * series))
    cdf = f32(1) - tail if x > 0 else tail
    return x * cdf, cdf + x * density


@kernel
def _forward(x: np.ndarray, bias: np.ndarray, result: np.ndarray, slopes: np.ndarray) -> None:
    for row in numba.prange(len(x)):
        for column in range(len(bias)):
            value, slope = _value_and_slope(to_float32(x[row, column]) + bias[column])
            result[row, column], slopes[row, column] = from_float32(value, result), from_float32(slope, slopes)


@kernel
def _backward(grad: np.ndarray, slopes: np.ndarray, grad_x: np.ndarray, grad_bias: np.ndarray) -> None:
    for block in numba.prange(len(grad_bias)):
        for row in range(block * BLOCK, min(len(grad), (block + 1) * BLOCK)):
            for column in range(grad.shape[1]):
                value = to_float32(grad[row, column]) * to_float32(slopes[row, column])
                grad_x[row, column] = from_float32(value, grad_x)
                grad_bias[block, column] += value
