"""Local steps with an outer Nesterov step (DiLoCo; Douillard et al. 2023)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bertsmith.distributed.exchanges.wire import Wire


class LocalSteps:
    """Lets ranks train alone from the same weights, with any optimizer, and merges their changes in `synchronize`.

    The paper's learning rate of 0.7 and momentum of 0.9 are for long pretraining. In fine-tuning they lose points.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], wire: Wire, *, outer_lr: float = 1.0, momentum: float = 0.5
    ) -> None:
        if not (outer_lr > 0 and 0 <= momentum < 1):
            raise ValueError(f"Expected an outer rate above 0 and a momentum in [0, 1), not {outer_lr}, {momentum}.")
        self._wire, self._lr, self._momentum = wire, outer_lr, momentum
        self._weights = {name: parameter.detach() for name, parameter in parameters.items()}
        self._anchors = {name: weight.clone() for name, weight in self._weights.items()}
        self._velocities = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}

    def synchronize(self) -> None:
        """Take an outer step with the ranks' mean change as its gradient. With no change, there is no step."""
        sizes = [weight.numel() for weight in self._weights.values()]
        flat = next(iter(self._weights.values())).new_empty(sum(sizes))
        changes = dict(zip(self._weights, flat.split(sizes), strict=True))
        for name, weight in self._weights.items():
            torch.sub(self._anchors[name], weight, out=changes[name].view_as(weight))
        changed = self._wire.all_reduce(flat).count_nonzero() > 0
        keep, lr = torch.where(changed, self._momentum, 1.0), torch.where(changed, self._lr, 0.0)
        for name, weight in self._weights.items():
            # No `alpha=`: only some processors fuse it with the sum, and hosts would round differently.
            change = changes[name].view_as(weight).mul_(1 / self._wire.size)
            velocity = self._velocities[name].mul_(keep).add_(change)
            self._anchors[name].sub_(change.add_(velocity * self._momentum).mul_(lr))
            weight.copy_(self._anchors[name])

    exchange = synchronize

    def wait(self) -> None:
        """Return at once: nothing stays in flight."""

    def state_dict(self) -> dict[str, Any]:
        """Return the outer optimizer's state, the same on every rank. The caller saves each rank's own weights."""
        kinds = {"anchor": self._anchors, "velocity": self._velocities}
        return {f"{name}:{kind}": tensor for kind, tensors in kinds.items() for name, tensor in tensors.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])
