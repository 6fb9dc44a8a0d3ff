"""Error feedback: what a lossy exchange does not send, it adds to the next step's gradient.

No collective is spent on agreeing. The flags for used parameters ride in a bucket's first message, and an overflow
anywhere shows in what everyone receives, so all processes decide from the same bits.
"""

import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bertsmith.distributed.buckets import Bucket, Exchange
from bertsmith.distributed.wire import Wire


class ErrorFeedback(Exchange):
    """A step writes its state to `spare`. The two change places after the last bucket, if every bucket was finite."""

    def __init__(self, wire: Wire, seed: int, state: dict[str, Tensor]) -> None:
        super().__init__(wire, {}, seed)
        self.state, self.spare = state, {key: torch.zeros_like(tensor) for key, tensor in state.items()}
        self._seed = seed
        self._written: list[str] = []
        self._finite = True

    def compress(self, gradients: dict[str, Tensor], used: Tensor, scale: float) -> bool:
        """Overwrites the contiguous fp32 `gradients` that any process `used`, and says whether they are finite."""
        raise NotImplementedError

    def reduce(self, bucket: Bucket, scale: float) -> None:
        plain = {name: gradient.float().contiguous() for name, gradient in bucket.gradients.items()}
        used = torch.tensor([name in bucket.used for name in plain], device=bucket.buffer.device)
        finite = not plain or self.compress(plain, used, scale)
        for name, gradient in bucket.gradients.items():
            if plain[name] is not gradient:
                gradient.copy_(plain[name])
            if gradient.itemsize < 4:  # a residual can push a finite gradient out of fp16's range
                finite = finite and all_finite([gradient])
        if not finite:
            bucket.buffer.fill_(torch.nan)  # for the loss scaler to see
        self._finite &= finite
        if bucket.last:
            if self._finite:
                self.commit()
            self._written, self._finite = [], True

    def keep(self, *keys: str) -> None:
        """These spare tensors are the next state."""
        self._written += keys

    def commit(self) -> None:
        for key in self._written:
            self.state[key], self.spare[key] = self.spare[key], self.state[key]
        self.steps += 1

    def corrected(self, name: str, gradient: Tensor, scale: float) -> Tensor:
        """Gradient plus residual, free of the loss scale, where the next residual will be."""
        return torch.add(self.state[residual(name)], gradient, alpha=1 / scale, out=self.spare[residual(name)])

    def key(self, name: str) -> int:
        """Seeds this step's draws for a parameter, alike in every process."""
        return digest(self._seed, self.steps, name)


def residual(name: str) -> str:
    return f"{name}:residual"


def zero_residuals(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {residual(name): each.new_zeros(each.shape, dtype=torch.float32) for name, each in parameters.items()}


def digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest()) >> 1


def all_finite(tensors: Sequence[Tensor]) -> bool:
    return not tensors or bool(torch.cat([tensor.flatten() for tensor in tensors]).isfinite().all())


def sum_together(wire: Wire, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor's sum over the processes, in one collective."""
    message = wire.all_reduce(torch.cat([tensor.flatten() for tensor in tensors]))
    parts = message.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
