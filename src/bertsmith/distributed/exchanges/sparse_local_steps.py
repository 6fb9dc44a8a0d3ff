"""Local steps whose change travels sparse, in four bits, while the next steps run.

After SparseLoCo (Sarfi et al. 2025), CocktailSGD (Wang et al. 2023) and streaming DiLoCo (Douillard et al. 2025). All
ranks share an anchor, and send their weights' distance from it. What a rank has not sent stays in its weights: that
is the error feedback, and it keeps the rank from learning the same thing again while the entry waits.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.kernels.codecs.bits import MAGNITUDE

GROUP = 16  # of so many entries the largest is sent. Its place in the group takes four bits
BLOCK = 256  # values that share a scale
LEVELS = 7  # on either side of zero
OUTER_LR = 1.5  # in the place of momentum, which would make the update dense


class SparseLocalSteps:
    """Lets ranks train alone from the same weights, and merges the largest of their changes one exchange later."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], wire: Wire, *, overlap: bool = True) -> None:
        self._wire, self._overlap = wire, overlap
        self._weights = [parameter.detach() for parameter in parameters.values()]
        self._sizes = [weight.numel() for weight in self._weights]
        blocks = math.ceil(sum(self._sizes) / (GROUP * BLOCK))
        # [GROUP, groups]: a group's entries lie far apart, so the tensors that change most send most.
        self._anchor, self._change = (self._weights[0].new_zeros(GROUP, blocks * BLOCK) for _ in range(2))
        for view, weight in zip(self._views(self._anchor), self._weights, strict=True):
            view.copy_(weight)
        # [ranks, bytes], in flight. Zeros say that nothing has changed.
        self._messages = self._anchor.new_zeros(wire.size, blocks * (4 + BLOCK), dtype=torch.uint8)
        self._arrival: Callable[[], None] = lambda: None

    def exchange(self) -> None:
        """Apply the last exchange's messages, and start to send the largest of what has changed since."""
        change = self._apply_messages()
        rows = torch.arange(GROUP, dtype=torch.int32, device=change.device)[:, None]
        # With its row in the lowest bits, a plain maximum finds the largest entry many times as fast as argmax.
        places = (change.view(torch.int32) & (MAGNITUDE - GROUP + 1)).bitwise_or_(rows).amax(0) % GROUP
        scales, codes = _quantize(change.gather(0, places[None].long()))
        self._arrival = self._wire.start_all_gather(self._messages, _pack(scales, places.byte(), codes))
        if not self._overlap:
            self.wait()

    def synchronize(self) -> None:
        """Give all ranks the same weights: the mean of theirs, with every change rounded to four bits."""
        scales, codes = _quantize(self._apply_messages())
        for message in self._wire.all_gather(_pack(scales, *codes.view(2, -1))):
            scales, *halves = _unpack(message, len(scales))
            self._anchor += _dequantize(scales / self._wire.size, torch.cat(halves)).view_as(self._anchor)
        for weight, view in zip(self._weights, self._views(self._anchor), strict=True):
            weight.copy_(view)

    def wait(self) -> None:
        """Wait for the messages in flight."""
        self._arrival()

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which is the same on every rank. The caller saves each rank's own weights."""
        self.wait()
        return {"anchor": self._anchor, "messages": self._messages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._anchor.copy_(state["anchor"])
        if len(state["messages"]) == self._wire.size:  # or else they are sent again: the weights still hold them
            self._messages.copy_(state["messages"])

    def _apply_messages(self) -> Tensor:
        """Put the outer step in the place of the change that this rank sent. Return what it has yet to send."""
        self.wait()
        change, sent = self._change.zero_(), []
        for message in self._messages:  # one rank at a time, so that all hosts round alike
            scales, places, codes = _unpack(message, change.shape[1] // BLOCK)
            sent.append((places[None].long(), _dequantize(scales, codes)[None]))
            change.scatter_add_(0, sent[-1][0], sent[-1][1] * (OUTER_LR / self._wire.size))
        self._messages.zero_()
        self._anchor += change
        own_places, own_values = sent[self._wire.rank]
        change.scatter_add_(0, own_places, -own_values)
        for weight, view, anchor in zip(self._weights, self._views(change), self._views(self._anchor), strict=True):
            torch.sub(weight.add_(view), anchor, out=view)
        return change

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.view(-1)[: sum(self._sizes)].split(self._sizes)
        return [part.view_as(weight) for part, weight in zip(parts, self._weights, strict=True)]


def _quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each block's scale, and each value's four-bit code. A value that is not finite shows in its scale."""
    blocks = values.view(-1, BLOCK)
    scales = blocks.abs().amax(1) / LEVELS
    steps = blocks / scales.clamp(min=torch.finfo(scales.dtype).tiny)[:, None]
    return scales, steps.round_().add_(LEVELS).byte().view(-1)


def _dequantize(scales: Tensor, codes: Tensor) -> Tensor:
    return codes.view(-1, BLOCK).float().sub_(LEVELS).mul_(scales[:, None]).view(-1)


def _pack(scales: Tensor, high: Tensor, low: Tensor) -> Tensor:
    """Make a message of the scales, and then a byte for each pair of four-bit numbers."""
    return torch.cat([scales.view(torch.uint8), high << 4 | low])


def _unpack(message: Tensor, blocks: int) -> tuple[Tensor, Tensor, Tensor]:
    scales, pairs = message[: 4 * blocks], message[4 * blocks :]
    return scales.view(torch.float32), pairs >> 4, pairs & 15
