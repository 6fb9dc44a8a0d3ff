import pytest
import torch

from bertsmith.kernels.attention.rotary import RotaryAngles, rotate

POSITIONS = torch.tensor([0, 1, 2, 3, 0, 1, 90])


def twin(x, theta):
    """A pair of dimensions is a complex number."""
    angles = POSITIONS[:, None, None] * theta ** -(torch.arange(4) / 4)
    rotated = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones(()), angles)
    return torch.cat([rotated.real, rotated.imag], -1).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equals_a_product_of_complex_numbers(dtype):
    torch.manual_seed(0)
    x, upstream = torch.randn(7, 3, 8, dtype=dtype, requires_grad=True), torch.randn(7, 3, 8, dtype=dtype)
    ours, theirs = rotate(x, RotaryAngles.of(POSITIONS, 100.0, 8)), twin(x, 100.0)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result, x, upstream) for result in (ours, theirs)))
