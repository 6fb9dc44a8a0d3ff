"""The cross-entropy of a decoder over a large vocabulary, a few rows at a time.

All logits would be the largest tensor of a step. Each chunk's gradients are worked out while its logits are at hand,
so none are kept, and the backward pass only scales.
"""

from typing import Any

import torch
from torch import Tensor

from bertsmith.kernels.linear import pad_rows, product
from bertsmith.kernels.runtime import autocast_to, operand_dtype

CPU_CHUNK_LOGITS = 6 << 20  # beyond 32 MB, glibc maps each block anew, and every page faults
GPU_CHUNK_LOGITS = 128 << 20


def decoder_loss(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """Compute the cross-entropy of states @ weight.T + bias, summed over the rows."""
    dtype = operand_dtype(weight)
    with autocast_to(torch.float32, states.device):
        return _DecoderLoss.apply(states.to(weight.dtype), weight, bias, targets, dtype, torch.is_grad_enabled())


class _DecoderLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, dtype: torch.dtype, needs_grad: bool
    ) -> Tensor:
        rows = max(1, (GPU_CHUNK_LOGITS if states.is_cuda else CPU_CHUNK_LOGITS) // len(weight))
        rows = 1 << rows.bit_length() - 1  # needs no padding
        total, table, offsets = states.new_zeros(()), weight.to(dtype), bias.to(dtype)
        gradients = [torch.zeros_like(each) for each in (states, weight, bias) if needs_grad]
        for start in range(0, len(states), rows):
            chunk, target = states[start : start + rows], targets[start : start + rows, None]
            padded = pad_rows(chunk, dtype)
            logits = product(padded, table.T, offsets)[: len(chunk)].to(states.dtype)  # [rows, vocabulary]
            target_logits = logits.sub_(logits.amax(1, keepdim=True)).gather(1, target)
            sums = logits.exp_().sum(1, keepdim=True)
            total += (sums.log() - target_logits).sum()
            if needs_grad:
                grad_states, grad_weight, grad_bias = gradients
                grad_logits = logits.scatter_add_(1, target, -sums).div_(sums)
                grad_bias += grad_logits.sum(0)
                grad_logits = pad_rows(grad_logits, dtype)
                grad_states[start : start + rows] = product(grad_logits, table)[: len(chunk)]
                grad_weight += product(grad_logits.T, padded)
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # In place, so autograd refuses a second backward pass through one graph.
        return *(each.mul_(grad) for each in ctx.saved_tensors), None, None, None
