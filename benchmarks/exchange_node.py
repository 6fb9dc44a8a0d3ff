"""One process of the benchmark `exchange`. For each link that it is given, all contenders take turns, five times."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import link
from benchmarks.common import MINILM, data
from benchmarks.ddp_peers import stock_stepper
from benchmarks.exchange import SHOWN
from bertsmith.distributed.joining import join_world
from bertsmith.distributed.world import World
from bertsmith.finetuning.pipeline import prepare, read_files
from bertsmith.kernels.precision import keep_freed_memory
from bertsmith.options import FinetuneOptions
from bertsmith.profiling.pipeline import make_setup
from bertsmith.profiling.steps import ENOUGH_SECONDS, time_steps
from bertsmith.results import NO_EXCHANGE
from bertsmith.training.forecast import Forecaster
from bertsmith.training.plan import choose_exchange
from bertsmith.training.updates import TrainingSetup, can_overlap

RUNS = 5
STEPS = 4
PEERS_AT = "100"
MODES = [(name, name != NO_EXCHANGE and can_overlap(name)) for name in SHOWN]


def main(out: Path, links: list[str]) -> None:
    options = FinetuneOptions(data("banking77/train.csv"), out=out, model=MINILM)
    with join_world(torch.device("cpu"), torch.float32, None, options.timeout, exchanges=True) as world:
        setting = make_setup(*prepare(read_files(options), options), options, world)
        peers = {hook: stock_stepper(hook) for hook in ("none", "powersgd") if PEERS_AT in links}
        for name in links:
            if name != "loopback":
                link.limit(int(name))
            runs = [_run(setting, number, peers if name == PEERS_AT else {}) for number in range(RUNS)]
            if world.first:
                (out / f"{name}.json").write_text(json.dumps(runs))


def _run(setting: TrainingSetup, number: int, peers: dict[str, Callable[[], None]]) -> dict[str, Any]:
    with keep_freed_memory():
        forecaster, ours = Forecaster.fit(setting), {}
        for mode in MODES:
            steps = time_steps(setting, mode, STEPS, first=number * (STEPS + 1))
            seconds, predicted = median(step["slowest"] for step in steps), forecaster.seconds(*mode, 2)
            ours[mode[0]] = {"seconds": seconds, "predicted": predicted, "bytes": steps[0]["bytes_sent"]}
    timed = {hook: _time_peer(step, setting.world) for hook, step in peers.items()}
    return {"ours": ours, "auto": choose_exchange(setting, forecaster)[0], "peers": timed}


def _time_peer(step: Callable[[], None], world: World) -> float:
    seconds: list[float] = []
    while len(seconds) < STEPS and sum(seconds) < ENOUGH_SECONDS:
        world.sum(0)
        started = time.perf_counter()
        step()
        seconds.append(world.max(time.perf_counter() - started))
    return median(seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
