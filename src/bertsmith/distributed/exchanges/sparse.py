"""The exchanges that send a fraction of the elements: the largest ones, or random ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bertsmith.distributed.exchanges.base import Bucket, Scale
from bertsmith.distributed.exchanges.feedback import (
    ErrorFeedback,
    all_finite,
    possibly,
    residual,
    sum_together,
    zero_residuals,
)
from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.errors import InputError
from bertsmith.kernels.codecs.selection import random_indices, take_largest

Picked = tuple[Tensor, Tensor]  # indices and values
Take = Callable[[Tensor, Tensor, Tensor, int, float], Picked]


class TopK(ErrorFeedback):
    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, fraction: float, *, take: Take) -> None:
        check_indexable(max(each.numel() for each in parameters.values()))
        super().__init__(wire, seed, zero_residuals(parameters))
        self._fraction, self._take = fraction, take

    def compress(self, gradients: dict[str, Tensor], used: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        message = [used.int()]
        for name, gradient in gradients.items():
            old, new = self.state[residual(name)].view(-1), self.spare[residual(name)].view(-1)
            message += self._take(gradient.view(-1), old, new, count(self._fraction, old), 1 / scale)
        users, *parts = gather_together(self.wire, message)
        means = []
        for name, indices, values in zip(gradients, parts[::2], parts[1::2], strict=True):
            means.append(spread(gradients[name].view(-1), indices, values, self.wire.size / scale))
            self.keep(name)
        return users.sum(0), all_finite(means)


class GlobalTopK(ErrorFeedback):
    """Works on the whole model as one tensor, in the order of its parameters whatever the buckets."""

    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, fraction: float) -> None:
        super().__init__(wire, seed, {})
        self._shapes, self._fraction = {name: each.shape for name, each in parameters.items()}, fraction
        size = sum(shape.numel() for shape in self._shapes.values())
        check_indexable(size)
        first = next(iter(parameters.values()))
        self._old, self._new, self._flat = (first.new_zeros(size, dtype=torch.float32) for _ in range(3))
        self.state, self.spare = (
            {residual(name): view for name, view in self._views(flat).items()} for flat in (self._old, self._new)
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
        # Agreed beforehand, or the residual of an idle parameter would take the same places at every step.
        users, views = self.wire.all_reduce(used.int()), self._views(self._flat)
        for (name, view), idle in zip(views.items(), users == 0, strict=True):
            torch.div(gradients[name], scale, out=view)
            if possibly(idle):  # the sum with the residual is then exactly zero
                torch.where(idle, -self.state[residual(name)], view, out=view)
        picked = take_largest(self._flat, self._old, self._new, count(self._fraction, self._flat))
        indices, values = gather_together(self.wire, picked)
        means = spread(self._flat, indices, values, self.wire.size / scale)
        for name, view in views.items():
            gradients[name].copy_(view)
            self.keep(name)
        return users, all_finite([means])

    def commit(self) -> None:
        super().commit()
        self._old, self._new = self._new, self._old

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}


class RandomK(ErrorFeedback):
    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, fraction: float) -> None:
        super().__init__(wire, seed, zero_residuals(parameters))
        self._fraction = fraction

    def compress(self, gradients: dict[str, Tensor], used: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        places, values, totals = [], [], []
        for name, gradient in gradients.items():
            x = self.corrected(name, gradient, scale).view(-1)
            totals.append(x.sum())  # shows an overflow among the elements that stay behind
            places.append(random_indices(len(x), count(self._fraction, x), self.key(name), x.device))
            values.append(x.index_select(0, places[-1]))
            x.index_fill_(0, places[-1], 0)
        users, total, *sums = sum_together(self.wire, [used, torch.stack(totals).sum(), *values])
        for name, indices, summed in zip(gradients, places, sums, strict=True):
            gradients[name].view(-1).zero_().index_copy_(0, indices, summed.div_(self.wire.size / scale))
            self.keep(name)
        return users, all_finite([total, *sums])


def count(fraction: float, tensor: Tensor) -> int:
    return max(1, round(fraction * tensor.numel()))


def check_indexable(size: int) -> None:
    if size >= 2**31:
        raise InputError(f"Top-k sends int32 indices, too short for {size:,} elements. Use powersgd or randomk.")


def gather_together(wire: Wire, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each flat tensor of a 4-byte type, as [processes, length], in one collective."""
    messages = torch.stack(wire.all_gather(torch.cat([tensor.view(torch.int32) for tensor in tensors])))
    parts = messages.split([len(tensor) for tensor in tensors], dim=1)
    return [part.view(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]


def spread(out: Tensor, indices: Tensor, values: Tensor, divisor: float) -> Tensor:
    """Fills `out` from [processes, k] indices and values, and returns the elements that it wrote."""
    out.zero_()
    for places, addends in zip(indices, values, strict=True):  # one process at a time: the same sums on a GPU too
        out.index_add_(0, places, addends)
    places = indices.flatten().long()
    means = out.index_select(0, places).div_(divisor)
    out.index_copy_(0, places, means)
    return means
