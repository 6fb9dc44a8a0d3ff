import pytest
import torch

from bertsmith.kernels.dropout import dropout


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_rate_and_scale(rate):
    torch.manual_seed(0)
    result = dropout(torch.ones(1001, 999), rate)
    for half in result.flatten().chunk(2):
        assert (half == 0).float().mean() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / len(half)) ** 0.5 + 1e-5)
    assert result.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)


def test_masks_are_uncorrelated():
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(400_000), 0.5) - 1 for _ in range(2))
    for other in (second, *(first.roll(shift) for shift in (1, 2, 384, 65_536, 200_000))):
        assert abs((first * other).mean()) < 0.008


def test_the_last_element_of_an_odd_size_is_dropped_too():
    torch.manual_seed(0)
    assert {dropout(torch.ones(3), 0.5)[-1].item() for _ in range(40)} == {0, 2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equals_a_product_with_the_mask_forward_and_backward(dtype):
    x, upstream = torch.randn(33, 7, dtype=dtype).T.requires_grad_(), torch.randn(33, 7, dtype=dtype).T
    torch.manual_seed(3)
    mask = dropout(torch.ones(7, 33), 0.25)
    torch.manual_seed(3)
    result = dropout(x, 0.25)
    result.backward(upstream)
    torch.testing.assert_close(result, (x * mask).to(dtype))
    torch.testing.assert_close(x.grad, (upstream * mask).to(dtype))


def test_the_gradient_has_a_gradient():
    x = torch.ones(99, requires_grad=True)
    result = dropout(x, 0.5)
    (slope,) = torch.autograd.grad(result.square().sum() / 2, x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], result.square())
