"""Matrix products on a CPU, by the faster of the two libraries that PyTorch has on x86, and in few shapes."""

from typing import Any

import torch
from torch import Tensor

from bertsmith.kernels.runtime import operand_dtype

_PROCESSOR = torch.cpu.get_capabilities()
# Not in every build, and ONEDNN_MAX_CPU_ISA may forbid it. On x86 this test for bf16 is one for AVX-512.
_ONEDNN_HAS_AVX512 = bool(
    _PROCESSOR.get("avx512_f") and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
)
# PyTorch gives fp32 products to MKL, which uses AVX-512 only on Intel's processors. oneDNN uses it on all.
ONEDNN_IS_FASTER = _ONEDNN_HAS_AVX512 and "AMD" in _PROCESSOR.get("cpu_name", "")
BF16_IS_FASTER = _ONEDNN_HAS_AVX512 and bool(_PROCESSOR.get("avx512_bf16"))
# A product of fewer multiplications does not repay oneDNN's setting up.
LEAST_WORK = 1 << 24


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`, through oneDNN where that is faster."""
    if not x.is_cpu or x.ndim != 2:
        return torch.nn.functional.linear(x, weight, bias)
    dtype = operand_dtype(x)
    if dtype == torch.bfloat16 or _use_onednn(x, weight):
        return _Linear.apply(x, weight, bias, dtype)
    return torch.nn.functional.linear(x, weight, bias)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute a @ b + bias, outside autograd."""
    if _use_onednn(a, b):
        bias = None if bias is None else bias.contiguous()  # its stride would be ignored
        return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return a @ b if bias is None else torch.addmm(bias, a, b)


def pad_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `x` to `dtype`, and on a CPU pad it with about 2% more rows of zeros, so that few row counts occur.

    oneDNN generates and keeps code for each shape. With a new token count in every batch, that would take a third of
    the step, and a gigabyte.
    """
    rows = len(x) + -len(x) % max(8, 1 << len(x).bit_length() >> 5)
    if rows == len(x) or not x.is_cpu:
        return x.to(dtype)
    padded = x.new_empty(rows, x.shape[1], dtype=dtype)
    padded[: len(x)], padded[len(x) :] = x, 0
    return padded


def _use_onednn(a: Tensor, b: Tensor) -> bool:
    return ONEDNN_IS_FASTER and a.is_cpu and a.dtype == torch.float32 and len(a) * b.numel() >= LEAST_WORK


class _Linear(torch.autograd.Function):
    """A linear layer on padded rows. It trims the result in place, since autograd forbids writing into a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        padded, weight = pad_rows(x, dtype), weight.to(dtype)
        ctx.save_for_backward(padded, weight)
        return product(padded, weight.T, None if bias is None else bias.to(dtype)).resize_(len(x), len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        padded = pad_rows(grad, x.dtype)
        return (
            product(padded, weight)[: len(grad)] if needs_x else None,
            product(padded.T, x) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
        )
