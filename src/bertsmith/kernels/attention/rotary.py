"""Rotary position embeddings: a head's dimensions i and i + size / 2 rotate by an angle that grows with position."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


def frequencies(theta: float, head_size: int, device: torch.device | None = None) -> Tensor:
    """Return the inverse frequencies [head size / 2].

    They are in fp32, as in the models' training: far into a row, more exact ones give other angles.
    """
    return 1 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32, device=device) / head_size)


class RotaryAngles(NamedTuple):
    """The cosines and sines of each token's angles."""

    cos: Tensor  # [tokens, 1, head size]
    sin: Tensor  # [tokens, 1, head size / 2]

    @staticmethod
    def of(positions: Tensor, theta: float, head_size: int) -> "RotaryAngles":
        angles = positions[:, None, None] * frequencies(theta, head_size, positions.device)
        return RotaryAngles(angles.cos().repeat(1, 1, 2), angles.sin())


def rotate(x: Tensor, angles: RotaryAngles) -> Tensor:
    """Apply rotary position embeddings to queries or keys [tokens, heads, head size]."""
    return _Rotate.apply(x, angles)


class _Rotate(torch.autograd.Function):
    """A rotation that saves no input, since its gradient is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: RotaryAngles) -> Tensor:
        ctx.angles = angles
        return _rotate(x, angles, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _rotate(grad, ctx.angles, -1), None


def _rotate(x: Tensor, angles: RotaryAngles, direction: int) -> Tensor:
    result = x * angles.cos  # fp32, also for an input of 16 bits
    (lower, upper), (new_lower, new_upper) = x.chunk(2, -1), result.chunk(2, -1)
    new_lower.addcmul_(upper, angles.sin, value=-direction)
    new_upper.addcmul_(lower, angles.sin, value=direction)
    return result.to(x.dtype)
