import numpy as np
import pytest
import torch

from bertsmith.kernels.attention import varlen
from bertsmith.kernels.attention.packed import AttentionLayout, attention
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from tests import tiny

LENGTHS = [150, 1, 7, 64, 2]
each_kind = pytest.mark.parametrize(
    ("first_only", "sliding_window"), [(False, None), (False, 5), (True, None), (True, 5)]
)


def flash_as_documented(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, dropout_p, sliding_window
):
    """FlashAttention lines up the last query of a row with its last key."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query.dtype == key.dtype == value.dtype and query.stride(2) == key.stride(2) == value.stride(2) == 1
    asking, offering = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    assert (max(asking), max(offering)) == (most_queries, most_keys)
    results = []
    for q, k, v in zip(query.split(asking), key.split(offering), value.split(offering), strict=True):
        far = (torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))).abs() > (sliding_window or len(k))
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        results.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(far, -torch.inf).softmax(-1), v))
    return torch.cat(results)


def result_and_gradients(first_only, sliding_window, device="cpu", dtype=torch.float32, biased=False):
    torch.manual_seed(0)
    queries = len(LENGTHS) if first_only else sum(LENGTHS)
    sizes = queries, queries, sum(LENGTHS), sum(LENGTHS)
    upstream, *inputs = (torch.randn(size, 2, 16).bfloat16().to(device, dtype).requires_grad_() for size in sizes)
    bias = torch.randn(2, 2 * max(LENGTHS) - 1).to(device).requires_grad_() if biased else None
    result = attention(
        *inputs,
        AttentionLayout.of(np.array(LENGTHS), torch.device(device)),
        first_only=first_only,
        sliding_window=sliding_window,
        bias=bias,
    )
    inputs += [bias] * biased
    return [each.float().cpu() for each in (result, *torch.autograd.grad(result, inputs, upstream))]


@each_kind
def test_the_kernel_is_asked_for_what_the_cpu_computes(first_only, sliding_window, monkeypatch):
    expected = result_and_gradients(first_only, sliding_window)
    monkeypatch.setattr(varlen, "accepts", lambda _: True)
    monkeypatch.setattr(varlen, "_flash", flash_as_documented)
    torch.testing.assert_close(result_and_gradients(first_only, sliding_window), expected)


def test_under_autocast_each_family_gives_the_kernel_16_bits(family_folder, monkeypatch):
    network, types = open_model(family_folder).classifier(), set()
    batch = Packed.of(tiny.random_tokens([30, 2, 11]), torch.device("cpu"))
    expected = network(batch)
    monkeypatch.setattr(varlen, "accepts", lambda x: types.add(x.dtype) or True)
    monkeypatch.setattr(varlen, "_flash", flash_as_documented)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(network(batch), expected, rtol=0, atol=0.1)
    assert types == (set() if network.spec.bias_columns else {torch.bfloat16})  # it takes no bias


@pytest.mark.cuda
@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_gpu_equals_the_cpu(first_only, sliding_window, dtype):
    found, expected = (
        result_and_gradients(first_only, sliding_window, "cuda", dtype),
        result_and_gradients(first_only, sliding_window),
    )
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03 if dtype == torch.bfloat16 else 0.004)


@pytest.mark.cuda
@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_with_a_bias_a_gpu_equals_the_cpu(first_only, dtype):
    found = result_and_gradients(first_only, None, "cuda", dtype, biased=True)
    expected = result_and_gradients(first_only, None, biased=True)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.1 if dtype == torch.bfloat16 else 0.004)


@pytest.mark.cuda
def test_dropout_keeps_the_mean_and_the_backward_pass_has_its_mask():
    key = torch.zeros(512, 4, 16, device="cuda", dtype=torch.float16)
    value = torch.ones_like(key, requires_grad=True)
    result = attention(
        key, key, value, AttentionLayout.of(np.full(32, 16), key.device), first_only=False, dropout_p=0.5
    ).float()
    result.sum().backward()
    assert result.mean().item() == pytest.approx(1, abs=0.03) and result.std().item() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(value.grad.float().view(32, 16, -1).sum(1), result.view(32, 16, -1).sum(1))
