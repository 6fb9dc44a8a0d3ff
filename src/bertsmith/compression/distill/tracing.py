"""A forward pass that keeps the inner states which matches read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from bertsmith.compression.distill.matches import MATCH_LOSSES, Rows, States
from bertsmith.compression.recipe.schema import Layers, Match
from bertsmith.kernels.precision import computing_in
from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Attention
from bertsmith.model.packed import Packed


def layers_in(layers: Layers) -> tuple[int, ...]:
    return (layers,) if isinstance(layers, int) else layers


def reads_first(match: Match) -> bool:
    reads = MATCH_LOSSES[match.loss].reads
    return reads == "first" or (reads == "hidden" and match.first_only)


def needs_whole_top(network: Classifier, matches: Sequence[Match], side: str) -> bool:
    """Whether a match reads more of the last layer than the head does. `side` is teacher or student."""
    whole = (match for match in matches if MATCH_LOSSES[match.loss].reads == "hidden" and not match.first_only)
    return any(len(network.spec.heads) in layers_in(getattr(match, side)) for match in whole)


def through_layer(network: Classifier, layer: int, hidden: Tensor, batch: Packed, *, whole: bool = False) -> Tensor:
    for sublayer, first_only in islice(network.encoder.sublayers(), 2 * layer, 2 * layer + 2):
        hidden = sublayer(hidden, batch, first_only and not whole)
    return hidden


@dataclass(frozen=True)
class Trace:
    network: Classifier
    batch: Packed
    hidden: list[Tensor]  # from the embedding up: [tokens, hidden], but at a classifier's top perhaps [rows, hidden]

    @staticmethod
    def of(network: Classifier, batch: Packed, *, whole_top: bool = False, depth: int | None = None) -> "Trace":
        hidden = [network.encoder.embeddings(batch)]
        for layer in range(len(network.spec.heads))[:depth]:
            hidden.append(through_layer(network, layer, hidden[-1], batch, whole=whole_top))
        return Trace(network, batch, hidden)

    def logits(self) -> Tensor:
        return self.network.after_layers(self.hidden[-1], self.batch)

    def first(self, layer: int) -> Tensor:
        return self.batch.firsts(self.hidden[layer])

    def read(self, match: Match, layers: Layers, rows: Rows) -> States:
        if MATCH_LOSSES[match.loss].reads == "attention":
            return tuple(self._scores(layer, rows) for layer in layers_in(layers))
        states = [(self.first(at) if reads_first(match) else self.hidden[at]).float() for at in layers_in(layers)]
        # Sums that no norm follows grow with depth, and a few tokens' would drown all else in the loss.
        return tuple(layer_norm(x, x.shape[1:]) if self.network.spec.norm_first else x for x in states)

    def _scores(self, layer: int, rows: Rows) -> Tensor:
        """Made again from the layer's input, since the fused attention never holds them. No reach limits them."""
        attention = self.network.get_submodule(f"encoder.layers.{layer - 1}.attention")
        assert isinstance(attention, Attention)
        x, heads = attention.entering(self.hidden[layer - 1]), (attention.units, -1)
        rotated = (
            attention.apply_rotary(each(x).unflatten(1, heads), self.batch) for each in (attention.query, attention.key)
        )
        query, key = (rows.padded(each.flatten(1)).unflatten(2, heads).transpose(1, 2) for each in rotated)
        with computing_in(torch.float32, x.device):  # before they are scaled, the products can overflow fp16
            return query.float() @ key.float().mT * attention.unit_size**-0.5
