"""Attention on a CPU for rows that are not long: each row and head by itself, within the processor's cache.

Nothing is padded or gathered. Scores are held as [keys, queries], so that the softmax runs down the columns and
vectorizes along the rows.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from bertsmith.kernels.compiled import ARITHMETIC, exp_below_zero, f32, inner, kernel, narrowed, widened
from bertsmith.kernels.dropout import Mask, factor
from bertsmith.kernels.tiles import LANES, filled, multiply

LONGEST = 512  # beyond it, a head's scores leave the cache, and keeping them all takes too much memory


def row_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, rate: float) -> Tensor:
    """All are [tokens, heads, head size]; `bounds` [rows + 1] has each row's first token."""
    operands = [each.to(value.dtype).contiguous() for each in (query, key, value)]
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    return _RowAttention.apply(*operands, bounds, Mask.drawn(rate), learns)


class _RowAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, mask: Mask, learns: bool
    ) -> Tensor:
        lengths = np.diff(bounds.numpy()).astype(np.int64)
        ctx.places = np.cumsum([0, *lengths * (lengths + -lengths % LANES)])  # of each row's weights
        ctx.mask, result = mask, torch.empty_like(value)
        weights = value.new_empty(value.shape[1], ctx.places[-1] if learns else 0, dtype=torch.float32)
        _forward(query, key, value, bounds, ctx.places, *mask, weights, result)
        ctx.save_for_backward(query, key, value, bounds, weights)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, bounds, weights = ctx.saved_tensors
        gradients = [torch.empty_like(each) for each in inputs]
        _backward(grad.contiguous(), *inputs, bounds, ctx.places, *ctx.mask, weights, *gradients)
        return *gradients, None, None, None


@inner()
def _fetch(source: np.ndarray, first: int, length: int, head: int, target: np.ndarray) -> None:
    """From [tokens, heads, head size] to fp32 [length, head size]."""
    for token in range(length):
        for i in range(source.shape[2]):
            target[token, i] = widened(source[np.uint64(first + token), head, i])


@inner()
def _put(source: np.ndarray, first: int, length: int, head: int, target: np.ndarray) -> None:
    for token in range(length):
        for i in range(target.shape[2]):
            target[np.uint64(first + token), head, i] = narrowed(source[token, i], target)


@inner()
def _transpose(source: np.ndarray, length: int, target: np.ndarray) -> None:
    for i in range(len(target)):
        for token in range(length):
            target[i, token] = source[token, i]


@inner(**ARITHMETIC)
def _head_forward(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    first: int,
    length: int,
    head: int,
    place: int,
    mask: tuple[int, int, np.float32],
    weights: np.ndarray,
    result: np.ndarray,
) -> None:
    size, wide = query.shape[2], filled(length)
    operand, transposed = np.zeros((wide, filled(size)), f32), np.zeros((size, wide), f32)
    scores, mixed = np.empty((wide, wide), f32), np.empty_like(operand)
    _fetch(query, first, length, head, operand)
    _transpose(operand, length, transposed)
    _fetch(key, first, length, head, operand)
    multiply(operand, transposed, scores, length, size, length)

    highest, total, scale = scores[0].copy(), np.zeros(wide, f32), f32(1) / np.sqrt(f32(size))
    for k in range(length):
        for q in range(wide):
            highest[q] = scores[k, q] if scores[k, q] > highest[q] else highest[q]
    for k in range(length):
        for q in range(wide):
            scores[k, q] = exp_below_zero((scores[k, q] - highest[q]) * scale)
            total[q] += scores[k, q]
    for q in range(wide):
        total[q] = f32(1) / total[q]
    for k in range(length):
        start = place + k * wide
        for q in range(wide if len(weights) else 0):  # only a backward pass needs them
            weights[np.uint64(start + q)] = scores[k, q] * total[q]
        for q in range(wide):
            scores[k, q] *= total[q] * factor(start + q, *mask)

    _fetch(value, first, length, head, operand)
    multiply(scores.T, operand, mixed, length, length, size)
    _put(mixed, first, length, head, result)


@inner(**ARITHMETIC)
def _head_backward(
    grad: np.ndarray,
    inputs: tuple[np.ndarray, np.ndarray, np.ndarray],
    first: int,
    length: int,
    head: int,
    place: int,
    mask: tuple[int, int, np.float32],
    weights: np.ndarray,
    gradients: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    (query, key, value), (of_query, of_key, of_value) = inputs, gradients
    size, wide = query.shape[2], filled(length)
    operand, transposed = np.zeros((wide, filled(size)), f32), np.zeros((size, wide), f32)
    of_scores, dropped, found = np.empty((wide, wide), f32), np.zeros((wide, wide), f32), np.zeros_like(operand)
    _fetch(grad, first, length, head, operand)
    _transpose(operand, length, transposed)
    _fetch(value, first, length, head, found)
    multiply(found, transposed, of_scores, length, size, length)

    mean, scale = np.zeros(wide, f32), f32(1) / np.sqrt(f32(size))
    for k in range(length):
        start = place + k * wide
        for q in range(wide):
            dropped[k, q] = weights[np.uint64(start + q)] * factor(start + q, *mask)
            of_scores[k, q] *= dropped[k, q]
            mean[q] += of_scores[k, q]
    for k in range(length):
        start = place + k * wide
        for q in range(wide):
            of_scores[k, q] = (of_scores[k, q] - weights[np.uint64(start + q)] * mean[q]) * scale

    multiply(dropped, operand, found, length, length, size)
    _put(found, first, length, head, of_value)
    _fetch(query, first, length, head, operand)
    multiply(of_scores, operand, found, length, length, size)
    _put(found, first, length, head, of_key)
    _fetch(key, first, length, head, operand)
    multiply(of_scores.T, operand, found, length, length, size)
    _put(found, first, length, head, of_query)


@kernel
def _forward(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bounds: np.ndarray,
    places: np.ndarray,
    threshold: int,
    mask_key: int,
    kept: np.float32,
    weights: np.ndarray,
    result: np.ndarray,
) -> None:
    rows, flat = len(bounds) - 1, weights.ravel()
    for job in numba.prange(len(weights) * rows):  # by head first, which gives each thread rows of all lengths
        head, row = divmod(np.int64(job), rows)
        first, length = np.int64(bounds[row]), np.int64(bounds[row + 1] - bounds[row])
        place, mask = head * places[-1] + places[row], (threshold, mask_key, kept)
        _head_forward(query, key, value, first, length, head, place, mask, flat, result)


@kernel
def _backward(
    grad: np.ndarray,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bounds: np.ndarray,
    places: np.ndarray,
    threshold: int,
    mask_key: int,
    kept: np.float32,
    weights: np.ndarray,
    of_query: np.ndarray,
    of_key: np.ndarray,
    of_value: np.ndarray,
) -> None:
    rows, flat = len(bounds) - 1, weights.ravel()
    for job in numba.prange(len(weights) * rows):
        head, row = divmod(np.int64(job), rows)
        first, length = np.int64(bounds[row]), np.int64(bounds[row + 1] - bounds[row])
        place, mask = head * places[-1] + places[row], (threshold, mask_key, kept)
        _head_backward(grad, (query, key, value), first, length, head, place, mask, flat, (of_query, of_key, of_value))
