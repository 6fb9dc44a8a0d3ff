import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.kernels.codecs import signs as kernels
from bertsmith.kernels.codecs.signs import blend_and_pack, descend, pack_signs, unpack, vote

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
sizes = st.integers(1, 1500) | st.sampled_from([64, 256, 1024])


def with_zeros(*shape):
    """Of both signs."""
    torch.manual_seed(sum(shape))
    return torch.randn(shape) * (torch.rand(shape) < 0.7)


@quick
@given(sizes)
def test_packs_as_numpy_and_torch_do(size):
    x = with_zeros(size)
    signs, flags = pack_signs(x), torch.stack([x < 0, x != 0])
    expected = np.packbits(np.pad(flags.numpy(), ((0, 0), (0, -size % 64))), axis=1, bitorder="little")
    assert np.array_equal(signs.view(torch.uint8), expected)
    assert torch.equal(signs, kernels._pack_with_torch(x))
    assert torch.equal(unpack(signs, size), flags)


@pytest.mark.parametrize("voters", [1, 2, 3, 4, 7, 8, 9, 300])
def test_the_vote_is_the_sign_of_the_sum_of_signs(voters):
    x = with_zeros(voters, 1000)
    x[:, :3] = torch.tensor([1, -1, 0])
    ballots = [pack_signs(row) for row in x]
    signs, heard = vote(ballots)
    assert torch.equal(signs, pack_signs(x.sign().sum(0)))
    assert torch.equal(unpack(heard, 1000), x.any(0))
    assert all(torch.equal(ballot, pack_signs(row)) for ballot, row in zip(ballots, x, strict=True))


@pytest.mark.parametrize("blend", [blend_and_pack, kernels._blend_with_torch])
@quick
@given(size=sizes, last=st.sampled_from([1.0, 3e38, torch.inf, -torch.inf, torch.nan]))
def test_blends_packs_and_tells_whether_all_is_finite(blend, size, last):
    gradient, momentum = with_zeros(2, size)
    gradient[-1] = last
    out, signs, expected = torch.empty(size), pack_signs(momentum), gradient * 0.3 + momentum * 0.9
    assert blend(gradient, momentum, out, signs, 0.3, 0.9) == np.isfinite(last)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert np.isnan(last) or torch.equal(signs, pack_signs(expected))


@pytest.mark.parametrize("blend", [blend_and_pack, kernels._blend_with_torch])
def test_a_momentum_reaches_zero_only_without_a_gradient(blend):
    momentum, out = torch.full((3,), kernels.SMALLEST), torch.ones(3)
    signs = pack_signs(momentum)
    blend(torch.tensor([0, 1e-12, 0]), momentum, out, signs, 0.1, 0.9)
    assert out.sign().tolist() == [0, 1, 0] and torch.equal(signs, pack_signs(out))


@pytest.mark.parametrize("step", [descend, kernels._descend_with_torch])
@quick
@given(size=sizes)
def test_descends_only_where_it_is_told(step, size):
    weight, direction, others = with_zeros(3, size)
    where = (direction != 0) | (others > 0)
    expected = torch.where(where, weight * 0.99 - 0.1 * direction.sign(), weight)
    step(weight, pack_signs(direction), pack_signs(where.float())[1], 0.1, 0.99)
    assert torch.equal(weight, expected)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_other_devices_keep_their_tensors(device):
    x = with_zeros(100).to(device)
    signs = pack_signs(x)
    finite = blend_and_pack(x, x, torch.empty_like(x), signs, 0.1, 0.9)
    result, heard = vote([signs, signs])
    descend(x, result, heard, 0.1, 1.0)
    assert {tensor.device.type for tensor in (signs, finite, result, heard)} == {device}


def test_refuses_what_does_not_fit():
    x, signs = torch.ones(65), pack_signs(torch.ones(65))
    with pytest.raises(ValueError, match="float32"):
        pack_signs(x.double())
    with pytest.raises(ValueError, match="of one size"):
        blend_and_pack(x, x[:64], x, signs, 1, 1)
    with pytest.raises(ValueError, match="does not fit"):
        descend(x, signs, signs[1, :1], 1, 1)
