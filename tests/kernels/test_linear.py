import os
import subprocess
import sys

import pytest
import torch

from bertsmith.kernels import linear as module
from bertsmith.kernels.linear import linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("has_bias", [False, True])
def test_onednn_equals_torch_forward_and_backward_whatever_the_strides(monkeypatch, has_bias):
    monkeypatch.setattr(module, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(module, "LEAST_WORK", 1)
    torch.manual_seed(0)
    bias = torch.randn(22)[::2].requires_grad_() if has_bias else None
    for x, weight, upstream in [
        (torch.randn(13, 5), torch.randn(11, 5), torch.randn(13, 11)),
        (torch.randn(5, 13).T, torch.randn(5, 11).T, torch.randn(11, 13).T),
        (torch.randn(13, 10)[:, ::2], torch.randn(22, 10)[::2, 5:], torch.randn(()).expand(13, 11)),
    ]:
        inputs = [x.requires_grad_(), weight.requires_grad_(), *[bias] * has_bias]
        ours, theirs = linear(x, weight, bias), torch.nn.functional.linear(x, weight, bias)
        assert "_Linear" in ours.grad_fn.name()
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)))


@pytest.mark.parametrize("rows", [0, 13, 16])
def test_equals_torch_under_autocast(rows):
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, requires_grad=True) for shape in [(rows, 5), (11, 5), (11,)]]
    with torch.autocast("cpu"):
        ours, theirs = linear(*inputs).mul_(2), torch.nn.functional.linear(*inputs) * 2
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(ours)
    gradients = (torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=0, rtol=0.01)


def test_token_counts_become_few_sizes_for_little_padding():
    sizes = {rows: len(module.pad_rows(torch.ones(rows, 1), torch.float32)) for rows in range(256, 4097)}
    assert len(set(sizes.values())) < 70
    assert all(rows <= size < 1.07 * rows for rows, size in sizes.items())


def test_neither_onednn_nor_bf16_is_chosen_where_onednn_may_not_use_avx512():
    check = "import bertsmith.kernels.linear as it; assert not (it.ONEDNN_IS_FASTER or it.BF16_IS_FASTER)"
    subprocess.run([sys.executable, "-c", check], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
