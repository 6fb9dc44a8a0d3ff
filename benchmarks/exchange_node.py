"""One process of the benchmark `exchange`. All contenders take turns, on the same batches."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.common import MINILM, data
from benchmarks.ddp_peers import stock_stepper
from benchmarks.exchange import SHOWN
from bertsmith.distributed.cost import Mode
from bertsmith.distributed.joining import join_world
from bertsmith.distributed.world import World
from bertsmith.finetuning.pipeline import prepare, read_files
from bertsmith.kernels.runtime import keep_freed_memory
from bertsmith.options import FinetuneOptions
from bertsmith.profiling.pipeline import make_setup
from bertsmith.profiling.steps import ENOUGH_SECONDS
from bertsmith.results import NO_EXCHANGE
from bertsmith.training.forecast import Forecaster
from bertsmith.training.job import TrainingState
from bertsmith.training.loop import LOG_EVERY
from bertsmith.training.plan import choose_exchange
from bertsmith.training.stepper import StepRunner
from bertsmith.training.updates import LOCAL_UPDATES, TrainingSetup, can_overlap

RUNS = 3
STEPS = 16  # a whole number of the local steps' periods
SLOW_SECONDS, TOO_SLOW_SECONDS = 1.0, 10  # a step that is predicted to take longer is timed once, or not at all
PEER_STEPS = 4
MODES = [(name, name != NO_EXCHANGE and can_overlap(name)) for name in SHOWN]


def main(out: Path, hooks: list[str]) -> None:
    options = FinetuneOptions(data("banking77/train.csv"), out=out.parent, model=MINILM)
    with join_world(torch.device("cpu"), torch.float32, None, options.timeout, exchanges=True) as world:
        setup = make_setup(*prepare(read_files(options), options), options, world)
        peers = {hook: stock_stepper(hook) for hook in hooks}
        runs = [_run(setup, number, peers) for number in range(RUNS)]
        if world.first:
            out.write_text(json.dumps(runs))


def _run(setup: TrainingSetup, number: int, peers: dict[str, Callable[[], None]]) -> dict[str, Any]:
    with keep_freed_memory():
        forecaster, ours = Forecaster.fit(setup), {}
        for mode in MODES:
            ours[mode[0]] = {"predicted": (predicted := setup.world.max(forecaster.seconds(*mode, setup.world.size)))}
            if predicted < (SLOW_SECONDS if number else TOO_SLOW_SECONDS):
                steps = STEPS if predicted < SLOW_SECONDS or mode[0].partition(":")[0] in LOCAL_UPDATES else 1
                ours[mode[0]] |= _time_steps(setup, mode, steps, first=(1 + number) * STEPS)
    timed = {hook: _time_peer(step, setup.world) for hook, step in peers.items()}
    return {"ours": ours, "auto": choose_exchange(setup, forecaster)[0], "peers": timed}


def _time_steps(setup: TrainingSetup, mode: Mode, steps: int, first: int) -> dict[str, float]:
    """Time steps in a row, with the loop's round trips. Unlike `profile`, it leaves no overlap to be worked out."""
    (name, overlap), world, sent = mode, setup.world, 0
    state = TrainingState(exchange=name, overlap=overlap, steps=first - overlap)
    with StepRunner(setup, state) as stepper:
        stepper.step(0.0)  # with overlap it ends a period of local steps, so that an exchange is under way
        world.sum(0)
        started = time.perf_counter()
        for _ in range(steps):
            stepper.step(0.0)
            sent += stepper.update.cost.bytes_sent
            logs = state.steps % LOG_EVERY == 0
            if name != NO_EXCHANGE and logs:
                stepper.mean_losses()
            if name != NO_EXCHANGE and (logs or stepper.update.meets_every_step):
                world.sum(0, 0)  # whether to save or to stop
        seconds = world.max(time.perf_counter() - started)
        for part in stepper.update.parts.values():
            part.state_dict()  # waits for messages in flight
    return {"seconds": seconds / steps, "bytes": sent / steps}


def _time_peer(step: Callable[[], None], world: World) -> float:
    seconds: list[float] = []
    while len(seconds) < PEER_STEPS and sum(seconds) < ENOUGH_SECONDS:
        world.sum(0)
        started = time.perf_counter()
        step()
        seconds.append(world.max(time.perf_counter() - started))
    return median(seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
