"""A quantized or sparse matrix as model.safetensors holds it: a few small tensors, its parts.

mask    uint8 [1, bytes]     a bit for each weight, row by row: whether it is stored. Absent if all are
values  float32 [stored]     the stored weights, unless they are quantized; else they are (lowest + code) * scale:
codes   uint8 [bits, bytes]  row b has bit b of each code
scales  float32 [groups]
lowest  float32 [groups]     or [1], if all groups have the same
counts  int32 [groups]       how many stored weights in a row each group has. Absent if all have as many

Eight bits make a byte, the first of them in its lowest place.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bertsmith.model.rounding import Grid

PARTS = {
    "mask": torch.uint8,
    "values": torch.float32,
    "codes": torch.uint8,
    "scales": torch.float32,
    "lowest": torch.float32,
    "counts": torch.int32,
}
FLOAT_BITS = 32


@dataclass(frozen=True)
class Compact:
    shape: torch.Size
    parts: Mapping[str, Tensor]

    @staticmethod
    def sparse(matrix: Tensor, mask: Tensor) -> "Compact":
        """Store the weights that `mask` keeps."""
        return Compact(matrix.shape, {"mask": pack(mask, 1), "values": matrix[mask].cpu()})

    @staticmethod
    def quantized(codes: Tensor, groups: Tensor, grid: Grid, mask: Tensor | None) -> "Compact":
        """Store quantized weights. `groups` has each weight's row of `grid`, and never decreases."""
        parts, shape = {}, codes.shape
        if mask is not None:
            parts["mask"], codes, groups = pack(mask, 1), codes[mask], groups[mask]
        used, counts = groups.flatten().unique_consecutive(return_counts=True)
        parts |= {
            "codes": pack(codes, grid.bits),
            "scales": grid.scale.flatten()[used],
            "lowest": grid.lowest.flatten()[used] if grid.lowest.ndim else grid.lowest[None].clone(),
        }
        if len(counts.unique()) != 1:
            parts["counts"] = counts.int()
        return Compact(shape, {name: part.cpu() for name, part in parts.items()})

    @property
    def bits(self) -> int:
        return len(self.parts["codes"]) if "codes" in self.parts else FLOAT_BITS

    @property
    def stored(self) -> int:
        """The number of weights that are stored."""
        return int(self._mask().sum()) if "mask" in self.parts else self.shape.numel()

    def expand(self) -> Tensor:
        """Rebuild the dense matrix. Raise ValueError if the parts do not belong together."""
        for name, part in self.parts.items():
            _require(part.dtype == PARTS[name], f"its {name} is {part.dtype}, not {PARTS[name]}")
        values = self._values(self.stored)
        if "mask" in self.parts:
            values = torch.zeros(self.shape.numel()).masked_scatter_(self._mask(), values)
        return values.view(self.shape)

    def scaled(self, factor: float) -> "Compact":
        """Multiply the matrix by a factor."""
        name = "scales" if "scales" in self.parts else "values"
        return Compact(self.shape, {**self.parts, name: self.parts[name] * factor})

    def fits(self, matrix: Tensor | None) -> bool:
        """Tell whether this expands to exactly `matrix`."""
        return matrix is not None and matrix.shape == self.shape and torch.equal(matrix.cpu(), self.expand())

    def _mask(self) -> Tensor:
        _require(self.parts["mask"].shape[:1] == (1,), "its mask has not one bit for each weight")
        return unpack(self.parts["mask"], self.shape.numel()).bool()

    def _values(self, stored: int) -> Tensor:
        names = self.parts.keys() - {"mask"}
        if names == {"values"}:
            _require(self.parts["values"].shape == (stored,), f"it needs {stored:,} values")
            return self.parts["values"].clone()
        _require(names - {"counts"} == {"codes", "scales", "lowest"}, "it needs values, or codes, scales and lowest")
        scales, lowest = self.parts["scales"], self.parts["lowest"]
        counts = self.parts.get("counts", torch.full(scales.shape, stored // max(1, scales.numel())))
        _require(
            scales.ndim == 1 and counts.shape == scales.shape and lowest.shape in (scales.shape, (1,)),
            "its parts differ in their number of groups",
        )
        _require(bool((counts >= 0).all()) and int(counts.sum()) == stored, f"its groups need {stored:,} weights")

        def per_weight(per_group: Tensor) -> Tensor:
            return per_group if len(per_group) == 1 else torch.from_numpy(per_group.numpy().repeat(counts.numpy()))

        return unpack(self.parts["codes"], stored).float().add_(per_weight(lowest)).mul_(per_weight(scales))


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack codes into bit planes [bits, bytes], which waste no space at any bit width."""
    flat = codes.to("cpu", torch.uint8).flatten().numpy()
    return torch.from_numpy(np.stack([np.packbits(flat & (1 << bit), bitorder="little") for bit in range(bits)]))


def unpack(packed: Tensor, count: int) -> Tensor:
    """Return the `count` codes that `pack` stored."""
    fits = packed.ndim == 2 and 1 <= len(packed) <= 8 and packed.shape[1] == -(-count // 8)
    _require(fits, f"a part of shape {list(packed.shape)} does not hold {count:,} numbers")
    codes = np.zeros(count, np.uint8)
    for row in packed.numpy()[::-1]:
        codes += codes
        codes += np.unpackbits(row, count=count, bitorder="little")
    return torch.from_numpy(codes)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
