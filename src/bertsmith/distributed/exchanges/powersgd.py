"""PowerSGD: each matrix travels as two thin factors, from one step of power iteration that starts at the last one's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bertsmith.distributed.exchanges.feedback import (
    ErrorFeedback,
    all_finite,
    all_reduce_coalesced,
    digest,
    possibly,
    zero_residuals,
)
from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.kernels.runtime import send

DEAD = 1e-6  # a column this much shorter than the longest is rounding error


class PowerSGD(ErrorFeedback):
    """Sends a matrix [n, m] as P [n, rank] and Q. Holding Q as [rank, m] makes CPU products three times as fast."""

    def __init__(
        self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, rank: int, dense_steps: int = 0
    ) -> None:
        matrices = {name: each for name, each in parameters.items() if _worth_compressing(each, rank)}
        factors = {
            _q_key(name): _randn((rank, each[0].numel()), digest(seed, name), each.device)
            for name, each in matrices.items()
        }
        super().__init__(wire, seed, zero_residuals(matrices) | factors)
        self._dense_steps = dense_steps

    def compress(self, gradients: dict[str, Tensor], used: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        lossy = [name for name in gradients if name not in self.exact and self.steps >= self._dense_steps]
        low_rank = [name for name in lossy if _q_key(name) in self.state]
        matrices, ps = {}, []
        for name in low_rank:
            matrices[name] = self.add_residual(name, gradients[name], scale).flatten(1)  # [n, m]
            ps.append(matrices[name] @ self.state[_q_key(name)].T)
        dense = [gradient for name, gradient in gradients.items() if name not in matrices]
        users, *sums = all_reduce_coalesced(self.wire, [used, *ps, *(each / self.wire.size for each in dense)])
        for gradient, mean in zip(dense, sums[len(ps) :], strict=True):
            gradient.copy_(mean)
        if not low_rank:
            return users, all_finite(sums)
        bases = {name: torch.linalg.qr(p).Q for name, p in zip(low_rank, sums, strict=False)}
        local_qs = []
        for name, p in bases.items():
            local_qs.append(p.T @ matrices[name])
            matrices[name].addmm_(p, local_qs[-1], alpha=-1)  # now, while the matrix is in the cache
        qs = [q * (scale / self.wire.size) for q in all_reduce_coalesced(self.wire, local_qs)]
        for (name, p), q in zip(bases.items(), qs, strict=True):
            torch.mm(p, q, out=gradients[name].flatten(1))
            self._warm_start(name, q / scale)
            self.keep(name, _q_key(name))
        return users, all_finite([*sums, *qs])

    def _warm_start(self, name: str, q: Tensor) -> None:
        """Keep Q for the next step, normalized so that MQ stays in range. A zero column would stay zero: redraw it."""
        lengths = q.norm(dim=1, keepdim=True)
        alive = lengths > DEAD * lengths.max()
        start = torch.div(q, lengths, out=self.spare[_q_key(name)])
        if possibly(~alive.all()):
            start.copy_(start.where(alive, _randn(q.shape, self.key(name), q.device)))


def _q_key(name: str) -> str:
    """Return the state's key for a parameter's Q."""
    return f"{name}:q"


def _worth_compressing(parameter: Tensor, rank: int) -> bool:
    """Tell whether the two factors are less than half the parameter's size."""
    return parameter.ndim > 1 and 2 * (len(parameter) + parameter[0].numel()) * rank < parameter.numel()


def _randn(shape: tuple[int, ...], key: int, device: torch.device) -> Tensor:
    """Draw normal values on the CPU, so that every device gets the same numbers."""
    generator = torch.Generator().manual_seed(key)
    return send(torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").numpy(), device)
