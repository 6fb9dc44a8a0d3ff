"""Masks that keep the best-scoring share of one matrix's weights, or of one sublayer's units."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.compression.qat.schedules import final_step, keep_at, rounded_up
from bertsmith.compression.recipe.schema import SparsePruning, UnitPruning
from bertsmith.distributed.world import ALONE, World
from bertsmith.model.encoder import Attention, Sublayer
from bertsmith.model.rounding import straight_through

SNIP_MOMENTUM = 0.9
LEAST_AVERAGE = 1e-30  # a pruned weight's average only decays, and denormal floats are slow


class Pruner(nn.Module):
    """All methods start from the magnitudes, so each has an answer before any training.

    topk learns its scores. The others take new ones only when the kept share changes: a mask that followed every
    step would swap weights at the very end, with no time left to recover.
    """

    scores: Tensor
    average: Tensor

    def __init__(self, rule: SparsePruning | UnitPruning, judged: str) -> None:
        """`judged` names the matrix that the scores come from."""
        super().__init__()
        self.rule, self.judged = rule, judged

    def _start(self, matrix: Tensor) -> None:
        magnitudes = self._pooled(matrix.detach().abs())
        if self.rule.method == "topk":
            self.scores = nn.Parameter(magnitudes)
        else:
            self.register_buffer("scores", magnitudes)
        if self.rule.method == "snip_momentum":
            self.register_buffer("average", _normalized(magnitudes).nan_to_num())

    def _pooled(self, of_weights: Tensor) -> Tensor:
        """The mean over each block or unit."""
        raise NotImplementedError

    def _best(self, scores: Tensor, share: float) -> Tensor:
        return best(scores, share)

    def chosen(self, step: int) -> Tensor:
        """0 or 1 for each score."""
        return straight_through(lambda scores: self._best(scores, keep_at(self.rule, step)), self.scores)

    def acts_at(self, step: int) -> bool:
        return keep_at(self.rule, step) < 1

    @torch.no_grad()
    def before_update(self, matrix: Tensor, step: int, world: World = ALONE) -> None:
        if self.rule.method == "topk" or step >= final_step(self.rule):
            return
        snips = self.rule.method == "snip_momentum"
        if snips and matrix.grad is not None:
            saliency = _normalized(self._pooled((matrix * matrix.grad).abs_()))  # so a loss scale cancels
            saliency = saliency.where(saliency.isfinite().all(), self.average)
            self.average.lerp_(saliency, 1 - SNIP_MOMENTUM).clamp_(min=LEAST_AVERAGE)
        if keep_at(self.rule, step + 1) != keep_at(self.rule, step):
            # Under signsgd and local each process has gradients of its own, and all must have one mask.
            scores = self.average if snips else self._pooled(matrix.abs())
            self.scores.copy_(world.broadcast({"scores": scores})["scores"])


class SparsePruner(Pruner):
    """NxM prunes whole blocks of N rows and M columns. N:M prunes at most N of each M neighbours in a row."""

    def __init__(self, rule: SparsePruning, name: str, matrix: Tensor) -> None:
        super().__init__(rule, name)
        self._shape = matrix.shape
        self._n_of_m = block_sizes(rule) if ":" in rule.block else None
        self._block = (1, 1) if self._n_of_m else block_sizes(rule)
        self._start(matrix)

    def mask(self, step: int) -> Tensor:
        chosen, (n, m) = self.chosen(step), self._block
        spread = chosen[:, None, :, None].expand(-1, n, -1, m).reshape(len(chosen) * n, -1)
        return spread[: self._shape[0], : self._shape[1]]

    def _pooled(self, of_weights: Tensor) -> Tensor:
        return _blocks(of_weights, *self._block, filler=0).mean((1, 3))

    def _best(self, scores: Tensor, share: float) -> Tensor:
        if self._n_of_m is None:
            return best(scores, share)
        n, m = self._n_of_m
        runs = _blocks(scores, 1, m, filler=-torch.inf)
        strongest = runs.argsort(dim=3, descending=True, stable=True)[..., : m - n]
        scores = runs.scatter(3, strongest, torch.inf).flatten(1)[:, : scores.shape[1]]
        return best(scores, share) | scores.isposinf()


class UnitPruner(Pruner):
    """Of heads or neurons. A unit is silenced where its activations are made, so that they count in no range."""

    def __init__(self, rule: UnitPruning, name: str, sublayer: Sublayer) -> None:
        self._of_heads = of_heads = isinstance(sublayer, Attention)
        super().__init__(rule, f"{name}.{'output' if of_heads else 'input'}.weight")
        self.name, self._unit_size = name, sublayer.unit_size
        self._inputs = [
            [f"{name}.{child}.{kind}" for kind, _ in linear.named_parameters()]
            for child, linear in sublayer.named_children()
            if isinstance(linear, nn.Linear) and linear is not sublayer.output
        ]
        self._start(sublayer.get_parameter(self.judged.removeprefix(f"{name}.")))

    def masks(self, step: int) -> dict[str, Tensor]:
        """By the names of the weights that they multiply: those of the values, the gates or a neuron's only input."""
        rows = self._rows(step)
        return {name: rows[:, None] if name.endswith("weight") else rows for name in self._inputs[-1]}

    def cuts(self, step: int) -> dict[str, tuple[int, Tensor]]:
        """By the names of the weights that shrink: the dimension, and the indices that stay."""
        rows = self._rows(step).nonzero()[:, 0]
        inputs = {name: (0, rows) for of_linear in self._inputs for name in of_linear}
        return inputs | {f"{self.name}.output.weight": (1, rows)}

    def _rows(self, step: int) -> Tensor:
        return self.chosen(step).repeat_interleave(self._unit_size)

    def _pooled(self, of_weights: Tensor) -> Tensor:
        return of_weights.mean(0 if self._of_heads else 1).view(-1, self._unit_size).mean(1)


def block_sizes(rule: SparsePruning) -> tuple[int, int]:
    n, m = rule.block.replace(":", "x").split("x")
    return int(n), int(m)


def best(scores: Tensor, share: float) -> Tensor:
    """True for the highest `share` of the scores, rounded up. Of equal scores the first win."""
    flat = scores.detach().flatten()
    losers = len(flat) - max(1, rounded_up(share * len(flat)))
    if not flat.is_cpu:  # to count the ties, the host would have to wait
        winners = flat.argsort(descending=True, stable=True)[: len(flat) - losers]
        return torch.zeros_like(flat, dtype=torch.bool).index_fill_(0, winners, True).view(scores.shape)
    # numpy's selection is many times as fast as torch's on a CPU.
    least = float(np.partition(flat.numpy(), losers)[losers])
    kept = flat >= least
    if excess := losers - (len(flat) - int(kept.count_nonzero())):
        kept[(flat == least).nonzero()[-excess:, 0]] = False
    return kept.view(scores.shape)


def _blocks(matrix: Tensor, n: int, m: int, filler: float) -> Tensor:
    """[rows / n, n, columns / m, m], with the blocks at the edges filled up."""
    padded = functional.pad(matrix, (0, -matrix.shape[1] % m, 0, -len(matrix) % n), value=filler)
    return padded.view(len(padded) // n, n, -1, m)


def _normalized(x: Tensor) -> Tensor:
    return x / x.mean()
