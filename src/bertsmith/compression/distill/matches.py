"""The losses between student and teacher hidden states or attention. Each sums over a batch, without padding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from bertsmith.compression.recipe.schema import MatchLoss
from bertsmith.kernels.runtime import autocast_to, send

States = tuple[Tensor, ...]  # one for each layer that the match names


@dataclass(frozen=True)
class RowPadding:
    """Pads a batch's packed tokens into rows, and masks the padding."""

    lengths: np.ndarray
    device: torch.device

    @cached_property
    def mask(self) -> Tensor:
        """The mask of the tokens that are not padding, [rows, longest]."""
        return send(np.arange(self.lengths.max()) < self.lengths[:, None], self.device)

    @cached_property
    def pair_mask(self) -> Tensor:
        """The mask of the pairs of such tokens, [rows, 1, longest, longest]."""
        return (self.mask[:, :, None] & self.mask[:, None])[:, None]

    def pad(self, x: Tensor) -> Tensor:
        """Pad [tokens, width] with zeros to [rows, longest, width]."""
        token = (self.mask.flatten().cumsum(0) - 1).view_as(self.mask)
        return x[token] * self.mask[:, :, None]


def _hidden_mse(student: States, teacher: States, padding: RowPadding) -> Tensor:
    return (student[0] - teacher[0]).square().mean(1).sum()


def _cosine(student: States, teacher: States, padding: RowPadding) -> Tensor:
    return (1 - cosine_similarity(student[0], teacher[0])).sum()


def _pkd(student: States, teacher: States, padding: RowPadding) -> Tensor:
    return (normalize(student[0]) - normalize(teacher[0])).square().sum()


def _fsp(student: States, teacher: States, padding: RowPadding) -> Tensor:
    def gram(states: States) -> Tensor:  # [rows, width, width]
        return padding.pad(states[0]).mT @ padding.pad(states[-1]) / padding.mask.sum(1)[:, None, None]

    return (gram(student) - gram(teacher)).square().mean((1, 2)).sum()


def _nst(student: States, teacher: States, padding: RowPadding) -> Tensor:
    def similarities(states: States) -> Tensor:  # [rows, longest, longest]
        return padding.pad(states[0]) @ padding.pad(states[-1]).mT / states[0].shape[1]

    return (similarities(student) - similarities(teacher)).square().sum()


# Attention scores are [rows, heads, longest, longest], from before the softmax.
def _attention_mse(student: States, teacher: States, padding: RowPadding) -> Tensor:
    return ((student[0] - teacher[0]) * padding.pair_mask).square().mean(1).sum()


def _attention_ce(student: States, teacher: States, padding: RowPadding) -> Tensor:
    predicted, target = (scores.masked_fill(~padding.mask[:, None, None], -1e30) for scores in (student[0], teacher[0]))
    return -(target.softmax(-1) * predicted.log_softmax(-1) * padding.pair_mask).mean(1).sum()


LossFunction = Callable[[States, States, RowPadding], Tensor]


def _over_mean_head(total: LossFunction) -> LossFunction:
    """Apply an attention loss to the mean over the heads, so that their numbers may differ."""
    return lambda student, teacher, padding: total((student[0].mean(1, True),), (teacher[0].mean(1, True),), padding)


@dataclass(frozen=True)
class StateLoss:
    """A loss between intermediate states: what it reads, and what it is averaged over."""

    function: LossFunction
    reads: Literal["hidden", "first", "attention"]  # first: the hidden state of each row's first token
    per: Literal["row", "token", "pair"]
    same_shape: bool = True  # needs equal widths (or a projection), or equal numbers of heads

    def total(self, student: States, teacher: States, padding: RowPadding) -> Tensor:
        """Sum the loss in fp32. In fp16, products of states overflow once they are summed over a row's tokens."""
        with autocast_to(torch.float32, padding.device):
            return self.function(student, teacher, padding)

    def count(self, lengths: np.ndarray) -> int:
        """Count the rows, tokens or pairs of tokens by which the total is divided."""
        return int(np.sum(lengths ** ("row", "token", "pair").index(self.per)))


MATCH_LOSSES: dict[MatchLoss, StateLoss] = {
    "hidden_mse": StateLoss(_hidden_mse, "hidden", "token"),
    "cosine": StateLoss(_cosine, "hidden", "token"),
    "pkd": StateLoss(_pkd, "first", "row"),
    "fsp": StateLoss(_fsp, "hidden", "row"),
    "nst": StateLoss(_nst, "hidden", "pair", same_shape=False),
    "attention_mse": StateLoss(_attention_mse, "attention", "pair"),
    "attention_ce": StateLoss(_attention_ce, "attention", "token"),
    "attention_mse_pooled": StateLoss(_over_mean_head(_attention_mse), "attention", "pair", same_shape=False),
    "attention_ce_pooled": StateLoss(_over_mean_head(_attention_ce), "attention", "token", same_shape=False),
}
