"""Matrices that a family's files hold as one. Here each part is a linear layer, named as `Wqkv.query` is."""

from collections.abc import Mapping

import torch
from torch import Tensor

Fused = Mapping[str, tuple[str, ...]]  # from the last word of a module's name to its parts, whose rows lie end to end


def split(stored: Mapping[str, Tensor], fused: Fused) -> dict[str, Tensor]:
    apart: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        if tensor.ndim and (parts := fused.get(module.rpartition(".")[2])):
            apart |= dict(zip(_names(module, parts, kind), tensor.tensor_split(len(parts)), strict=True))
        else:
            apart[name] = tensor
    return apart


def joined(apart: Mapping[str, Tensor], fused: Fused) -> dict[str, Tensor]:
    """Where a part is packed, and so has other names, the parts stay apart."""
    stored = dict(apart)
    for name in apart:
        layer, _, kind = name.rpartition(".")
        module = layer.rpartition(".")[0]
        names = _names(module, fused.get(module.rpartition(".")[2], ()), kind)
        if names and all(each in stored for each in names):
            stored[f"{module}.{kind}"] = torch.cat([stored.pop(each) for each in names])
    return stored


def _names(module: str, parts: tuple[str, ...], kind: str) -> list[str]:
    return [f"{module}.{part}.{kind}" for part in parts]
