"""PowerSGD: each matrix travels as two thin factors, from one step of power iteration that starts at the last one's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bertsmith.distributed.exchanges.feedback import (
    ErrorFeedback,
    all_finite,
    digest,
    possibly,
    sum_together,
    zero_residuals,
)
from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.kernels.attention import send

DEAD = 1e-6  # a column this much shorter than the longest is rounding error


class PowerSGD(ErrorFeedback):
    """P is [n, rank]. Q is held transposed, [rank, m], with which the CPU's products are three times as fast."""

    def __init__(
        self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, rank: int, dense_steps: int = 0
    ) -> None:
        matrices = {name: each for name, each in parameters.items() if shrinks(each, rank)}
        factors = {
            factor(name): draw((rank, each[0].numel()), digest(seed, name), each.device)
            for name, each in matrices.items()
        }
        super().__init__(wire, seed, zero_residuals(matrices) | factors)
        self._dense_steps = dense_steps

    def compress(self, gradients: dict[str, Tensor], used: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        low_rank = [name for name in gradients if factor(name) in self.state and self.steps >= self._dense_steps]
        matrices, ps = {}, []
        for name in low_rank:
            matrices[name] = self.corrected(name, gradients[name], scale).flatten(1)  # [n, m]
            ps.append(matrices[name] @ self.state[factor(name)].T)
        dense = [gradient for name, gradient in gradients.items() if name not in matrices]
        users, *sums = sum_together(self.wire, [used, *ps, *(each / self.wire.size for each in dense)])
        for gradient, mean in zip(dense, sums[len(ps) :], strict=True):
            gradient.copy_(mean)
        if not low_rank:
            return users, all_finite(sums)
        bases = {name: torch.linalg.qr(p).Q for name, p in zip(low_rank, sums, strict=False)}
        own = []
        for name, p in bases.items():
            own.append(p.T @ matrices[name])
            matrices[name].addmm_(p, own[-1], alpha=-1)  # now, while the matrix is in the cache
        qs = [q * (scale / self.wire.size) for q in sum_together(self.wire, own)]
        for (name, p), q in zip(bases.items(), qs, strict=True):
            torch.mm(p, q, out=gradients[name].flatten(1))
            self._warm_start(name, q / scale)
            self.keep(name, factor(name))
        return users, all_finite([*sums, *qs])

    def _warm_start(self, name: str, q: Tensor) -> None:
        """Unit columns keep MQ in range. A zero column would stay zero for good, so it is drawn anew."""
        lengths = q.norm(dim=1, keepdim=True)
        alive = lengths > DEAD * lengths.max()
        start = torch.div(q, lengths, out=self.spare[factor(name)])
        if possibly(~alive.all()):
            start.copy_(start.where(alive, draw(q.shape, self.key(name), q.device)))


def factor(name: str) -> str:
    return f"{name}:q"


def shrinks(parameter: Tensor, rank: int) -> bool:
    return parameter.ndim > 1 and 2 * (len(parameter) + parameter[0].numel()) * rank < parameter.numel()


def draw(shape: tuple[int, ...], key: int, device: torch.device) -> Tensor:
    """On the CPU, so that every device gets the same numbers."""
    generator = torch.Generator().manual_seed(key)
    return send(torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").numpy(), device)
