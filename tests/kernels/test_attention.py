import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.kernels import attention as module
from bertsmith.kernels.attention import Layout, attention

CPU = torch.device("cpu")


def twin(query, key, value, lengths, first_only):
    results = []
    for q, k, v in zip(
        query.split(1 if first_only else lengths), key.split(lengths), value.split(lengths), strict=True
    ):
        weights = (torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5).softmax(-1)
        results.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(results)


def check(lengths, first_only, rate):
    torch.manual_seed(0)
    sizes = (len(lengths) if first_only else sum(lengths), sum(lengths), sum(lengths))
    inputs = [torch.randn(size, 2, 4, requires_grad=True) for size in sizes]
    ours = attention(*inputs, Layout.of(np.array(lengths), CPU), first_only=first_only, rate=rate)
    theirs, upstream = twin(*inputs, lengths, first_only), torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=12), st.booleans())
def test_equals_attention_row_by_row(lengths, first_only):
    check(lengths, first_only, rate=0.0)


def test_the_path_with_dropout_is_the_same_but_for_the_mask(monkeypatch):
    monkeypatch.setattr(module, "dropout", lambda x, rate: x)
    check([60, 3, 4, 58, 1, 20], first_only=False, rate=0.1)
    check([60, 3, 4, 58, 1, 20], first_only=True, rate=0.1)


def test_short_rows_are_not_padded_to_a_long_one():
    layout = Layout.of(np.array([10] * 15 + [200] + [9] * 16), CPU)
    assert [(len(mask), mask.shape[-1]) for mask in layout.masks] == [(1, 200), (31, 10)]
