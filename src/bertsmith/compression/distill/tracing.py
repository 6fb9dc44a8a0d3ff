"""A forward pass that keeps each layer's hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from bertsmith.compression.distill.matches import MATCH_LOSSES, RowPadding, States
from bertsmith.compression.recipe.schema import Layers, Match
from bertsmith.kernels.attention.relative_bias import bias_matrix
from bertsmith.kernels.runtime import autocast_to
from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Attention
from bertsmith.model.packed import Packed


def layer_indices(layers: Layers) -> tuple[int, ...]:
    return (layers,) if isinstance(layers, int) else layers


def reads_first_token(match: Match) -> bool:
    """Tell whether a match reads only each row's first token."""
    reads = MATCH_LOSSES[match.loss].reads
    return reads == "first" or (reads == "hidden" and match.first_only)


def needs_full_last_layer(network: Classifier, matches: Sequence[Match], side: str) -> bool:
    """Tell whether a match reads more of the last layer than the head does. `side` is teacher or student."""
    full = (match for match in matches if MATCH_LOSSES[match.loss].reads == "hidden" and not match.first_only)
    return any(len(network.spec.heads) in layer_indices(getattr(match, side)) for match in full)


def run_layer(network: Classifier, layer: int, hidden: Tensor, batch: Packed, *, all_tokens: bool = False) -> Tensor:
    """Run one layer. With `all_tokens`, a classifier's last layer computes all tokens, not just the first."""
    for sublayer, first_only in islice(network.encoder.sublayers(), 2 * layer, 2 * layer + 2):
        hidden = sublayer(hidden, batch, first_only and not all_tokens)
    return hidden


@dataclass(frozen=True)
class HiddenStates:
    """The hidden states of one forward pass, from the embeddings up."""

    network: Classifier
    batch: Packed
    hidden: list[Tensor]  # each [tokens, hidden]; a classifier's last may be [rows, hidden]

    @classmethod
    def of(cls, network: Classifier, batch: Packed, *, full_last_layer: bool = False, depth: int | None = None) -> Self:
        """Run the first `depth` layers. With `full_last_layer`, the last layer computes all tokens."""
        hidden = [network.encoder.embeddings(batch)]
        for layer in range(len(network.spec.heads))[:depth]:
            hidden.append(run_layer(network, layer, hidden[-1], batch, all_tokens=full_last_layer))
        return cls(network, batch, hidden)

    def logits(self) -> Tensor:
        return self.network.after_layers(self.hidden[-1], self.batch)

    def first(self, layer: int) -> Tensor:
        return self.batch.first_tokens(self.hidden[layer])

    def read(self, match: Match, layers: Layers, padding: RowPadding) -> States:
        """Return the states or attention scores of `layers`, as the match's loss takes them."""
        if MATCH_LOSSES[match.loss].reads == "attention":
            return tuple(self._attention_scores(layer, padding) for layer in layer_indices(layers))
        states = [
            (self.first(at) if reads_first_token(match) else self.hidden[at]).float() for at in layer_indices(layers)
        ]
        # A pre-norm residual stream grows with depth, and a few tokens would dominate the loss.
        return tuple(layer_norm(x, x.shape[1:]) if self.network.spec.norm_first else x for x in states)

    def _attention_scores(self, layer: int, padding: RowPadding) -> Tensor:
        """Recompute a layer's attention scores, which the fused kernel never stores, without any sliding window."""
        attention = self.network.get_submodule(f"encoder.layers.{layer - 1}.attention")
        assert isinstance(attention, Attention)
        x, heads = attention.pre_norm(self.hidden[layer - 1]), (attention.units, -1)
        rotated = (
            attention.apply_rotary(each(x).unflatten(1, heads), self.batch) for each in (attention.query, attention.key)
        )
        query, key = (padding.pad(each.flatten(1)).unflatten(2, heads).transpose(1, 2) for each in rotated)
        with autocast_to(torch.float32, x.device):  # before they are scaled, the products can overflow fp16
            scores = query.float() @ key.float().mT * attention.unit_size**-0.5
        bias = attention.bias_by_distance(self.batch)
        return scores if bias is None else scores + bias_matrix(bias, *scores.shape[2:])
