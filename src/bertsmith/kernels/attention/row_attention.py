"""Attention on a CPU for rows that are not long: each row and head by itself, within the processor's cache.

Nothing is padded or gathered. Scores are held as [keys, queries], so that the softmax runs down the columns and
vectorizes along the rows.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from bertsmith.kernels.attention.tiles import LANES, multiply, round_up
from bertsmith.kernels.compiled import ARITHMETIC, exp_below_zero, f32, from_float32, inner_jit, kernel, to_float32
from bertsmith.kernels.dropout import Mask, dropout_factor

LONGEST = 512  # beyond it, a head's scores leave the cache, and keeping them all takes too much memory


def row_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, dropout_p: float, bias: Tensor | None = None
) -> Tensor:
    """Compute attention on query, key and value [tokens, heads, head size], with row starts `bounds` [rows + 1].

    A `bias` by distance is added to the scores, as in `relative_bias`.
    """
    operands = [each.to(value.dtype).contiguous() for each in (query, key, value)]
    # An empty bias stands for none, so that the kernels are compiled only once.
    operands.append((value.new_empty(value.shape[1], 0) if bias is None else bias).float().contiguous())
    needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    return _RowAttention.apply(*operands, bounds, Mask.draw(dropout_p), needs_grad)


class _RowAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, bounds: Tensor, mask: Mask, needs_grad: bool
    ) -> Tensor:
        lengths = np.diff(bounds.numpy()).astype(np.int64)
        ctx.offsets = np.cumsum([0, *lengths * (lengths + -lengths % LANES)])  # where each row's weights start
        ctx.mask, result = mask, torch.empty_like(value)
        weights = value.new_empty(value.shape[1], ctx.offsets[-1] if needs_grad else 0, dtype=torch.float32)
        _forward(query, key, value, bias, bounds, ctx.offsets, *mask, weights, result)
        ctx.distances = bias.shape[1]
        ctx.save_for_backward(query, key, value, bounds, weights)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, bounds, weights = ctx.saved_tensors
        gradients = [torch.empty_like(each) for each in inputs]
        grad_bias = weights.new_zeros(len(weights), len(bounds) - 1, ctx.distances)  # by row, so threads share nothing
        _backward(grad.contiguous(), *inputs, bounds, ctx.offsets, *ctx.mask, weights, *gradients, grad_bias)
        return *gradients, grad_bias.sum(1), None, None, None


@inner_jit()
def _load(source: np.ndarray, first: int, length: int, head: int, target: np.ndarray) -> None:
    """Copy one row and head from [tokens, heads, head size] to fp32 [length, head size]."""
    for token in range(length):
        for i in range(source.shape[2]):
            target[token, i] = to_float32(source[np.uint64(first + token), head, i])


@inner_jit()
def _store(source: np.ndarray, first: int, length: int, head: int, target: np.ndarray) -> None:
    """Copy one row and head back: the inverse of `_load`."""
    for token in range(length):
        for i in range(target.shape[2]):
            target[np.uint64(first + token), head, i] = from_float32(source[token, i], target)


@inner_jit()
def _transpose(source: np.ndarray, length: int, target: np.ndarray) -> None:
    for i in range(len(target)):
        for token in range(length):
            target[i, token] = source[token, i]


@inner_jit(**ARITHMETIC)
def _head_forward(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray,
    first: int,
    length: int,
    head: int,
    offset: int,
    mask: tuple[int, int, np.float32],
    weights: np.ndarray,
    result: np.ndarray,
) -> None:
    size, padded = query.shape[2], round_up(length)
    operand, transposed = np.zeros((padded, round_up(size)), f32), np.zeros((size, padded), f32)
    scores, mixed = np.empty((padded, padded), f32), np.empty_like(operand)
    _load(query, first, length, head, operand)
    _transpose(operand, length, transposed)
    _load(key, first, length, head, operand)
    multiply(operand, transposed, scores, length, size, length)

    root = np.sqrt(f32(size))
    for k in range(length if len(bias) else 0):
        start = len(bias) // 2 - k
        for q in range(length):
            scores[k, q] += bias[np.uint64(start + q)] * root  # the scores are not scaled yet
    highest, total, scale = scores[0].copy(), np.zeros(padded, f32), f32(1) / root
    for k in range(length):
        for q in range(padded):
            highest[q] = scores[k, q] if scores[k, q] > highest[q] else highest[q]
    for k in range(length):
        for q in range(padded):
            scores[k, q] = exp_below_zero((scores[k, q] - highest[q]) * scale)
            total[q] += scores[k, q]
    for q in range(padded):
        total[q] = f32(1) / total[q]
    for k in range(length):
        start = offset + k * padded
        for q in range(padded if len(weights) else 0):  # only a backward pass needs them
            weights[np.uint64(start + q)] = scores[k, q] * total[q]
        for q in range(padded):
            scores[k, q] *= total[q] * dropout_factor(start + q, *mask)

    _load(value, first, length, head, operand)
    multiply(scores.T, operand, mixed, length, length, size)
    _store(mixed, first, length, head, result)


@inner_jit(**ARITHMETIC)
def _head_backward(
    grad: np.ndarray,
    inputs: tuple[np.ndarray, np.ndarray, np.ndarray],
    first: int,
    length: int,
    head: int,
    offset: int,
    mask: tuple[int, int, np.float32],
    weights: np.ndarray,
    gradients: tuple[np.ndarray, np.ndarray, np.ndarray],
    grad_bias: np.ndarray,
) -> None:
    (query, key, value), (grad_query, grad_key, grad_value) = inputs, gradients
    size, padded = query.shape[2], round_up(length)
    operand, transposed = np.zeros((padded, round_up(size)), f32), np.zeros((size, padded), f32)
    grad_scores, dropped, scratch = (
        np.empty((padded, padded), f32),
        np.zeros((padded, padded), f32),
        np.zeros_like(operand),
    )
    _load(grad, first, length, head, operand)
    _transpose(operand, length, transposed)
    _load(value, first, length, head, scratch)
    multiply(scratch, transposed, grad_scores, length, size, length)

    root = np.sqrt(f32(size))
    mean, scale = np.zeros(padded, f32), f32(1) / root
    for k in range(length):
        start = offset + k * padded
        for q in range(padded):
            dropped[k, q] = weights[np.uint64(start + q)] * dropout_factor(start + q, *mask)
            grad_scores[k, q] *= dropped[k, q]
            mean[q] += grad_scores[k, q]
    for k in range(length):
        start = offset + k * padded
        for q in range(padded):
            grad_scores[k, q] = (grad_scores[k, q] - weights[np.uint64(start + q)] * mean[q]) * scale
    for k in range(length if len(grad_bias) else 0):
        start = len(grad_bias) // 2 - k
        for q in range(length):
            grad_bias[np.uint64(start + q)] += grad_scores[k, q] * root

    multiply(dropped, operand, scratch, length, length, size)
    _store(scratch, first, length, head, grad_value)
    _load(query, first, length, head, operand)
    multiply(grad_scores, operand, scratch, length, length, size)
    _store(scratch, first, length, head, grad_key)
    _load(key, first, length, head, operand)
    multiply(grad_scores.T, operand, scratch, length, length, size)
    _store(scratch, first, length, head, grad_query)


@kernel
def _forward(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray,
    bounds: np.ndarray,
    offsets: np.ndarray,
    threshold: int,
    mask_key: int,
    keep_scale: np.float32,
    weights: np.ndarray,
    result: np.ndarray,
) -> None:
    rows, flat = len(bounds) - 1, weights.ravel()
    for job in numba.prange(len(weights) * rows):  # by head first, which gives each thread rows of all lengths
        head, row = divmod(np.int64(job), rows)
        first, length = np.int64(bounds[row]), np.int64(bounds[row + 1] - bounds[row])
        offset, mask = head * offsets[-1] + offsets[row], (threshold, mask_key, keep_scale)
        _head_forward(query, key, value, bias[head], first, length, head, offset, mask, flat, result)


@kernel
def _backward(
    grad: np.ndarray,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bounds: np.ndarray,
    offsets: np.ndarray,
    threshold: int,
    mask_key: int,
    keep_scale: np.float32,
    weights: np.ndarray,
    grad_query: np.ndarray,
    grad_key: np.ndarray,
    grad_value: np.ndarray,
    grad_bias: np.ndarray,
) -> None:
    rows, flat = len(bounds) - 1, weights.ravel()
    for job in numba.prange(len(weights) * rows):
        head, row = divmod(np.int64(job), rows)
        first, length = np.int64(bounds[row]), np.int64(bounds[row + 1] - bounds[row])
        offset, mask = head * offsets[-1] + offsets[row], (threshold, mask_key, keep_scale)
        _head_backward(
            grad,
            (query, key, value),
            first,
            length,
            head,
            offset,
            mask,
            flat,
            (grad_query, grad_key, grad_value),
            grad_bias[head, row],
        )
