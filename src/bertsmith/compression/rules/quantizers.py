"""Quantizing a matrix in groups."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bertsmith.compression.recipe import WeightQuantization
from bertsmith.compression.rules.schedules import bits_at, float_share_at
from bertsmith.model.int8 import COARSE_BITS
from bertsmith.model.rounding import Grid, straight_through

TERNARY_THRESHOLD = 0.7  # of the mean magnitude


def quantize(groups: Tensor, bits: int, *, symmetric: bool = True, stochastic: bool = False) -> tuple[Tensor, Grid]:
    """The levels of `groups` [groups, size], and their grid: levels * grid.scale is what the weights become."""
    if bits > 2:
        grid = Grid.of_rows(groups, bits, symmetric=symmetric)
        return grid.levels(groups, stochastic=stochastic), grid
    magnitudes = groups.abs()
    mean = magnitudes.mean(1, keepdim=True)
    if bits == 1:  # the two levels are one step apart, and 0 counts as positive
        return torch.ge(groups, 0, out=magnitudes).sub_(0.5), Grid(1, 2 * mean, mean.new_full((), -0.5))
    above = torch.gt(magnitudes, TERNARY_THRESHOLD * mean, out=torch.empty_like(groups))
    scale = magnitudes.mul_(above).sum(1, keepdim=True) / above.sum(1, keepdim=True).clamp(min=1)
    return above.copysign_(groups), Grid(2, scale, mean.new_full((), -1))


@dataclass(frozen=True)
class Quantizer:
    rule: WeightQuantization
    by_row: bool  # an embedding, of which training may hold only some rows

    def __call__(self, matrix: Tensor, step: int, *, training: bool) -> Tensor:
        if (float_share := float_share_at(self.rule, step)) == 1:
            return matrix

        def change(x: Tensor) -> Tensor:
            levels, grid = self._quantize(x, bits_at(self.rule, step), stochastic=training and self.rule.stochastic)
            rounded = levels.mul_(grid.scale).view_as(x)
            return rounded.lerp_(x, float_share) if float_share else rounded

        return straight_through(change, matrix)

    def is_coarse(self, step: int) -> bool:
        """Whether the int8 graph would keep its levels."""
        return not float_share_at(self.rule, step) and bits_at(self.rule, step) <= COARSE_BITS

    def coded(self, matrix: Tensor) -> tuple[Tensor, Tensor, Grid]:
        """In the final form: each weight's code and group, both in the shape of `matrix`, and the grid."""
        levels, grid = self._quantize(matrix, self.rule.bits, stochastic=False)
        groups = torch.arange(len(levels), dtype=torch.int32, device=matrix.device)[:, None].expand_as(levels)
        return levels.sub_(grid.lowest).to(torch.uint8).view_as(matrix), groups.reshape(matrix.shape), grid

    def _quantize(self, matrix: Tensor, bits: int, *, stochastic: bool) -> tuple[Tensor, Grid]:
        groups = matrix if self.by_row else matrix.reshape(self.rule.groups, -1)
        return quantize(groups, bits, symmetric=self.rule.symmetric, stochastic=stochastic)
