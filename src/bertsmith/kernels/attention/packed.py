"""Attention over packed tokens. Where no kernel takes them as they are, rows of like length are padded together."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from bertsmith.kernels.attention import varlen
from bertsmith.kernels.attention.band import Band
from bertsmith.kernels.attention.relative_bias import bias_matrix
from bertsmith.kernels.attention.row_attention import LONGEST, row_attention
from bertsmith.kernels.compiled import has_kernel
from bertsmith.kernels.dropout import dropout
from bertsmith.kernels.runtime import autocast_to, send

# One more group costs about as much time as this many padded tokens.
GROUP_COST = 48


@dataclass(frozen=True)
class AttentionLayout:
    """Where each token lies once the rows are grouped by length and padded. A slot holds a token or padding."""

    bounds: Tensor  # [rows + 1], int32: where each row starts, and the last ends
    longest: int
    masks: tuple[Tensor, ...]  # per group [rows, 1, 1, length]: 0 at tokens, -inf at padding
    token_of_slot: Tensor  # [slots]
    slot_of_token: Tensor  # [tokens]
    sorted_rows: Tensor  # [rows]: the rows in the order in which the groups hold them
    unsort_rows: Tensor  # [rows]
    _by_head: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)
    _bands: dict[tuple[int, int], Band] = field(default_factory=dict, init=False)

    @property
    def rows(self) -> list[int]:
        return [len(mask) for mask in self.masks]

    @property
    def slots(self) -> list[int]:
        return [mask.numel() for mask in self.masks]

    def by_head(self, heads: int) -> tuple[Tensor, Tensor]:
        """Return gather indices from [tokens * heads] to groups of [rows, heads, length], and the indices back.

        One gather then both pads and transposes.
        """
        if heads not in self._by_head:
            head = torch.arange(heads, device=self.token_of_slot.device)
            forward_index, places, start = [], [], 0
            for rows, tokens in zip(self.rows, self.token_of_slot.split(self.slots), strict=True):
                forward_index.append((tokens.view(rows, 1, -1) * heads + head[:, None]).flatten())
                place = torch.arange(start, start := start + len(forward_index[-1]), device=head.device)
                places.append(place.view(rows, heads, -1).mT.flatten(0, 1))  # [slots, heads]
            self._by_head[heads] = torch.cat(forward_index), torch.cat(places)[self.slot_of_token].flatten()
        return self._by_head[heads]

    def band(self, group: int, sliding_window: int) -> Band:
        if (group, sliding_window) not in self._bands:
            self._bands[group, sliding_window] = Band.of(self.masks[group], sliding_window)
        return self._bands[group, sliding_window]

    @staticmethod
    def of(lengths: np.ndarray, device: torch.device) -> "AttentionLayout":
        """Lay out rows of these lengths, the longest first."""
        order = np.argsort(-lengths, kind="stable")
        starts = np.cumsum(lengths) - lengths
        masks, tokens, reals = [], [], []
        for rows in np.split(order, _group_starts(lengths[order])):
            position = np.arange(lengths[rows[0]])
            real = position < lengths[rows, None]  # [rows, length]
            masks.append(np.where(real, 0, -np.inf).astype(np.float32)[:, None, None])
            # Padding repeats the row's first token, so nothing of another row can leak into it, not even a NaN.
            tokens.append((starts[rows, None] + position * real).ravel())
            reals.append(real.ravel())
        token_of_slot, real_slots = np.concatenate(tokens), np.flatnonzero(np.concatenate(reals))
        slot_of_token = real_slots[np.argsort(token_of_slot[real_slots])]
        indices = (token_of_slot, slot_of_token, order, np.argsort(order))
        bounds = send(np.append(starts, lengths.sum()).astype(np.int32), device)
        sent = tuple(send(mask, device) for mask in masks)
        return AttentionLayout(bounds, int(lengths.max()), sent, *(send(index, device) for index in indices))


def _group_starts(sorted_lengths: np.ndarray) -> list[int]:
    """Split rows into groups: cut where that saves the most padding, and recurse while a cut saves enough."""
    saved = (sorted_lengths[0] - sorted_lengths) * np.arange(len(sorted_lengths), 0, -1)
    cut = int(saved.argmax())
    if saved[cut] <= GROUP_COST:
        return []
    later = [cut + start for start in _group_starts(sorted_lengths[cut:])]
    return [*_group_starts(sorted_lengths[:cut]), cut, *later]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: AttentionLayout,
    *,
    first_only: bool,
    dropout_p: float = 0.0,
    sliding_window: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute attention within each row, on query, key and value [tokens, heads, head size].

    With `first_only`, the query and the result have one token per row.
    With a `sliding_window`, a token sees only that many others on each side.
    Without one, a `bias` by distance may be added to the scores, as in `relative_bias`. FlashAttention takes none.
    """
    assert bias is None or sliding_window is None
    if bias is None and varlen.accepts(value):
        rows = layout.bounds, layout.longest
        return varlen.attention(
            query, key, value, *rows, first_only=first_only, dropout_p=dropout_p, window=sliding_window
        )
    if sliding_window is not None and layout.longest <= sliding_window + 1:
        sliding_window = None
    if has_kernel(value) and not first_only and sliding_window is None and layout.longest <= LONGEST:
        return row_attention(query, key, value, layout.bounds, dropout_p, bias)
    _, heads, size = key.shape
    to_groups, to_tokens = layout.by_head(heads)

    def pad_groups(x: Tensor) -> list[Tensor]:
        parts = _Pad.apply(x.flatten(0, 1), to_groups, to_tokens).split([heads * slots for slots in layout.slots])
        return [part.view(rows, heads, -1, size) for part, rows in zip(parts, layout.rows, strict=True)]

    def attend(group: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = layout.masks[group]
        if bias is not None:
            mask = mask + bias_matrix(bias, query.shape[2], key.shape[2])
        if sliding_window is None or mask.shape[-1] <= sliding_window + 1:
            return _padded_attention(query, key, value, mask, dropout_p)
        if first_only:
            seen = slice(sliding_window + 1)
            return _padded_attention(query, key[:, :, seen], value[:, :, seen], mask[..., seen], dropout_p)
        band = layout.band(group, sliding_window)
        return band.rows(_padded_attention(band.queries(query), band.keys(key), band.keys(value), band.mask, dropout_p))

    queries = (
        query.index_select(0, layout.sorted_rows)[:, :, None].split(layout.rows) if first_only else pad_groups(query)
    )
    groups = zip(queries, pad_groups(key), pad_groups(value), strict=True)  # [rows, heads, length, head size]
    mixed = torch.cat([attend(group, *parts).reshape(-1, size) for group, parts in enumerate(groups)])
    if first_only:
        return mixed.view(-1, heads, size).index_select(0, layout.unsort_rows)
    return mixed.index_select(0, to_tokens).view(-1, heads, size)


def pooling_attention(
    query: Tensor, states: Tensor, layout: AttentionLayout, dropout_p: float, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Attend from each row's queries [rows, heads, hidden] to its states [tokens, hidden], as both keys and values.

    Return the mixed states [rows, heads, hidden], and the sums of the weights, which dropout moves away from 1.
    """
    queries = query.index_select(0, layout.sorted_rows).split(layout.rows)
    parts = states.index_select(0, layout.token_of_slot).split(layout.slots)
    mixed, sums = [], []
    for group_query, part, mask in zip(queries, parts, layout.masks, strict=True):
        padded = part.unflatten(0, (len(mask), -1))  # [rows, length, hidden]
        added = mask[:, 0] if bias is None else mask[:, 0] + bias_matrix(bias, 1, mask.shape[-1])[:, 0]
        weights = dropout((_matmul(group_query, padded.mT) + added.to(states.dtype)).softmax(-1), dropout_p)
        mixed.append(_matmul(weights, padded))
        sums.append(weights.sum(-1, keepdim=True))
    return torch.cat(mixed).index_select(0, layout.unsort_rows), torch.cat(sums).index_select(0, layout.unsort_rows)


class _Pad(torch.autograd.Function):
    """Pads by a gather. Padding never gets a gradient, so the backward pass is a gather too, not a scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward_index: Tensor, inverse_index: Tensor) -> Tensor:
        ctx.inverse_index = inverse_index
        return x.index_select(0, forward_index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.inverse_index), None, None


def _padded_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_p: float) -> Tensor:
    if dropout_p == 0 or query.device.type != "cpu":
        return scaled_dot_product_attention(query, key, value, mask.to(query.dtype), dropout_p=dropout_p)
    # On a CPU the fused kernel has no dropout, and its fallback would use the slow generator.
    scores = torch.add(mask.to(query.dtype), _matmul(query, key.mT), alpha=query.shape[-1] ** -0.5)
    return _matmul(dropout(scores.softmax(-1), dropout_p), value)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Compute a @ b, in fp32 under CPU autocast: for bf16, oneDNN would generate and keep code for each shape."""
    if not (a.is_cpu and torch.is_autocast_enabled("cpu")):
        return a @ b
    with autocast_to(torch.float32, a.device):
        return a.float() @ b.float()
