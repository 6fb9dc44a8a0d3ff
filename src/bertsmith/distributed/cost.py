"""The cost model: a step's time, from the link, the computation and what an exchange sends. All times are seconds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from bertsmith.distributed.exchanges.wire import Transfer
from bertsmith.distributed.timing import BucketCost

BYTES_IN_MBIT = 125_000
GPU_SLOWDOWN = 1.07  # of a backward pass while NCCL works beside it (Agarwal et al. 2022)
BANDWIDTHS = (1e5, 1e12)  # bytes a second, between which a break-even is sought
# A gain this small is not worth losing any of the gradient for.
TOLERANCE = 1.05
LOCAL_STEPS_HANDICAP = 1.15  # they change how the model learns, which takes a larger gain
LOSSINESS = {"allreduce": 0, "ps": 1, "fp16": 2, "bf16": 2, "local": 3}  # in order; all others lose more

Mode = tuple[str, bool]  # an exchange, and whether it overlaps


@dataclass(frozen=True)
class Link:
    """The network between the ranks."""

    latency: float
    bandwidth: float  # bytes a second, each way
    processor: float = 0.0  # the processor's time for each byte sent

    @property
    def mbit(self) -> float:
        return self.bandwidth / BYTES_IN_MBIT

    def seconds(self, transfer: Transfer, processes: int) -> float:
        """Predict the time of one collective."""
        others, alone = processes - 1, transfer.bytes / self.bandwidth
        if transfer.kind == "all_reduce":  # a ring
            return 2 * others * (self.latency + alone / processes)
        if transfer.kind == "all_gather":
            return others * (self.latency + alone)
        return self.latency * bool(others) + others * alone  # all through the link of process 0


@dataclass(frozen=True)
class Computation:
    """The timing of a step that exchanges nothing."""

    step: float
    ready: Sequence[float]  # when each bucket is complete, counted from the first
    contention: float | None  # on a CPU, what share of work in the background is taken from the backward pass


def step_seconds(
    work: Computation, buckets: Sequence[BucketCost], link: Link, processes: int, *, overlap: bool
) -> float:
    """Predict a step's time.

    With overlap, a bucket leaves once it is complete and the one before has gone, so the last is never hidden.
    """
    codecs = [bucket.codec for bucket in buckets]
    transfer_times = [sum(link.seconds(each, processes) for each in bucket.transfers) for bucket in buckets]
    if not overlap:
        return work.step + sum(codecs) + sum(transfer_times)
    end = background = 0.0
    for ready, bucket, codec, transfer_time in zip(work.ready, buckets, codecs, transfer_times, strict=True):
        slowed = ready * GPU_SLOWDOWN if work.contention is None else ready + work.contention * background
        end = max(end, slowed) + codec + transfer_time
        background += codec + link.processor * sum(each.sent(0, processes) for each in bucket.transfers)
    return work.step + end - work.ready[-1]


def local_step_seconds(
    work: Computation, exchange: BucketCost, link: Link, processes: int, every: int, *, overlap: bool
) -> float:
    """Predict a step's mean time, with one exchange in `every` steps. With overlap, those steps hide its transfer."""
    transfer = sum(link.seconds(each, processes) for each in exchange.transfers) / every
    return exchange.codec / every + (max(work.step, transfer) if overlap else work.step + transfer)


def break_even(exchange: Callable[[Link], float], all_reduce: Callable[[Link], float], link: Link) -> float | None:
    """Find the bandwidth below which an exchange beats all-reduce. Return None if it never does, or always."""

    def wins(bandwidth: float) -> bool:
        return exchange(replace(link, bandwidth=bandwidth)) < all_reduce(replace(link, bandwidth=bandwidth))

    low, high = BANDWIDTHS
    if not wins(low) or wins(high):
        return None
    while high > 1.01 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if wins(middle) else (low, middle)
    return low


def choose(times: Mapping[Mode, float]) -> Mode:
    """Choose the least lossy of the modes that are about as fast as the fastest."""
    local = (mode for mode in times if mode[0].startswith(("local", "sparseloco")))
    times = {**times, **{mode: LOCAL_STEPS_HANDICAP * times[mode] for mode in local}}
    near = [mode for mode, seconds in times.items() if seconds <= TOLERANCE * min(times.values())]
    return min(near, key=lambda mode: (LOSSINESS.get(mode[0].partition(":")[0], len(LOSSINESS)), times[mode]))
