"""Rotary positions: dimensions i and i + size / 2 of a head turn by an angle that grows with the position."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


def frequencies(theta: float, head_size: int, device: torch.device | None = None) -> Tensor:
    """[head size / 2]. In fp32, as the models were trained: far into a row, more exact ones give other angles."""
    return 1 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32, device=device) / head_size)


class Turns(NamedTuple):
    cos: Tensor  # [tokens, 1, head size]
    sin: Tensor  # [tokens, 1, head size / 2]

    @staticmethod
    def of(positions: Tensor, theta: float, head_size: int) -> "Turns":
        angles = positions[:, None, None] * frequencies(theta, head_size, positions.device)
        return Turns(angles.cos().repeat(1, 1, 2), angles.sin())


def rotate(x: Tensor, turns: Turns) -> Tensor:
    """[tokens, heads, head size]"""
    return _Rotate.apply(x, turns)


class _Rotate(torch.autograd.Function):
    """The gradient is the opposite rotation, so nothing of the input is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, turns: Turns) -> Tensor:
        ctx.turns = turns
        return _turned(x, turns, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _turned(grad, ctx.turns, -1), None


def _turned(x: Tensor, turns: Turns, direction: int) -> Tensor:
    result = x * turns.cos  # fp32, also for an input of 16 bits
    (lower, upper), (new_lower, new_upper) = x.chunk(2, -1), result.chunk(2, -1)
    new_lower.addcmul_(upper, turns.sin, value=-direction)
    new_upper.addcmul_(lower, turns.sin, value=direction)
    return result.to(x.dtype)
