"""MPNet's relative position bias: each head adds to a score a learnt number for the distance from key to query.

A bias by distance is [heads, 2 * longest - 1]. Its middle column is for 0, and later ones for keys before the query.
"""

import torch
from torch import Tensor

BUCKETS = 32  # half of them for each direction
EXACT = 8  # below it, each distance has a bucket. From there on, two buckets cover each doubling.
FARTHEST = 128  # all distances from here on are in the last bucket


def buckets(longest: int, device: torch.device | None = None) -> Tensor:
    """Return the bucket of each distance from 1 - longest to longest - 1."""
    distances = torch.arange(1 - longest, longest, device=device)
    size = distances.abs()
    # The binary digits of the square count half doublings exactly, where a logarithm would be rounded.
    coarse = size.square().float().frexp().exponent + 1
    return size.where(size < EXACT, coarse.clamp(max=BUCKETS // 2 - 1)) + (distances < 0) * (BUCKETS // 2)


def bias_matrix(bias: Tensor, queries: int, keys: int) -> Tensor:
    """Spread a bias by distance over the first queries and keys of a row, as [heads, queries, keys]."""
    middle = bias.shape[1] // 2
    return bias[:, middle + 1 - keys : middle + queries].unfold(1, keys, 1).flip(2)
