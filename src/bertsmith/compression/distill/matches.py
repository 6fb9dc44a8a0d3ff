"""The losses between a student's and a teacher's inner states. Each is a sum over a batch, and leaves out padding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from bertsmith.compression.recipe.schema import MatchLoss
from bertsmith.kernels.attention import send
from bertsmith.kernels.precision import computing_in

States = tuple[Tensor, ...]  # one for each layer that the match names


@dataclass(frozen=True)
class Rows:
    """Lays packed tokens out in rows."""

    lengths: np.ndarray
    device: torch.device

    @cached_property
    def real(self) -> Tensor:
        """[rows, longest]"""
        return send(np.arange(self.lengths.max()) < self.lengths[:, None], self.device)

    @cached_property
    def pairs(self) -> Tensor:
        """[rows, 1, longest, longest]"""
        return (self.real[:, :, None] & self.real[:, None])[:, None]

    def padded(self, x: Tensor) -> Tensor:
        """From [tokens, width] to [rows, longest, width], with zeros."""
        token = (self.real.flatten().cumsum(0) - 1).view_as(self.real)
        return x[token] * self.real[:, :, None]


def _hidden_mse(ours: States, theirs: States, rows: Rows) -> Tensor:
    return (ours[0] - theirs[0]).square().mean(1).sum()


def _cosine(ours: States, theirs: States, rows: Rows) -> Tensor:
    return (1 - cosine_similarity(ours[0], theirs[0])).sum()


def _pkd(ours: States, theirs: States, rows: Rows) -> Tensor:
    return (normalize(ours[0]) - normalize(theirs[0])).square().sum()


def _fsp(ours: States, theirs: States, rows: Rows) -> Tensor:
    def gram(states: States) -> Tensor:  # [rows, width, width]
        return rows.padded(states[0]).mT @ rows.padded(states[-1]) / rows.real.sum(1)[:, None, None]

    return (gram(ours) - gram(theirs)).square().mean((1, 2)).sum()


def _nst(ours: States, theirs: States, rows: Rows) -> Tensor:
    def similarities(states: States) -> Tensor:  # [rows, longest, longest]
        return rows.padded(states[0]) @ rows.padded(states[-1]).mT / states[0].shape[1]

    return (similarities(ours) - similarities(theirs)).square().sum()


# Attention scores are [rows, heads, longest, longest], from before the softmax.
def _attention_mse(ours: States, theirs: States, rows: Rows) -> Tensor:
    return ((ours[0] - theirs[0]) * rows.pairs).square().mean(1).sum()


def _attention_ce(ours: States, theirs: States, rows: Rows) -> Tensor:
    found, wanted = (scores.masked_fill(~rows.real[:, None, None], -1e30) for scores in (ours[0], theirs[0]))
    return -(wanted.softmax(-1) * found.log_softmax(-1) * rows.pairs).mean(1).sum()


Total = Callable[[States, States, Rows], Tensor]


def _pooled(total: Total) -> Total:
    return lambda ours, theirs, rows: total((ours[0].mean(1, True),), (theirs[0].mean(1, True),), rows)


@dataclass(frozen=True)
class Loss:
    formula: Total
    reads: Literal["hidden", "first", "attention"]  # first: the hidden state of each row's first token
    per: Literal["row", "token", "pair"]
    alike: bool = True  # needs equal widths, which a projection can give, or equal numbers of heads

    def total(self, ours: States, theirs: States, rows: Rows) -> Tensor:
        """Sums the loss in fp32. In fp16, products of states overflow once they are summed over a row's tokens."""
        with computing_in(torch.float32, rows.device):
            return self.formula(ours, theirs, rows)

    def count(self, lengths: np.ndarray) -> int:
        """What the total over such rows is divided by."""
        return int(np.sum(lengths ** ("row", "token", "pair").index(self.per)))


MATCH_LOSSES: dict[MatchLoss, Loss] = {
    "hidden_mse": Loss(_hidden_mse, "hidden", "token"),
    "cosine": Loss(_cosine, "hidden", "token"),
    "pkd": Loss(_pkd, "first", "row"),
    "fsp": Loss(_fsp, "hidden", "row"),
    "nst": Loss(_nst, "hidden", "pair", alike=False),
    "attention_mse": Loss(_attention_mse, "attention", "pair"),
    "attention_ce": Loss(_attention_ce, "attention", "token"),
    "attention_mse_pooled": Loss(_pooled(_attention_mse), "attention", "pair", alike=False),
    "attention_ce_pooled": Loss(_pooled(_attention_ce), "attention", "token", alike=False),
}
