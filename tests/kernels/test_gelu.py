import torch
from torch.nn.functional import gelu

from bertsmith.kernels.gelu import linear_gelu


def test_equals_linear_then_gelu_forward_and_backward():
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(5, 37), torch.randn(13, 5, requires_grad=True)
    inputs = [x, *linear.parameters()]
    ours, theirs, upstream = linear_gelu(x, *linear.parameters()), gelu(linear(x)), torch.randn(13, 37)
    assert "BiasGelu" in ours.grad_fn.name()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)))


def test_values_and_slopes_are_as_exact_as_fp32_over_the_whole_range():
    x = torch.cat([torch.linspace(-20, 20, 40_001), torch.tensor([-1e6, 1e6, torch.nan])])[:, None].requires_grad_()
    ours, exact = linear_gelu(x, torch.ones(1, 1), None), gelu(x.double()).float()
    torch.testing.assert_close(ours, exact, atol=5e-7, rtol=3e-7, equal_nan=True)
    slopes = (torch.autograd.grad(result.sum(), x) for result in (ours, exact))
    torch.testing.assert_close(*slopes, atol=5e-7, rtol=0, equal_nan=True)


def test_in_bf16_only_the_last_bits_differ():
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(*shape, requires_grad=True) for shape in [(35, 5), (37, 5), (37,)])
    with torch.autocast("cpu"):
        ours = linear_gelu(x, weight, bias)
    assert ours.dtype == torch.bfloat16
    theirs, upstream = gelu(x @ weight.T + bias), torch.randn(35, 37)
    found, wanted = ((y.float(), *torch.autograd.grad(y.float(), (x, weight, bias), upstream)) for y in (ours, theirs))
    torch.testing.assert_close(found, wanted, atol=0.15, rtol=0.02)
