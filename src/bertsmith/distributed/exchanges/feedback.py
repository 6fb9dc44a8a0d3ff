"""Error feedback: what a lossy exchange does not send, it adds to the next step's gradient.

No collective is spent on agreeing. The flags for used parameters ride in a bucket's first message, and an overflow
anywhere shows in what everyone receives, so all processes decide from the same bits. On a GPU the host never
learns those decisions: they are masks.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from bertsmith.distributed.exchanges.base import Bucket, Exchange, Scale
from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.kernels.runtime import send


class ErrorFeedback(Exchange):
    """The base of lossy exchanges. A step writes its state to `spare`, and the two swap after the last bucket.

    Before that the old state is copied over the new, if any bucket was not finite or no process used the parameter.
    """

    def __init__(self, wire: Wire, seed: int, state: dict[str, Tensor]) -> None:
        super().__init__(wire, {}, seed)
        self.state, self.spare = state, {key: torch.zeros_like(tensor) for key, tensor in state.items()}
        self._seed = seed
        # Of this step:
        self._written: dict[str, str] = {}  # the parameter, by key
        self._idle: dict[str, Tensor] = {}  # by parameter
        self._finite: list[Tensor] = []  # by bucket

    def compress(self, gradients: dict[str, Tensor], used: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Exchange contiguous fp32 `gradients` in place. Return the sum of all `used`, and whether all is finite."""
        raise NotImplementedError

    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        if bucket.gradients:
            self._finite.append(finite := self._reduce(bucket, scale))
            if possibly(overflowed := ~finite):
                bucket.buffer.masked_fill_(overflowed, torch.nan)  # for the loss scaler to see
        if bucket.last:
            self.commit()

    def _reduce(self, bucket: Bucket, scale: Scale) -> Tensor:
        plain = {name: gradient.float().contiguous() for name, gradient in bucket.gradients.items()}
        used = send(np.array([name in bucket.used for name in plain]), bucket.buffer.device)
        if isinstance(scale, Tensor):  # a number can be folded into the codecs' own passes
            torch._foreach_div_(list(plain.values()), scale)
            users, finite = self.compress(plain, used, 1.0)
            torch._foreach_mul_(list(plain.values()), scale)
        else:
            users, finite = self.compress(plain, used, scale)
        self._idle |= zip(plain, users == 0, strict=True)
        for name, gradient in bucket.gradients.items():
            if plain[name] is not gradient:
                gradient.copy_(plain[name])
            if possibly(self._idle[name]):
                gradient.masked_fill_(self._idle[name], 0)
            if gradient.itemsize < 4:  # a residual can push a finite gradient out of fp16's range
                finite &= all_finite([gradient])
        return finite

    def keep(self, name: str, *others: str) -> None:
        """Mark the parameter's spare residual, and the spare tensors under the `others` keys, as its next state."""
        self._written |= dict.fromkeys([residual_key(name), *others], name)

    def commit(self) -> None:
        """Make the spare state the current one, except for unused parameters or after an overflow."""
        finite = torch.stack(self._finite).all()
        discard = dict(zip(self._idle, torch.stack(list(self._idle.values())) | ~finite, strict=True))
        for key, name in self._written.items():
            old, new = self.state[key], self.spare[key]
            if possibly(discard[name]):
                torch.where(discard[name], old, new, out=new)
            self.state[key], self.spare[key] = new, old
        self.steps += possibly(finite)
        self._written, self._idle, self._finite = {}, {}, []

    def add_residual(self, name: str, gradient: Tensor, scale: float) -> Tensor:
        """Compute unscaled gradient plus residual, in the tensor that will hold the next residual."""
        return torch.add(self.state[residual_key(name)], gradient, alpha=1 / scale, out=self.spare[residual_key(name)])

    def key(self, name: str) -> int:
        """Return the seed of this step's draws for a parameter, which is the same on every rank."""
        return digest(self._seed, self.steps, name)


def possibly(flag: Tensor) -> bool:
    """Tell whether a flag may be true. On a GPU the answer is always yes, since reading it would make the host wait."""
    return not flag.is_cpu or bool(flag)


def residual_key(name: str) -> str:
    """Return the state's key for a parameter's residual."""
    return f"{name}:residual"


def zero_residuals(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {residual_key(name): each.new_zeros(each.shape, dtype=torch.float32) for name, each in parameters.items()}


def digest(*values: object) -> int:
    """Hash values to 63 bits, alike in every process."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest()) >> 1


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).isfinite().all()


def all_reduce_coalesced(wire: Wire, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Sum each tensor over the ranks, in one collective."""
    message = wire.all_reduce(torch.cat([tensor.flatten() for tensor in tensors]))
    parts = message.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
