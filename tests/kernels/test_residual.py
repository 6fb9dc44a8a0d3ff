import pytest
import torch
from torch import nn

from bertsmith.kernels.dropout import dropout
from bertsmith.kernels.residual import linear_add_norm


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize("half", [False, True])
def test_equals_linear_dropout_sum_and_norm_forward_and_backward(rate, half):
    torch.manual_seed(0)
    linear, norm = nn.Linear(5, 37), nn.LayerNorm(37)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    x, residual = torch.randn(35, 5, requires_grad=True), torch.randn(37, 35).T.requires_grad_()
    inputs, upstream = [x, residual, *linear.parameters(), *norm.parameters()], torch.randn(37, 35).T
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=half):
        ours = linear_add_norm(x, linear.weight, linear.bias, rate, residual, norm)
    torch.manual_seed(1)
    theirs = norm(residual + dropout(linear(x), rate))
    assert "AddNorm" in ours.grad_fn.name()
    within = {"atol": 0.1, "rtol": 0.02} if half else {}
    torch.testing.assert_close(ours, theirs, **within)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)), **within)


def test_a_large_mean_does_not_cancel_the_variance():
    torch.manual_seed(0)
    residual, norm = 1000 + torch.randn(3, 64), nn.LayerNorm(64)
    ours = linear_add_norm(torch.zeros(3, 1), torch.zeros(64, 1), torch.zeros(64), 0.0, residual, norm)
    torch.testing.assert_close(ours.double(), norm.double()(residual.double()), atol=1e-3, rtol=0)
