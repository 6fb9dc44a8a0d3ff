"""Fake quantizers: for a weight matrix in groups, and for activations within a running range."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bertsmith.compression.qat.schedules import bits_at, float_share_at
from bertsmith.compression.recipe.schema import ActivationQuantization, WeightQuantization
from bertsmith.distributed.world import World
from bertsmith.model.rounding import Grid, Rounding, straight_through
from bertsmith.onnx_export.int8 import COARSE_BITS

TERNARY_THRESHOLD = 0.7  # of the mean magnitude
MOMENTUM = 0.95


def quantize(groups: Tensor, bits: int, *, symmetric: bool = True, stochastic: bool = False) -> tuple[Tensor, Grid]:
    """Quantize `groups` [groups, size]. Return the levels and their grid; the weights become levels * grid.scale."""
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
class WeightQuantizer:
    """Fake-quantizes one weight matrix on its rule's schedule, with a straight-through gradient."""

    rule: WeightQuantization
    by_row: bool  # an embedding, of which training may hold only some rows

    def __call__(self, matrix: Tensor, step: int, *, training: bool) -> Tensor:
        if (float_share := float_share_at(self.rule, step)) == 1:
            return matrix

        def fake_quantize(x: Tensor) -> Tensor:
            levels, grid = self._quantize(x, bits_at(self.rule, step), stochastic=training and self.rule.stochastic)
            rounded = levels.mul_(grid.scale).view_as(x)
            return rounded.lerp_(x, float_share) if float_share else rounded

        return straight_through(fake_quantize, matrix)

    def is_coarse(self, step: int) -> bool:
        """Tell whether the int8 graph would keep its levels."""
        return not float_share_at(self.rule, step) and bits_at(self.rule, step) <= COARSE_BITS

    def encode(self, matrix: Tensor) -> tuple[Tensor, Tensor, Grid]:
        """Quantize to the final bits. Return each weight's code and group, in the shape of `matrix`, and the grid."""
        levels, grid = self._quantize(matrix, self.rule.bits, stochastic=False)
        groups = torch.arange(len(levels), dtype=torch.int32, device=matrix.device)[:, None].expand_as(levels)
        return levels.sub_(grid.lowest).to(torch.uint8).view_as(matrix), groups.reshape(matrix.shape), grid

    def _quantize(self, matrix: Tensor, bits: int, *, stochastic: bool) -> tuple[Tensor, Grid]:
        groups = matrix if self.by_row else matrix.reshape(self.rule.groups, -1)
        return quantize(groups, bits, symmetric=self.rule.symmetric, stochastic=stochastic)


class RunningRange(nn.Module):
    """A moving average of an activation's range. It is fixed within a step, so a row does not depend on its batch."""

    reach: Tensor  # [2]: how far the range goes below 0, and above. Both are 0 until it is first updated

    def __init__(self, rule: ActivationQuantization, device: torch.device) -> None:
        super().__init__()
        self.rule = rule
        self.register_buffer("reach", torch.zeros(2, device=device))
        self._observed: list[Tensor] = []

    def observe(self, x: Tensor) -> Tensor:
        if self.training and x.numel():
            low, high = x.detach().aminmax()
            self._observed.append(torch.stack([-low, high]).float())
        return x

    def fake_quantize(self, x: Tensor) -> Tensor:
        grid = Grid.spanning(-self.reach[0], self.reach[1], self.rule.bits, symmetric=self.rule.symmetric)
        return straight_through(lambda x: grid.nearest(x).where(self.reach.any(), x), x)

    def pop_observed(self) -> Tensor:
        """Return the extremes observed since the last call, in the form of `reach`."""
        observed, self._observed = self._observed, []
        return torch.stack([torch.zeros_like(self.reach), *observed]).amax(0)

    def update(self, observed: Tensor) -> None:
        """Move the range towards `observed`, unless the step overflowed or never reached this layer."""
        moved = self.reach.lerp(observed, 1 - MOMENTUM).where(self.reach.any(), observed)
        self.reach.copy_(moved.where(observed.isfinite().all() & observed.any(), self.reach))

    def freeze(self) -> Rounding | None:
        """Return the static quantizer of the current range, or None if nothing was observed."""
        below, above = self.reach.tolist()
        return Rounding(self.rule.bits, self.rule.symmetric, (-below, above)) if below or above else None


def update_ranges(ranges: Sequence[RunningRange], world: World) -> None:
    """Move each range towards the extremes that any process observed."""
    if not ranges:
        return
    local = torch.stack([each.pop_observed() for each in ranges])  # [ranges, 2]
    # An all-gather by summing: each process fills only its own row.
    table = local.new_zeros(world.size, *local.shape)
    table[world.rank] = local
    observed = world.sum_on_device(table).amax(0)
    for each, extremes in zip(ranges, observed, strict=True):
        each.update(extremes)
