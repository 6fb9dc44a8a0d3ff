"""Autocast, on any device. It knows no `meta` device, whose tensors therefore follow the CPU's setting."""

import torch
from torch import Tensor


def computing_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """fp32 turns autocast off."""
    return torch.autocast(_kind(device), dtype, dtype != torch.float32)


def operand_dtype(x: Tensor) -> torch.dtype:
    """What a matrix product converts `x` to."""
    kind = _kind(x.device)
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x.dtype


def _kind(device: torch.device) -> str:
    return "cuda" if device.type == "cuda" else "cpu"
