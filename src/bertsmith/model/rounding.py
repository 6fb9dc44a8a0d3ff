"""Uniform quantization, and the fake quantizer of a linear layer's input that a compressed model stores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field
from torch import Tensor, nn

from bertsmith.model.encoder import Linear

LEAST_SCALE = 1e-20


def straight_through(change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Compute change(x) in fp32, and pass the gradient through as if it were the identity."""
    return _StraightThrough.apply(x, change)


class _StraightThrough(torch.autograd.Function):
    """The straight-through estimator.

    x + (change(x) - x).detach() would take two more passes, and miss the levels by a rounding error.
    """

    @staticmethod
    def forward(_: Any, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        return change(x.float()).to(x.dtype)

    @staticmethod
    def backward(_: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@dataclass(frozen=True)
class Grid:
    """The 2 ** bits values (lowest + code) * scale. `scale` and `lowest` are [rows, 1], or hold one for all rows."""

    bits: int
    scale: Tensor
    lowest: Tensor

    @staticmethod
    def spanning(low: Tensor, high: Tensor, bits: int, *, symmetric: bool) -> "Grid":
        """Make DeepSpeed's levels for a range. The highest is one step short of `high`.

        The range always holds 0, so that it is the same whether pruned units are zero or gone.
        """
        if symmetric:
            scale = torch.maximum(-low, high).clamp(min=LEAST_SCALE) / 2 ** (bits - 1)
            return Grid(bits, scale, scale.new_full((), -(2.0 ** (bits - 1))))
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = (high - low).clamp(min=LEAST_SCALE) / 2**bits
        return Grid(bits, scale, (low / scale).round())

    @staticmethod
    def of_rows(x: Tensor, bits: int, *, symmetric: bool) -> "Grid":
        """Make a grid for each row of `x`, from that row's range."""
        return Grid.spanning(x.amin(1, keepdim=True), x.amax(1, keepdim=True), bits, symmetric=symmetric)

    @property
    def highest(self) -> Tensor:
        return self.lowest + (2**self.bits - 1)

    def levels(self, x: Tensor, *, stochastic: bool = False) -> Tensor:
        """Quantize `x`: return lowest + code for each value."""
        steps = x / self.scale
        steps = steps.add_(torch.rand_like(steps)).floor_() if stochastic else steps.round_()
        return steps.clamp_(self.lowest, self.highest)

    def nearest(self, x: Tensor) -> Tensor:
        """Round each value to the nearest one on the grid."""
        return self.levels(x).mul_(self.scale)


@dataclass(frozen=True)
class Rounding:
    """A fake quantizer of activations [tokens, width], as config.json stores it."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    bits: Annotated[int, Field(ge=2, le=8)]
    symmetric: bool
    range: tuple[Annotated[float, Field(le=0)], Annotated[float, Field(ge=0)]] | None = None  # None: each token's own

    def fixed_grid(self, device: torch.device | None = None) -> Grid | None:
        if self.range is None:
            return None
        low, high = (torch.full((), end, dtype=torch.float32, device=device) for end in self.range)
        return Grid.spanning(low, high, self.bits, symmetric=self.symmetric)

    def __call__(self, x: Tensor) -> Tensor:
        return straight_through(self._nearest, x)

    def _nearest(self, x: Tensor) -> Tensor:
        return (self.fixed_grid(x.device) or Grid.of_rows(x, self.bits, symmetric=self.symmetric)).nearest(x)


def saved_quantizers(linear: Linear) -> tuple[Rounding, ...]:
    """Return the fake quantizers that are saved with a layer, without those that training adds for a time."""
    return tuple(quantizer for quantizer in linear.fake_quantizers if isinstance(quantizer, Rounding))


def linears(network: nn.Module) -> dict[str, Linear]:
    """Return a network's linear layers by name."""
    return {name: module for name, module in network.named_modules() if isinstance(module, Linear)}
