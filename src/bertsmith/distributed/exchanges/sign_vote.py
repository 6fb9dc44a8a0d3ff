"""signSGD with majority vote, on each process's own momentum (Signum; Bernstein et al. 2019)."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.kernels.codecs.signs import blend_and_pack, descend, pack_signs, unpack, vote, words_for


class SignVote:
    """An optimizer that moves each weight by the learning rate, against the sign of most ranks' momentum.

    A process abstains where its momentum is zero, and on a parameter whose `grad` is None; it then keeps that
    parameter's momentum as it is. A tie is a vote of zero: the weight only decays. Where all abstain it does not even
    decay, so a weight that never had a gradient keeps its bits.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], wire: Wire, momentum: float = 0.9) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"The momentum must be at least 0 and below 1, not {momentum}.")
        self._parameters, self._wire, self._keep = dict(parameters), wire, momentum
        self._momenta = {name: weight.new_zeros(weight.numel()) for name, weight in parameters.items()}
        # The next momenta wait here until all processes are known to be finite.
        self._pending = {name: torch.empty_like(tensor) for name, tensor in self._momenta.items()}
        ends = [0, *accumulate(words_for(weight.numel()) for weight in parameters.values())]
        self._words = {name: slice(*span) for name, span in zip(parameters, pairwise(ends), strict=True)}
        self._signs = next(iter(parameters.values())).new_empty(2, ends[-1], dtype=torch.int64)

    def step(self, lrs: Mapping[str, float], decays: Mapping[str, float], scale: float = 1.0) -> bool:
        """Vote on `grad * scale`, and update the weights. If it is not finite on some rank, only return False."""
        gradients = {name: weight.grad for name, weight in self._parameters.items() if weight.grad is not None}
        finite = self._cast_ballot(gradients, scale)
        layout, content = _squeeze(self._signs)

        headers = torch.stack(self._wire.all_gather(torch.cat([layout.new_tensor([len(content)]), finite, layout])))
        if not headers[:, 1].all():
            return False
        # All must send as much, and something. The host waits for a GPU here: a fixed length would double the bytes.
        longest = max(1, int(headers[:, 0].max()))
        contents = self._wire.all_gather(nn.functional.pad(content, (0, longest - len(content))))

        words = self._signs.shape[1]
        signs, voted = vote([_expand(*message, words) for message in zip(headers[:, 2:], contents, strict=True)])
        for name, weight in self._parameters.items():
            span, lr = self._words[name], lrs[name]
            descend(weight.detach().view(-1), signs[:, span], voted[span], lr, 1 - lr * decays[name])
        for name in gradients:
            self._momenta[name], self._pending[name] = self._pending[name], self._momenta[name]
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the momenta, which are live until the next step."""
        return {f"{name}:momentum": self._momenta[name].view_as(weight) for name, weight in self._parameters.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])

    def _cast_ballot(self, gradients: Mapping[str, Tensor], scale: float) -> Tensor:
        """Compute the pending momenta and their signs. Return whether they are finite, as a tensor of one element."""
        self._signs.zero_()
        finite, gain = self._signs.new_ones(1), scale * (1 - self._keep)
        for name, gradient in gradients.items():
            flat, signs = gradient.detach().reshape(-1), self._signs[:, self._words[name]]
            finite &= blend_and_pack(flat, self._momenta[name], self._pending[name], signs, gain, self._keep)
        return finite


def _squeeze(signs: Tensor) -> tuple[Tensor, Tensor]:
    """Compress packed signs into a layout of two bits for each 64 signs, and the words that it does not imply.

    Zeros come in rows, so nearly every group of 64 has only zeros and costs no word, or has none and costs one.
    """
    negative, nonzero = signs
    present = nonzero != 0
    mixed = present & (nonzero != -1)
    layout = pack_signs(present.float() - 2 * mixed.float())  # so its rows are `mixed` and `present`
    return layout.view(-1), torch.cat([nonzero[mixed], negative[present]])


def _expand(layout: Tensor, content: Tensor, words: int) -> Tensor:
    """Rebuild packed signs: the inverse of `_squeeze`."""
    mixed, present = unpack(layout.view(2, -1), words)
    signs = content.new_zeros(2, words)
    signs[0].masked_scatter_(present, content[int(mixed.count_nonzero()) :])
    signs[1].copy_(present).neg_().masked_scatter_(mixed, content)
    return signs
