"""How many units each sublayer keeps: the sizes that lose the least importance within a given time."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from bertsmith.compression.latency import WIDTH_STEP, LatencyTable

Sizes = tuple[int, ...]  # per sublayer from the bottom up: heads, neurons, heads, ...

TICKS = 2000  # time is counted in these parts of the whole


def select(scores: Sequence[Tensor], table: LatencyTable, share: float, most_heads: int) -> Sizes:
    """Sizes whose units take at most `share` of the time of all, and that in any case include the best head.

    A sublayer costs some time by being there at all, so this is a knapsack, and is solved exactly.
    """
    whole = tuple(map(len, scores))
    if not any(whole):
        return whole
    # Without any head, a classifier never sees the text and gives every row the same answer.
    with_heads = [index for index in range(0, len(scores), 2) if whole[index]]
    best_head = max(with_heads, key=lambda index: float(scores[index].max()), default=None)
    tick, options = table.total(whole) / TICKS, []
    for index, score in enumerate(scores):
        most, step = (len(score), WIDTH_STEP) if index % 2 else (min(len(score), most_heads), 1)
        sizes = np.union1d(np.arange(int(index == best_head), most, step), [most])
        ticks = np.ceil(table.seconds(index, len(scores), sizes) / tick).astype(int)
        kept = np.append(0, score.double().sort(descending=True).values.cumsum(0))[sizes]
        options.append((sizes, ticks - ticks[0], kept))
    spent = table.total([sizes[0] for sizes, _, _ in options]) / tick
    budget = max(0, int(share * TICKS - spent)) if share < 1 else TICKS + len(scores)  # each is rounded up

    best, choices = np.zeros(budget + 1), []  # the most importance that the sublayers so far can keep in each time
    for _, ticks, kept in options:
        left = np.arange(budget + 1) - ticks[:, None]  # [sizes, times]
        outcomes = np.where(left >= 0, best[left.clip(0)] + kept[:, None], -np.inf)
        best = outcomes.max(0)
        choices.append(outcomes.argmax(0))
    chosen = []
    for (sizes, ticks, _), choice in zip(reversed(options), reversed(choices), strict=True):
        chosen.append(int(sizes[choice[budget]]))
        budget -= ticks[choice[budget]]
    return tuple(reversed(chosen))
