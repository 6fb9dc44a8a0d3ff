"""Matrix products by the faster of the two libraries that PyTorch has on x86."""

from typing import Any

import torch
from torch import Tensor

_PROCESSOR = torch.cpu.get_capabilities()
# PyTorch gives fp32 products to MKL, which uses AVX-512 only on Intel's processors. oneDNN uses it on all.
ONEDNN_IS_FASTER = bool(
    "AMD" in _PROCESSOR["cpu_name"] and _PROCESSOR.get("avx512_f") and torch.backends.mkldnn.is_available()
)
# oneDNN generates code for each new shape, which a product of fewer multiplications does not repay.
LEAST_WORK = 1 << 24


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    if x.ndim == 2 and _for_onednn(x, weight.T) and not torch.is_autocast_enabled("cpu"):
        return _Linear.apply(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, outside autograd."""
    if _for_onednn(a, b):
        bias = None if bias is None else bias.contiguous()  # its stride would be ignored
        return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return a @ b if bias is None else torch.addmm(bias, a, b)


def _for_onednn(a: Tensor, b: Tensor) -> bool:
    return ONEDNN_IS_FASTER and a.is_cpu and a.dtype == torch.float32 and len(a) * b.numel() >= LEAST_WORK


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = ctx.needs_input_grad
        return (
            product(grad, weight) if of_x else None,
            product(grad.T, x) if of_weight else None,
            grad.sum(0) if of_bias else None,
        )


def as_operand(x: Tensor) -> Tensor:
    """Autocast would convert `x` anew for each product that takes it."""
    kind = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x
