"""Attention over packed tokens. It is the only operation that pads, and it pads rows of like length together."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from bertsmith.kernels.dropout import dropout

# One more group costs about as much time as this many padded tokens.
GROUP_COST = 48


@dataclass(frozen=True)
class Layout:
    """Where each token lies once the rows are grouped and padded. The groups lie end to end, in `slots`."""

    masks: tuple[Tensor, ...]  # per group [rows, 1, 1, length]: 0 at tokens, -inf at padding
    token_of_slot: Tensor  # [slots]
    slot_of_token: Tensor  # [tokens]
    row_of_place: Tensor  # [rows]: the rows in the order in which the groups hold them
    place_of_row: Tensor  # [rows]

    @staticmethod
    def of(lengths: np.ndarray, device: torch.device) -> "Layout":
        order = np.argsort(-lengths, kind="stable")
        starts = np.cumsum(lengths) - lengths
        masks, tokens, reals = [], [], []
        for rows in np.split(order, _group_starts(lengths[order])):
            position = np.arange(lengths[rows[0]])
            real = position < lengths[rows, None]  # [rows, length]
            masks.append(np.where(real, 0, -np.inf).astype(np.float32)[:, None, None])
            # Padding repeats the row's first token, so nothing of another row can reach it, not even a NaN.
            tokens.append((starts[rows, None] + position * real).ravel())
            reals.append(real.ravel())
        token_of_slot, real_slots = np.concatenate(tokens), np.flatnonzero(np.concatenate(reals))
        slot_of_token = real_slots[np.argsort(token_of_slot[real_slots])]
        indices = (token_of_slot, slot_of_token, order, np.argsort(order))
        return Layout(tuple(send(mask, device) for mask in masks), *(send(index, device) for index in indices))


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not make the host wait."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _group_starts(falling_lengths: np.ndarray) -> list[int]:
    """Cuts where that saves the most padding, then again on each side, while a cut saves more than it costs."""
    saved = (falling_lengths[0] - falling_lengths) * np.arange(len(falling_lengths), 0, -1)
    cut = int(saved.argmax())
    if saved[cut] <= GROUP_COST:
        return []
    later = [cut + start for start in _group_starts(falling_lengths[cut:])]
    return [*_group_starts(falling_lengths[:cut]), cut, *later]


def attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, *, first_only: bool, rate: float = 0.0
) -> Tensor:
    """All are [tokens, heads, head size]. With `first_only`, the query and the result have one token per row."""
    rows = [len(mask) for mask in layout.masks]
    slots = [len(mask) * mask.shape[-1] for mask in layout.masks]

    def grouped(x: Tensor, index: Tensor, sizes: list[int]) -> list[Tensor]:
        parts = x.index_select(0, index).split(sizes)
        return [part.unflatten(0, (n, -1)).transpose(1, 2) for part, n in zip(parts, rows, strict=True)]

    queries = grouped(query, layout.row_of_place, rows) if first_only else grouped(query, layout.token_of_slot, slots)
    keys, values = (grouped(x, layout.token_of_slot, slots) for x in (key, value))  # [rows, heads, length, head size]
    mixed = [
        _padded_attention(*group, rate).transpose(1, 2).flatten(0, 1)
        for group in zip(queries, keys, values, layout.masks, strict=True)
    ]
    return torch.cat(mixed).index_select(0, layout.place_of_row if first_only else layout.slot_of_token)


def _padded_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rate: float) -> Tensor:
    if rate == 0 or query.device.type != "cpu":
        return scaled_dot_product_attention(query, key, value, mask.to(query.dtype), dropout_p=rate)
    # On a CPU the fused kernel has no dropout, and its fallback would use the slow generator.
    scores = torch.add(mask, query @ key.transpose(2, 3), alpha=query.shape[-1] ** -0.5)
    return dropout(scores.softmax(-1), rate) @ value
