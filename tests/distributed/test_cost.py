import numpy as np
import pytest

from bertsmith.data.batching import deal_rows
from bertsmith.distributed.cost import Computation, Link, break_even, choose, local_step_seconds, step_seconds
from bertsmith.distributed.exchanges.wire import Transfer
from bertsmith.distributed.timing import BucketCost

LINK = Link(latency=0.01, bandwidth=100)


def bucket(size, codec=0.0):
    return BucketCost(codec, 0, [Transfer("all_reduce", size, None, None)])


@pytest.mark.parametrize(
    ("kind", "seconds"),
    [("all_reduce", 0.06 + 3), ("all_gather", 0.03 + 6), ("gather", 0.01 + 6), ("broadcast", 0.01 + 6)],
)
def test_a_collective_among_four(kind, seconds):
    assert LINK.seconds(Transfer(kind, 200, None, None), 4) == pytest.approx(seconds)
    assert LINK.seconds(Transfer(kind, 200, None, None), 1) == 0


@pytest.mark.parametrize(
    ("size", "contention", "overlap", "seconds"),
    [
        (100, 0, False, 10 + 3 * 1.5),
        (100, 0, True, 10 + 1.5),
        (100, 1, True, 10 + 1 + 1.5),
        (500, 0, True, 6 + 3 * 5.5),
    ],
    ids=["serial", "all but the last is hidden", "codecs share the core", "the link is the limit"],
)
def test_a_step(size, contention, overlap, seconds):
    work = Computation(step=10, ready=[0, 2, 4], contention=contention)
    assert step_seconds(work, [bucket(size, 0.5)] * 3, Link(0, 100), 2, overlap=overlap) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("size", "overlap", "seconds"), [(2000, False, 10 + 5 + 0.5), (2000, True, 10 + 0.5), (6000, True, 15 + 0.5)]
)
def test_local_steps_share_an_exchange_and_can_hide_its_transfer(size, overlap, seconds):
    work = Computation(step=10, ready=[0], contention=0)
    assert local_step_seconds(work, bucket(size, 2), Link(0, 100), 2, 4, overlap=overlap) == pytest.approx(seconds)


def test_break_even_is_where_the_bytes_saved_pay_for_the_codec():
    def of(size, codec):
        return lambda link: step_seconds(Computation(1, [0], 0), [bucket(size, codec)], link, 2, overlap=False)

    assert break_even(of(1e6, 0.1), of(5e7, 0), LINK) == pytest.approx(4.9e7 / 0.1, rel=0.01)
    assert break_even(of(6e7, 0.1), of(5e7, 0), LINK) is None


def test_a_small_gain_is_not_worth_a_loss():
    times = {("allreduce", True): 1.0, ("allreduce", False): 1.01, ("fp16", True): 0.98, ("topk:0.01", True): 0.97}
    assert choose(times) == ("allreduce", True)
    assert choose(times | {("topk:0.01", True): 0.94}) == ("fp16", True)
    assert choose(times | {("topk:0.01", True): 0.5}) == ("topk:0.01", True)
    assert choose(times | {("local:16", False): 0.9}) == ("allreduce", True)
    assert choose(times | {("local:16", False): 0.7}) == ("local:16", False)
    assert choose({("local:16", False): 1.0, ("sparseloco:8", True): 0.97}) == ("local:16", False)


def test_a_batch_is_dealt_whole_and_evenly():
    rows, lengths = np.arange(12)[::-1], np.arange(1, 13)
    parts = [deal_rows(rows, lengths, rank, 3) for rank in range(3)]
    assert sorted(np.concatenate(parts)) == sorted(rows)
    assert [lengths[part].sum() for part in parts] == [26] * 3
