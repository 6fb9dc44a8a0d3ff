"""Short measurements for the cost model. All processes take them at once, as they would train."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
import torch.distributed as dist

from bertsmith.distributed.cost import Link
from bertsmith.distributed.world import World

MIN_SECONDS = 0.3  # shorter transfers would show a link's allowance for bursts, not its rate
MAX_BYTES = 2**24
MAX_REPEATS = 7


def measure_link(world: World, device: torch.device) -> Link:
    """Measure the link's latency and bandwidth with all-reduces of growing size."""

    def all_reduce(size: int) -> tuple[float, float]:
        """Return the wall-clock and CPU seconds of one all-reduce of `size` bytes."""
        tensor = torch.ones(size // 4, device=device)
        world.sum(0)
        started, spent = time.perf_counter(), time.process_time()
        dist.all_reduce(tensor, group=world.gradients)
        tensor[0].item()  # waits for a GPU
        clock, processor = world.sum(time.perf_counter() - started, time.process_time() - spent)
        return clock / world.size, processor / world.size

    hops = 2 * (world.size - 1)
    latency = median(all_reduce(4 * world.size)[0] for _ in range(MAX_REPEATS)) / hops
    size = 2**18
    while (seconds := all_reduce(size)[0]) < MIN_SECONDS and size < MAX_BYTES:
        size *= 4
    repeats = min(MAX_REPEATS, 1 + int(2 * MIN_SECONDS / seconds))
    clock, processor = map(median, zip(*(all_reduce(size) for _ in range(repeats)), strict=True))
    sent = size * hops / world.size
    return Link(latency, sent / max(clock - hops * latency, clock / 2), processor / sent)


def measure_contention(world: World) -> float:
    """Measure how much two threads slow each other: 0 if the second finds a free core, 1 if they take turns."""
    matrix = torch.ones(256, 256)

    def work(_: object = None) -> None:
        for _ in range(100):
            matrix @ matrix

    def timed(run: Callable[[], object]) -> float:
        world.sum(0)
        started = time.perf_counter()
        run()
        return world.sum(time.perf_counter() - started)[0]

    with ThreadPoolExecutor(2, initializer=torch.init_num_threads) as pool:
        ratio = median(timed(lambda: list(pool.map(work, range(2)))) / timed(work) for _ in range(3))
    return min(1.0, max(0.0, ratio - 1))
