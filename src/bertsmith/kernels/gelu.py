"""Bias and GELU in one pass, which also leaves the derivative behind: the backward pass is then one product."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

f32 = np.float32


def linear_gelu(linear: torch.nn.Linear, x: Tensor) -> Tensor:
    """Uses the weight and bias of `linear`, and never its `forward`."""
    trains_on_cpu = x.device.type == "cpu" and x.requires_grad and not torch.is_autocast_enabled("cpu")
    if not trains_on_cpu:
        return torch.nn.functional.gelu(torch.nn.functional.linear(x, linear.weight, linear.bias))
    return _LinearGelu.apply(x, linear.weight, linear.bias)


class _LinearGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        slope = x @ weight.T  # [tokens, width]; the kernel overwrites it with the derivative
        result = torch.empty_like(slope)
        offsets = slope.new_zeros(len(weight)) if bias is None else bias.detach()
        _bias_gelu(slope.numpy(), offsets.numpy(), result.numpy())
        ctx.save_for_backward(x, weight, slope)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight, slope = ctx.saved_tensors
        grad = slope.mul_(grad)  # in place, so autograd refuses a second backward pass through one graph
        _, of_weight, of_bias = ctx.needs_input_grad
        return grad @ weight, grad.T @ x if of_weight else None, grad.sum(0) if of_bias else None


@numba.njit(inline="always")
def _bell(x: np.float32) -> np.float32:
    """exp(-x * x / 2). A call into the C library would keep the loop from being vectorized."""
    power = max(x * x * f32(-0.5 / np.log(2)), f32(-60))  # of 2; any lower, and products would become denormal
    whole = np.rint(power)
    r = (power - whole) * f32(np.log(2))
    taylor = f32(1) + r * (
        f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))))
    )
    return taylor * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@numba.njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _bias_gelu(values: np.ndarray, bias: np.ndarray, result: np.ndarray) -> None:
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            x = values[row, column] + bias[column]
            density = _bell(x) * f32((2 * np.pi) ** -0.5)
            # The normal distribution's tail, within 7.5e-8: Abramowitz and Stegun, 26.2.17.
            t = f32(1) / (f32(1) + f32(0.2316419) * abs(x))
            series = f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429))
            tail = density * t * (f32(0.319381530) + t * (f32(-0.356563782) + t * series))
            below = f32(1) - tail if x > 0 else tail
            result[row, column] = x * below
            values[row, column] = below + x * density
