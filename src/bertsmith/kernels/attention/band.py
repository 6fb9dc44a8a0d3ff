"""Local attention as plain attention within blocks: each block of queries meets only the keys around it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

# In blocks, a query meets 3 windows of keys. Rows of up to this many windows are cheaper as one block.
WHOLE_ROW_WINDOWS = 4


@dataclass(frozen=True)
class Band:
    """The blocks of a group of padded rows."""

    length: int
    block: int
    margin: int  # keys on each side of a block
    mask: Tensor  # [rows * blocks, 1, block, block + 2 * margin]

    @staticmethod
    def of(padding: Tensor, window: int) -> "Band":
        """Make the blocks for a `padding` mask [rows, 1, 1, length], which is 0 at tokens and -inf at padding."""
        length = padding.shape[-1]
        block, margin = (length, 0) if length <= WHOLE_ROW_WINDOWS * window else (window, window)
        queries, keys = (torch.arange(-extra, block + extra, device=padding.device) for extra in (0, margin))
        distance = (queries[:, None] - keys).abs()
        real = pad(padding[:, 0, 0], (margin, margin + -length % block), value=-torch.inf).unfold(1, len(keys), block)
        mask = real.flatten(0, 1)[:, None, None].where(distance <= window, -torch.inf)
        # Padding sees itself: with no key at all its softmax would be NaN, and so would the keys' gradients.
        return Band(length, block, margin, mask.where(distance > 0, 0))

    def queries(self, x: Tensor) -> Tensor:
        """Cut [rows, heads, length, head size] into blocks [rows * blocks, heads, block, head size]."""
        return self._blocks(x, 0)

    def keys(self, x: Tensor) -> Tensor:
        """Cut keys or values into blocks as `queries` does, with a margin on each side."""
        return self._blocks(x, self.margin)

    def rows(self, x: Tensor) -> Tensor:
        """Join blocks into rows: the inverse of `queries`."""
        blocks = -(-self.length // self.block)
        return x.unflatten(0, (-1, blocks)).transpose(1, 2).flatten(2, 3)[:, :, : self.length]

    def _blocks(self, x: Tensor, margin: int) -> Tensor:
        if self.block == self.length:
            return x
        padded = pad(x, (0, 0, margin, margin + -self.length % self.block))
        windows = padded.unfold(2, self.block + 2 * margin, self.block)  # [rows, heads, blocks, head size, window]
        return windows.permute(0, 2, 1, 4, 3).flatten(0, 1)
