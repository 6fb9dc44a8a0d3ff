"""Rounding activations within one running range."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bertsmith.compression.recipe import ActivationQuantization
from bertsmith.distributed.world import World
from bertsmith.model.rounding import Grid, Rounding, straight_through

MOMENTUM = 0.95


class RunningRange(nn.Module):
    """The range stands still during a step, so that a row's result does not depend on its batch."""

    reach: Tensor  # [2]: how far the range goes below 0, and above. Both are 0 until it has a start

    def __init__(self, rule: ActivationQuantization, device: torch.device) -> None:
        super().__init__()
        self.rule = rule
        self.register_buffer("reach", torch.zeros(2, device=device))
        self._seen: list[Tensor] = []

    def observe(self, x: Tensor) -> Tensor:
        if self.training and x.numel():
            low, high = x.detach().aminmax()
            self._seen.append(torch.stack([-low, high]).float())
        return x

    def round(self, x: Tensor) -> Tensor:
        grid = Grid.spanning(-self.reach[0], self.reach[1], self.rule.bits, symmetric=self.rule.symmetric)
        return straight_through(lambda x: grid.nearest(x).where(self.reach.any(), x), x)

    def take_seen(self) -> Tensor:
        """The reach of all that was observed since the last call."""
        seen, self._seen = self._seen, []
        return torch.stack([torch.zeros_like(self.reach), *seen]).amax(0)

    def fold(self, seen: Tensor) -> None:
        """A step that overflowed, or that never came by this layer, does not count."""
        moved = self.reach.lerp(seen, 1 - MOMENTUM).where(self.reach.any(), seen)
        self.reach.copy_(moved.where(seen.isfinite().all() & seen.any(), self.reach))

    def frozen(self) -> Rounding | None:
        below, above = self.reach.tolist()
        return Rounding(self.rule.bits, self.rule.symmetric, (-below, above)) if below or above else None


def advance(ranges: Sequence[RunningRange], world: World) -> None:
    """Moves each towards the extremes that any process saw."""
    if not ranges:
        return
    own = torch.stack([each.take_seen() for each in ranges])  # [ranges, 2]
    # Each process fills its own row, so one sum tells everything to all.
    table = own.new_zeros(world.size, *own.shape)
    table[world.rank] = own
    seen = world.sum_on_device(table).amax(0)
    for each, extremes in zip(ranges, seen, strict=True):
        each.fold(extremes)
