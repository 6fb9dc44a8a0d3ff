"""The exchanges that send a fraction of the elements: the largest ones, or random ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bertsmith.distributed.exchanges.base import Bucket, Scale
from bertsmith.distributed.exchanges.feedback import (
    ErrorFeedback,
    all_finite,
    all_reduce_coalesced,
    possibly,
    residual_key,
    zero_residuals,
)
from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.errors import InputError
from bertsmith.kernels.codecs.selection import random_indices, take_largest

Picked = tuple[Tensor, Tensor]  # indices and values
Take = Callable[[Tensor, Tensor, Tensor, int, float], Picked]


class TopK(ErrorFeedback):
    """Sends the largest elements of each parameter's gradient."""

    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, fraction: float, *, take: Take) -> None:
        check_indexable(max(each.numel() for each in parameters.values()))
        super().__init__(wire, seed, zero_residuals(parameters))
        self._fraction, self._take = fraction, take

    def compress(self, gradients: dict[str, Tensor], used: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        message = [used.int()]
        for name, gradient in gradients.items():
            old, new = self.state[residual_key(name)].view(-1), self.spare[residual_key(name)].view(-1)
            k = len(old) if name in self.exact else _k_for(self._fraction, old)
            message += self._take(gradient.view(-1), old, new, k, 1 / scale)
        users, *parts = _all_gather_coalesced(self.wire, message)
        means = []
        for name, indices, values in zip(gradients, parts[::2], parts[1::2], strict=True):
            means.append(_scatter_mean(gradients[name].view(-1), indices, values, self.wire.size / scale))
            self.keep(name)
        return users.sum(0), all_finite(means)


class GlobalTopK(ErrorFeedback):
    """Sends the largest elements of the whole model's gradient, in the parameters' order whatever the buckets."""

    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, fraction: float) -> None:
        super().__init__(wire, seed, {})
        self._shapes, self._fraction = {name: each.shape for name, each in parameters.items()}, fraction
        size = sum(shape.numel() for shape in self._shapes.values())
        check_indexable(size)
        first = next(iter(parameters.values()))
        self._old, self._new, self._flat = (first.new_zeros(size, dtype=torch.float32) for _ in range(3))
        self.state, self.spare = (
            {residual_key(name): view for name, view in self._views(flat).items()} for flat in (self._old, self._new)
        )
        self._waiting: list[Bucket] = []

    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        self._waiting.append(bucket)
        if bucket.last:
            buckets, self._waiting = self._waiting, []
            gradients = {name: gradient for each in buckets for name, gradient in each.gradients.items()}
            used = {name for each in buckets for name in each.used}
            super().reduce(
                replace(bucket, gradients={name: gradients[name] for name in self._shapes}, used=used), scale
            )

    def compress(self, gradients: dict[str, Tensor], used: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        # Agreed beforehand, or the residual of an idle parameter would take the same indices at every step.
        exact, views = [name for name in gradients if name in self.exact], self._views(self._flat)
        users, *sums = all_reduce_coalesced(self.wire, [used.float(), *(gradients[name] for name in exact)])
        for (name, view), idle in zip(views.items(), users == 0, strict=True):
            view.zero_() if name in self.exact else torch.div(gradients[name], scale, out=view)
            if possibly(idle):  # the sum with the residual is then exactly zero
                torch.where(idle, -self.state[residual_key(name)], view, out=view)
        picked = take_largest(self._flat, self._old, self._new, _k_for(self._fraction, self._flat))
        indices, values = _all_gather_coalesced(self.wire, picked)
        means = _scatter_mean(self._flat, indices, values, self.wire.size / scale)
        for name, view in views.items():
            gradients[name].copy_(view)
            self.keep(name)
        for name, summed in zip(exact, sums, strict=True):
            gradients[name].add_(summed, alpha=1 / self.wire.size)
        return users, all_finite([means, *sums])

    def commit(self) -> None:
        super().commit()
        self._old, self._new = self._new, self._old

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}


class RandomK(ErrorFeedback):
    """Sends random elements. All ranks draw the same indices, so only values travel, in an all-reduce."""

    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, fraction: float) -> None:
        super().__init__(wire, seed, zero_residuals(parameters))
        self._fraction = fraction

    def compress(self, gradients: dict[str, Tensor], used: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        chosen, values, totals = [], [], []
        for name, gradient in gradients.items():
            x = self.add_residual(name, gradient, scale).view(-1)
            totals.append(x.sum())  # shows an overflow among the elements that stay behind
            k = len(x) if name in self.exact else _k_for(self._fraction, x)
            chosen.append(random_indices(len(x), k, self.key(name), x.device))
            values.append(x.index_select(0, chosen[-1]))
            x.index_fill_(0, chosen[-1], 0)
        users, total, *sums = all_reduce_coalesced(self.wire, [used, torch.stack(totals).sum(), *values])
        for name, indices, summed in zip(gradients, chosen, sums, strict=True):
            gradients[name].view(-1).zero_().index_copy_(0, indices, summed.div_(self.wire.size / scale))
            self.keep(name)
        return users, all_finite([total, *sums])


def _k_for(fraction: float, tensor: Tensor) -> int:
    """Return how many elements of `tensor` are sent."""
    return max(1, round(fraction * tensor.numel()))


def check_indexable(size: int) -> None:
    if size >= 2**31:
        raise InputError(f"Top-k sends int32 indices, too short for {size:,} elements. Use powersgd or randomk.")


def _all_gather_coalesced(wire: Wire, tensors: Sequence[Tensor]) -> list[Tensor]:
    """All-gather flat tensors of 4-byte dtypes in one collective. Each comes back as [processes, length]."""
    messages = torch.stack(wire.all_gather(torch.cat([tensor.view(torch.int32) for tensor in tensors])))
    parts = messages.split([len(tensor) for tensor in tensors], dim=1)
    return [part.view(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]


def _scatter_mean(out: Tensor, indices: Tensor, values: Tensor, divisor: float) -> Tensor:
    """Scatter [processes, k] values into `out`, summed and divided by `divisor`. Return the elements written."""
    out.zero_()
    for index, addends in zip(indices, values, strict=True):  # one process at a time: the same sums on a GPU too
        out.index_add_(0, index, addends)
    written = indices.flatten().long()
    means = out.index_select(0, written).div_(divisor)
    out.index_copy_(0, written, means)
    return means
