import pytest
import torch

from bertsmith.kernels.attention.row_attention import row_attention

LENGTHS = [17, 1, 32, 5]
BOUNDS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
SIZE = 33  # of a head: no less than a row's length, and no multiple of a tile


def seeded(*inputs, rate):
    torch.manual_seed(1)
    return row_attention(*inputs, BOUNDS, rate)


def twin(query, key, value, masks):
    rows = zip(*(x.split(LENGTHS) for x in (query, key, value, masks)), strict=True)
    return torch.cat(
        [
            torch.einsum(
                "qhk,khd->qhd", (torch.einsum("qhd,khd->qhk", q, k) / SIZE**0.5).softmax(-1) * mask[..., : len(k)], v
            )
            for q, k, v, mask in rows
        ]
    )


def masks(rate):
    """[tokens, heads, key]. With even weights and one-hot values, the result shows the mask."""
    one_hot = torch.cat([length * torch.eye(length, SIZE) for length in LENGTHS])[:, None].expand(-1, 3, -1)
    return seeded(torch.zeros_like(one_hot), one_hot, one_hot, rate=rate)


@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equals_plain_attention_with_the_same_mask(rate, dtype):
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(sum(LENGTHS), 3, SIZE).to(dtype).requires_grad_() for _ in range(4))
    ours, theirs = seeded(*inputs, rate=rate), twin(*(x.float() for x in inputs), masks(rate)).to(dtype)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)))


def test_weights_are_dropped_at_the_rate_and_by_head():
    found = masks(0.25)[18:50, :, :32]
    assert found.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (found == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert not torch.equal(found[:, 0], found[:, 1])


def test_a_row_that_is_not_finite_shows_it_and_spoils_no_other():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, sum(LENGTHS), 3, SIZE)
    key[17] = torch.nan
    assert seeded(query, key, value, rate=0.0).isnan().any(2).any(1).nonzero().flatten().tolist() == [17]


def test_without_a_backward_pass_the_weights_take_no_memory():
    inputs = torch.randn(3, 200, 2, 4, requires_grad=True)
    bounds = torch.tensor([0, 200]).int()
    with torch.no_grad(), torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        found = row_attention(*inputs, bounds, 0.0)
    assert max(event.cpu_memory_usage for event in profile.events()) == found.nbytes
    assert torch.equal(found, row_attention(*inputs, bounds, 0.0))
