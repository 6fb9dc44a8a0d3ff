"""Attention on a GPU, where FlashAttention takes packed tokens as they are: nothing is padded, gathered or masked.

`torch.nn.attention.varlen` fixes dropout at 0. This calls the operator under it, which has a derivative too.
"""

import torch
from torch import Tensor

BUILT_IN = bool(torch.version.cuda) and torch.backends.cuda.is_flash_attention_available()
AMPERE = 8
LARGEST_HEAD = 192  # beyond it, not every GPU has a backward pass with dropout


def accepts(query: Tensor) -> bool:
    """Tell whether FlashAttention can take this query."""
    return supports(query.device, query.dtype, query.shape[-1])


def supports(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Tell whether FlashAttention runs on this device, with this dtype and head size.

    The meta device stands in for a GPU. Autocast ignores it, so there any dtype will do.
    """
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
    dropout_p: float = 0.0,
    window: int | None = None,
) -> Tensor:
    """Run FlashAttention on query, key and value [tokens, heads, head size].

    Row r has the tokens from `bounds[r]` up to `bounds[r + 1]`, which are int32. With `first_only`, the query and the
    result have one token per row. With a `window`, a token sees only that many others on each side.
    """
    if not first_only:
        return _flash(query, key, value, bounds, bounds, longest, longest, dropout_p, window)
    if window is None:
        query_bounds = torch.arange(len(bounds), dtype=bounds.dtype, device=bounds.device)
        return _flash(query, key, value, query_bounds, bounds, 1, longest, dropout_p, None)
    # The kernel would put a lone query's window at the end of its row, so it is put among queries of zeros.
    first = bounds[:-1].long()
    queries = torch.zeros_like(key).index_copy(0, first, query)
    return _flash(queries, key, value, bounds, bounds, longest, longest, dropout_p, window).index_select(0, first)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    max_queries: int,
    max_keys: int,
    dropout_p: float,
    window: int | None,
) -> Tensor:
    rows = query_bounds, key_bounds, max_queries, max_keys
    return torch.ops.aten._flash_attention_forward.default(
        query, key, value, *rows, dropout_p, False, False, window_size_left=window, window_size_right=window
    )[0]
