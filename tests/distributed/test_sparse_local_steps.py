import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from bertsmith.distributed.exchanges.sparse_local_steps import OUTER_LR, SparseLocalSteps
from bertsmith.distributed.exchanges.wire import DryWire, Wire
from tests.distributed.processes import Processes

SHAPES = {"table": (90, 100), "bias": (7,), "scalar": ()}
SIZE = 9008


@pytest.fixture(scope="module")
def three():
    with Processes(3) as processes:
        yield processes


def change(step, rank):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(10 * step + rank))


class Rank:
    def __init__(self, wire, **options):
        self.flat = torch.ones(SIZE)
        parts = zip(SHAPES.items(), self.flat.split([9000, 7, 1]), strict=True)
        parameters = {name: nn.Parameter(part.view(shape)) for (name, shape), part in parts}
        self.local = SparseLocalSteps(parameters, wire, **options)

    def anchor(self):
        return self.local.state_dict()["anchor"].flatten()[:SIZE].clone()


def play(steps, saved=None, synchronize=False, **options):
    own = Rank(wire := Wire(dist.group.WORLD), **options)
    if saved:
        own.flat.copy_(saved[wire.rank][0])
        own.local.load_state_dict(saved[wire.rank][1])
    for step in steps:
        own.flat += change(step, wire.rank)
        own.local.exchange()
    if synchronize:
        own.local.synchronize()
    return own.flat, own.local.state_dict()


def test_what_has_arrived_and_what_is_left_add_up_to_the_mean_change(three):
    flats, states = zip(*three.run(play, range(5)), strict=True)
    assert_close(states, [states[0]] * 3, rtol=0, atol=0)
    anchor = states[0]["anchor"].flatten()[:SIZE]
    arrived, left = (anchor - 1) / OUTER_LR, sum(flats) / 3 - anchor
    assert arrived.abs().sum() > 0.1 * left.abs().sum()
    assert_close(arrived + left, sum(change(step, rank) for step in range(5) for rank in range(3)) / 3)


def test_synchronizing_gives_every_rank_nearly_the_mean(three):
    before, after = ([flat for flat, _ in three.run(play, range(1), synchronize=each)] for each in (False, True))
    assert_close(after, [after[0]] * 3, rtol=0, atol=0)
    mean = sum(before) / 3
    assert (after[0] - mean).norm() < (0.15 + OUTER_LR - 1) * (mean - 1).norm()


def test_resumes_bit_for_bit_with_a_message_in_flight_and_overlap_changes_no_bit(three):
    resumed = three.run(play, range(2, 4), three.run(play, range(2)))
    assert_close(resumed, three.run(play, range(4), overlap=False), rtol=0, atol=0)


def test_with_another_count_of_ranks_a_message_in_flight_is_sent_again(three):
    (flat, state), *_ = three.run(play, range(1))
    own = Rank(DryWire(2))
    own.flat.copy_(flat)
    own.local.load_state_dict(state)
    own.local.synchronize()
    assert (own.flat - flat).norm() < 0.15 * (flat - 1).norm()


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1000), st.sampled_from([1e-3, 1, 1e20]), st.floats(0, 1))
def test_the_largest_of_each_group_arrives_within_a_rounding_step(seed, size, zeros):
    own, moved = Rank(wire := DryWire(2)), size * change(seed, 0) * (change(seed, 1).sigmoid() > zeros)
    own.flat += moved
    own.local.exchange()
    assert [each.bytes for each in wire.take_transfers()] == [3 * (256 + 4)]
    assert_close(own.anchor(), torch.ones(SIZE), rtol=0, atol=0)
    own.local.exchange()
    groups = nn.functional.pad(moved, (0, 3 * 4096 - SIZE)).view(16, -1)
    expected = (groups * (groups.abs() == groups.abs().amax(0))).flatten()[:SIZE]
    arrived = (own.anchor() - 1) / OUTER_LR
    assert_close(arrived, expected, rtol=0, atol=float(moved.abs().max()) / 13.9 + 1e-6)
    assert not arrived[moved == 0].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_reaches_every_rank(value):
    own = Rank(DryWire(2))
    own.flat[5] = value
    own.local.exchange()
    own.local.exchange()
    assert not own.anchor().isfinite().all()
