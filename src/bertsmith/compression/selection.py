"""Which units to keep: those with the most importance per unit of time, over the whole model."""

import numpy as np
import torch
from torch import Tensor

from bertsmith.model.encoder import Attention, Encoder

Kept = list[Tensor]  # per sublayer from the bottom up, the indices of its remaining units

WIDTH_STEP = 16  # ONNX Runtime's int8 kernels compute 16 columns at once
# Costs count int8 multiply-adds. Attention scores are fp32 and small; a product for first tokens only is too
# narrow to amortize reading its weights.
SCORE_COST = 6
FIRST_TOKEN_COST = 3


def unit_costs(encoder: Encoder, lengths: np.ndarray) -> list[float]:
    """Per sublayer, what one of its units costs on an average row."""
    tokens, pairs, costs = lengths.mean(), np.square(lengths).mean(), []
    for sublayer, first_only in encoder.sublayers():
        two_products = 2 * sublayer.output.out_features * sublayer.unit_size
        cost = two_products * (FIRST_TOKEN_COST if first_only else tokens)
        if isinstance(sublayer, Attention):
            cost += two_products * tokens + 2 * SCORE_COST * sublayer.unit_size * (tokens if first_only else pairs)
        costs.append(float(cost))
    return costs


def select(encoder: Encoder, scores: list[Tensor], costs: list[float], share: float) -> Kept:
    """The best units that together cost at most `share` of all, and in any case the best head."""
    bundles = []  # (importance per cost, cost, sublayer, units)
    for index, ((sublayer, _), score, cost) in enumerate(zip(encoder.sublayers(), scores, costs, strict=True)):
        if sublayer.units:
            ranked = score.argsort(descending=True, stable=True)
            for units in ranked.split(1 if isinstance(sublayer, Attention) else WIDTH_STEP):
                bundles.append((float(score[units].mean()) / cost, cost * len(units), index, units.tolist()))
    bundles.sort(key=lambda bundle: -bundle[0])
    # Without any head, a classifier never sees the text and gives every row the same answer.
    best_head = next((bundle for bundle in bundles if bundle[2] % 2 == 0), None)
    bundles.sort(key=lambda bundle: bundle is not best_head)
    spent = np.cumsum([bundle[1] for bundle in bundles])
    kept: list[list[int]] = [[] for _ in scores]
    for bundle, so_far in zip(bundles, spent, strict=True):
        if so_far <= share * spent[-1] or bundle is best_head:
            kept[bundle[2]] += bundle[3]
    return [torch.tensor(sorted(units), dtype=torch.int64) for units in kept]
