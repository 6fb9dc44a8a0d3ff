"""Pruning masks that keep the best-scoring share of a matrix's weights, or of a sublayer's heads or neurons."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.compression.qat.schedules import ceil_robust, final_step, keep_at
from bertsmith.compression.recipe.schema import SparsePruning, UnitPruning
from bertsmith.distributed.world import ALONE, World
from bertsmith.model.encoder import Attention, Sublayer
from bertsmith.model.rounding import straight_through

SNIP_MOMENTUM = 0.9
MIN_AVERAGE = 1e-30  # a pruned weight's average only decays, and denormal floats are slow


class GradualPruner(nn.Module):
    """Scores the blocks or units of one matrix, and masks the lowest.

    All methods start from the magnitudes, so each has a mask before any training. topk learns its scores. The others
    update them only when the kept share changes: a mask that followed every step would swap weights at the very end,
    with no time left to recover.
    """

    scores: Tensor
    average: Tensor

    def __init__(self, rule: SparsePruning | UnitPruning, scored_weight: str) -> None:
        super().__init__()
        self.rule, self.scored_weight = rule, scored_weight

    def _init_scores(self, matrix: Tensor) -> None:
        magnitudes = self._pool(matrix.detach().abs())
        if self.rule.method == "topk":
            self.scores = nn.Parameter(magnitudes)
        else:
            self.register_buffer("scores", magnitudes)
        if self.rule.method == "snip_momentum":
            self.register_buffer("average", _normalize(magnitudes).nan_to_num())

    def _pool(self, values: Tensor) -> Tensor:
        """Average a value per weight over each block or unit."""
        raise NotImplementedError

    def _top_mask(self, scores: Tensor, share: float) -> Tensor:
        return top_mask(scores, share)

    def keep_mask(self, step: int) -> Tensor:
        """Return 1 for each kept score and 0 for the others, with a straight-through gradient."""
        return straight_through(lambda scores: self._top_mask(scores, keep_at(self.rule, step)), self.scores)

    def is_active(self, step: int) -> bool:
        return keep_at(self.rule, step) < 1

    @torch.no_grad()
    def before_update(self, matrix: Tensor, step: int, world: World = ALONE) -> None:
        """Track the saliency, and take new scores if the kept share is about to change."""
        if self.rule.method == "topk" or step >= final_step(self.rule):
            return
        is_snip = self.rule.method == "snip_momentum"
        if is_snip and matrix.grad is not None:
            saliency = _normalize(self._pool((matrix * matrix.grad).abs_()))  # so a loss scale cancels
            saliency = saliency.where(saliency.isfinite().all(), self.average)
            self.average.lerp_(saliency, 1 - SNIP_MOMENTUM).clamp_(min=MIN_AVERAGE)
        if keep_at(self.rule, step + 1) != keep_at(self.rule, step):
            # Under signsgd and local steps each process has gradients of its own, and all must have one mask.
            scores = self.average if is_snip else self._pool(matrix.abs())
            self.scores.copy_(world.broadcast({"scores": scores})["scores"])


class SparsePruner(GradualPruner):
    """Masks weights. NxM prunes blocks of N rows and M columns; N:M prunes at most N of each M neighbours in a row."""

    def __init__(self, rule: SparsePruning, name: str, matrix: Tensor) -> None:
        super().__init__(rule, name)
        self._shape = matrix.shape
        self._n_of_m = block_sizes(rule) if ":" in rule.block else None
        self._block = (1, 1) if self._n_of_m else block_sizes(rule)
        self._init_scores(matrix)

    def mask(self, step: int) -> Tensor:
        keep_mask, (n, m) = self.keep_mask(step), self._block
        expanded = keep_mask[:, None, :, None].expand(-1, n, -1, m).reshape(len(keep_mask) * n, -1)
        return expanded[: self._shape[0], : self._shape[1]]

    def _pool(self, values: Tensor) -> Tensor:
        return _blocks(values, *self._block, padding=0).mean((1, 3))

    def _top_mask(self, scores: Tensor, share: float) -> Tensor:
        if self._n_of_m is None:
            return top_mask(scores, share)
        n, m = self._n_of_m
        groups = _blocks(scores, 1, m, padding=-torch.inf)
        strongest = groups.argsort(dim=3, descending=True, stable=True)[..., : m - n]
        scores = groups.scatter(3, strongest, torch.inf).flatten(1)[:, : scores.shape[1]]
        return top_mask(scores, share) | scores.isposinf()


class UnitPruner(GradualPruner):
    """Masks heads or neurons where their activations are computed, so that they widen no quantization range."""

    def __init__(self, rule: UnitPruning, name: str, sublayer: Sublayer) -> None:
        self._is_attention = is_attention = isinstance(sublayer, Attention)
        super().__init__(rule, f"{name}.{'output' if is_attention else 'input'}.weight")
        self.name, self._unit_size = name, sublayer.unit_size
        self._inputs = [
            [f"{name}.{child}.{kind}" for kind, _ in linear.named_parameters()]
            for child, linear in sublayer.named_children()
            if isinstance(linear, nn.Linear) and linear is not sublayer.output
        ]
        self._init_scores(sublayer.get_parameter(self.scored_weight.removeprefix(f"{name}.")))

    def masks(self, step: int) -> dict[str, Tensor]:
        """Return the masks by the name of the weight they multiply: that of the values, the gate, or the only input."""
        rows = self._rows(step)
        return {name: rows[:, None] if name.endswith("weight") else rows for name in self._inputs[-1]}

    def slices(self, step: int) -> dict[str, tuple[int, Tensor]]:
        """Return, by the name of each weight that shrinks, the dimension and the indices to keep."""
        rows = self._rows(step).nonzero()[:, 0]
        inputs = {name: (0, rows) for names in self._inputs for name in names}
        return inputs | {f"{self.name}.output.weight": (1, rows)}

    def kept(self, step: int) -> Tensor:
        return self.keep_mask(step).nonzero()[:, 0]

    def _rows(self, step: int) -> Tensor:
        return self.keep_mask(step).repeat_interleave(self._unit_size)

    def _pool(self, values: Tensor) -> Tensor:
        return values.mean(0 if self._is_attention else 1).view(-1, self._unit_size).mean(1)


def block_sizes(rule: SparsePruning) -> tuple[int, int]:
    n, m = rule.block.replace(":", "x").split("x")
    return int(n), int(m)


def top_mask(scores: Tensor, share: float) -> Tensor:
    """Return a mask of the highest `share` of the scores, rounded up. Of equal scores, the first are kept."""
    flat = scores.detach().flatten()
    pruned = len(flat) - max(1, ceil_robust(share * len(flat)))
    if not flat.is_cpu:  # to count the ties, the host would have to wait
        indices = flat.argsort(descending=True, stable=True)[: len(flat) - pruned]
        return torch.zeros_like(flat, dtype=torch.bool).index_fill_(0, indices, True).view(scores.shape)
    # numpy's selection is many times as fast as torch's on a CPU.
    threshold = float(np.partition(flat.numpy(), pruned)[pruned])
    kept = flat >= threshold
    if excess := pruned - (len(flat) - int(kept.count_nonzero())):
        kept[(flat == threshold).nonzero()[-excess:, 0]] = False
    return kept.view(scores.shape)


def _blocks(matrix: Tensor, n: int, m: int, padding: float) -> Tensor:
    """Pad a matrix and view it as blocks, [rows / n, n, columns / m, m]."""
    padded = functional.pad(matrix, (0, -matrix.shape[1] % m, 0, -len(matrix) % n), value=padding)
    return padded.view(len(padded) // n, n, -1, m)


def _normalize(x: Tensor) -> Tensor:
    return x / x.mean()
