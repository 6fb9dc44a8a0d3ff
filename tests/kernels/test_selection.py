from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from bertsmith.kernels.codecs import selection
from bertsmith.kernels.codecs.selection import random_indices, take_by_bisection, take_largest

INPUTS = {
    "normal": torch.randn,
    "zero": torch.zeros,
    "constant": lambda size: torch.full((size,), -0.1),
    "tied": lambda size: torch.randint(-3, 4, (size,)).float(),
    "sparse": lambda size: torch.randn(size) * (torch.rand(size) < 0.003),
    "rows": lambda size: torch.randn(size) * (torch.arange(size) // 64 % 50 == 1),
    "columns": lambda size: torch.randn(size) * torch.where(torch.arange(size) % 64 == 0, 100, 1),
    "ascending": lambda size: torch.arange(size).float(),
    "huge": lambda size: torch.rand(size) * 1e38,
}
each_way = pytest.mark.parametrize("way", ["cpu", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
each_method = pytest.mark.parametrize("bisect", [False, True])


def take(way, bisect, gradient, residual, k, scale=1.0):
    gradient, residual = (x.to("cuda" if way == "cuda" else "cpu") for x in (gradient, residual))
    out = torch.empty_like(gradient)
    if way == "torch":
        indices, values = selection._take_with_torch(gradient, residual, out, k, scale, bisect)
    else:
        indices, values = (take_by_bisection if bisect else take_largest)(gradient, residual, out, k, scale)
    return indices.cpu(), values.cpu(), out.cpu()


@each_way
@each_method
@pytest.mark.parametrize("kind", INPUTS)
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(size=st.integers(1, 400) | st.integers(2000, 30_000), share=st.sampled_from([0.01, 0, 0.002, 0.3, 1]))
def test_takes_the_largest_and_leaves_the_rest(way, bisect, kind, size, share):
    torch.manual_seed(size)
    gradient, residual, k = INPUTS[kind](size), INPUTS[kind](size), max(1, int(size * share))
    x, before = gradient * 0.5 + residual, residual.clone()
    indices, values, out = take(way, bisect, gradient, residual, k, 0.5)
    assert (indices.dtype, len(indices), len(indices.unique())) == (torch.int32, k, k)
    assert torch.equal(values, x[indices])
    assert torch.equal(out, x.index_fill(0, indices.long(), 0))
    assert torch.equal(residual, before)
    band = float(x.abs().max()) * 2.0 ** (2 - selection.BISECTIONS) * bisect
    torch.testing.assert_close(values.abs().sort(descending=True).values, x.abs().topk(k).values, atol=band, rtol=0)


@pytest.mark.parametrize("way", ["cpu", "torch"])
def test_bisection_fills_up_from_a_band_that_it_cannot_split(way):
    x = torch.tensor([0, 1, 1e9, 1.1, 0, 1.2, 1.3])
    indices, _, _ = take(way, True, x, torch.zeros(7), 3)
    assert 2 in indices and len(indices.unique()) == 3
    assert set(indices.tolist()) != {2, 5, 6}  # beside 1e9, the band is too wide to tell the others apart


@each_way
@each_method
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("where", [slice(0, 1), slice(-1, None), slice(100, None)])
def test_what_is_not_finite_is_taken(way, bisect, bad, where):
    gradient = torch.linspace(-1, 1, 10_001)
    gradient[where] = bad
    indices, values, _ = take(way, bisect, gradient, torch.zeros(10_001), 5)
    assert len(indices.unique()) == 5 and not values.isfinite().all()


def test_a_sample_that_misleads_changes_nothing():
    size, k = 64_000, 2000
    x = torch.linspace(0, 1, size)
    x[[selection._random_below(size, np.uint64(0), draw) for draw in range(size // 64)]] += 1
    indices, _, _ = take("cpu", False, x, torch.zeros(size), k)
    assert set(indices.tolist()) == set(x.topk(k).indices.tolist())


@each_method
def test_the_torch_twin_reads_no_value_on_the_host(bisect):
    x = torch.empty(100, device="meta")
    indices, values = (take_by_bisection if bisect else take_largest)(x, x, torch.empty_like(x), 7)
    assert indices.shape == values.shape == (7,) and indices.is_meta


@pytest.mark.parametrize(
    ("gradient", "k"), [(torch.ones(8), 0), (torch.ones(8), 9), (torch.ones(7), 1), (torch.ones(8).double(), 1)]
)
def test_refuses_what_does_not_fit(gradient, k):
    with pytest.raises(ValueError, match=r"Cannot take|Expected float32"):
        take_largest(gradient, torch.zeros(8), torch.zeros(8), k)


each_draw = pytest.mark.parametrize("draw", [random_indices, selection._draw_with_torch])


@each_draw
@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(size=st.integers(1, 5000), share=st.floats(0, 1), key=st.integers(-(2**70), 2**70))
def test_random_indices_are_distinct_ascending_and_repeatable(draw, size, share, key):
    k = round(size * share)
    indices = draw(size, k, key, "cpu")
    assert len(indices) == k and indices.tolist() == sorted(set(indices.tolist()) & set(range(size)))
    assert torch.equal(indices, draw(size, k, key, "cpu"))


@each_draw
def test_every_subset_is_as_likely(draw):
    counts = Counter(tuple(draw(7, 3, key, "cpu").tolist()) for key in range(7000))
    assert len(counts) == 35 and chisquare(list(counts.values())).pvalue > 0.001


def test_random_indices_are_the_same_on_every_machine():
    assert random_indices(20, 5, -3, "cpu").tolist() == [1, 2, 10, 12, 13]


def test_refuses_to_draw_more_than_there_are():
    with pytest.raises(ValueError, match="Cannot draw 4 of 3"):
        random_indices(3, 4, 0, "cpu")
