import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.kernels.attention import packed as module
from bertsmith.kernels.attention.packed import AttentionLayout, attention, pooling_attention

CPU = torch.device("cpu")


def twin(query, key, value, lengths, first_only, sliding_window, bias):
    results = []
    for q, k, v in zip(
        query.split(1 if first_only else lengths), key.split(lengths), value.split(lengths), strict=True
    ):
        distances = torch.arange(len(q))[:, None] - torch.arange(len(k))
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        scores = scores if bias is None else scores + bias[:, distances + max(lengths) - 1]
        weights = scores.masked_fill(distances.abs() > (sliding_window or len(k)), -torch.inf).softmax(-1)
        results.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(results)


def check(lengths, first_only, dropout_p, sliding_window=None, biased=False):
    torch.manual_seed(0)
    sizes = (len(lengths) if first_only else sum(lengths), sum(lengths), sum(lengths))
    inputs = [torch.randn(size, 2, 4, requires_grad=True) for size in sizes]
    bias = torch.randn(2, 2 * max(lengths) - 1, requires_grad=True) if biased else None
    ours = attention(
        *inputs,
        AttentionLayout.of(np.array(lengths), CPU),
        first_only=first_only,
        dropout_p=dropout_p,
        sliding_window=sliding_window,
        bias=bias,
    )
    theirs, upstream = twin(*inputs, lengths, first_only, sliding_window, bias), torch.randn_like(ours)
    inputs += [bias] * biased
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=12), st.booleans(), st.booleans())
def test_equals_attention_row_by_row(lengths, first_only, biased):
    check(lengths, first_only, dropout_p=0.0, biased=biased)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=6), st.booleans(), st.integers(1, 24))
def test_local_attention_equals_a_mask_on_each_row(lengths, first_only, sliding_window):
    check(lengths, first_only, dropout_p=0.0, sliding_window=sliding_window)


def test_local_attention_keeps_memory_in_proportion_to_the_length():
    def kept(length, dropout_p):
        sizes, x = [], torch.randn(length, 2, 4, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
            attention(
                x,
                x,
                x,
                AttentionLayout.of(np.array([length]), CPU),
                first_only=False,
                dropout_p=dropout_p,
                sliding_window=8,
            )
        return sum(sizes)

    for dropout_p in (0.0, 0.1):
        assert 0 < kept(2048, dropout_p) <= 4 * kept(512, dropout_p)


def test_the_padded_path_with_dropout_is_the_same_but_for_the_mask(monkeypatch):
    monkeypatch.setattr(module, "dropout", lambda x, dropout_p: x)
    monkeypatch.setattr(module, "LONGEST", 0)
    check([60, 3, 4, 58, 1, 20], first_only=False, dropout_p=0.1)
    check([60, 3, 4, 58, 1, 20], first_only=True, dropout_p=0.1)
    check([60, 3, 4, 41, 1, 20], first_only=False, dropout_p=0.1, sliding_window=7)
    check([60, 3, 4, 58, 1, 20], first_only=False, dropout_p=0.1, biased=True)


def test_a_row_too_long_for_the_kernel_takes_the_padded_path():
    check([module.LONGEST + 1, 3, 20], first_only=False, dropout_p=0.0)
    check([module.LONGEST + 1, 3, 20], first_only=False, dropout_p=0.0, biased=True)


def test_short_rows_are_not_padded_to_a_long_one():
    layout = AttentionLayout.of(np.array([10] * 15 + [200] + [9] * 16), CPU)
    assert [(len(mask), mask.shape[-1]) for mask in layout.masks] == [(1, 200), (31, 10)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_with_dropout_the_result_has_the_type_of_the_inputs(dtype):
    layout, x = AttentionLayout.of(np.array([5, 2]), torch.device("cpu")), torch.randn(7, 2, 8).to(dtype)
    results = (
        attention(x[:2], x, x, layout, first_only=True, dropout_p=0.1),
        *pooling_attention(x[:2], x[:, 0], layout, 0.1),
    )
    assert {result.dtype for result in results} == {dtype}
