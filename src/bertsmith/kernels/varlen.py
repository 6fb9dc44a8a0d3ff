"""Attention on a GPU, where FlashAttention takes packed tokens as they are: nothing is padded, gathered or masked.

`torch.nn.attention.varlen` fixes the dropout rate at 0. This calls the operator under it, which has a derivative too.
"""

import torch
from torch import Tensor

BUILT_IN = bool(torch.version.cuda) and torch.backends.cuda.is_flash_attention_available()
AMPERE = 8
LARGEST_HEAD = 192  # beyond it, not every GPU has a backward pass with dropout


def serves(query: Tensor) -> bool:
    return supports(query.device, query.dtype, query.shape[-1])


def supports(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """The meta device stands in for a GPU. Autocast passes it by, so there any type will do."""
    if head_size % 8 or head_size > LARGEST_HEAD:
        return False
    if device.type == "cuda" and dtype in (torch.bfloat16, torch.float16):
        return BUILT_IN and torch.cuda.get_device_properties(device.index).major >= AMPERE
    return device.type == "meta"


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    *,
    first_only: bool,
    rate: float = 0.0,
    reach: int | None = None,
) -> Tensor:
    """All are [tokens, heads, head size]. With `first_only`, the query and the result have one token per row.

    Row r has the tokens from `bounds[r]` up to `bounds[r + 1]`, which are int32. With a `reach`, a token sees only so
    many others on each side.
    """
    if not first_only:
        return _flash(query, key, value, bounds, bounds, longest, longest, rate, reach)
    if reach is None:
        each_its_row = torch.arange(len(bounds), dtype=bounds.dtype, device=bounds.device)
        return _flash(query, key, value, each_its_row, bounds, 1, longest, rate, None)
    # The kernel would put a lone query's window at the end of its row, so it gets its place among idle ones.
    first = bounds[:-1].long()
    placed = torch.zeros_like(key).index_copy(0, first, query)
    return _flash(placed, key, value, bounds, bounds, longest, longest, rate, reach).index_select(0, first)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    most_queries: int,
    most_keys: int,
    rate: float,
    reach: int | None,
) -> Tensor:
    rows = query_bounds, key_bounds, most_queries, most_keys
    return torch.ops.aten._flash_attention_forward.default(
        query, key, value, *rows, rate, False, False, window_size_left=reach, window_size_right=reach
    )[0]
